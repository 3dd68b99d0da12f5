"""The daemon's whole state, which every operation of the core takes."""

import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence

from memlease_common.errors import (
    NotFoundError,
    quote,
)
from memlease_server.core.events import Events
from memlease_server.core.model import (
    Buffer,
    ClaimHold,
    Lease,
    Name,
    Pool,
    PoolKind,
    Recordable,
    Rules,
    Segment,
)
from memlease_server.core.scheduler import Scheduler


class Node:
    """Everything that the daemon knows."""

    def __init__(
        self,
        scheduler: Scheduler,
        pools: Sequence[Pool],
        *,
        descriptor_limit: int,
        cache_seconds: float,
        first_id: int = 1,
        shared: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.pools = list(pools)
        self.devices = {p.id: p for p in pools if p.kind in (PoolKind.HOST, PoolKind.GPU)}
        self.tiers = [pool for pool in pools if pool.id not in self.devices]
        self.cache_seconds = cache_seconds
        self.descriptor_limit = descriptor_limit
        self.shared = shared
        self.descriptors: Counter[int] = Counter()  # By uid.
        self.layout_bytes: Counter[int] = Counter()  # By uid.
        self.buffer_counts: Counter[int] = Counter()  # By uid.

        self.leases: dict[int, Lease] = {}
        self.lease_counts: Counter[int] = Counter()  # By uid.
        self.segments: dict[int, Segment] = {}
        self.buffers: dict[int, Buffer] = {}
        self.value_count = 0  # The buffers whose role is VALUE.
        self.aliases: dict[tuple[int, int], Buffer] = {}  # By uid and alias.
        self.left_slots: dict[int, Buffer] = {}  # By `copied_to`.
        self.published: dict[Name, Buffer] = {}
        self.reserved: dict[Name, Buffer | ClaimHold] = {}
        self.in_transit: dict[Buffer, None] = {}  # Some may already have been received.
        self.configured: Rules = {}
        self.lost: dict[Name, Buffer] = {}
        # What has changed since the last commit to the catalogue. None stands for the quotas.
        self.changed: dict[Recordable | None, None] = {}
        self.reclaims_due_at: float | None = None  # The deadline of the latest reclaim request.
        self.events = Events(scheduler)
        self.ids: Iterator[int] = itertools.count(first_id)
        self.lease_ids: Iterator[int] = itertools.count(1)
        self.epoch = 0.0  # Converts the scheduler's time to Unix time, from which versions come.
        self.last_version = 0
        # By the lock file of an ended lease, its pid and those of its visible forked children.
        self.forks: dict[str, tuple[int, list[int]]] = {}
        # The tables of small values are outside the core, and follow it through these.
        self.on_lease_closed: Callable[[Lease], None] = lambda lease: None
        self.on_shortage: Callable[[Pool], None] = lambda pool: None
        self.on_slot_left: Callable[[Buffer], None] = lambda buffer: None
        self.pinning_pids_of_table: Callable[[Buffer], list[int]] = lambda piece: []
        self.ask_viewers_of_slot: Callable[[Buffer], Awaitable[list[str]]] | None = None
        self.before_swapping_slab: Callable[[Buffer], Awaitable[None]] | None = None

    def device(self, device_id: str) -> Pool:
        if device_id in self.devices:
            return self.devices[device_id]
        raise NotFoundError(
            f"the daemon has no device {quote(device_id)}, only {', '.join(self.devices)}"
        )

    def mark_changed(self, item: Recordable | None) -> None:
        self.changed[item] = None

    def room(self, limit: int, taken: Counter[int], uid: int) -> int:
        """Return how many more a user may take. On a shared daemon, at most half of the rest."""
        left = limit - taken.total()
        return (left - taken[uid]) // 2 if self.shared else left

    def reader_pids(self, buffer: Buffer) -> set[int]:
        """Return a buffer's holders, and the forked children for which it is kept."""
        names = (name for each in (buffer, *buffer.parts.values()) for name in each.inherited_by)
        children = (self.forks[name][1] for name in names if name in self.forks)
        return set(buffer.holder_pids).union(*children)

    def descriptors_left(self, uid: int) -> int:
        return max(self.room(self.descriptor_limit, self.descriptors, uid), 0)

    def live_heap(self, lease: Lease, pool: Pool) -> int:
        """Return the live heap bytes that the client reports, clamped to its heap's size."""
        claimed = lease.counters[list(self.devices).index(pool.id)] if lease.counters else 0
        return min(max(claimed, 0), lease.heap[pool])
