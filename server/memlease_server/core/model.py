"""The things that the daemon tracks: pools, segments, leases, holds and buffers.

A dict whose values are None is used as an ordered set, so that the core is deterministic.
"""

from __future__ import annotations

import enum
import functools
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from memlease_common.errors import (
    DaemonUnavailableError,
    InvalidArgumentError,
    quote,
)
from memlease_common.policy import Policy
from memlease_common.quota import smallest_cap
from memlease_common.units import round_up
from memlease_server.core.scheduler import Cancelled

H = TypeVar("H", bound="Hold")

# Python's options come first. -W and -X take a value, and after -c there is no script.
_PYTHON_SCRIPT = re.compile(r"(?:\S*/)?python\S*(?: -[WX] \S+| -(?![a-zA-Z]*c )\S+)*+ ([^-\[]\S*)")


class PoolKind(enum.Enum):
    HOST = "host"
    GPU = "gpu"
    PINNED = "pinned_host"
    DISK = "disk"


class Backing(enum.Enum):
    BUDGET = enum.auto()  # The client allocates the memory itself. The daemon makes nothing.
    SHARED = enum.auto()  # A memfd, a VMM handle or a swap file.
    LEGACY = enum.auto()  # A cuMemAlloc block.


class SegmentState(enum.Enum):
    USED = enum.auto()
    CACHED = enum.auto()
    RETIRING = enum.auto()  # To be destroyed, once nobody maps it.
    GONE = enum.auto()


class BufferState(enum.Enum):
    DRAFT = enum.auto()
    PUBLISHED = enum.auto()
    UNLINKED = enum.auto()  # Has no name, and lasts while something holds it.
    GONE = enum.auto()
    LOST = enum.auto()  # Only the name remains: the memory was lost in a restart.


class Role(enum.Enum):
    VALUE = enum.auto()  # What users put, and the only role whose names they see.
    PART = enum.auto()  # Holds the arrays of a value that are on another device.
    DIRECTORY = enum.auto()  # Holds the names of a tenant's table of small values.
    SLAB = enum.auto()  # Holds the bytes of many small values.
    NAMES = enum.auto()  # Holds the names of one slab's values, and is always on disk.


TRANSITIONS: dict[enum.Enum, set[enum.Enum]] = {
    SegmentState.USED: {SegmentState.CACHED, SegmentState.RETIRING, SegmentState.GONE},
    SegmentState.CACHED: {SegmentState.USED, SegmentState.RETIRING},
    SegmentState.RETIRING: {SegmentState.GONE},
    BufferState.DRAFT: {BufferState.PUBLISHED, BufferState.UNLINKED},
    BufferState.PUBLISHED: {BufferState.UNLINKED},
    BufferState.UNLINKED: {BufferState.GONE},
}


class BrokenInvariant(Exception):
    """The core has a bug. An invalid request never causes this error."""


def advance(item: Segment | Buffer, state: Any) -> None:
    if state not in TRANSITIONS.get(item.state, ()):
        raise BrokenInvariant(f"{item.id} cannot go from {item.state} to {state}")
    item.state = state


class Tenant(NamedTuple):
    uid: int
    label: str = ""

    def __str__(self) -> str:
        return self.label or str(self.uid)

    def lineage(self) -> tuple[Tenant, ...]:
        """Return the tenants whose quotas apply: this one and, for a label, its user."""
        return (self, Tenant(self.uid)) if self.label else (self,)


class Peer(NamedTuple):
    """The user at the other end of a connection."""

    uid: int
    groups: frozenset[int] = frozenset()
    admin: bool = False


NOBODY = Peer(-1)  # A caller without a token on a shared daemon's gRPC socket.
REMOTE = Peer(-2)  # A caller over TCP, where memory is not served.


class Readers(NamedTuple):
    gid: int | None = None
    everyone: bool = False


class Receivers(NamedTuple):
    """The processes that could receive a buffer in transit. See lease.proto."""

    channels: tuple[str, ...] = ()
    processes: tuple[tuple[int, int], ...] = ()  # Pairs of a pid and its start time.
    piped: bool = False
    hidden: bool = False  # The daemon may not be able to see them.
    sender: int = 0  # The sender's pid, once its lease has ended.


PRIVATE = Readers()
UNKNOWN = Receivers()
MISSING = object()  # The handle of a segment that only an earlier daemon had.

Name = tuple[Tenant, str]
Rules = dict[tuple[str, str, Tenant], int]  # By "quota" or "priority", a device's id, and tenant.


