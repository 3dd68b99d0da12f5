"""The rules of a barrier's round, for named barriers and for groups alike.

A round ends when every rank has arrived. It fails for all of its ranks if one of them times out or
is lost, and the failure names the ranks that had not arrived.
"""

from dataclasses import dataclass, field

from memlease_common.groups import protocol
from memlease_common.v1.group_pb2 import GroupStats


@dataclass(eq=False)
class Round:
    name: str
    size: int
    generation: int
    since: float
    arrived: set[int] = field(default_factory=set)

    @property
    def is_complete(self) -> bool:
        return len(self.arrived) == self.size

    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.arrived]

    def timeout_reason(self, rank: int, now: float) -> str:
        return protocol.timeout_reason(rank, self.generation, now - self.since, self.missing())

    def stats(self, now: float) -> GroupStats:
        return GroupStats(
            name=self.name,
            size=self.size,
            generation=self.generation,
            waiting_ranks=sorted(self.arrived),
            missing_ranks=self.missing(),
            waited_seconds=now - self.since,
            coordinated_here=True,
        )
