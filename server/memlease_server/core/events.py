"""A log of recent events for the `Watch` RPC, and running totals for the metrics."""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memlease_common.errors import Holder
from memlease_server.core.scheduler import Scheduler

_MAX_RECENT = 10_000
_MAX_BATCH = 1000


class Kind(enum.Enum):
    """The kinds of event. The names match those in stats.proto."""

    LEASE_OPENED = enum.auto()
    LEASE_ENDED = enum.auto()
    BUFFER_PUBLISHED = enum.auto()
    BUFFER_DELETED = enum.auto()
    BUFFER_LOST = enum.auto()
    SWAPPED_OUT = enum.auto()
    SWAPPED_IN = enum.auto()
    REGION_SLEPT = enum.auto()
    REGION_WOKE = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    QUOTA_CHANGED = enum.auto()
    WORKER_DIED = enum.auto()
    BARRIER_BROKEN = enum.auto()
    DAEMON_STARTED = enum.auto()
    DAEMON_STOPPED = enum.auto()


class Event(NamedTuple):
    sequence: int
    at: float
    kind: Kind
    tenant: Any  # None for an event of the daemon itself.
    pid: int = 0
    name: str = ""
    device: str = ""
    size: int = 0
    seconds: float = 0.0
    detail: str = ""
    message: str = ""
    command: str = ""
    holders: Sequence[Holder] = ()
    pinning_pids: Sequence[int] = ()


@dataclass(slots=True)
class Total:
    count: int = 0
    size: int = 0
    seconds: float = 0.0


class Events:
    def __init__(self, scheduler: Scheduler) -> None:
        self.last = 0
        self.totals: dict[tuple[Kind, str, str], Total] = {}  # By kind, device and detail.
        self.listeners: list[Callable[[Event], None]] = []
        self._scheduler = scheduler
        self._recent: deque[Event] = deque(maxlen=_MAX_RECENT)

    def note(self, kind: Kind, tenant: Any, lease: Any = None, **what: Any) -> None:
        if lease:
            what["pid"], what["command"] = lease.pid, lease.command
        self.last += 1
        event = Event(self.last, self._scheduler.now, kind, tenant, **what)
        self._recent.append(event)
        key = kind, event.device, event.detail
        total = self.totals.get(key) or self.totals.setdefault(key, Total())
        total.count += 1
        total.size += event.size
        total.seconds += event.seconds
        self._scheduler.notify(self)
        for listener in self.listeners:
            listener(event)

    async def after(self, sequence: int) -> list[Event]:
        """Return the events that follow `sequence`, waiting until there is at least one."""
        while self.last <= sequence:
            await self._scheduler.wait(self)
        newest_first = list(itertools.islice(reversed(self._recent), self.last - sequence))
        return newest_first[::-1][:_MAX_BATCH]
