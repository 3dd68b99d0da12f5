"""A request for memory on a device, and the limits and the queue that it is subject to.

A request is under up to four limits: the quotas of its lease, label and user, and the capacity.
Requests with a timeout wait in a queue. Memory that is freed under a limit goes to the first queued
request that the limit covers.

A request without a timeout may bypass the queue. Until the head of the queue is served, all such
requests together get no more than was free when the first of them arrived. A small request is thus
not refused while memory is unused, and many small requests cannot starve a large one.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from memlease_common.errors import OutOfMemoryError
from memlease_server.core import segments
from memlease_server.core.model import (
    Backing,
    Caller,
    Hold,
    Lease,
    Name,
    Pool,
    RegionMark,
    Tenant,
    ViewHold,
)
from memlease_server.core.node import Node


class Limit(NamedTuple):
    owner: Lease | Tenant | Pool
    total: int
    used: int

    @property
    def left(self) -> int:
        return self.total - self.used

    def covers(self, tenant: Tenant, lease: Lease | None) -> bool:
        return isinstance(self.owner, Pool) or self.owner in (lease, *tenant.lineage())


@dataclass(eq=False)
class Request:
    caller: Caller
    pool: Pool
    backing: Backing
    tenant: Tenant
    lease: Lease | None  # The lease to charge, in addition to the tenant.
    sizes: list[int]  # The smallest segments that would satisfy the request.
    preferred: list[int]
    shown_size: int  # What the user asked for.
    deadline: float
    only_if_free: bool = False
    will_retry: bool = False
    turn: Hold | None = None  # A region's mark. It waits only while other regions are in use.
    swaps_in: bool = False  # A swap-in frees room in a tier, so it may overfill one first.
    sparse: bool = False  # New host memory gets its pages from the copy that fills it.
    replaces: Name | None = None  # The name whose buffer the new memory will replace.
    obsolete: Callable[[], bool] = lambda: False  # If true, the request ends with no memory.

    ceiling: int = 0  # The capacity, or less if the driver turns out to have less.
    refusal: OutOfMemoryError | None = None  # The last error from the driver or a tier.
    silent: dict[Lease, None] = field(default_factory=dict)
    has_reclaimed: bool = False

    def __post_init__(self) -> None:
        self.size, self.ceiling = sum(self.sizes), self.pool.capacity

    def quotas(self) -> list[Limit]:
        pool, lease, found = self.pool, self.lease, []
        if lease and (quota := lease.quota_on(pool)) is not None:
            found.append(Limit(lease, quota, lease.charged[pool]))
        for tenant in self.tenant.lineage() if pool.quotas else ():
            if tenant in pool.quotas:
                found.append(Limit(tenant, pool.quotas[tenant], pool.by_tenant[tenant]))
        return found

    def capacity(self) -> Limit:
        return Limit(self.pool, self.ceiling, self.pool.used)

    def limits(self) -> list[Limit]:
        """Return the request's limits, the narrowest first."""
        return [*self.quotas(), self.capacity()]

    def misses(self) -> list[int]:
        return segments.cache_misses(self.pool, self.sizes, self.backing, self.tenant.uid)

    def descriptors_needed(self) -> int:
        return len(self.misses()) * self.pool.descriptors_for(self.backing)


def shortfall(node: Node, request: Request, limit: Limit) -> int:
    """Return how many more bytes must be free under a limit to serve the request."""
    pool, needed = request.pool, request.size
    if limit.owner is pool:
        needed = sum(request.misses()) + pool.cached
    cannot_wait = node.scheduler.now >= request.deadline
    if not (cannot_wait and request.size <= pool.bypass_bytes.get(limit.owner, limit.left)):
        needed += queued_ahead(node, request, limit)
    return needed - limit.left


def shortages(node: Node, request: Request) -> list[tuple[Limit, int]]:
    found = [(limit, shortfall(node, request, limit)) for limit in request.limits()]
    return [(limit, size) for limit, size in found if size > 0]


def charge_bypass(node: Node, request: Request) -> None:
    """Count a request that is about to be served against the allowance for bypassing."""
    bypass_bytes = request.pool.bypass_bytes
    for limit in request.limits():
        if request.size + queued_ahead(node, request, limit) > limit.left:
            bypass_bytes[limit.owner] = bypass_bytes.get(limit.owner, limit.left) - request.size


def queued_ahead(node: Node, request: Request, limit: Limit) -> int:
    """Return the bytes that earlier requests are waiting for under a limit.

    An earlier request does not count if it waits for its own quota. Nor does it count if it needs
    memory that later waiters hold, because they must proceed in order to free that memory. For the
    same reason, a process whose region is taking its turn never waits behind the queue.
    """
    pool, queue = request.pool, request.pool.queue
    place = queue.index(request) if request in queue else len(queue)
    in_turn = [mark.lease for mark in _turns_under_way(pool)]
    if not place or (request.caller.lease in in_turn and not request.turn):
        return 0
    room = limit.total - _bytes_in_use(
        node, pool, _waiters_with_memory(node, limit, [request, *queue[place:]])
    )
    return sum(
        other.size
        for other in queue[:place]
        if limit.covers(other.tenant, other.lease) and other.size <= room
        if all(other.size <= quota.left or quota.owner == limit.owner for quota in other.quotas())
    )


def deadlocked_with(node: Node, request: Request) -> list[Lease]:
    """Return the other leases in a cycle of waiters that each need the others' memory.

    Only the last request of the cycle is told, because its failure may be enough to end the
    deadlock.
    """
    pool = request.pool
    for limit in request.limits():
        holders = _waiters_with_memory(node, limit, pool.queue)
        cycle = [each for each in pool.queue if each.caller.lease in holders]
        room = limit.total - _bytes_in_use(node, pool, holders)
        if len(holders) > 1 and request is cycle[-1] and all(each.size > room for each in cycle):
            return [lease for lease in holders if lease is not request.caller.lease]
    return []


def turn_is_coming(request: Request) -> bool:
    """Return whether another region is taking its turn, or an earlier request is queued."""
    return request in request.pool.queue[1:] or bool(_turns_under_way(request.pool))


def would_be_helped(pool: Pool, lease: Lease, size: int) -> bool:
    """Return whether a queued request would fit if this lease released `size` bytes."""

    def fits(request: Request, more: int) -> bool:
        return all(
            request.size <= limit.left + more * limit.covers(lease.tenant, lease)
            for limit in request.limits()
        )

    return any(fits(request, size) and not fits(request, 0) for request in pool.queue)


def _turns_under_way(pool: Pool) -> list[RegionMark]:
    waiting = [each.turn for each in pool.queue]
    return [mark for mark in pool.marks if not mark.parked and mark not in waiting]


def _waiters_with_memory(node: Node, limit: Limit, waiters: list[Request]) -> list[Lease]:
    leases = {w.caller.lease: w.pool for w in waiters if limit.covers(w.tenant, w.lease)}
    return [lease for lease, pool in leases.items() if lease and _bytes_in_use(node, pool, [lease])]


def _bytes_in_use(node: Node, pool: Pool, leases: Collection[Lease]) -> int:
    """Return the bytes that these leases are using, and so would not release on request."""
    parked = sum(m.size for m in pool.marks if m.parked and m.lease in leases)
    viewed = {
        view.buffer
        for lease in leases
        for view in lease.holds_of(ViewHold)
        if view.wanted and view.buffer.device is pool
    }
    in_heaps = sum(node.live_heap(lease, pool) for lease in leases)
    return max(in_heaps - parked, 0) + sum(buffer.size for buffer in viewed)
