"""Out of memory is the last resort, and explains itself."""

import contextlib
import math
import os

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.box import CAPACITY
from harness.inside import drop, fill, has_pattern, held, hold, pattern
from memlease_common.drivers.pages import HUGE_PAGE


def refusal(worker, size, device):
    with pytest.raises(ml.OutOfMemoryError) as caught:
        worker(lambda: ml.alloc(size, device) and None)
    assert isinstance(caught.value, MemoryError)
    assert worker(lambda: ml.alloc(size, device, failsafe=True)) is None
    return caught.value


def test_by_capacity_it_names_the_holders(box, device, transport):
    hog, worker = box.worker(tenant="hog"), box.worker()
    hog(lambda: hold("all", ml.alloc(100 * MiB, device)))
    error = refusal(worker, 50 * MiB + 1, device)

    assert (error.cause, error.requested_bytes) == ("capacity", 50 * MiB + 1)
    assert error.free_bytes == CAPACITY - 100 * MiB
    assert error.holders == [(100 * MiB, "hog", hog.pid, None)]
    assert f"28 MiB of 128 MiB is free. Held by pid {hog.pid} of tenant hog (100 MiB)" in str(error)
    assert worker(lambda: ml.alloc(28 * MiB, device).size) == 28 * MiB


def test_by_quota(box, device, transport):
    worker = box.worker(quota="16MiB")
    worker(lambda: hold("most", ml.alloc(12 * MiB, device)))
    error = refusal(worker, 6 * MiB, device)
    assert (error.cause, error.requested_bytes, error.free_bytes) == ("quota", 6 * MiB, 4 * MiB)
    assert error.holders[0].pid == worker.pid


@pytest.mark.parametrize("size", [CAPACITY + 1, 2**63, 10**30])
def test_an_impossible_size_does_not_wait(box, device, size):
    worker = box.worker()
    error = refusal(worker, size, device)
    assert (error.cause, error.requested_bytes, error.free_bytes) == ("capacity", size, CAPACITY)
    assert worker(lambda: ml.alloc(size, device, failsafe=True, timeout=math.inf)) is None


def test_idle_memory_of_another_kind_never_causes_a_quota_error(box):
    client = box.client(quota="16MiB")
    for kind in "cpu", "cpu_shared", "cpu_pinned", "cpu":
        assert client.alloc("16MiB", kind).size == 16 * MiB
    assert client.put("all", pattern(16 * MiB), persistent=False).size == 16 * MiB


def test_another_workers_idle_heap_is_taken_back(box, device, transport):
    idle, worker = box.worker(), box.worker()
    idle(lambda: hold("kept", fill(ml.empty(MiB, "uint8", device))))
    idle(lambda: ml.alloc(120 * MiB, device).free())

    assert worker(lambda: has_pattern(fill(ml.empty(100 * MiB, "uint8", device))))
    assert box.daemon.lease_of(idle.pid)["reservedBytes"] <= 28 * MiB
    assert idle(lambda: has_pattern(held("kept")))


def test_a_stopped_worker_is_named_and_keeps_its_memory(box, device):
    stopped, worker = box.worker(), box.worker()
    stopped(lambda: ml.alloc(100 * MiB, device).free())
    stopped.pause()
    error = refusal(worker, 50 * MiB, device)
    assert error.silent_pids == [stopped.pid]
    assert box.used() == 100 * MiB

    stopped.resume()
    assert worker(lambda: ml.alloc(50 * MiB, device, timeout=30).size) == 50 * MiB


def test_a_timeout_waits_for_room_for_longer_than_the_daemon_may_be_silent(box, transport):
    hog, worker = box.worker(), box.worker(env={"MEMLEASE_TIMEOUT": "1"})
    hog(lambda: hold("all", ml.alloc(100 * MiB, "cpu")))
    worker.start(lambda: ml.alloc(50 * MiB, "cpu", timeout=math.inf).size)
    with pytest.raises(ml.OutOfMemoryError):
        box.client().alloc(60 * MiB, "cpu", timeout=1.5)
    assert not worker.done
    hog(drop)
    assert worker.result() == 50 * MiB


def test_two_workers_that_wait_for_each_other_get_errors(box):
    workers = [box.worker(), box.worker()]
    for worker in workers:
        worker(lambda: hold("half", ml.alloc(60 * MiB, "cpu")))
    for worker in workers:
        worker.start(lambda: ml.alloc(60 * MiB, "cpu", timeout=0.3))
    for worker in workers:
        with pytest.raises(ml.OutOfMemoryError):
            worker.result()


