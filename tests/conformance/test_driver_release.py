"""Memory is freed when its last holder goes, in whichever process, and not before."""

import os
import socket

from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, Status, check, status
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
    sender.close()  # gVisor keeps what is queued until both ends have closed.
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


def send_a_copy(fd):
    send_fd(os.dup(fd))


def read_and_export_again():
    """What is in the memory, and the status of exporting the handle that its mapping retains."""
    address = keep_a_mapping()
    code, handle = cu.cuMemRetainAllocationHandle(address)
    exported = code or status(cu.cuMemExportToShareableHandle(handle, gpu.POSIX_FD, 0))
    return gpu.read(address, 5), code, exported


@isolated
def test_a_store_with_no_cuda_keeps_memory_for_one_importer_after_another():
    with Process() as exporter, Process() as store, Process() as first:
        exporter.call(export_twice, b"alive")
        store.send_fd(exporter.receive_fd())
        stored = store.call(keep_the_descriptor)
        os.close(exporter.receive_fd())
        exporter.kill()

        store.call(send_a_copy, stored)
        first.send_fd(store.receive_fd())
        found, retained, exported = first.call(read_and_export_again)
        assert found == b"alive"
        observe("retain an imported handle", retained, standin=Status.CUDA_SUCCESS)
        observe("export it again", exported, standin=Status.CUDA_ERROR_INVALID_VALUE)
        first.kill()

        store.call(send_a_copy, stored)
        gpu.start()
        address = gpu.map_handle(gpu.import_and_close(store.receive_fd()), SIZE)
        assert gpu.read(address, 5) == b"alive"


def free(address):
    check(cu.cuMemFree(address))


@isolated
def test_another_process_can_have_legacy_memory_as_soon_as_it_is_freed():
    with Process() as holder:
        holder.start(gpu.start)
        gpu.start()
        holder.result()
        for _ in range(5):
            address = holder.call(gpu.allocate, 4 * SIZE)
            holder.call(gpu.write, address, b"used")
            while_held = gpu.free_bytes()
            holder.call(free, address)
            assert gpu.free_bytes() > while_held + 3 * SIZE
