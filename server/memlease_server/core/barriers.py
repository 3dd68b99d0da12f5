"""Named barriers, for BarrierService.Wait. Unlike a group, a barrier lasts for only one round."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memlease_common.errors import BarrierError, InvalidArgumentError, quote
from memlease_common.groups import protocol
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.wire import check_name, check_rank
from memlease_server.core.rounds import Round
from memlease_server.core.scheduler import Cancelled, Scheduler

MAX_ROUNDS = 65_536  # Open at one time.
_MAX_LISTED = 1000  # An error has to fit into gRPC's metadata.


@dataclass(eq=False)
class _Barrier(Round):
    over: bool = False
    failure: tuple[str, list[int]] | None = None

    @property
    def title(self) -> str:
        return f"barrier {quote(self.name)}" if self.name else "the barrier"


class Barriers:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._generations = itertools.count(1)
        self.rounds: dict[str, _Barrier] = {}
        self.on_failure: Callable[[str, str], None] = lambda name, message: None

    async def wait(self, name: str, size: int, rank: int, timeout: float) -> int:
        """Wait until all ranks have arrived, and return the round's generation."""
        scheduler = self._scheduler
        deadline = scheduler.now + timeout
        barrier = self._arrive(name, size, rank)
        if barrier.is_complete:
            self._end(barrier)
        while not barrier.over:
            if scheduler.now >= deadline:
                self._fail(barrier, barrier.timeout_reason(rank, scheduler.now))
                break
            try:
                await scheduler.wait(barrier, deadline)
            except Cancelled:
                barrier.arrived.remove(rank)
                self._fail(barrier, f"rank {rank} went away while it waited")
                raise
        if barrier.failure:
            raise BarrierError(*barrier.failure)
        return barrier.generation

    def stats(self, now: float) -> Iterator[GroupStats]:
        return (barrier.stats(now) for barrier in self.rounds.values())

    def _arrive(self, name: str, size: int, rank: int) -> _Barrier:
        check_name(name, "barrier's name", least=0)
        check_rank(size, rank)
        if name not in self.rounds:
            if len(self.rounds) >= MAX_ROUNDS:
                raise InvalidArgumentError(f"{MAX_ROUNDS} barriers are open, and that is the limit")
            self.rounds[name] = _Barrier(name, size, next(self._generations), self._scheduler.now)
        barrier = self.rounds[name]
        if size != barrier.size:
            raise protocol.as_error(protocol.wrong_size(barrier.title, size, barrier.size))
        if rank in barrier.arrived:
            raise protocol.as_error(protocol.ranks_are_taken(barrier.title, [rank]))
        barrier.arrived.add(rank)
        return barrier

    def _fail(self, barrier: _Barrier, why: str) -> None:
        if not barrier.over:
            missing = barrier.missing()
            message = (
                f"{barrier.title} failed: {why}. Find out what happened to the {len(missing)} of "
                f"{barrier.size} ranks that are missing, then let every rank call again"
            )
            barrier.failure = message, missing[:_MAX_LISTED]
            self.on_failure(barrier.name, message)
            self._end(barrier)

    def _end(self, barrier: _Barrier) -> None:
        barrier.over = True
        del self.rounds[barrier.name]
        self._scheduler.notify(barrier)
