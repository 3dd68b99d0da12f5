"""A dead worker leaks nothing and blocks nobody. A dead daemon kills nobody."""

import os
import random
import select
import signal
import time

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.box import CAPACITY
from harness.inside import fill, has_pattern, held, hold, pattern
from harness.worker import WorkerDied

pytestmark = pytest.mark.operations

NO_CACHE = {"MEMLEASE_CACHE_SECONDS": "0"}


def test_a_worker_killed_at_any_step_of_an_allocation_leaks_nothing(box, device, transport):
    def die_in(step):
        from memlease._internal.heap import backings, growth
        from memlease_common.transport import local

        owner, name = {
            "before it reads the grant": (local._Connection, "read"),
            "with the descriptor in hand": (
                backings.Shared if device == "cpu" else backings.OnGpu,
                "map",
            ),
            "once it is mapped": (growth.Heap, "commit"),
        }[step]
        real = getattr(owner, name)

        def die(self, *arguments):
            if isinstance(self, local._Connection):
                select.select([self.sock], [], [])
                if not self.sock.recv(1, 2):  # MSG_PEEK
                    return real(self, *arguments)
            return os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, die)
        ml.alloc(8 * MiB, "cpu_shared" if device == "cpu" else device)

    daemon = box.serve(NO_CACHE)
    box.client().close()  # gRPC opens some descriptors of its own at its first call.
    wait_until(lambda: not daemon.stats()["leases"])
    descriptors = daemon.descriptors()
    for step in "before it reads the grant", "with the descriptor in hand", "once it is mapped":
        with pytest.raises(WorkerDied):
            box.worker(fresh=True)(die_in, step)
        box.wait_for_used(0)
        wait_until(lambda: daemon.descriptors() <= descriptors, step)
    wait_until(lambda: daemon.pool_stats(device)["cachedBytes"] == 0)


@pytest.mark.gpu_first
def test_a_replacement_gets_the_whole_device_straight_after_a_kill(box, device, transport):
    holder, replacement = box.worker(), box.worker()
    holder(lambda: hold("all", fill(ml.empty(CAPACITY, "uint8", device))))
    holder.process.kill()  # With no wait for the kernel, or for the daemon to notice.
    assert replacement(lambda: ml.alloc(CAPACITY, device).size) == CAPACITY


@pytest.mark.alone
def test_the_driver_gets_a_killed_workers_memory_back(box):
    box.serve(gpu_capacity="1GiB")
    worker = box.worker(fresh=True)
    worker(lambda: hold("all", ml.alloc(512 * MiB, "gpu0")))
    full = box.gpus.used_bytes(0)
    worker.kill()
    wait_until(lambda: box.gpus.used_bytes(0) <= full - 512 * MiB)


def test_a_child_that_keeps_the_socket_open_does_not_hide_its_parents_death(box, transport):
    def fork_behind_pythons_back():
        import ctypes

        hold("block", ml.alloc(MiB, "cpu"))
        libc = ctypes.PyDLL(None)
        return libc.fork() or libc.pause()

    worker = box.worker(fresh=True)
    child = worker(fork_behind_pythons_back)
    try:
        worker.kill()
        box.wait_for_used(0)
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.alone
def test_no_ending_leaves_files_and_the_directory_serves_again(box, number):
    shared_before = set(os.listdir("/dev/shm"))
    daemon = box.serve(gpu_capacity=0)
    signalled, abrupt = box.worker(fresh=True), box.worker(fresh=True)
    for worker in signalled, abrupt:
        worker(lambda: hold("block", ml.alloc(MiB, "cpu_shared")))
    signalled(lambda: ml.put("swapped", pattern(MiB)).swap_out())
    signalled.kill(number)
    with pytest.raises(WorkerDied):
        abrupt(os._exit, 1)
    box.wait_for_used(0)

    assert daemon.stop(number) == (0 if number == signal.SIGTERM else -number)
    daemon.start()
    reader = box.worker(fresh=True)
    assert reader(lambda: has_pattern(ml.get("swapped")))
    reader(ml.delete, "swapped")
    reader.kill()  # A closed client says goodbye later, and until then the catalogue is needed.
    wait_until(lambda: not daemon.stats()["leases"] and not daemon.used("cpu0"))
    assert daemon.stop() == 0
    assert sorted(os.listdir(daemon.address)) == ["leases", "lock", "stopping"]  # All are locks.
    assert [name.partition("-")[0] for name in os.listdir(daemon.swap_dir)] == ["history"]
    assert set(os.listdir("/dev/shm")) <= shared_before


