"""Killing a supervised daemon: what its workers notice, and how soon it serves again."""

import contextlib
import os
import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil

import memlease as ml
import rig
from churn import Crew, ask, wait_until
from figures import Figure, Findings
from memlease.v1.stats_pb2 import GetStatsRequest

_NONE = ("at most", 0)


def run(quick: bool) -> Findings:
    kills, buffers, rounds = (5, 50, 1) if quick else (100, 1000, 9)
    if quick:
        os.environ["MEMLEASE_TIMEOUT"] = "60"  # It may share the machine with other tests.
    figures = [*_under_load(kills), _recovery(buffers, rounds)]
    return Findings("restarts", figures, "A fifth of the kills strike a daemon that is starting.")


def _under_load(kills: int) -> list[Figure]:
    chance = random.Random(0)
    with rig.daemon(supervise=True) as daemon:
        crew = Crew(daemon.address, 8, seed=0, meet=True)
        wait_until(lambda: all(crew.steps) or not crew.errors.empty())
        for _ in range(kills):
            if chance.random() < 0.8:
                ask(daemon.address, "GetStats", GetStatsRequest())
                crew.make_progress()
            time.sleep(chance.uniform(0, 0.4))
            _kill(daemon)
        errors, wrong = crew.finish()
    what = f"{kills} kills under 8 workers"
    detail = errors[0] if errors else f"{sum(crew.steps):,} steps, each checked"
    return [
        Figure(f"{what}: errors and wrong bytes", len(errors), "", _NONE, detail),
        Figure(f"{what}: the books are off by", wrong, "bytes", _NONE),
    ]


def _recovery(buffers: int, rounds: int) -> Figure:
    with recovery(buffers) as once:
        times = [once() for _ in range(rounds)]
    what = f"from the kill to a worker's next put, with {buffers:,} buffers"
    return Figure(what, statistics.median(times), "s", ("under", 1), f"at most {max(times):.2f} s")


@contextlib.contextmanager
def recovery(buffers: int) -> Iterator[Callable[[], float]]:
    """Yields what kills the daemon, and times a worker's next put."""
    with rig.daemon(supervise=True) as daemon, ml.Client(daemon.address) as client:
        for number in range(buffers):
            client.put(str(number), np.full(1024, number))

        def once() -> float:
            start = time.perf_counter()
            _kill(daemon)
            client.put("after", b"1", replace=True)
            return time.perf_counter() - start

        yield once
        assert all((client.get(str(number)) == number).all() for number in range(buffers))


def _kill(daemon: rig.Daemon) -> None:
    (child,) = wait_until(psutil.Process(daemon.pid).children)
    with contextlib.suppress(psutil.NoSuchProcess):
        child.send_signal(signal.SIGKILL)
    wait_until(lambda: not child.is_running())
