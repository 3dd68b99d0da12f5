"""Killing and stopping the daemon: what its workers notice, and how soon it serves again."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

import numpy as np

import memlease as ml
import rig
from churn import SIZES, Crew, ask, pattern, wait_until
from figures import Figure, Findings, Median
from memlease.v1.stats_pb2 import GetStatsRequest

_NONE = ("at most", 0)


def run(quick: bool) -> Findings:
    kills, buffers, rounds = (5, 50, 1) if quick else (1000, 1000, 9)
    if quick:
        os.environ["MEMLEASE_TIMEOUT"] = "60"  # It may share the machine with other tests.
    figures = [*_under_load(kills, max(kills // 10, 2)), _recovery(buffers, rounds)]
    return Findings("restarts", figures, "A fifth of the kills strike a daemon that is starting.")


def _under_load(kills: int, stops: int) -> list[Figure]:
    chance = random.Random(0)
    blows = [_kill] * kills + ([_stop_by_command, _stop_by_signal] * stops)[:stops]
    chance.shuffle(blows)
    with rig.daemon() as daemon:
        crew, unmapped = Crew(daemon.address, 8, seed=0, meet=True), _Unmapped(daemon)
        wait_until(lambda: all(crew.steps) or not crew.errors.empty())
        for blow in blows:
            if blow is not _kill or chance.random() < 0.8:
                crew.make_progress()
                unmapped.add(chance.choice(SIZES))
            time.sleep(chance.uniform(0, 0.4))
            blow(daemon)
        unmapped.take_back(keep=0)
        errors, wrong = crew.finish()
    what = f"{kills:,} kills and {stops} stops under 8 workers"
    detail = errors[0] if errors else f"{sum(crew.steps):,} steps, each checked"
    lost = unmapped.faults[0] if unmapped.faults else f"of {unmapped.count:,}"
    return [
        Figure(f"{what}: errors and wrong bytes", len(errors), "", _NONE, detail),
        Figure(f"{what}: unmapped buffers lost or wrong", len(unmapped.faults), "", _NONE, lost),
        Figure(f"{what}: the accounting is off by", wrong, "bytes", _NONE),
    ]


class _Unmapped:
    """Buffers whose client has gone. Each is read once, after the next 50 have been put."""

    def __init__(self, daemon: rig.Daemon) -> None:
        self._address, self._sizes = daemon.address, dict[str, int]()
        self.count, self.faults = 0, list[str]()

    def add(self, size: int) -> None:
        self.count += 1
        name = f"unmapped-{self.count}"
        with ml.Client(self._address) as client:
            client.put(name, pattern(name, size))
        self._sizes[name] = size
        self.take_back(keep=50)

    def take_back(self, keep: int) -> None:
        while len(self._sizes) > keep:
            name = next(iter(self._sizes))
            expected = pattern(name, self._sizes.pop(name))
            with ml.Client(self._address) as client:
                try:
                    if not np.array_equal(client.get(name), expected):
                        self.faults.append(f"wrong bytes in {name}")
                    client.delete(name)
                except (ml.NotFoundError, ml.DataLossError) as error:
                    self.faults.append(str(error))


def _recovery(buffers: int, rounds: int) -> Figure:
    with recovery(buffers) as once:
        times = [once() for _ in range(rounds)]
    what = f"from the kill to a worker's next put, with {buffers:,} buffers"
    return Figure(what, Median.of(times), "s", ("under", 1), f"at most {max(times):.2f} s")


@contextlib.contextmanager
def recovery(buffers: int) -> Iterator[Callable[[], float]]:
    """Yields what kills the daemon, and times a worker's next put."""
    with rig.daemon() as daemon, ml.Client(daemon.address) as client:
        for number in range(buffers):
            client.put(str(number), np.full(1024, number, rig.LONG_DTYPE), persistent=False)
        rig.require_no_table(client)

        def once() -> float:
            start = time.perf_counter()
            _kill(daemon)
            client.put("after", np.ones(1, rig.LONG_DTYPE), replace=True, persistent=False)
            return time.perf_counter() - start

        yield once
        assert all((client.get(str(n))[rig.FIELD] == n).all() for n in range(buffers))


def _kill(daemon: rig.Daemon) -> None:
    (pid,) = wait_until(daemon.children)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid not in daemon.children())


def _stop_by_command(daemon: rig.Daemon) -> None:
    command = [*rig.MEMLEASE, "stop", "--runtime-dir", str(daemon.address)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    _stop_by_signal(daemon)  # Which only collects the supervisor.


def _stop_by_signal(daemon: rig.Daemon) -> None:
    daemon.stop()
    daemon.start()
    ask(daemon.address, "GetStats", GetStatsRequest())
