"""The coordinator's state for one group, from the first node's join until the group breaks.

An mm_server has a `Coordinator` for each group. With etcd, the relay of the first node has it.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from memlease_common.errors import InvalidArgumentError
from memlease_common.groups import protocol
from memlease_common.v1.group_pb2 import (
    Admission,
    Arrival,
    Failure,
    GroupStats,
    Join,
    MeetRequest,
    MeetResponse,
    Overdue,
    Release,
    Stall,
)
from memlease_common.wire import check_name, check_rank
from memlease_server.core.rounds import Round

N = TypeVar("N", bound=Hashable)  # A node, as its transport knows it.

_STALL_SECONDS = 0.5
_ROLL_CALL_SECONDS = 0.4  # With a tick, well within BARRIER_GRACE.


@dataclass(eq=False, kw_only=True)
class _Round(Round):
    call: int
    stall_sent_at: float
    arrivals_at_stall: int = 0
    payloads: dict[int, bytes] = field(default_factory=dict)
    payload_bytes: int = 0
    overdue_rank: int | None = None
    fail_at: float = math.inf
    unanswered: set[Hashable] = field(default_factory=set)


class Coordinator(Generic[N]):
    """Runs one group's rounds. `send` responds to one node, or to all if it is given None."""

    def __init__(self, join: Join, send: Callable[[N | None, MeetResponse], None]) -> None:
        self.name, self.size = check_name(join.name, "group's name"), join.size
        check_rank(self.size, 0)
        self.generation = 0
        self.broken = False
        self.nodes: dict[N, set[int]] = {}  # The ranks of each node in the group.
        self._send = send
        self._node_of_rank: dict[int, N] = {}
        self._node_of_label: dict[str, N] = {}
        self._round: _Round | None = None

    @property
    def payload_bytes(self) -> int:
        return self._round.payload_bytes if self._round else 0

    def receive(self, node: N, request: MeetRequest, now: float) -> None:
        """Handle a node's request. If this raises, the caller should disconnect the node."""
        kind = request.WhichOneof("kind")
        if self.broken or (kind != "join" and node not in self.nodes):
            return
        if kind == "join":
            self._join(node, request.join)
        elif kind == "arrival":
            self._arrive(node, request.arrival, now)
        elif kind == "overdue":
            self._start_roll_call(request.overdue, now)
        elif kind == "failure":
            missing = {rank for rank in request.failure.missing_ranks if 0 <= rank < self.size}
            message = request.failure.message[: protocol.MAX_FAILURE] or "a node broke the group"
            self.fail(Failure(message=message, missing_ranks=sorted(missing)))

    def fail(self, failure: Failure) -> None:
        if not self.broken:
            self.broken, self._round = True, None
            self._send(None, MeetResponse(failure=failure))

    def lose(self, node: N) -> None:
        if ranks := self.nodes.get(node):
            self.fail(protocol.lost(self.name, ranks))

    def tick(self, now: float) -> None:
        """Report a stalled round, and fail an overdue one. Call this ten times a second."""
        if (current := self._round) is None:
            return
        if now >= current.fail_at:
            self._fail_overdue(current, now)
        elif now >= current.stall_sent_at + _STALL_SECONDS and current.arrivals_at_stall < len(
            current.arrived
        ):
            current.stall_sent_at, current.arrivals_at_stall = now, len(current.arrived)
            stall = Stall(generation=self.generation, missing_ranks=current.missing())
            self._send(None, MeetResponse(stall=stall))

    def stats(self, now: float) -> GroupStats:
        if self._round:
            return self._round.stats(now)
        return GroupStats(
            name=self.name, size=self.size, generation=self.generation, coordinated_here=True
        )

    def _join(self, node: N, join: Join) -> None:
        check_name(join.node, "node's label", least=0)
        ranks = set(join.ranks)
        for rank in min(ranks, default=-1), max(ranks, default=-1):
            check_rank(join.size, rank)
        if (earlier := self._node_of_label.get(join.node, node)) != node:
            self.lose(earlier)
        elif join.size != self.size:
            self._answer(
                node, ranks, protocol.wrong_size(protocol.title(self.name), join.size, self.size)
            )
        else:
            taken = {rank for rank in ranks if self._node_of_rank.get(rank, node) != node}
            if free := ranks - taken:
                self.nodes.setdefault(node, set()).update(free)
                self._node_of_rank.update(dict.fromkeys(free, node))
                if join.node:
                    self._node_of_label[join.node] = node
                self._answer(node, free, None)
            if taken:
                self._answer(
                    node, taken, protocol.ranks_are_taken(protocol.title(self.name), taken)
                )

    def _answer(self, node: N, ranks: set[int], refusal: Failure | None) -> None:
        self._send(node, MeetResponse(admission=Admission(ranks=sorted(ranks), refusal=refusal)))

    def _arrive(self, node: N, arrival: Arrival, now: float) -> None:
        if arrival.generation != self.generation:
            return
        ranks, payloads = set(arrival.ranks), arrival.payloads.by_rank
        if not self.nodes[node] >= ranks >= set(payloads):
            raise InvalidArgumentError("a node may report only the ranks that it was admitted with")
        if ranks and not self._round:
            self._round = _Round(
                self.name, self.size, self.generation, now, call=arrival.call, stall_sent_at=now
            )
        if (current := self._round) is None:
            return
        if ranks and arrival.call != current.call:
            calls = arrival.call, current.call
            self.fail(protocol.mismatch(self.name, self.generation, sorted(ranks), *calls))
            return
        for rank in set(payloads) - current.arrived:
            data = current.payloads[rank] = payloads[rank]
            current.payload_bytes += len(data)
            if len(data) > protocol.MAX_PAYLOAD or current.payload_bytes > protocol.MAX_GATHERED:
                raise InvalidArgumentError(f"the payload of rank {rank} is too large")
        current.arrived |= ranks
        if 0 < arrival.waited_seconds < math.inf:
            current.since = min(current.since, now - arrival.waited_seconds)
        if current.is_complete:
            self._release(current)
        elif arrival.answers and node in current.unanswered:
            current.unanswered.remove(node)
            if not current.unanswered:
                self._fail_overdue(current, now)

    def _release(self, current: _Round) -> None:
        batches = list(protocol.batches(current.payloads))
        for batch in batches:
            more = batch is not batches[-1]
            release = Release(generation=self.generation, payloads=batch, more=more)
            self._send(None, MeetResponse(release=release))
        self.generation, self._round = self.generation + 1, None

    def _start_roll_call(self, overdue: Overdue, now: float) -> None:
        """Ask every node for its waiting ranks before failing a round.

        A node normally reports its ranks together, so some may be waiting and not yet reported.
        """
        current = self._round
        if not current or overdue.generation != self.generation or current.overdue_rank is not None:
            return
        current.overdue_rank, current.fail_at = overdue.rank, now + _ROLL_CALL_SECONDS
        current.unanswered = {node for node, ranks in self.nodes.items() if ranks - current.arrived}
        if current.unanswered:
            missing = current.missing()
            stall = Stall(generation=self.generation, missing_ranks=missing, roll_call=True)
            self._send(None, MeetResponse(stall=stall))
        else:
            self._fail_overdue(current, now)

    def _fail_overdue(self, current: _Round, now: float) -> None:
        why = current.timeout_reason(current.overdue_rank or 0, now)
        self.fail(protocol.failure(self.name, why, current.missing()))