def test_sixteen_workers_go_on_while_some_are_killed_or_stopped(box):
    def churn(address, progress, rank):
        ml.connect(address)
        while True:
            ml.alloc(random.randrange(1, 2 * MiB), "cpu_shared").free(direct=True)
            progress[rank] += 1

    def launch(address):
        import multiprocessing

        context = multiprocessing.get_context("fork")
        progress = context.RawArray("q", 16)
        workers = [context.Process(target=churn, args=(address, progress, r)) for r in range(16)]
        alive, chance = list(range(16)), random.Random(0)
        for worker in workers:
            worker.start()
        try:
            for number in [0, signal.SIGKILL, signal.SIGSTOP] * 4:
                if number:
                    os.kill(workers[alive.pop(chance.randrange(len(alive)))].pid, number)
                seen = list(progress)
                wait_until(lambda seen=seen: all(progress[r] > seen[r] + 2 for r in alive))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
        return len(alive)

    assert box.bare_worker()(launch, box.daemon.address) == 8
    box.wait_for_used(0)


@pytest.mark.gpu_first
def test_a_worker_outlives_its_daemon_and_finds_the_next(box, device, transport):
    daemon = box.serve()
    worker = box.worker(env={"MEMLEASE_TIMEOUT": "1"})
    worker(lambda: hold("own", fill(ml.empty(MiB, "uint8", device), seed=1)))
    worker(lambda: hold("buffer", ml.put("shared", pattern(MiB), device=device)))
    worker(lambda: held("buffer").view() is None or ml.alloc(4 * MiB, device).free())
    daemon.stop(signal.SIGKILL)

    assert worker(lambda: has_pattern(held("own"), 1) and has_pattern(held("buffer").view()))
    assert worker(lambda: has_pattern(fill(ml.empty(4 * MiB, "uint8", device))))
    for _ in "as it hears", "once it knows":
        with pytest.raises(ml.DaemonUnavailableError):
            worker(ml.alloc, 50 * MiB, device)

    daemon.start()
    assert worker(lambda: ml.alloc(50 * MiB, device).size) == 50 * MiB
    assert worker(lambda: has_pattern(held("own"), 1))


def test_a_call_to_a_stopped_daemon_gives_up_and_its_grant_is_undone(box, transport):
    daemon = box.serve(gpu_capacity=0)
    worker = box.worker(env={"MEMLEASE_TIMEOUT": "1"})
    worker(lambda: hold("block", ml.alloc(MiB, "cpu")))
    daemon.pause()
    with pytest.raises(ml.DaemonUnavailableError):
        worker(ml.alloc, 50 * MiB, "cpu")
    daemon.resume()
    wait_until(lambda: worker(lambda: ml.alloc(4 * MiB, "cpu").free(direct=True) is None))
    box.wait_for_used(MiB)


def test_an_address_with_no_daemon_waits_and_starts_none(box, monkeypatch):
    monkeypatch.setenv("MEMLEASE_TIMEOUT", "0.5")
    start = time.monotonic()
    with pytest.raises(ml.DaemonUnavailableError, match="memlease serve"):
        ml.Client(box.folder)
    assert time.monotonic() - start >= 0.5
    assert not os.listdir(box.folder)
