"""A group of many nodes, each a process with its own runtime directory, and ranks as threads."""

import contextlib
import functools
import json
import os
import shutil
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import memlease as ml
from figures import Figure, Findings, Median, duration, time_text
from memlease.v1.stats_pb2 import GetStatsRequest
from memlease_common.transport.grpc_channel import TcpChannel
from rig import ROOT, forked, scratch, seconds

sys.path.append(str(ROOT / "tests"))
from harness.groups import HOST, EtcdCluster

_RUNS = 5  # Each is a series of rounds.


class Cost(NamedTuple):
    """Of one round."""

    seconds: float
    messages: float
    coordinator_seconds: float


def run(quick: bool) -> Findings:
    os.environ["MEMLEASE_TIMEOUT"] = "120"  # All of the nodes start at once, on this one machine.
    few, many, rounds = (1, 2, 4) if quick else (16, 128, 10)
    shapes = [(few, 8), (many, 1), (many, 8)]

    address = f"{HOST}:{ml.create_mm_server(HOST, 0)}"
    stats = functools.partial(TcpChannel(address).call, "GetStats", GetStatsRequest())
    server = stats().daemon_pid, lambda: stats().request_count
    figures = _figures("mm_server", {s: _measure(address, *s, rounds, *server) for s in shapes})
    note = "All nodes share this machine's cores, so a round's time is mostly theirs."
    if not shutil.which("etcd"):
        return Findings("barriers across nodes", figures, f"{note} No etcd is on the PATH.")

    with scratch() as folder, EtcdCluster(folder) as etcd:
        server = etcd.start().processes[0].pid, lambda: _revision(etcd)
        costs = {shape: _measure(etcd.coordinator, *shape, rounds, *server) for shape in shapes}
    return Findings("barriers across nodes", figures + _figures("etcd", costs), note)


def _revision(etcd: EtcdCluster) -> int:
    return json.loads(etcd.control("get", "-", "--write-out=json").stdout)["header"]["revision"]


def _figures(coordinator: str, costs: dict[tuple[int, int], Cost]) -> list[Figure]:
    figures = [
        duration(
            f"{coordinator}: a round of {nodes} nodes with {ranks * nodes} ranks",
            cost.seconds,
            f"{cost.messages:.1f} messages, {time_text(cost.coordinator_seconds)} of its CPU",
        )
        for (nodes, ranks), cost in costs.items()
    ]
    _, thin, full = costs.values()
    what = f"{coordinator}: messages in a round, 8 ranks on each node / 1"
    return [*figures, Figure(what, full.messages / thin.messages, "x", ("at most", 1.1))]


def _measure(
    coordinator: str, nodes: int, ranks: int, rounds: int, pid: int, messages: Callable[[], int]
) -> Cost:
    def sample() -> tuple[float, int]:
        return sum(psutil.Process(pid).cpu_times()[:2]), messages()

    with (
        scratch() as folder,
        forked(nodes, _node, folder, coordinator, nodes, ranks, rounds) as ends,
    ):

        def step() -> list[float]:
            for node in ends:
                with contextlib.suppress(ConnectionError):  # Its report will say so.
                    node.send(None)
            return [_report(index, node) for index, node in enumerate(ends)]

        step()  # All join, or the first would spend a round's timeout on the start of the last.
        step()
        cpu_before, before = sample()
        took = Median.of(max(step()) for _ in range(_RUNS))
        cpu_after, after = sample()
        step()
    total = _RUNS * rounds
    return Cost(took / rounds, (after - before) / total, (cpu_after - cpu_before) / total)


def _report(index: int, node: Connection) -> float:
    try:
        report = node.recv()
    except (EOFError, ConnectionError):
        report = "It was killed, perhaps for want of memory."
    if isinstance(report, str):
        raise RuntimeError(f"node {index} failed:\n{report}")
    return report


def _node(
    index: int, parent: Any, folder: Path, coordinator: str, nodes: int, ranks: int, rounds: int
) -> None:
    os.environ["MEMLEASE_ADDRESS"] = str(folder / str(index))
    groups: list[ml.Group] = []

    def join() -> None:
        for rank in range(index * ranks, (index + 1) * ranks):
            groups.append(ml.Group(folder.name, nodes * ranks, rank, coordinator=coordinator))

    def meet(count: int) -> None:
        list(threads.map(lambda group: [group.barrier() for _ in range(count)], groups))

    runs = [lambda: meet(rounds)] * _RUNS
    steps = join, lambda: meet(2), *runs, lambda: [g.close() for g in groups]
    with ThreadPoolExecutor(ranks) as threads:
        try:
            for step in steps:
                parent.recv()
                parent.send(seconds(step))
        except Exception:
            parent.send(traceback.format_exc())