class LruKey(NamedTuple):
    """Groups the buffers that share the same limits and the same eviction priority."""

    tenant: Tenant
    lease: Lease | None
    priority: int


@dataclass(eq=False, repr=False)
class Pool:
    """A device or a tier."""

    kind: PoolKind
    name: str
    capacity: int
    granule: int
    policy: Policy = field(default_factory=Policy)
    uuid: str = ""

    used: int = 0
    cached: int = 0  # Retiring segments count here too.
    swapped: int = 0
    total_freed: int = 0  # Shows a waiter that memory was freed, even if it was taken again.
    by_tenant: Counter[Tenant] = field(default_factory=Counter)  # A user's total includes labels.
    cache: dict[tuple[int, int], dict[Segment, None]] = field(default_factory=dict)  # uid, size
    oldest_first: dict[Segment, None] = field(default_factory=dict)  # The cached segments.
    # Swap files that still equal their resident buffer. They count as cached, and go last.
    clean: dict[Buffer, Segment] = field(default_factory=dict)
    retiring: dict[Segment, None] = field(default_factory=dict)
    quotas: dict[Tenant, int] = field(default_factory=dict)
    priorities: dict[Tenant, int] = field(default_factory=dict)
    marks: dict[RegionMark, None] = field(default_factory=dict)
    # The buffers here that could move to a tier now, the least recently used first.
    lru: dict[LruKey, OrderedDict[Buffer, None]] = field(default_factory=dict)
    by_size: dict[int, dict[Buffer, None]] = field(default_factory=dict)  # The buffers here.
    leaving: int = 0  # Moves to a tier that are under way.
    swapping_in: int = 0  # Requests that are evicting to swap in. They may overdraw a tier.
    overdrawn: bool = False  # True if the pool has ever exceeded its capacity.
    expiring_cache: bool = False
    queue: list[Any] = field(default_factory=list)  # Requests that wait for room.
    # For each limit, the bytes that requests without a timeout may still take ahead of the queue.
    bypass_bytes: dict[object, int] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.uuid or self.name

    @property
    def free(self) -> int:
        return self.capacity - self.used - self.cached

    def exact(self, size: int) -> int:
        return round_up(max(size, 1), self.granule)

    def rounded(self, size: int) -> int:
        return self.exact(self.policy.round(max(size, 1)))

    def descriptors_for(self, backing: Backing) -> int:
        """Return how many descriptors the daemon keeps open for one segment."""
        return backing is Backing.SHARED and self.kind in (PoolKind.HOST, PoolKind.PINNED)


@dataclass(eq=False, repr=False, slots=True)
class Segment:
    id: int
    pool: Pool
    size: int
    backing: Backing
    tenant: Tenant
    lease: Lease | None = None  # The lease that is charged, in addition to the tenant.
    state: SegmentState = SegmentState.USED
    handle: Any = None  # The back end's object, which is opaque to the core.
    users: int = 1  # A heap or a buffer, and the blocks lent from that heap.
    recycled: bool = False
    sparse: bool = False  # True until the copy that fills it has allocated its pages.
    reusable: bool = True
    stored: bool = True  # False if the descriptor store did not take it.
    exposed: bool = False  # True once another user has received its descriptor.
    freed_at: float = 0.0
    mappings: dict[MappingHold, None] = field(default_factory=dict)


class Extent(NamedTuple):
    segment: Segment
    offset: int
    size: int