def test_a_closed_client_hangs_up_after_a_long_wait(box, transport):
    daemon, client = box.serve(cpu_capacity="64MiB"), box.client()
    block = client.alloc("48MiB", "cpu")
    with pytest.raises(ml.OutOfMemoryError):
        client.alloc("48MiB", "cpu", timeout=0.5)
    del block
    client.close()
    wait_until(lambda: not any(daemon.address.glob("leases/*")))


def backed_sizes(pid):
    """Of its segments, or None if a descriptor was closed meanwhile."""
    with contextlib.suppress(FileNotFoundError):
        paths = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
        memfds = [path for path in paths if os.readlink(path) == "/memfd:memlease (deleted)"]
        return [os.stat(path).st_blocks * 512 for path in memfds]


def test_shared_memory_is_backed_when_it_is_granted(box):
    """So a shortage is an error at allocation, and never a SIGBUS at the first touch."""
    daemon = box.serve(cpu_capacity="64MiB")
    client = box.client()
    block = client.alloc("48MiB", "cpu_shared")
    wait_until(lambda: backed_sizes(daemon.pid) == [block.size])  # Once it has closed the copy.
    with pytest.raises(ml.OutOfMemoryError):
        client.alloc("48MiB", "cpu_shared")


@pytest.mark.parametrize("size", [2 * MiB + 1, 33 * MiB + 1, 40 * MiB])
def test_memory_that_is_swapped_in_is_backed_to_its_end(box, size):
    daemon = box.serve(cpu_capacity="64MiB")
    client = box.client()
    client.put("odd", pattern(size)).swap_out()
    array = client.get("odd")
    assert has_pattern(array)
    wait_until(lambda: backed_sizes(daemon.pid) == [daemon.used("cpu0")])
    if size > 32 * MiB:  # Or the kernel could not map its huge pages as such.
        assert array.ctypes.data % HUGE_PAGE == 0


def test_a_daemon_out_of_descriptors_refuses_and_carries_on(box):
    box.serve(prefix=["prlimit", "--nofile=200"])
    client = box.client()
    with pytest.raises(ml.OutOfMemoryError) as caught:
        for number in range(200):
            client.put(str(number), b"x").share(everyone=True)  # A shared value has a descriptor.
    assert caught.value.cause == "descriptors"
    assert bytes(client.get("0")) == b"x"
    for number in range(10):
        client.delete(str(number))
    assert box.client().put("again", b"y").size == 1


def test_a_worker_out_of_descriptors_is_told_so_and_leaks_nothing(box):
    def starve():
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        files = []
        with pytest.raises(OSError, match="Too many"):
            while True:
                files.append(os.dup(0))
        hold("files", files)
        ml.alloc(MiB, "cpu_shared")

    worker = box.worker(fresh=True)
    worker(ml.stats)
    with pytest.raises(ml.OutOfMemoryError, match="ulimit") as caught:
        worker(starve)
    assert caught.value.cause == "descriptors"
    box.wait_for_used(0)
    assert worker(lambda: [os.close(fd) for fd in held("files")] and ml.alloc(1, "cpu_shared").size)


@pytest.mark.standin
def test_when_the_driver_has_less_than_the_daemon_counts_idle_memory_still_helps(box):
    daemon = box.serve(gpu_capacity="1.0")
    outsider, idle, worker = box.worker(), box.worker(), box.worker()

    def take_from_the_driver(size):
        import cupy

        hold("outside", cupy.cuda.memory.Memory(size))

    outsider(take_from_the_driver, 1024 * MiB)
    wait_until(lambda: daemon.pool_stats("gpu0")["unmanagedBytes"] >= 1024 * MiB)
    idle(lambda: ml.alloc(800 * MiB, "gpu0").free())
    assert worker(lambda: ml.alloc(600 * MiB, "gpu0").size) == 600 * MiB

    error = refusal(worker, 1500 * MiB, "gpu0")
    assert "the driver refused" in str(error)
    assert error.free_bytes <= 1024 * MiB


def test_a_quota_error_names_only_the_holders_under_that_quota(box):
    hog = box.worker()
    hog(lambda: hold("most", ml.alloc(64 * MiB, "cpu")))
    client = box.client(quota=8 * MiB)
    client.put("mine", b"1").close()
    _block = client.alloc(6 * MiB, "cpu")
    with pytest.raises(ml.OutOfMemoryError, match="Free some memory") as caught:
        client.alloc(6 * MiB, "cpu")
    assert [holder.pid for holder in caught.value.holders] == [os.getpid()]


@pytest.mark.parametrize(("quota", "limit"), [(None, "capacity"), (8 * MiB, "quota")])
def test_a_request_above_a_whole_limit_is_not_told_to_free_memory(box, quota, limit):
    with pytest.raises(ml.OutOfMemoryError, match=f"Ask for less, or raise the {limit}$"):
        box.client(quota=quota).alloc(1024 * MiB, "cpu")
