"""Moving buffers to a tier and back. A move completes or changes nothing."""

import asyncio
import contextlib
import math
import os
import re
import select
import stat
import subprocess
import sys
import tempfile
import threading
import traceback
from unittest import mock

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.daemon import MEMLEASE
from harness.inside import drop, fill, has_pattern, held, hold, pattern
from memlease_server.backends import host

SIZE = 20 * MiB + 123  # Several chunks, and a ragged end.


def put(worker, device, name="x", size=SIZE):
    worker(lambda: ml.put(name, pattern(size), device=device) and None)


def swap_out(name="x"):
    buffer = ml.open(name)
    buffer.swap_out()
    return buffer.state


def test_out_and_back_while_others_have_it_mapped(box, device, transport):
    writer, reader = box.worker(), box.worker()
    put(writer, device)
    assert reader(lambda: hold("handle", ml.open("x")) or has_pattern(held("handle").view()))
    tier = "disk" if device == "cpu" else "pinned_host"

    assert writer(swap_out) == writer(swap_out) == tier
    usage = box.daemon.pool_stats(device)
    assert usage["usedBytes"] == 0 and usage["swappedBytes"] >= SIZE <= box.daemon.used(tier)

    assert reader(lambda: has_pattern(held("handle").view()))
    assert writer(lambda: ml.open("x").swap_in() or ml.open("x").state) == "resident"
    assert writer(swap_out) == tier
    assert writer(lambda: has_pattern(ml.get("x")))
    assert box.daemon.pool_stats(device)["swappedBytes"] == box.daemon.used(tier) == 0


@pytest.mark.alone
def test_the_driver_gets_the_memory_back(box):
    box.serve()
    worker = box.worker()
    put(worker, "gpu0", size=100 * MiB)
    before = box.gpus.used_bytes(0)
    worker(swap_out)
    assert before - box.gpus.used_bytes(0) >= 95 * MiB


@pytest.mark.parametrize("size", [0, 1, SIZE])
def test_a_gpu_buffer_goes_to_disk_when_the_pinned_tier_is_full(box, size):
    box.serve(pinned_capacity=0)
    worker = box.worker()
    put(worker, "gpu0", size=size)
    assert worker(swap_out) == "disk"
    assert worker(lambda: has_pattern(ml.get("x")))


def test_a_live_view_refuses_the_swap_and_no_write_is_lost(box, device, transport):
    writer, other = box.worker(), box.worker()
    put(other, device)
    writer(lambda: hold("view", ml.get("x", writable=True)))
    with pytest.raises(ml.InUseError, match=f"pid {writer.pid} has a live view"):
        other(swap_out)
    writer(lambda: fill(held("view"), seed=1) is None or drop())
    assert other(swap_out) != "resident"
    assert other(lambda: has_pattern(ml.get("x"), seed=1))


def test_a_stopped_process_that_maps_it_refuses_the_swap(box):
    stopped, other = box.worker(), box.worker()
    put(stopped, "cpu")
    stopped.pause()
    with pytest.raises(ml.InUseError, match=f"pid {stopped.pid} did not answer"):
        other(swap_out)
    stopped.kill()
    assert other(swap_out) == "disk"


def test_a_swap_in_that_finds_no_room_can_be_tried_again(box, device):
    worker, hog = box.worker(), box.worker()
    put(worker, device, size=80 * MiB)
    tier = worker(swap_out)
    hog(lambda: hold("half", ml.alloc(64 * MiB, device)))
    with pytest.raises(ml.OutOfMemoryError):
        worker(lambda: ml.open("x").swap_in())
    assert worker(lambda: ml.open("x").state) == tier
    hog(drop)
    assert worker(lambda: has_pattern(ml.get("x")))


def test_with_no_room_in_any_tier_it_stays(box, device):
    box.serve(pinned_capacity="1MiB", swap_capacity="1MiB")
    worker = box.worker()
    put(worker, device)
    with pytest.raises(ml.OutOfMemoryError, match="--swap-capacity") as caught:
        worker(swap_out)
    assert (caught.value.cause, caught.value.free_bytes) == ("tier", MiB)
    assert worker(lambda: has_pattern(ml.get("x")))