@dataclass(eq=False, repr=False, slots=True)
class Buffer:
    id: int
    tenant: Tenant
    name: str
    size: int
    device: Pool
    layout: bytes = b""
    backing: Backing = Backing.SHARED
    persistent: bool = True
    replace: bool = False
    ttl: float | None = None
    priority: int = 0
    readers: Readers = PRIVATE
    role: Role = Role.VALUE
    version: int = 0
    alias: int = 0  # The id by which its owner knows it, if it has been in a table.

    state: BufferState = BufferState.DRAFT
    segment: Segment | None = None  # None only while it is being created, and when it is gone.
    offset: int = 0
    snapshot: Segment | None = None
    creator: Lease | None = None  # Set while the buffer would end with this lease.
    request_id: int = 0
    expires_at: float | None = None
    used_at: float = 0.0  # For the order of eviction. A move counts too.
    last_use: float = 0.0  # When a caller last used it.
    saved_use: float = 0.0  # The catalogue's `last_use`, which is ahead so that it seldom changes.
    creator_pid: int = 0
    program: str = ""  # Of the process that created it.
    lru_key: LruKey | None = None  # Its key in the device's `lru`.
    locked: bool = False
    move: Any = None  # The Copy that is under way.
    holds: dict[ViewHold | ReferenceHold, None] = field(default_factory=dict)
    loan: LoanHold | None = None
    claim: ClaimHold | None = None  # The claim under which this draft was created.
    original_id: int = 0  # For a lost name, the id of the buffer that had it.
    orphaned_messages: int = 0  # Messages in transit whose sender has ended.
    receivers: Receivers = UNKNOWN
    inherited_by: tuple[str, ...] = ()  # The lock files of ended leases whose children map it.
    name_released: bool = False  # A draft that no longer reserves its name.
    superseded: tuple[Buffer, ...] = ()  # Earlier buffers of this name that readers may still hold.

    whole: Buffer | None = None  # For a part, the buffer that it belongs to.
    parts: dict[int, Buffer] = field(default_factory=dict)  # By number.
    slab: Buffer | None = None  # Set if its memory is a slot of this slab, and moves with the slab.
    copied_to: int = 0  # For a slot that is still viewed, the id of the buffer that has left it.
    slot_size: int = 0  # For a slab.
    in_slots: dict[Buffer, None] = field(default_factory=dict)  # The buffers whose `slab` this is.
    names_of: int = 0  # For the role NAMES, the slab's id.
    overridden: tuple[str, ...] = ()  # For a directory, names that changed while it was missing.

    @property
    def key(self) -> Name:
        if self.role is Role.VALUE:
            return self.tenant, self.name
        # No caller can have this label, so no caller can list or look up the name.
        return Tenant(self.tenant.uid, f"{self.tenant.label}/"), str(self.id)

    @property
    def is_table(self) -> bool:
        return self.role in (Role.DIRECTORY, Role.SLAB, Role.NAMES)

    @property
    def memory(self) -> Segment:
        if self.segment is None:
            raise BrokenInvariant(f"buffer {self.id} has no memory")
        return self.segment

    @property
    def views(self) -> list[ViewHold]:
        return [hold for hold in self.holds if isinstance(hold, ViewHold)]

    @property
    def holder_pids(self) -> list[int]:
        """The processes that keep the buffer, or one of its parts, from being freed."""
        holds = (hold for each in (self, *self.parts.values()) for hold in each.holds)
        return sorted({hold.lease.pid for hold in holds})

    @property
    def is_held(self) -> bool:
        if self.whole or self.in_slots or self.copied_to:
            return True
        return bool(self.holds or self.locked or self.orphaned_messages or self.inherited_by)

    @property
    def resident(self) -> bool:
        return self.segment is None or self.segment.pool is self.device

    def __str__(self) -> str:
        return f"buffer {quote(self.name)}" if self.name else "a lent block"


@dataclass(eq=False, repr=False, slots=True)
class Hold:
    """One resource that a lease holds. Each kind of resource has a subclass."""

    id: int
    lease: Lease
    request_id: int  # The call that granted it.
    # True once a reclaim request has named it. The client will release it as soon as it can.
    wanted: bool = field(default=False, kw_only=True)


@dataclass(eq=False, repr=False, slots=True)
class SegmentHold(Hold):
    """A hold on memory that the client may have a descriptor for."""

    segment: Segment


@dataclass(eq=False, repr=False, slots=True)
class HeapHold(SegmentHold):
    """The segment is part of the lease's heap."""


@dataclass(eq=False, repr=False, slots=True)
class MappingHold(SegmentHold):
    """The client has a buffer's segment mapped, whether or not an array uses the mapping."""

    writable: bool


@dataclass(eq=False, repr=False, slots=True)
class CopyHold(SegmentHold):
    """The segment is in a tier, and stores `size` bytes that the client has moved off `device`."""

    device: Pool
    size: int


@dataclass(eq=False, repr=False, slots=True)
class BufferHold(Hold):
    buffer: Buffer


@dataclass(eq=False, repr=False, slots=True)
class ViewHold(BufferHold):
    """The buffer is in use, so it can be neither moved nor freed."""

    writable: bool


@dataclass(eq=False, repr=False, slots=True)
class ReferenceHold(BufferHold):
    """The buffer may be moved, but not freed."""

    in_transit: bool = False  # The hold is on behalf of a receiver that has yet to take its own.


@dataclass(eq=False, repr=False, slots=True)
class LoanHold(BufferHold):
    """The buffer is a block of this lease's heap, which another process has borrowed."""


