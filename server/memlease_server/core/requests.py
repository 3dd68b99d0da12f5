"""A request for room on a device, and what stands in its way.

Requests that may wait form a line, and what is freed goes to those at its front. A request that
cannot wait may go ahead of the line, but only with what was free when the line formed. So a
small request is not refused for a large one's sake while memory lies unused, and many small
requests cannot starve a large one.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from memlease._errors import OutOfMemoryError
from memlease_server.core import segments
from memlease_server.core.model import Backing, Caller, Hold, HoldKind, Lease, Node, Pool, Tenant


@dataclass(eq=False)
class Request:
    caller: Caller
    pool: Pool
    backing: Backing
    tenant: Tenant
    lease: Lease | None  # Who pays, beside the tenant.
    sizes: list[int]  # The least that will do.
    preferred: list[int]
    shown_size: int  # What the user asked for.
    deadline: float
    only_if_free: bool = False
    turn: Hold | None = None  # The mark of a region that waits only while others have their turn.

    ceiling: int = 0  # The capacity, or less if the driver turns out to have less.
    refusal: OutOfMemoryError | None = None  # The driver's, or a tier's.
    silent: dict[Lease, None] = field(default_factory=dict)
    has_asked: bool = False

    def __post_init__(self) -> None:
        self.size = sum(self.sizes)

    def quotas(self) -> list[tuple[int, int, Lease | None]]:
        """Each quota, what is left of it, and its lease unless it is the tenant's."""
        pool, lease, found = self.pool, self.lease, []
        for limit, used, whose in (
            (lease.quota if lease else None, lease.charged[pool] if lease else 0, lease),
            (pool.quotas.get(self.tenant), pool.by_tenant[self.tenant], None),
        ):
            if limit is not None:
                found.append((limit, limit - used, whose))
        return found

    def over_quota(self, size: int) -> bool:
        return any(size > left for _, left, _ in self.quotas())

    def misses(self) -> list[int]:
        return segments.misses(self.pool, self.sizes, self.backing, self.tenant.uid)

    def descriptors_needed(self) -> int:
        return len(self.misses()) * self.pool.descriptors_for(self.backing)


def lacking(node: Node, request: Request) -> int:
    """How many more bytes must be free on the device before it is this request's turn."""
    pool = request.pool
    may_pass = node.scheduler.now >= request.deadline and request.size <= pool.allowance
    needed = sum(request.misses()) + (0 if may_pass else ahead(node, request))
    return needed - (request.ceiling - pool.used - pool.cached)


def ahead(node: Node, request: Request) -> int:
    """Bytes that earlier requests wait for.

    One that waits for its own quota holds up nobody. Nor does one that needs memory which those
    behind it have: they must get on, if they are ever to free it.
    """
    pool, line = request.pool, request.pool.line
    place = line.index(request) if request in line else len(line)
    if not place:
        return 0
    room = pool.capacity - _kept_by(node, pool, _holders(node, [request, *line[place:]]))
    earlier = (other for other in line[:place] if not other.over_quota(other.size))
    return sum(other.size for other in earlier if other.size <= room)


def deadlocked_with(node: Node, request: Request) -> list[Lease]:
    """The others in a ring of waiters that each need more than all of them leave free.

    Only the ring's last request is told, since its giving up may be enough.
    """
    pool = request.pool
    holders = _holders(node, pool.line)
    ring = [each for each in pool.line if each.caller.lease in holders]
    if len(holders) < 2 or request is not ring[-1]:
        return []
    room = pool.capacity - _kept_by(node, pool, holders)
    if any(each.size <= room for each in ring):
        return []
    return [lease for lease in holders if lease is not request.caller.lease]


def has_turn_coming(request: Request) -> bool:
    """Whether another region is having its turn, or an earlier request is to decide first."""
    pool = request.pool
    waiting = [each.turn for each in pool.line]
    in_turn = (mark for mark in pool.marks if not mark.target.parked)
    return request in pool.line[1:] or any(mark not in waiting for mark in in_turn)


def _holders(node: Node, waiters: list[Request]) -> list[Lease]:
    leases = {each.caller.lease: each.pool for each in waiters}
    return [lease for lease, pool in leases.items() if lease and _kept_by(node, pool, [lease])]


def _kept_by(node: Node, pool: Pool, leases: Collection[Lease]) -> int:
    """What these leases have in use, and will not give up if they are asked."""
    parked = sum(m.target.size for m in pool.marks if m.target.parked and m.lease in leases)
    viewed = {
        hold.target
        for lease in leases
        for hold in lease.holds.values()
        if hold.kind is HoldKind.VIEW and hold.wanted and hold.target.device is pool
    }
    in_heaps = sum(node.live_heap(lease, pool) for lease in leases)
    return max(in_heaps - parked, 0) + sum(buffer.size for buffer in viewed)
