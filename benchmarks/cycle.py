"""The share cycle: create, fill and publish; get, touch and release in another process; delete."""

import contextlib
import importlib.metadata
import multiprocessing
import sys
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import environments
import rig
import stores
from figures import Figure, Findings, KiB, MiB, duration, ratio, size_text
from remote import Remote

OURS = {"memlease put": stores.Put, "memlease create, view, publish": stores.Create}
FLOOR = "memory that both already map"
LMDB, POSIX = "LMDB", "multiprocessing.shared_memory"
# How long a round of each size lasts. That includes what a store does only now and then.
_SECONDS = {4 * KiB: 1.0, MiB: 0.3, stores.LARGEST: 0.3}
_QUICK_SECONDS = {4 * KiB: 0.02, MiB: 0.02}
_TARGETS = {
    4 * KiB: {LMDB: ("at most", 1.5), POSIX: ("under", 0.5)},
    MiB: {LMDB: ("at most", 1.25)},
    stores.LARGEST: {FLOOR: ("at most", 1.05)},
}
_QUIET = {"PYTHONWARNINGS": "ignore:Plasma is deprecated"}


def run(quick: bool) -> Findings:
    variants = {label: (store, sys.executable) for label, store in OURS.items()}
    variants |= _peers(quick) | {FLOOR: (stores.AlreadyMapped, sys.executable)}
    absent = [label for label, (_, python) in variants.items() if not python]
    figures = []
    with contextlib.ExitStack() as stack:
        producers = {
            label: stack.enter_context(Remote(producer, store, python=python, env=_QUIET))
            for label, (store, python) in variants.items()
            if python
        }
        for size, span in (_QUICK_SECONDS if quick else _SECONDS).items():
            rounds = {key: partial(each.per_cycle, size, span) for key, each in producers.items()}
            figures += _figures(size, rig.interleave(rounds, 1 if quick else 9))
        versions = dict(pair for each in producers.values() for pair in each.versions())
    note = f"Left out, for want of Python 3.11: {', '.join(absent)}." if absent else ""
    return Findings("share an array with another process", figures, note, versions)


def _peers(quick: bool) -> dict[str, tuple[type[stores.Store], str | None]]:
    """Each one's store, and the interpreter that has it."""
    peers = {POSIX: (stores.PosixSharedMemory, sys.executable), LMDB: (stores.Lmdb, sys.executable)}
    if quick:
        return peers
    return peers | {
        "torch.multiprocessing, descriptors": (stores.TorchDescriptors, sys.executable),
        "torch.multiprocessing, files": (stores.TorchFiles, sys.executable),
        "iceoryx2": (stores.Iceoryx, environments.iceoryx()),
        "Plasma": (stores.Plasma, environments.plasma()),
        "vineyard": (stores.Vineyard, environments.vineyard()),
    }


def _figures(size: int, times: dict[str, float]) -> Iterator[Figure]:
    title, put = size_text(size), next(iter(OURS))
    for label, target in _TARGETS[size].items():
        yield ratio(f"{title}: {put} / {label}", times[put], times[label], target)
    best = min(times.keys() - {*OURS, FLOOR}, key=times.__getitem__)
    for ours in OURS:
        yield ratio(f"{title}: {ours} / best peer ({best})", times[ours], times[best])
    for label in sorted(times, key=times.__getitem__):
        yield duration(f"{title}: {label}", times[label])


class Producer:
    def __init__(self, store: stores.Store, consumer: Connection) -> None:
        self._store, self._consumer = store, consumer
        self._source = np.ones(0, np.uint8)

    def per_cycle(self, size: int, span: float) -> float:
        if len(self._source) != size:
            self._source = _source(size)
        self._cycle(0)  # The other variants have had the caches since the last round.
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < span or count < 3:
            count += 1
            self._cycle(count % 256)
        return elapsed / count

    def versions(self) -> list[tuple[str, str]]:
        package = self._store.package
        return [(package, importlib.metadata.version(package))] if package else []

    def _cycle(self, mark: int) -> None:
        self._source[0] = mark  # So that the bytes of an earlier cycle would not pass.
        handle = self._store.publish(self._source)
        self._consumer.send(handle)
        if self._consumer.recv() != mark + (len(self._source) - 1) // rig.PAGE:
            raise AssertionError("the consumer read other bytes than were published")
        self._store.delete(handle)


def _source(size: int) -> np.ndarray:
    """Ones, from the middle of a page.

    Some processors copy several times slower when the target's offset in its page is just above
    the source's. With NumPy's own alignment, that would hit only Plasma and vineyard.
    """
    padded = np.ones(size + rig.PAGE, np.uint8)
    return padded[(rig.PAGE // 2 - padded.ctypes.data) % rig.PAGE :][:size]


@contextlib.contextmanager
def producer(store: type[stores.Store]) -> Iterator[Producer]:
    """With its server, if it has one, and its consumer."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with store.serve() as address:
        consumer = context.Process(target=_consume, args=(store, address, theirs))
        with theirs:
            consumer.start()
        try:
            ours.recv()
            yield Producer(store(address), ours)
        finally:
            ours.close()
            consumer.join()


def _consume(kind: type[stores.Store], address: Any, producer: Connection) -> None:
    store = kind(address)
    producer.send("ready")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            producer.send(store.read(producer.recv()))
