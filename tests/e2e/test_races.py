"""Holds under threads, interrupts and forks. Each array is checked after its segment was reused."""

import contextlib
import copy
import gc
import multiprocessing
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
from harness.inside import drop, fill, has_pattern, held, hold, in_child, on_host, pattern

SIZE = 64 << 10


def overwrite_its_segment(device="cpu"):
    ml.delete("x")
    ml.put("other", np.full(SIZE, 2, "u1"), device=device)
    ml.delete("other")


def test_a_view_that_one_thread_drops_as_another_gets_it_is_still_held(box):
    def run():
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(2) as threads:
            for _ in range(300):
                ml.put("x", np.full(SIZE, 1, "u1"))
                dropper = threads.submit(lambda: [ml.get("x").size for _ in range(3)])
                kept = threads.submit(lambda: [ml.get("x").size for _ in range(2)] and ml.get("x"))
                dropper.result(), kept.result()
                overwrite_its_segment()
                assert (kept.result() == 1).all()

    box.worker(fresh=True)(run)


def test_a_writer_that_waits_for_a_put_of_its_own_process_has_its_own_hold(box, device):
    def run():
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(1) as threads:
            for _ in range(150):
                waiting = threads.submit(ml.get, "x", timeout=30, writable=True)
                ml.put("x", np.full(SIZE, 1, "u1"), device=device)
                array = waiting.result()
                overwrite_its_segment(device)
                assert (on_host(array) == 1).all()

    box.worker(fresh=True)(run)


def test_a_put_that_fails_half_way_leaves_no_mapping_behind(box):
    def run():
        def interrupt(*_):
            raise KeyboardInterrupt

        ml._internal.buffers.packing.Part.copy_to = interrupt
        with pytest.raises(KeyboardInterrupt):
            ml.put("x", pattern(8 * MiB))

    def mapped():
        with open("/proc/self/maps") as maps:
            return "memfd:memlease (" in maps.read()

    box.serve({"MEMLEASE_CACHE_SECONDS": "0"}, gpu_capacity=0)
    worker = box.worker(fresh=True)
    worker(run)
    box.wait_for_used(0)
    wait_until(lambda: not worker(mapped))


@pytest.mark.parametrize("device", ["cpu", "cpu_shared", "gpu0"])
def test_interrupts_at_any_moment_strand_no_heap_memory(box, device):
    def run():
        armed, chance = [], random.Random(0)

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        ml.alloc(1, device)
        for _ in range(300):
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    armed.append(signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-3)))
                    ml.alloc(4 * MiB, device)
                    ml.release_all()
                finally:
                    armed.clear()
            armed.clear()
        ml.release_all()

    box.worker(fresh=True)(run)
    box.wait_for_used(0)


def test_forking_while_another_thread_gets_disturbs_no_descriptor(box, capfd):
    def run():
        sys.setswitchinterval(1e-5)
        names, stop = [str(number) for number in range(50)], threading.Event()
        kept = [ml.put(name, b"x", persistent=False) and ml.get(name) for name in names][::2]

        def get_without_pause():
            while not stop.is_set():
                [ml.get(name) for name in names[1::2]]

        with ThreadPoolExecutor(1) as threads:
            getting = threads.submit(get_without_pause)
            for _ in range(30):
                os.waitpid(os.fork() or os._exit(0), 0)
            stop.set()
        return getting.result(), len(kept)

    assert box.worker(fresh=True)(run) == (None, 25)
    assert capfd.readouterr().err == ""


def test_a_shared_array_that_a_child_inherits_is_not_reused_while_it_has_it(box):
    def run():
        fork = multiprocessing.get_context("fork")
        go, array = fork.Event(), fill(ml.empty(MiB, "uint8", "cpu_shared"))
        child = fork.Process(
            target=lambda a: sys.exit(not (go.wait() and has_pattern(a))), args=[array]
        )
        child.start()
        del array
        fill(ml.empty(MiB, "uint8", "cpu_shared"), seed=1)
        go.set()
        child.join()
        return child.exitcode

    worker = box.worker(fresh=True)
    assert worker(run) == 0
    wait_until(lambda: box.daemon.lease_of(worker.pid)["liveBytes"] == 0)


def test_a_child_holds_only_the_views_that_it_still_has(box):
    def start():
        for name in "dropped", "kept":
            hold(name, ml.put(name, pattern(SIZE), persistent=False) and ml.get(name))
        if not (pid := os.fork()):
            drop("dropped")
            signal.pause()
        drop()
        return pid

    def swaps(name):
        with contextlib.suppress(ml.InUseError):
            return ml.open(name).swap_out() is None
        return False

    worker = box.worker(fresh=True)
    child = worker(start)
    try:
        wait_until(lambda: worker(swaps, "dropped"))
        assert not worker(swaps, "kept")
    finally:
        os.kill(child, signal.SIGKILL)
    wait_until(lambda: worker(swaps, "kept"))


def test_a_draft_that_a_child_inherits_is_discarded_by_neither(box):
    def finish():
        with held("draft") as draft:
            draft.view()[:] = 7
        return True

    def run():
        hold("draft", ml.create("x", 10, "cpu"))
        assert in_child(finish) == in_child(lambda: held("draft").publish() is None) == 0
        held("draft").close()
        return bytes(ml.get("x"))

    assert box.worker(fresh=True)(run) == b"\7" * 10


def test_publishing_during_a_graph_capture_is_refused(box):
    def run():
        import cupy

        draft = ml.create("x", 10, "gpu0")
        cupy.cuda.Stream(non_blocking=False).__enter__().begin_capture()
        draft.publish()

    with pytest.raises(ml.InUseError, match="captured"):
        box.worker(fresh=True)(run)


def test_a_block_is_never_silently_copied_or_wrapped(box):
    block = box.client().alloc(10, "cpu_shared")
    for duplicate in copy.copy, copy.deepcopy:
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(block)
    block.free()
    with pytest.raises(ValueError, match="freed"):
        np.asarray(block)


def test_memory_goes_when_it_is_dropped_with_no_help_from_the_collector(box, device, transport):
    def run():
        gc.disable()
        ml.put("x", pattern(80 * MiB), device=device, persistent=False)
        ml.empty(80 * MiB, "uint8", device)  # It is refused once, and then the buffer moves.
        assert ml.alloc(1 << 40, device, failsafe=True) is None
        ml.get("x")
        ml.open("x").swap_out()

    worker = box.worker(fresh=True)
    worker(run)
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == 0