def test_an_idle_buffer_makes_way_for_an_allocation_and_comes_back(box, device, transport):
    owner, worker = box.worker(), box.worker()
    put(owner, device, size=80 * MiB)
    assert worker(lambda: ml.alloc(80 * MiB, device).size) == 80 * MiB
    assert owner(lambda: ml.open("x").state) != "resident"
    assert owner(lambda: has_pattern(ml.get("x")))


def test_a_full_disk_leaves_the_data_where_it_was(box, need):
    need("root, to mount a small disk", os.geteuid() == 0)
    small = box.folder / "small"
    small.mkdir()
    mount = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=1m none {small}; exec "$@"',
        "-",
    ]
    box.serve(prefix=mount, swap_dir=small, swap_capacity="1GiB", gpu_capacity=0)
    client = box.client()
    with pytest.raises(ml.OutOfMemoryError, match="No space left"):
        client.put("x", pattern(SIZE)).swap_out()
    assert has_pattern(client.get("x"))
    client.put("little", pattern(1000)).swap_out()
    assert has_pattern(client.get("little"))


@pytest.mark.standin
def test_a_failed_copy_leaves_the_data_where_it_was(box):
    daemon = box.serve(swap_capacity=0)
    worker = box.worker()
    put(worker, "gpu0")
    for function in "cuMemMap", "cuMemcpyAsync", "cuStreamCreate":
        box.gpus.fail(function, 999, pid=daemon.pid)
        with pytest.raises(ml.Error, match=function):
            worker(swap_out)
        assert worker(lambda: ml.open("x").state) == "resident"
        assert daemon.used("pinned_host") == 0
    worker(swap_out)
    for function in "cuMemCreate", "cuMemSetAccess", "cuMemcpyAsync":
        box.gpus.fail(function, 999, pid=daemon.pid)
        with pytest.raises(ml.Error, match=function):
            worker(ml.get, "x")
        assert daemon.used("gpu0") == 0
    assert worker(lambda: has_pattern(ml.get("x")))


@pytest.mark.standin
def test_no_request_waits_for_pinning_and_a_failed_pin_loses_nothing(box):
    daemon = box.serve()
    worker = box.worker()
    put(worker, "gpu0")
    with box.gpus.stall("cuMemHostRegister", pid=daemon.pid) as stall:
        assert worker(swap_out) == "pinned_host"
        stall.wait_until_entered()

    put(worker, "gpu0", "unpinned", size=MiB)
    box.gpus.fail("cuMemHostRegister", 999, pid=daemon.pid)
    assert worker(swap_out, "unpinned") == "pinned_host"
    wait_until(lambda: "stays pageable" in daemon.log)
    assert worker(lambda: has_pattern(ml.get("x")) and has_pattern(ml.get("unpinned")))


@pytest.mark.standin
def test_a_large_copy_is_pinned_in_pieces_and_comes_back_across_them(box):
    def make():
        with ml.region("model", "gpu0"):
            hold("array", ml.empty(260 * MiB, "uint8", "gpu0"))
        fill(held("array")[250 * MiB :])
        ml.region("model").sleep()

    daemon = box.serve(gpu_capacity=512 * MiB)
    worker = box.worker()
    with box.gpus.stall("cuMemHostRegister", skip=1, pid=daemon.pid) as second_piece:
        worker(make)
        second_piece.wait_until_entered()
    assert worker(lambda: ml.region("model").wake() or has_pattern(held("array")[250 * MiB :]))


def test_a_copy_waits_for_one_piece_to_be_pinned_and_not_for_the_rest():
    def pin(address, size):
        steps.append(size)
        if len(steps) == 1:
            copier.start()
            wait_until(lambda: handle.copies)

    def copy():
        with backend.open(handle, MiB, writable=False):
            steps.append("copy")

    steps, copier, gpu = [], threading.Thread(target=copy), mock.Mock(pin=pin)
    backend = host.PinnedBackend(gpu)
    with mock.patch.object(host, "_PIECE", 2 * MiB), contextlib.closing(backend):
        handle = backend.create(5 * MiB, legacy=False)
        backend.pin(handle)
        copier.join()
        wait_until(lambda: handle.pinning_done)
        backend.destroy(handle)
    assert steps == [2 * MiB, "copy", 2 * MiB, MiB]
    unpinned = [call.args[0] - handle.address for call in gpu.unpin.call_args_list]
    assert unpinned == [0, 2 * MiB, 4 * MiB]


