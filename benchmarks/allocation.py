"""Allocating and freeing on a warm heap, against NumPy."""

import random
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import memlease as ml
import rig
from figures import Figure, Findings, KiB, MiB, ratio, size_text
from remote import Remote

SIZES = [256, 4 * KiB, 64 * KiB, MiB]
THREADS = 8
_BYTE = np.dtype("u1")  # Ready made, which is NumPy's fastest form.
_SLOTS = 64  # The blocks that are alive at once among mixed sizes.


def run(quick: bool) -> Findings:
    pairs, rounds, live = (2_000, 1, 2_000) if quick else (200_000, 15, 100_000)
    with rig.daemon() as daemon, ml.connect(daemon.address):
        ml.alloc(64 * MiB, "cpu")  # Dropped at once, it leaves a warm heap.
        before = ml.stats()["requestCount"]
        figures = [*_against_numpy(pairs, rounds), _threads(pairs, rounds)]
        messages = ml.stats()["requestCount"] - before
        figures.append(Figure("messages to the daemon in all that", messages, "", ("at most", 0)))
        figures += _crowded(daemon.address, live, pairs, rounds)
        figures.append(_touched(64 * MiB, rounds))
    return Findings("allocate and free on a warm heap", figures)


def _against_numpy(pairs: int, rounds: int) -> list[Figure]:
    figures = []
    for size in [*SIZES, None]:
        ours, theirs = _pair(ml.alloc, "cpu", size, pairs), _pair(np.empty, _BYTE, size, pairs)
        times = rig.interleave({"ours": ours, "theirs": theirs}, rounds)
        what = f"{_label(size)}: ml.alloc / np.empty"
        figures.append(ratio(what, times["ours"], times["theirs"], ("at most", 1)))
    return figures


def _threads(pairs: int, rounds: int) -> Figure:
    def per_pair(count: int) -> float:
        work = [_pair(ml.alloc, "cpu", 4 * KiB, pairs) for _ in range(count)]
        threads = [threading.Thread(target=each) for each in work]
        start = time.perf_counter()
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return (time.perf_counter() - start) / (count * pairs)

    times = rig.interleave({count: partial(per_pair, count) for count in (THREADS, 1)}, rounds)
    return ratio(f"4 KiB: {THREADS} threads / one", times[THREADS], times[1], ("at most", 2))


def _crowded(address: Path, live: int, pairs: int, rounds: int) -> list[Figure]:
    figures = []
    with Remote(Heap, address, live) as crowded, Remote(Heap, address, 0) as empty:
        for size in [256, MiB, None]:
            variants = {heap: partial(heap.per_pair, size, pairs) for heap in (crowded, empty)}
            times = rig.interleave(variants, rounds)
            what = f"{_label(size)}: among {live:,} live blocks and as many holes / none"
            figures.append(ratio(what, times[crowded], times[empty], ("at most", 2)))
    return figures


class Heap:
    """A process's heap, in which live blocks and holes of many sizes alternate."""

    def __init__(self, address: Path, live: int) -> None:
        ml.connect(address)
        blocks = [ml.alloc(size, "cpu") for size in _sizes(2 * live, 64, 16 * KiB)]
        self._live = sorted(blocks, key=lambda block: block.ptr)[::2]

    def per_pair(self, size: int | None, pairs: int) -> float:
        return _pair(ml.alloc, "cpu", size, pairs)()


def _touched(size: int, rounds: int) -> Figure:
    names = {"np": np, "ml": ml, "size": size, "byte": _BYTE, "page": rig.PAGE}
    variants = {
        "ours": rig.repeated("ml.empty(size, byte, 'cpu')[::page] = 1", 10, **names),
        "theirs": rig.repeated("np.empty(size, byte)[::page] = 1", 10, **names),
    }
    times = rig.interleave(variants, rounds)
    what = f"{size_text(size)}, each page written: np.empty / ml.empty"
    return ratio(what, times["theirs"], times["ours"], ("at least", 10))


def _pair(
    allocate: Callable[..., object], kind: object, size: int | None, pairs: int
) -> Callable[[], float]:
    """A variant: the seconds to allocate and free. With no size, sizes and lifetimes are mixed."""
    if size is not None:
        return rig.repeated("allocate(size, kind)", pairs, allocate=allocate, size=size, kind=kind)

    sizes = _sizes(pairs // 4, SIZES[0], SIZES[-1])
    steps = list(zip(random.Random(1).choices(range(_SLOTS), k=len(sizes)), sizes, strict=True))

    def churn() -> None:
        alive: list[object] = [None] * _SLOTS
        for slot, size in steps:
            alive[slot] = allocate(size, kind)

    return lambda: rig.seconds(churn) / len(steps)


def _sizes(count: int, least: int, most: int) -> list[int]:
    """As many in each doubling."""
    generator = random.Random(0)
    return [int(least * (most / least) ** generator.random()) for _ in range(count)]


def _label(size: int | None) -> str:
    return size_text(size) if size else "mixed sizes"
