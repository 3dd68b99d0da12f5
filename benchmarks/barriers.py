"""Barriers beside PyTorch's and the standard library's, and how soon a death is known."""

import ctypes
import functools
import mmap
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

import memlease as ml
from figures import Figure, Findings, GiB, MiB, duration, ratio, size_text
from rig import bare, forked, interleave, scratch, seconds

HOST = "127.0.0.1"


def run(quick: bool) -> Findings:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    port, figures = ml.create_mm_server(HOST, 0), []
    sizes = [2] if quick else [2, 4, 8, 32]
    with scratch() as folder:
        os.environ["MEMLEASE_ADDRESS"] = str(folder)
        for size in sizes:
            figures += _speed(size, port, rounds=1 if quick else 9)
        for size, resident in [*((size, 0) for size in sizes), (4, 64 * MiB if quick else 4 * GiB)]:
            worst = max(_death(size, resident) for _ in range(1 if quick else 5))
            what = f"{size} processes: from a kill to the last waiter's error, at worst"
            what += f", with {size_text(resident)} resident" * bool(resident)
            figures.append(Figure(what, worst * 1e3, "ms", ("under", 100)))
    return Findings("barriers on one node", figures, "Each is a run of barriers, timed on rank 0.")


def _speed(size: int, port: int, rounds: int) -> list[Figure]:
    shared = multiprocessing.get_context("fork").Barrier(size)
    futex = functools.partial(bare().meet, (ctypes.c_char * 8).from_buffer(mmap.mmap(-1, 8)), size)
    with forked(size, _time_all, size, port, shared, futex, rounds) as ranks:
        took, *_ = (rank.recv() for rank in ranks)
    group, store, standard = took["Group"], took["TCPStore"], took["multiprocessing"]
    title = f"{size} processes:"
    return [
        duration(f"{title} a TCPStore barrier", store),
        duration(f"{title} multiprocessing.Barrier", standard),
        ratio(f"{title} the better / Group.barrier", min(store, standard), group, ("at least", 4)),
        ratio(f"{title} Group.barrier / a bare futex in C", group, took["futex"], ("at most", 1.5)),
        ratio(f"{title} group_barrier / Gloo", took["gRPC"], took["Gloo"], ("at most", 1)),
    ]


def _time_all(
    rank: int, report: Any, size: int, port: int, shared: Any, futex: Any, rounds: int
) -> None:
    with ml.Group("speed", size, rank) as group:
        store = _connect_store(group)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        variants = {
            "Group": (group.barrier, 16_000),
            "TCPStore": (_store_barrier(store, size), 2000),
            "multiprocessing": (shared.wait, 2000),
            "gRPC": (functools.partial(ml.group_barrier, HOST, port, size, rank), 400),
            "Gloo": (dist.barrier, 400),
        }
        timed = {
            name: functools.partial(_per_barrier, barrier, arrivals // size)
            for name, (barrier, arrivals) in variants.items()
        }
        timed["futex"] = functools.partial(_per_futex_barrier, futex, 16_000 // size)
        took = interleave(timed, rounds)
        group.barrier()
    report.send(took)


def _connect_store(group: ml.Group) -> dist.TCPStore:
    how = {"timeout": timedelta(minutes=5), "wait_for_workers": False}
    if group.rank:
        return dist.TCPStore(HOST, int(group.broadcast(None)), group.size, False, **how)
    store = dist.TCPStore(HOST, 0, group.size, True, **how)
    group.broadcast(b"%d" % store.port)
    return store


def _store_barrier(store: dist.TCPStore, size: int) -> Callable[[], None]:
    """The store's own where PyTorch has one, which takes a single round trip."""
    keys = (f"barrier/{number}" for number in range(1 << 62))

    def count_and_wait() -> None:
        if store.add(key := next(keys), 1) == size:
            store.set(f"{key}/over", "")
        store.wait([f"{key}/over"])

    return (
        (lambda: store.barrier(next(keys), size)) if hasattr(store, "barrier") else count_and_wait
    )


def _per_barrier(barrier: Callable[[], object], count: int) -> float:
    barrier()  # So that all start together.
    barrier()
    start = time.perf_counter()
    for _ in range(count):
        barrier()
    return (time.perf_counter() - start) / count


def _per_futex_barrier(meet: Callable[[int], object], count: int) -> float:
    meet(2)
    return seconds(meet, count) / count


def _death(size: int, resident: int) -> float:
    with forked(size, _wait_or_die, size, resident) as ranks:
        killed, *raised = (rank.recv() for rank in ranks)
        for rank in ranks[1:]:
            rank.send(None)
    if any(missing != [0] for _, missing in raised):
        raise RuntimeError(f"the waiters did not name rank 0: {raised}")
    return max(at for at, _ in raised) - killed


def _wait_or_die(rank: int, report: Any, size: int, resident: int) -> None:
    group = ml.Group("death", size, rank)
    _ballast = np.ones(0 if rank else resident, np.uint8)
    group.barrier()
    if rank == 0:
        time.sleep(random.uniform(0.1, 0.2))  # The others wait by now, at any phase of their looks.
        report.send(time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        group.barrier()
    except ml.BarrierError as error:
        report.send((time.monotonic(), error.missing_ranks))
        report.recv()  # Unmapping PyTorch would keep the cores from the other waiters.
