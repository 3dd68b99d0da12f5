"""`Group`."""

import operator
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Self, TypeVar

from memlease._internal import default
from memlease._internal.groups import launchers
from memlease._internal.groups.member import Member
from memlease_common import network
from memlease_common.errors import (
    AlreadyExistsError,
    BarrierError,
    Error,
    InvalidArgumentError,
    quote,
)
from memlease_common.groups import page_files
from memlease_common.groups.futex import RELEASED
from memlease_common.groups.protocol import (
    ALL_GATHER,
    BARRIER,
    BROADCAST,
    MAX_GATHERED,
    MAX_PAYLOAD,
)
from memlease_common.tasks import POLL_SECONDS
from memlease_common.units import parse_seconds
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.wire import BARRIER_SECONDS, check_name, check_rank

if TYPE_CHECKING:
    from collections.abc import Buffer as Bytes

T = TypeVar("T")


class Group:
    """One rank of `size` that meet again and again, and need no daemon for it.

    Ranks on several nodes need a `coordinator`: "HOST:PORT" for an mm_server, or
    "etcd://HOST:PORT". The constructor waits neither for peers nor for a coordinator that is late.

    A death, a timeout, Ctrl-C in a call, or `close` breaks the group for every rank, for good:
    their calls raise `BarrierError`. To go on, every rank builds a new `Group`.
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
        member = Member(directory, label, self.rank)
        self._member: Member | None = member
        self._finalizer = weakref.finalize(self, member.leave, f"rank {rank} left without closing")
        try:
            if member.relayed:
                member.join()
        except BaseException:
            self._finalizer()
            raise

    @classmethod
    def from_env(cls, name: str = "world", *, coordinator: str | None = None) -> Self:
        """All ranks of the job that torchrun, mpirun, srun or Lightning has started.

        `name` tells one job's groups apart. On several nodes the coordinator is by default
        MEMLEASE_COORDINATOR, or else an mm_server that rank 0 starts on a free port.
        """
        from memlease_common.groups import discovery

        job = launchers.find_job()
        full_name = f"{job.title}/{check_name(name, 'group name')}"
        coordinator = coordinator or job.find_coordinator()
        if coordinator and job.rank == 0:
            discovery.serve(network.check_coordinator(coordinator), full_name)
        return cls(full_name, job.size, job.rank, coordinator=coordinator)

    @property
    def generation(self) -> int:
        """The number of rounds that are over."""
        member = self._member
        return member.state.generation() if member else self._generation

    def barrier(self, timeout: float | None = None) -> None:
        """Returns once every rank has called it. The timeout is 300 seconds by default."""
        seconds = BARRIER_SECONDS if timeout is None else parse_seconds(timeout)
        self._round(_barrier, seconds)

    def broadcast(
        self, data: "Bytes | None", root: int = 0, *, timeout: float | None = None
    ) -> bytes:
        """A barrier that gives every rank the root's bytes. The others' `data` is ignored."""
        if not 0 <= operator.index(root) < self.size:
            raise InvalidArgumentError(f"the root is a rank, 0 to {self.size - 1}, not {root}")
        payload = _payload(data, MAX_PAYLOAD) if root == self.rank else None
        return self._exchange(BROADCAST + root, payload, range(root, root + 1), timeout)[0]

    def all_gather(self, data: "Bytes", *, timeout: float | None = None) -> list[bytes]:
        """A barrier that gives every rank the bytes of all, in the order of their ranks."""
        payload = _payload(data, min(MAX_PAYLOAD, MAX_GATHERED // self.size))
        return self._exchange(ALL_GATHER, payload, range(self.size), timeout)

    def close(self) -> None:
        """Leaves the group. Rounds that are over stay so, even for ranks that are still waking."""
        if member := self._member:
            self._generation, self._member = self.generation, None
            if self._finalizer.detach() and not member.state.inherited():
                member.leave(f"rank {self.rank} closed it")
                member.await_relay()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memlease.Group {quote(self.name)}, rank {self.rank} of {self.size}>"

    def __reduce__(self) -> str:
        raise TypeError("a Group is one process's: let the other build its own, with its own rank")

    def _exchange(
        self, call: int, payload: bytes | None, ranks: range, timeout: float | None
    ) -> list[bytes]:
        def exchange(member: Member, seconds: float) -> list[bytes]:
            member.meet(call, seconds, payload)
            return member.results(ranks)

        return self._round(exchange, BARRIER_SECONDS if timeout is None else parse_seconds(timeout))

    def _round(self, take_part: Callable[[Member, float], T], seconds: float) -> T:
        if (member := self._member) is None:
            raise BarrierError(
                f"group {quote(self.name)} is closed: build a new Group", [self.rank]
            )
        if member.state.inherited():
            raise Error(f"{self!r} is the parent's: a forked child builds its own Group")
        try:
            if self._calling.acquire(False):
                try:
                    return take_part(member, seconds)
                finally:
                    self._calling.release()
        except BaseException as error:
            self._abandon(error)
            raise
        if member.page.failure():
            raise member.error()
        raise AlreadyExistsError(f"{self!r} is in a call already: make one at a time")

    def _abandon(self, error: BaseException) -> None:
        """This rank is out of step for good, so the others should not wait for it."""
        if (member := self._member) and not member.refusal and not member.state.inherited():
            why = str(error) if isinstance(error, Error) else type(error).__name__
            member.fail(f"rank {self.rank} was interrupted ({why})")


def _barrier(member: Member, seconds: float) -> None:
    if not member.admitted or seconds < POLL_SECONDS:
        member.meet(BARRIER, seconds)
        return
    start = time.monotonic()
    if (outcome := member.state.arrive(BARRIER, member.slice)) != RELEASED:
        member.finish(outcome, BARRIER, start + seconds)


def _payload(data: "Bytes | None", most: int) -> bytes:
    try:
        view = memoryview(data)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"a payload is bytes, not {type(data).__name__}: encode it") from None
    if view.nbytes > most:
        raise InvalidArgumentError(
            f"a payload is at most {most} bytes here, not {view.nbytes}: "
            "share large values with put(), and send their names"
        )
    return view.tobytes()
