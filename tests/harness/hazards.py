"""Hard use of a framework's hook. `make` gives one of its arrays of so many bytes."""

import atexit
import contextlib
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import memlease as ml
from harness import MiB


def churn(make, address, threads=4, steps=400):
    """Threads allocate, and the collector frees half of it. No two live arrays may overlap."""
    live, lock = {}, threading.Lock()

    def work(seed):
        generator, kept = random.Random(seed), []
        for _ in range(steps):
            size = int(2 ** generator.uniform(0, 22))
            kept.append(make(size))
            start = address(kept[-1])
            with lock:
                assert start and all(start + size <= s or e <= start for s, e in live.items())
                live[start] = start + size
            if len(kept) > 4:
                garbage = [kept.pop(generator.randrange(len(kept)))]
                with lock:
                    del live[address(garbage[0])]
                if generator.random() < 0.5:
                    garbage.append(garbage)
                del garbage
        return kept

    thresholds = gc.get_threshold()
    gc.set_threshold(5, 1, 1)
    gc.freeze()  # Or each collection would go through all of the framework.
    gc.collect()  # Python puts off full collections by the number of objects that the last one saw.
    try:
        with ThreadPoolExecutor(threads) as pool:
            return sum(map(len, list(pool.map(work, range(threads)))))
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)


def press(neighbour, device, until):
    """For the test's own process: has the daemon ask for memory until a worker's call is done.

    The worker must hold something throughout, or the neighbour would get the whole device.
    """
    capacity = neighbour(lambda: ml.device.get_mem_status_bytes(device)[0])
    while not until.done:
        assert neighbour(lambda: ml.alloc(capacity, device, failsafe=True) is None)


@contextlib.contextmanager
def in_background(step):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            step()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def until_exit(make, threads=True):
    """Leaves arrays, threads on the warm and the slow path, and an exit handler that allocates."""

    def repeat(started, step):
        while True:
            step()
            started.set()

    def slow():
        make(4 * MiB)
        ml.release_all()

    for step in [lambda: make(1000), slow] if threads else []:
        started = threading.Event()
        threading.Thread(target=repeat, args=(started, step), daemon=True).start()
        started.wait()
    until_exit.left_over = make(MiB)
    atexit.register(make, 16 * MiB)
