"""Workers that allocate, share, swap and meet at random, and check every byte that they read."""

import contextlib
import itertools
import math
import multiprocessing
import random
import time
import traceback
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import memlease as ml
from figures import KiB, MiB
from memlease.v1.memory_pb2 import DeleteBufferRequest
from memlease.v1.stats_pb2 import GetStatsRequest
from memlease_common.transport.local import LocalTransport
from memlease_common.wire import list_all

KEPT = 3 * MiB  # What each worker has at the end.
SIZES = [100, 20 * KiB, 300 * KiB, 2 * MiB]
_TIMEOUT = 120

_fork = multiprocessing.get_context("fork")


def pattern(name: str, size: int) -> np.ndarray:
    return np.resize(np.frombuffer(zlib.crc32(name.encode()).to_bytes(4) + b"odd", np.uint8), size)


def _check(name: str, array: np.ndarray) -> None:
    if not np.array_equal(array, pattern(name, len(array))):
        raise AssertionError(f"wrong bytes in {name}")


class _Worker:
    def __init__(self, client: ml.Client, rank: int, size: int, seed: int) -> None:
        self.client, self.rank, self.size = client, rank, size
        self.chance = random.Random(seed)
        self.names = (f"{seed}-{number}" for number in itertools.count())
        self.held: list[tuple[str, np.ndarray]] = []
        with client.region("model", "cpu") as self.region:
            self.weights = client.empty(MiB, "uint8", "cpu")
        self.weights[:] = pattern("weights", MiB)

    def step(self) -> None:
        deeds = [self.allocate, self.share, self.swap, self.replace, self.sleep, self.take_turns]
        self.chance.choice(deeds)(next(self.names), self.chance.choice(SIZES))
        while len(self.held) > 6:
            _check(*self.held.pop(self.chance.randrange(len(self.held))))

    def allocate(self, name: str, size: int) -> None:
        array = self.client.empty(size, "uint8", self.chance.choice(["cpu", "cpu_shared"]))
        array[:] = pattern(name, size)
        self.held.append((name, array))
        self.client.release_all()

    def share(self, name: str, size: int) -> None:
        """Each of these fails if it takes effect twice."""
        self.client.put(name, pattern(name, size), persistent=False)
        self.held.append((name, self.client.get(name)))
        self.client.delete(name)

    def swap(self, name: str, size: int) -> None:
        self.client.put(name, pattern(name, size), persistent=False).swap_out()
        _check(name, self.client.get(name))
        self.client.delete(name)

    def replace(self, _: str, size: int) -> None:
        own, other = f"of-{self.rank}", f"of-{self.chance.randrange(self.size)}"
        self.client.put(own, pattern(own, size), replace=True)
        self.held.append((other, self.client.get(other, timeout=_TIMEOUT)))

    def sleep(self, *_: object) -> None:
        self.chance.choice([self.region.sleep, self.region.park])()
        with self.region.awake():
            _check("weights", self.weights)

    def take_turns(self, _: str, size: int) -> None:
        name = f"once-{self.chance.randrange(3)}"
        _check(name, self.client.get_or_create(name, lambda: pattern(name, size)))
        with contextlib.suppress(ml.NotFoundError):
            self.client.delete(name)


class Crew:
    """Half of its workers use gRPC. With `meet`, they all meet after every few steps.

    Each waits `pause` seconds after a step.
    """

    def __init__(
        self, address: Path, size: int, seed: int, *, meet: bool, pause: float = 0
    ) -> None:
        self._pause = pause
        self.address, self.size, self.errors = address, size, _fork.SimpleQueue()
        self.steps = _fork.RawArray("q", size)
        self._resting = _fork.RawArray("b", size)
        self._stage = _fork.RawValue("b", 0)  # Work, then rest, then leave.
        self._meet, self._seeds = meet, itertools.count(1000 * seed)
        self.processes = [self._start(rank) for rank in range(size)]

    def _start(self, rank: int) -> Any:
        process = _fork.Process(target=self._work, args=(rank, next(self._seeds)), daemon=True)
        process.start()
        return process

    def replace(self, rank: int) -> None:
        self.processes[rank].kill()
        self.processes[rank].join()
        self.processes[rank] = self._start(rank)

    def _work(self, rank: int, seed: int) -> None:
        try:
            client = ml.connect(self.address, transport=["local", "grpc"][rank % 2])
            client.put(f"of-{rank}", pattern(f"of-{rank}", 1), replace=True)
            worker = _Worker(client, rank, self.size, seed)
            group = ml.Group("crew", self.size, rank) if self._meet else None
            done = False
            while not done:
                for _ in range(8):
                    worker.step()
                    self.steps[rank] += 1
                    time.sleep(self._pause)
                done = bool(self._stage.value)
                done = bool(group.broadcast(bytes(done))) if group else done
            del worker
            client.region("model").wake()
            client.release_all()
            _kept = client.alloc(KEPT, "cpu")
            self._resting[rank] = 1
            wait_until(lambda: self._stage.value == 2)
        except BaseException:
            self.errors.put(traceback.format_exc())

    def make_progress(self) -> None:
        before = sum(self.steps)
        wait_until(lambda: sum(self.steps) > before or not self.errors.empty())

    def finish(self) -> tuple[list[str], float]:
        """Gives the workers' errors, and by how many bytes the accounting is wrong."""
        self._stage.value = 1
        wait_until(lambda: all(self._resting) or not self.errors.empty())
        errors, wrong = [], math.inf  # After an error, nobody knows what they should say.
        while not self.errors.empty():
            errors.append(self.errors.get())
        if not errors:
            for buffer in list_all(lambda *call: ask(self.address, *call)):
                ask(self.address, "DeleteBuffer", DeleteBufferRequest(id=buffer.id))
            wrong = self._off_by(self.size * KEPT)
        self._stage.value = 2
        for process in self.processes:
            process.join(1)
            process.kill()
        return errors, wrong or self._off_by(0)

    def _off_by(self, expected: int) -> int:
        def difference() -> int:
            usage = ask(self.address, "GetStats", GetStatsRequest())
            in_tiers = sum(tier.used_bytes for tier in usage.tiers) + usage.lost_buffer_count
            return int(abs(usage.devices[0].used_bytes - expected) + in_tiers)

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not difference(), 10)
        return difference()


def ask(address: Path, method: str, request: Any) -> Any:
    """Waits for a daemon, also for one that is restarting."""

    def attempt() -> list[Any]:
        with (
            contextlib.suppress(ml.DaemonUnavailableError),
            contextlib.closing(LocalTransport(address, seconds=_TIMEOUT)) as link,
        ):
            return [link.call(method, request, [])]
        return []

    return wait_until(attempt)[0]


def wait_until(condition: Callable[[], Any], seconds: float = _TIMEOUT) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {condition}")
        time.sleep(0.005)
    return value
