"""What each kind of work costs at ten times the size."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import memlease as ml
import rig
from allocation import Heap
from figures import Findings, KiB, MiB, ratio, size_text
from remote import Remote
from restart import recovery

# Sets a size up, and yields what times it once.
Case = Iterator[Callable[[], float]]


def run(quick: bool) -> Findings:
    count = "{:,}".format
    cases = [
        ("allocate and free a block of {}", _block, MiB, size_text),
        ("allocate and free among {} live blocks", _among_blocks, 10_000, count),
        ("put, get and delete {}", _share, 25 * MiB, size_text),
        ("get among {} names", _among_names, 1000, count),
        ("swap {} to disk and back", _swap, 100 * MiB, size_text),
        ("restart with {} buffers", recovery, 1000, count),
        ("a barrier of {} ranks", _barrier, 3, count),
        ("recompute a chain of {} arrays, in a quarter of its size", _chain, 200, count),
    ]
    figures = []
    for what, case, size, text in cases:
        size = max(size // 20, 1) if quick else size
        with case(10 * size) as large, case(size) as small:
            times = rig.interleave({"large": large, "small": small}, 1 if quick else 5)
        what = f"{what.format(text(10 * size))} / {text(size)}"
        figures.append(ratio(what, times["large"], times["small"]))
    return Findings("ten times the size", figures)


@contextlib.contextmanager
def _client() -> Iterator[ml.Client]:
    with rig.daemon() as daemon, ml.Client(daemon.address) as client:
        yield client


@contextlib.contextmanager
def _block(size: int) -> Case:
    with rig.daemon() as daemon, Remote(Heap, daemon.address, 0) as heap:
        yield partial(heap.per_pair, size, 200_000)


@contextlib.contextmanager
def _among_blocks(live: int) -> Case:
    with rig.daemon() as daemon, Remote(Heap, daemon.address, live) as heap:
        yield partial(heap.per_pair, None, 200_000)


@contextlib.contextmanager
def _share(size: int) -> Case:
    with _client() as client:
        cycle = "client.put('x', array); client.get('x'); client.delete('x')"
        yield rig.repeated(cycle, 10, client=client, array=np.ones(size, np.uint8))


@contextlib.contextmanager
def _among_names(count: int) -> Case:
    with _client() as client:
        for number in range(count):
            client.put(str(number), b"1")
        yield rig.repeated("client.get('0')", 200, client=client)


@contextlib.contextmanager
def _swap(size: int) -> Case:
    with _client() as client:
        buffer = client.put("x", np.ones(size, np.uint8))
        yield lambda: rig.seconds(buffer.swap_out) + rig.seconds(buffer.swap_in)


@contextlib.contextmanager
def _barrier(size: int) -> Case:
    with rig.scratch() as folder, rig.forked(size, _meet, size, folder) as ranks:

        def once() -> float:
            for rank in ranks:
                rank.send(True)
            return max(rank.recv() for rank in ranks)

        yield once
        for rank in ranks:
            rank.send(False)


def _meet(rank: int, orders: Connection, size: int, folder: Path) -> None:
    os.environ["MEMLEASE_ADDRESS"] = str(folder)
    with ml.Group("tenfold", size, rank) as group:
        timed = rig.repeated("barrier()", 500, barrier=group.barrier)
        while orders.recv():
            group.barrier()
            orders.send(timed())


@contextlib.contextmanager
def _chain(length: int) -> Case:
    def there_and_back() -> None:
        with ml.dtr.budget(length * 16 * KiB, swap=False):
            chain = [ml.dtr.array(np.ones, 8 * KiB)]
            for _ in range(length):
                chain.append(ml.dtr.array(np.negative, chain[-1]))
            while chain:
                chain.pop().get()

    yield partial(rig.seconds, there_and_back)
