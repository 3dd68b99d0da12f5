"""`Group`, the public object through which a rank synchronises with the others."""

import operator
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

from memlease._internal import default
from memlease._internal.groups import launchers
from memlease._internal.groups.member import Member
from memlease._internal.groups.reporting import report_failure
from memlease_common import network
from memlease_common.errors import (
    AlreadyExistsError,
    BarrierError,
    Error,
    InvalidArgumentError,
    quote,
)
from memlease_common.groups import page_files
from memlease_common.groups.protocol import ALL_GATHER, BROADCAST, MAX_GATHERED, MAX_PAYLOAD
from memlease_common.units import parse_seconds
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.wire import BARRIER_SECONDS, check_name, check_rank

if TYPE_CHECKING:
    from collections.abc import Buffer as Bytes

T = TypeVar("T")

_barrier = Member.barrier  # Looking this up would take a twentieth of a barrier's time.


class Group:
    """One rank's membership in a group of `size` processes that synchronise repeatedly.

    A group needs no daemon. Ranks on several nodes need a `coordinator`, which is "HOST:PORT" for
    an mm_server or "etcd://HOST:PORT". The constructor does not wait for the other ranks, or for a
    coordinator that has not started.

    The group breaks permanently if a rank dies, times out, is interrupted in a call, or calls
    `close`. Every rank's calls then raise `BarrierError`. To continue, every rank creates a new
    `Group`.
    """

    def __init__(self, name: str, size: int, rank: int, *, coordinator: str | None = None) -> None:
        check_name(name, "group's name")
        check_rank(size, rank)
        self.name, self.size, self.rank = name, operator.index(size), operator.index(rank)
        self.coordinator = None if coordinator is None else network.check_coordinator(coordinator)
        self._calling = threading.Lock()
        self._generation = 0
        connector = default.connected()
        directory = (connector and connector._given) or page_files.runtime_dir()
        label = GroupStats(name=name, size=self.size, coordinator=self.coordinator)
        self._directory, self._is_reported = directory, False
        member = Member(directory, label, self.rank)
        self._member: Member | None = member
        self._finalizer = weakref.finalize(self, member.leave, f"rank {rank} left without closing")
        try:
            if member.has_relay:
                member.join()
        except BaseException:
            self._finalizer()
            raise

    @classmethod
    def from_env(cls, name: str = "world", *, coordinator: str | None = None) -> Self:
        """Join a group of all the ranks that torchrun, mpirun, srun or Lightning has started.

        `name` distinguishes the groups of one job. On several nodes, `coordinator` defaults to
        MEMLEASE_COORDINATOR, or else to an mm_server that rank 0 starts on a free port.
        """
        from memlease_common.groups import discovery

        job = launchers.find_job()
        full_name = f"{job.name}/{check_name(name, 'group name')}"
        coordinator = coordinator or job.find_coordinator()
        if coordinator and job.rank == 0:
            discovery.serve(network.check_coordinator(coordinator), full_name)
        return cls(full_name, job.size, job.rank, coordinator=coordinator)

    @property
    def generation(self) -> int:
        """The number of rounds that have completed."""
        member = self._member
        return member.state.generation() if member else self._generation

    def barrier(self, timeout: float | None = None) -> None:
        """Wait until every rank has called this. The timeout is 300 seconds by default."""
        self._round(_barrier, timeout)

    def broadcast(
        self, data: "Bytes | None", root: int = 0, *, timeout: float | None = None
    ) -> bytes:
        """Wait as `barrier` does, and return the root's `data`. Other ranks' `data` is ignored."""
        if not 0 <= operator.index(root) < self.size:
            raise InvalidArgumentError(f"root must be from 0 to {self.size - 1}, not {root}")
        payload = _payload(data, MAX_PAYLOAD) if root == self.rank else None
        return self._exchange(BROADCAST + root, payload, range(root, root + 1), timeout)[0]

    def all_gather(self, data: "Bytes", *, timeout: float | None = None) -> list[bytes]:
        """Wait as `barrier` does, and return every rank's `data` in order of rank."""
        payload = _payload(data, min(MAX_PAYLOAD, MAX_GATHERED // self.size))
        return self._exchange(ALL_GATHER, payload, range(self.size), timeout)

    def close(self) -> None:
        """Leave the group. A completed round still succeeds on ranks that have yet to return."""
        if member := self._member:
            self._generation, self._member = self.generation, None
            if self._finalizer.detach() and not member.state.inherited():
                member.leave(f"rank {self.rank} closed it")
                member.wait_for_relay_exit()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memlease.Group {quote(self.name)}, rank {self.rank} of {self.size}>"

    def __reduce__(self) -> str:
        raise TypeError("a Group cannot be pickled: create one in each process, with its own rank")

    def _exchange(
        self, call: int, payload: bytes | None, ranks: range, timeout: float | None
    ) -> list[bytes]:
        def exchange(member: Member, seconds: float) -> list[bytes]:
            member.run_round(call, seconds, payload)
            return member.results(ranks)

        return self._round(exchange, timeout)

    def _round(self, run: Callable[[Member, float], T], timeout: float | None) -> T:
        seconds = BARRIER_SECONDS if timeout is None else parse_seconds(timeout)
        if (member := self._member) is None:
            raise BarrierError(
                f"group {quote(self.name)} is closed: create a new Group", [self.rank]
            )
        if member.state.inherited():
            raise Error(f"{self!r} is the parent's: create a new Group in the forked child")
        try:
            if self._calling.acquire(False):
                try:
                    return run(member, seconds)
                finally:
                    self._calling.release()
        except BaseException as error:
            self._break_after(error)
            raise
        if member.page.failure():
            raise member.error()
        raise AlreadyExistsError(f"{self!r} is in a call already: make one at a time")

    def _break_after(self, error: BaseException) -> None:
        """Break the group, so that the others do not wait for a rank that has missed a round."""
        if (member := self._member) and not member.refusal and not member.state.inherited():
            why = str(error) if isinstance(error, Error) else type(error).__name__
            member.fail(f"rank {self.rank} was interrupted ({why})")
            if not self._is_reported and (failure := member.page.failure()):
                self._is_reported = True
                report_failure(self._directory, self.name, failure.message)


def _payload(data: "Bytes | None", limit: int) -> bytes:
    try:
        view = memoryview(data)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"data must be bytes, not {type(data).__name__}: encode it") from None
    if view.nbytes > limit:
        raise InvalidArgumentError(
            f"data must be at most {limit} bytes here, not {view.nbytes}: "
            "share large values with put(), and send their names"
        )
    return view.tobytes()