@dataclass(eq=False, repr=False, slots=True)
class ClaimHold(Hold):
    """The name is reserved for a buffer that this lease is about to create."""

    name: Name


@dataclass(eq=False, repr=False, slots=True)
class RegionMark(Hold):
    """A region of `size` bytes is parked or, if `parked` is false, is taking its turn."""

    pool: Pool
    size: int
    parked: bool
    since: float
    why_wanted: str = "evicted"


@dataclass(eq=False, repr=False, slots=True)
class SavedResponse:
    """A call's response, kept in case the client repeats the call after a restart."""

    id: int
    lease: Lease
    request_id: int
    response: bytes


@dataclass
class PendingReclaim:
    heap_bytes: dict[Pool, int] = field(default_factory=dict)
    holds: dict[Hold, None] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Lease:
    id: int
    tenant: Tenant
    pid: int
    priority: int = 0
    quota: int | None = None
    peer: Peer = NOBODY
    device_quotas: dict[str, int] = field(default_factory=dict)  # By a device's id, or EVERY_GPU.
    counters: Sequence[int] = ()  # Live heap bytes by device, which the client keeps up to date.

    command: str = ""
    regions: Sequence[tuple[str, Pool, str]] = ()  # The name and the state that the client reports.

    key: bytes = b""  # The secret with which the client resumes the lease after a restart.
    birth: int = 0  # The process's start time, which guards against reuse of the pid.
    lock_file: str = ""
    recovered: bool = False  # An earlier daemon opened it.
    disconnected: bool = False  # It is recovered, and its client has not reconciled yet.
    saved_responses: deque[SavedResponse] = field(default_factory=deque)

    # The calls that an earlier daemon recorded a result of, which the client may repeat.
    recovered_requests: set[int] = field(default_factory=set)

    open: bool = True
    small_puts: int = 0  # How many values it has published that a table could have held.
    small_put_at: float = 0.0
    holds: dict[int, Hold] = field(default_factory=dict)
    buffers: dict[Buffer, None] = field(default_factory=dict)  # The buffers that end with it.
    charged: Counter[Pool] = field(default_factory=Counter)
    heap: Counter[Pool] = field(default_factory=Counter)
    orphaned_heap: Counter[Pool] = field(default_factory=Counter)  # The heap when it was closed.
    cancelled_requests: deque[int] = field(default_factory=lambda: deque(maxlen=64))

    reclaims_sent: int = 0
    reclaims_answered: int = 0
    reclaim_sent_at: float = 0.0  # In the scheduler's running time.
    next_reclaim: PendingReclaim | None = None

    def holds_of(self, kind: type[H]) -> list[H]:
        return [hold for hold in self.holds.values() if isinstance(hold, kind)]

    @functools.cached_property
    def program(self) -> str:
        """The name of the script or the module that the process runs, or else of its executable."""
        script = _PYTHON_SCRIPT.match(self.command)
        return (script[1] if script else self.command.partition(" ")[0]).rpartition("/")[2][:40]

    def quota_on(self, pool: Pool) -> int | None:
        if not self.device_quotas:
            return self.quota
        return smallest_cap(self.quota, self.device_quotas, pool.id)


Recordable = Lease | Buffer | Hold | SavedResponse  # What the catalogue has a record of.


@dataclass(slots=True)
class Caller:
    """The maker of a call. The descriptors for the response are collected in `descriptors`."""

    tenant: Tenant
    lease: Lease | None = None
    request_id: int = 0
    descriptors: list[int] = field(default_factory=list)
    peer: Peer = NOBODY

    def owns(self, buffer: Buffer) -> bool:
        return buffer.tenant.uid == self.tenant.uid

    def may_read(self, buffer: Buffer) -> bool:
        shared = buffer.readers.everyone or buffer.readers.gid in self.peer.groups
        return self.owns(buffer) or (shared and buffer.state is not BufferState.DRAFT)

    def check(self) -> None:
        """Raise if the lease has ended or the call is cancelled. Call this after each await."""
        if self.lease is None:
            return
        if not self.lease.open:
            raise DaemonUnavailableError("this lease has ended: open a new one")
        if self.request_id in self.lease.cancelled_requests:
            raise Cancelled

    def require_lease(self) -> Lease:
        if self.lease is None:
            raise InvalidArgumentError(
                "this call needs a lease: open one with OpenLease, and send its token"
            )
        self.check()
        return self.lease
