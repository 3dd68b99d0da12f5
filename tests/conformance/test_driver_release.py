"""Memory is freed when its last holder goes, in whichever process, and not before."""

import os
import socket

from . import gpu
from .gpu import MIB
from .isolation import isolated, observe, seconds_until
from .process import Process, receive_fd, send_fd

# Large enough to stand out from whatever else moves the driver's free figure.
SIZE = 128 * MIB


def keep_the_descriptor():
    return receive_fd()


def keep_a_handle():
    gpu.start()
    return gpu.import_and_close(receive_fd())


def keep_a_mapping():
    handle = keep_a_handle()
    address = gpu.map_handle(handle, SIZE)
    gpu.release(handle)
    return address


def hand_over_new_memory(holder):
    handle = gpu.create(SIZE)
    holder.send_fd(gpu.export(handle))
    gpu.release(handle)


def assert_freed_only_by(cause, let_go, free_before):
    free_while_held = gpu.free_bytes()
    assert free_while_held < free_before - SIZE // 2
    let_go()
    seconds = seconds_until(lambda: gpu.free_bytes() > free_while_held + SIZE // 2)
    observe(f"freed after {cause}, ms", round(seconds * 1e3, 1))


@isolated
def test_each_kind_of_holder_keeps_memory_until_it_goes():
    with Process() as holder:
        gpu.start()
        holder.call(gpu.start)
        free = gpu.free_bytes()

        hand_over_new_memory(holder)
        fd = holder.call(keep_the_descriptor)
        assert_freed_only_by("closing the fd", lambda: holder.call(os.close, fd), free)

        hand_over_new_memory(holder)
        handle = holder.call(keep_a_handle)
        assert_freed_only_by("releasing the handle", lambda: holder.call(gpu.release, handle), free)

        hand_over_new_memory(holder)
        address = holder.call(keep_a_mapping)
        assert_freed_only_by("unmapping", lambda: holder.call(gpu.unmap, address, SIZE), free)

        hand_over_new_memory(holder)
        holder.call(keep_a_mapping)
        assert_freed_only_by("kill -9", holder.kill, free)


@isolated
def test_a_descriptor_unread_in_a_socket_keeps_memory():
    gpu.start()
    free = gpu.free_bytes()
    sender, receiver = socket.socketpair()
    handle = gpu.create(SIZE)
    send_fd(gpu.export(handle), sender)
    gpu.release(handle)
    assert_freed_only_by("closing the socket", receiver.close, free)


def export_twice(contents):
    gpu.start()
    handle = gpu.create(SIZE)
    gpu.write(gpu.map_handle(handle, SIZE), contents)
    send_fd(gpu.export(handle))
    send_fd(gpu.export(handle))


@isolated
def test_mappings_and_descriptors_outlive_their_exporter():
    with Process() as exporter:
        gpu.start()
        exporter.call(export_twice, b"alive")
        address = gpu.map_handle(gpu.import_and_close(exporter.receive_fd()), SIZE)
        spare = exporter.receive_fd()
        exporter.kill()

    assert gpu.read(address, 5) == b"alive"
    # This is how a restarted daemon gets its memory back.
    assert gpu.read(gpu.map_handle(gpu.import_and_close(spare), SIZE), 5) == b"alive"
