"""What `get` costs, as the array and the number of names grow."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import memlease as ml
import rig
from figures import Figure, Findings, GiB, MiB, ratio, size_text

_FEW = 50  # Enough for a table, as the many have.


class Case(NamedTuple):
    address: Path
    names: list[str]  # The ones to get.


def run(quick: bool) -> Findings:
    large, many, rounds = (16 * MiB, 100, 1) if quick else (4 * GiB, 10_000, 25)
    with rig.daemon(cpu_capacity=2 * large) as few, rig.daemon() as crowd:
        crowded, sparse = _publish(crowd, "name", many, 1024), _publish(few, "name", _FEW, 1024)
        figures = [*_compare(f"among {many:,} names / among {_FEW}", crowded, sparse, rounds)]
        big, small = _publish(few, "big", 1, large), _publish(few, "small", 1, 2 * MiB)
        figures += _compare(f"{size_text(large)} / 2 MiB", big, small, rounds)
    note = "A client's first get of an array maps it. Later ones find that mapping."
    return Findings("get a published array", figures, note)


def _publish(daemon: rig.Daemon, prefix: str, count: int, size: int) -> Case:
    names = [f"{prefix}-{number}" for number in range(count)]
    with ml.Client(daemon.address) as client:
        client.put("warm-up", np.zeros(1), replace=True)
        for name in names:
            client.put(name, np.zeros(size, np.uint8))
    return Case(daemon.address, names[:: max(count // _FEW, 1)])


def _compare(what: str, grown: Case, base: Case, rounds: int) -> Iterator[Figure]:
    ways: dict[str, Callable[[Case], float]] = {"first get": _first, "later get": _later}
    for way, measure in ways.items():
        variants = {"grown": partial(measure, grown), "base": partial(measure, base)}
        times = rig.interleave(variants, rounds)
        yield ratio(f"{way}: {what}", times["grown"], times["base"], ("at most", 2))


def _first(case: Case) -> float:
    with ml.Client(case.address) as client:
        client.get("warm-up")
        return statistics.median(rig.seconds(client.get, name) for name in case.names)


def _later(case: Case) -> float:
    with ml.Client(case.address) as client:
        return statistics.median(rig.seconds(client.get, name) for name in case.names * 20)