def test_the_pinned_tier_reuses_its_segments_and_gives_them_back_when_idle(box):
    daemon = box.serve({"MEMLEASE_CACHE_SECONDS": "2"})
    worker = box.worker()
    put(worker, "gpu0")
    worker(swap_out)
    size = daemon.used("pinned_host")
    worker(lambda: ml.open("x").swap_in() or swap_out())
    assert daemon.pool_stats("pinned_host") | {
        "usedBytes": size,
        "cachedBytes": 0,
    } == daemon.pool_stats("pinned_host")
    worker(lambda: ml.open("x").swap_in())
    assert daemon.pool_stats("pinned_host")["cachedBytes"] == size
    wait_until(lambda: daemon.pool_stats("pinned_host")["cachedBytes"] == 0)


def test_swap_files_stay_out_of_the_page_cache(box, need):
    need("fincore")
    wait_until(lambda: not box.daemon.swap_files())
    box.client().put("x", pattern(SIZE)).swap_out()
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", *box.daemon.swap_files()]
    assert int(subprocess.check_output(command)) <= 4096  # The footer.


def test_a_swap_directory_on_tmpfs_draws_a_warning(box):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert "is on tmpfs" in box.serve(swap_dir=folder, gpu_capacity=0).log


def test_prefetch_brings_it_back_unasked(box, device):
    worker = box.worker()
    put(worker, device)
    worker(lambda: swap_out() and ml.open("x").prefetch())
    wait_until(lambda: worker(lambda: ml.open("x").state) == "resident")
    assert worker(lambda: has_pattern(ml.get("x")))


async def test_the_awaitable_forms(box, transport):
    client = box.client()
    waiting = asyncio.create_task(ml.aio.get("x", timeout=30, client=client))
    buffer = await asyncio.to_thread(client.put, "x", pattern(SIZE))
    assert has_pattern(await waiting)
    del waiting
    await asyncio.sleep(0)  # The loop's last step still has that task, and so its array.

    await ml.aio.swap_out(buffer)
    assert await ml.aio.state(buffer) == "disk"
    await ml.aio.swap_in(buffer)
    assert await ml.aio.state(buffer) == "resident"
    await ml.aio.swap_out(buffer)
    await ml.aio.prefetch(buffer)
    assert has_pattern(await ml.aio.view(buffer))
    with pytest.raises(ml.NotFoundError):
        await ml.aio.get("absent", client=client)


async def test_cancelling_an_awaited_get_ends_its_wait(box, transport):
    client = box.client()

    def is_waiting():
        stacks = map(traceback.walk_stack, sys._current_frames().values())
        return any(frame.f_code is ml.Client.get.__code__ for each in stacks for frame, _ in each)

    waiting = asyncio.create_task(ml.aio.get("x", timeout=math.inf, client=client))
    await asyncio.to_thread(wait_until, is_waiting)
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    wait_until(lambda: not is_waiting())
    client.put("x", b"unharmed").swap_out()


def test_the_commands_move_a_buffer_and_show_its_tier(box):
    worker = box.worker()
    worker(lambda: ml.put("x", pattern(4 * MiB), device="gpu0", persistent=False) and None)
    assert box.cli("swap", "out", "x").stdout == "x (4 MiB): pinned_host\n"
    assert re.search("gpu0 +pinned_host", box.cli("ls").stdout)
    assert re.search(r"pinned_host +512 MiB +4 MiB", box.cli("stats").stdout)
    assert re.search(rf"{worker.pid} +\d+ +0 B +0 B +0 B +4 MiB +0 B", box.cli("ps").stdout)
    assert box.cli("swap", "in", "x").returncode == 0
    assert worker(lambda: ml.open("x").state) == "resident"
    assert box.cli("swap", "out", "absent").returncode == 1


