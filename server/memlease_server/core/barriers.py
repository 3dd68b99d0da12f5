"""Named barriers. Each round is an object of its own, so a fast rank cannot disturb the last."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from memlease_common.errors import AlreadyExistsError, BarrierError, InvalidArgumentError, quote
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.wire import check_name, check_rank
from memlease_server.core.scheduler import Cancelled, Scheduler

MAX_ROUNDS = 65_536  # Open at one time.
_MAX_LISTED = 1000  # An error has to fit into gRPC's metadata.


@dataclass(eq=False)
class _Round:
    name: str
    size: int
    generation: int
    since: float
    arrived: set[int] = field(default_factory=set)
    over: bool = False
    failure: tuple[str, list[int]] | None = None

    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.arrived]


class Barriers:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._generations = itertools.count(1)
        self.rounds: dict[str, _Round] = {}

    async def wait(self, name: str, size: int, rank: int, timeout: float) -> int:
        """Gives the round's generation, once all have arrived."""
        scheduler = self._scheduler
        deadline = scheduler.now + timeout
        group = self._join(name, size, rank)
        if len(group.arrived) == size:
            self._end(group)
        while not group.over:
            if scheduler.now >= deadline:
                self._fail(group, f"rank {rank} gave up after {timeout:.3g} s")
                break
            try:
                await scheduler.wait(group, deadline)
            except Cancelled:
                group.arrived.remove(rank)
                self._fail(group, f"rank {rank} went away while it waited")
                raise
        if group.failure:
            raise BarrierError(*group.failure)
        return group.generation

    def stats(self, now: float) -> Iterator[GroupStats]:
        for each in self.rounds.values():
            yield GroupStats(
                name=each.name,
                size=each.size,
                generation=each.generation,
                waiting_ranks=sorted(each.arrived),
                missing_ranks=each.missing(),
                waited_seconds=now - each.since,
                coordinated_here=True,
            )

    def _join(self, name: str, size: int, rank: int) -> _Round:
        check_name(name, "barrier's name", least=0)
        check_rank(size, rank)
        if name not in self.rounds:
            if len(self.rounds) >= MAX_ROUNDS:
                raise InvalidArgumentError(f"{MAX_ROUNDS} barriers are open, and that is the limit")
            self.rounds[name] = _Round(name, size, next(self._generations), self._scheduler.now)
        group = self.rounds[name]
        if size != group.size:
            raise BarrierError(
                f"rank {rank} gave size {size}, but {_title(group)} is waiting for "
                f"{group.size} ranks: every rank must give the same size"
            )
        if rank in group.arrived:
            raise AlreadyExistsError(
                f"rank {rank} is waiting at {_title(group)} already: give each process its own"
            )
        group.arrived.add(rank)
        return group

    def _fail(self, group: _Round, why: str) -> None:
        if group.over:
            return
        missing = group.missing()
        shown = ", ".join(map(str, missing[:20])) + (", ..." if len(missing) > 20 else "")
        message = (
            f"{_title(group)} failed: {why}, with {len(missing)} of {group.size} ranks "
            f"missing ({shown}). See what became of them, then let every rank call again"
        )
        group.failure = message, missing[:_MAX_LISTED]
        self._end(group)

    def _end(self, group: _Round) -> None:
        group.over = True
        del self.rounds[group.name]
        self._scheduler.notify(group)


def _title(group: _Round) -> str:
    return f"barrier {quote(group.name)}" if group.name else "the barrier"
