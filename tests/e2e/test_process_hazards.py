"""Threads, the collector, signals, fork and the interpreter's exit."""

import gc
import math
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, in_child, pattern
from memlease_common.drivers.pages import can_pin_private_pages


def test_threads_grow_trim_and_free_one_heap(box, device, transport):
    def churn(seed):
        chance, live = random.Random(seed), []
        for step in range(150):
            live.append(
                (fill(ml.empty(chance.randrange(1, MiB // 2), "uint8", device), step), step)
            )
            if len(live) > 5:
                assert has_pattern(*live.pop(chance.randrange(len(live))))
            if step % 40 == seed:
                ml.release_all()
        return all(has_pattern(*each) for each in live)

    def run():
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(8) as threads:
            return list(threads.map(churn, range(8)))

    worker = box.worker(fresh=True)
    assert worker(run) == [True] * 8
    worker(ml.release_all)
    assert box.used() == 0


def test_threads_that_connect_at_once_share_one_lease(box):
    def run():
        gate = threading.Barrier(8)
        with ThreadPoolExecutor(8) as threads:
            hold("all", list(threads.map(lambda _: (gate.wait(), ml.alloc(1, "cpu")), range(8))))

    box.bare_worker(box.env())(run)
    wait_until(lambda: [lease["liveBytes"] for lease in box.daemon.stats()["leases"]] == [8])


def test_the_collector_may_free_and_allocate_in_the_middle_of_any_call(box, transport):
    class Knot:
        def __init__(self):
            self.me, self.block, self.view = self, ml.alloc(5000, "cpu_shared"), ml.get("shared")

        def __del__(self):
            ml.alloc(MiB, "cpu").free(direct=True)

    def run():
        ml.put("shared", pattern(100))
        gc.set_threshold(5, 1, 1)
        for _ in range(150):
            Knot()
        ml.delete("shared")

    worker = box.worker(fresh=True)
    worker(run)
    # Another thread may be in the middle of a collection.
    wait_until(lambda: worker(lambda: drop() or ml.release_all()) or box.used() == 0)


def test_a_finaliser_may_call_at_every_step_of_a_call(box, transport):
    """Also where a library holds a lock. Each knot leaves another for the next collection."""

    class Knot:
        def __init__(self, untied):
            self.me, self.untied = self, untied

        def __del__(self):
            if gc.get_threshold()[0] == 1:
                self.untied.append(ml.alloc(MiB, "cpu").free(direct=True))
                Knot(self.untied)

    def run():
        untied = []
        ml.stats()
        gc.collect()
        gc.freeze()  # So that every collection can be a whole one, and still quick.
        gc.set_threshold(1, 0, 0)
        Knot(untied)
        ml.stats()  # On this thread.
        ml.alloc(MiB, "cpu_shared").free(direct=True)  # On another.
        gc.set_threshold(0)
        return len(untied)

    worker = box.worker(fresh=True)
    assert worker(run) > 20
    wait_until(lambda: worker(ml.release_all) or box.used() == 0)


def test_a_signal_handler_may_call_in_the_middle_of_any_call(box, transport):
    def run():
        handled = []

        def handler(*_):
            handled.append(ml.alloc(MiB, "cpu_shared").free(direct=True))
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))

        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(handled) < 100:
            assert has_pattern(fill(ml.empty(100_000, "uint8", "cpu_shared")))
            ml.release_all()
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        ml.release_all()

    box.worker(fresh=True)(run)
    assert box.used() == 0


def test_finalisers_run_on_the_programs_own_thread_and_are_not_put_off(box, device, transport):
    def run():
        lock, threads, made = threading.RLock(), [], 0

        class Knot:
            def __init__(self):
                self.me = self

            def __del__(self):
                with lock:
                    threads.append(threading.get_ident())

        gc.set_threshold(50, 2, 2)
        ml.numpy.install()
        region, most = ml.region("r", device), 0
        with region:
            hold("moved", ml.alloc(20 * MiB, device))
        for step in range(300):
            made += len([Knot() for _ in range(step % 5)])
            with lock:
                np.empty(MiB, "u1")
                ml.release_all()
                ml.put("x", b"1", persistent=False, replace=True).view()
                ml.open("x").swap_out()  # The daemon asks for the view.
                if step % 30 == 0:
                    region.sleep()
                    region.wake()
                    with pytest.raises(ml.OutOfMemoryError):  # CuPy's programs get a collection.
                        ml.empty(120 * MiB, "u1", device)
            most = max(most, made - len(threads))
        return set(threads) == {threading.get_ident()}, most

    own_thread, most_waiting = box.worker(fresh=True)(run)
    assert own_thread
    assert most_waiting < 100  # Of 600.


def test_ctrl_c_interrupts_a_wait_and_leaks_nothing(box, transport):
    hog, worker = box.worker(), box.worker(fresh=True)
    hog(lambda: hold("all", ml.alloc(100 * MiB, "cpu")))
    for wait in (
        lambda: ml.alloc(50 * MiB, "cpu", timeout=math.inf),
        lambda: ml.get("x", timeout=99),
    ):
        before, begun = box.daemon.stats()["requestCount"], box.folder / "begun"
        begun.unlink(missing_ok=True)
        worker.start(lambda begun, wait: begun.touch() or wait(), begun, wait)
        wait_until(begun.exists)  # Undoing the last call counts as a request too.
        wait_until(lambda before=before: box.daemon.stats()["requestCount"] > before)
        worker.process.send_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            worker.result()
    hog(drop)
    assert box.worker()(lambda: ml.alloc(128 * MiB, "cpu").size) == 128 * MiB


def test_a_forked_child_leaves_its_parents_memory_and_lease_alone(box, transport):
    kinds = ["cpu", "cpu_pinned", "cpu_shared", "gpu0"]

    def collect_everything():
        held("cpu")[:] = 0
        if can_pin_private_pages():
            held("cpu_pinned")[:] = 0
        held("cpu_shared")[:] = pattern(MiB, seed=1)
        drop()
        ml.release_all()
        own = ml.alloc(MiB, "cpu")
        return os.getpid() in [lease["pid"] for lease in ml.stats()["leases"]] and own.size

    worker = box.worker(fresh=True)
    for kind in kinds:
        worker(lambda kind=kind: hold(kind, fill(ml.empty(MiB, "uint8", kind))))
    before = box.daemon.lease_of(worker.pid)

    assert worker(in_child, collect_everything) == 0
    assert box.daemon.lease_of(worker.pid) == before
    assert (
        worker(lambda: [has_pattern(held(k), seed=int(k == "cpu_shared")) for k in kinds])
        == [True] * 4
    )


def test_a_forked_child_is_told_why_it_has_no_gpu(box):
    def try_the_gpu():
        with pytest.raises(ml.NotFoundError, match="spawn"):
            ml.alloc(1, "gpu0")
        return True

    worker = box.worker(fresh=True)
    worker(lambda: ml.alloc(1, "gpu0").free())
    assert worker(in_child, try_the_gpu) == 0


def test_a_shared_segment_that_a_child_may_map_is_not_reused(box):
    daemon = box.serve(gpu_capacity=0)
    worker = box.worker(fresh=True)
    worker(lambda: hold("block", ml.alloc(4 * MiB, "cpu_shared")))
    assert worker(in_child, lambda: True) == 0
    worker(drop)
    worker(ml.release_all)
    assert daemon.used("cpu") == 0
    wait_until(lambda: daemon.pool_stats("cpu")["cachedBytes"] == 0)

    worker(lambda: ml.alloc(4 * MiB, "cpu_shared").free() or ml.release_all())
    assert daemon.pool_stats("cpu")["cachedBytes"] == 4 * MiB  # This one, no child has seen.


def test_workers_forked_while_a_thread_is_in_a_call_get_leases_of_their_own(box, transport):
    def allocate():
        array = fill(ml.empty(MiB, "uint8", "cpu"))
        return has_pattern(array) and os.getpid() in [each["pid"] for each in ml.stats()["leases"]]

    def run():
        stop = threading.Event()

        def call_without_pause():
            while not stop.is_set():
                ml.stats()

        with ThreadPoolExecutor(2) as threads:
            calling = threads.submit(call_without_pause)
            waiting = threads.submit(ml.get, "later", timeout=60)
            statuses = [in_child(allocate) for _ in range(8)]
            stop.set()
            ml.put("later", b"yes", persistent=False)
            return statuses, calling.result(), bytes(waiting.result())

    assert box.worker(fresh=True)(run) == ([0] * 8, None, b"yes")


@pytest.mark.pytorch
def test_a_parent_can_fork_a_data_loader(box, transport):
    def run():
        import torch

        data = ml.empty((64, 8), "float32", "cpu")
        data[:] = np.arange(64)[:, None]

        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return len(data)

            def __getitem__(self, index):
                row = ml.zeros(8, "float32", "cpu")
                row += data[index]
                return row

        loader = torch.utils.data.DataLoader(
            Rows(), 8, num_workers=2, multiprocessing_context="fork"
        )
        return [sum(batch.sum().item() for batch in loader) for _ in range(3)]

    assert box.worker(fresh=True)(run) == [8 * sum(range(64))] * 3


def test_the_interpreter_exits_quietly_with_everything_alive(box, device, transport, capfd):
    def leave_a_mess():
        import atexit

        def churn():
            while True:
                ml.alloc(4 * MiB, device).free(direct=True)

        array = fill(ml.empty(MiB, "uint8", device))
        ml.put("shared", array, persistent=False)
        sys.modules["builtins"].mess = [array, ml.get("shared"), ml.alloc(1, "cpu_pinned")]
        atexit.register(lambda: print(has_pattern(array), ml.alloc(8 * MiB, device).size))
        threading.Thread(target=churn, daemon=True).start()

    worker = box.worker(fresh=True)
    worker(leave_a_mess)
    assert worker.exit() == 0
    assert capfd.readouterr() == (f"True {8 * MiB}\n", "")


def test_importing_loads_nothing_heavy_and_the_host_needs_nothing_heavy(box):
    def loaded():
        import subprocess

        script = (
            "import sys, memlease as ml; ml.alloc(1, 'cpu'); "
            "print({'cuda', 'cupy', 'grpc', 'memlease_server', 'torch'} & set(sys.modules), "
            "'libcuda' in open('/proc/self/maps').read())"
        )
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    assert box.bare_worker(box.env())(loaded) == "set() False\n"