def test_a_move_shows_its_progress_on_a_terminal(box):
    box.client().put("x", pattern(4 * MiB), device="cpu").swap_out()
    ours, theirs = os.openpty()
    env = box.env(TERM="xterm")
    with subprocess.Popen([*MEMLEASE, "swap", "in", "x"], env=env, stderr=theirs) as command:
        shown = b""

        def is_shown():
            nonlocal shown
            if readable := select.select([ours], [], [], 0)[0]:
                shown += os.read(ours, 1 << 16)
            return not readable and b"4.0/4.0 MiB" in shown and command.poll() is not None

        wait_until(is_shown)  # A terminal holds little, so it is read while the command runs.
    os.close(theirs)
    os.close(ours)
    assert command.returncode == 0


def test_a_disk_that_is_stuck_holds_up_nothing_else(box):
    daemon = box.serve(gpu_capacity=0)
    worker, client = box.worker(), box.client()
    put(worker, "cpu")
    worker(swap_out)
    (file,) = daemon.swap_files()
    file.unlink()
    os.mkfifo(file)  # Opening it blocks until there is a writer.
    worker.start(ml.get, "x")
    wait_until(lambda: box.used("cpu") >= SIZE)

    assert box.cli("health").returncode == 0
    client.put("other", pattern(SIZE, seed=1)).swap_out()
    assert has_pattern(client.get("other"), seed=1) and not worker.done
    os.close(os.open(file, os.O_WRONLY))
    with pytest.raises(ml.Error, match="swap file"):
        worker.result()


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, other: flip(path, 10 * MiB),
        lambda path, other: flip(path, 8),
        lambda path, other: flip(path, 24),
        lambda path, other: os.truncate(path, 9 * MiB + 1),
        lambda path, other: os.truncate(path, 0),
        lambda path, other: path.unlink(),
        lambda path, other: path.write_bytes(other.read_bytes()),
    ],
    ids=["data", "version", "checksum", "cut", "emptied", "removed", "another's"],
)
def test_a_damaged_swap_file_is_an_error_and_never_wrong_bytes(box, damage):
    client, files = box.client(), box.daemon.swap_files
    wait_until(lambda: not files())
    client.put("x", pattern(SIZE)).swap_out()
    (path,) = files()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    client.put("other", pattern(SIZE, seed=1)).swap_out()
    damage(path, *(set(files()) - {path}))

    for _ in "once", "and again":
        with pytest.raises(ml.DataLossError):
            client.get("x")
    assert box.used() == 0
    assert has_pattern(client.get("other"), seed=1)


@pytest.mark.parametrize("change", ["none", "write", "file removed", "room needed", "delete"])
def test_a_buffer_is_written_to_disk_again_only_if_its_last_file_will_not_do(box, change):
    daemon = box.serve(swap_capacity=6 * MiB)
    client, expected = box.client(), pattern(4 * MiB).copy()
    buffer = client.put("x", expected)
    buffer.swap_out()
    (first,) = daemon.swap_files()
    buffer.swap_in()
    assert daemon.pool_stats("disk")["cachedBytes"] == 4 * MiB and daemon.used("disk") == 0
    if change == "write":
        client.get("x", writable=True)[:9] = expected[:9] = 7
    elif change == "file removed":
        first.unlink()
    elif change == "room needed":
        client.put("other", expected).swap_out()
        client.delete("other")
    elif change == "delete":
        client.delete("x")
        wait_until(lambda: not daemon.swap_files())
        return
    buffer.swap_out()
    wait_until(lambda: len(daemon.swap_files()) == 1)
    assert (daemon.swap_files() == [first]) == (change == "none")
    daemon.restart()
    assert (client.get("x") == expected).all()


def test_a_buffer_that_displaces_one_of_its_size_takes_over_its_memory(box, device):
    box.serve(cpu_capacity=6 * MiB, gpu_capacity=6 * MiB)
    worker = box.worker()
    worker(lambda: [ml.put(str(n), pattern(4 * MiB, n), device=device).name for n in range(2)])

    def use(seed):
        from memlease._internal import default

        array = ml.get(str(seed))
        assert has_pattern(array, seed)
        return [segment_id for segment_id, _ in default.connector().session().mappings]

    assert worker(use, 0) == worker(use, 1) == worker(use, 0) != []
