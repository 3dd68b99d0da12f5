"""Making room on a device, and waiting for it.

Room comes from the daemon's own cache, then from idle heaps, then from buffers with no live view.

Requests that may wait form a line, and what is freed goes to those at its front. A request that
cannot wait may go ahead of the line, but only with what was free when the line formed. So a
small request is not refused for a large one's sake while memory lies unused, and many small
requests cannot starve a large one.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from memlease._errors import Error, OutOfMemoryError
from memlease._units import format_size
from memlease_server.core import asks, moves, segments
from memlease_server.core.explain import out_of_memory
from memlease_server.core.model import Backing, Buffer, Caller, Lease, Node, Pool, Segment, Tenant

_POLL = 0.05  # A heap becomes idle without telling anyone, so a waiter looks this often.
_MAX_ROUNDS = 16  # Of freeing memory that someone else then takes.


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

    ceiling: int = 0  # The capacity, or less if the driver turns out to have less.
    refusal: OutOfMemoryError | None = None  # The driver's, or a tier's.
    silent: dict[Lease, None] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def quota_left(self) -> int | None:
        if self.lease is None or self.lease.quota is None:
            return None
        return self.lease.quota - self.lease.charged[self.pool]

    def over_quota(self, size: int) -> int:
        left = self.quota_left()
        return 0 if left is None else max(size - left, 0)


async def obtain(node: Node, request: Request) -> list[Segment]:
    pool, scheduler = request.pool, node.scheduler
    if not pool.line and _can_take(node, request, request.preferred):
        with contextlib.suppress(OutOfMemoryError):
            return await _take(node, request, request.preferred)

    request.ceiling = pool.capacity
    quota = request.lease.quota if request.lease else None
    if request.size > pool.capacity or (quota is not None and request.size > quota):
        raise _explain(node, request)
    if request.deadline > scheduler.now:
        if not pool.line:
            pool.allowance = pool.capacity - pool.used
        pool.line.append(request)
    try:
        while not (taken := await _try(node, request)):
            if scheduler.now >= request.deadline:
                raise _explain(node, request)
            await scheduler.wait(pool, min(request.deadline, scheduler.now + _POLL))
        return taken
    finally:
        _leave_line(node, request)


async def _try(node: Node, request: Request) -> list[Segment] | None:
    pool = request.pool
    request.ceiling, request.refusal = pool.capacity, None
    for _ in range(_MAX_ROUNDS):
        if not request.only_if_free and not request.over_quota(request.size):
            await segments.make_way(node, pool, lambda: _lacking(node, request))
            await segments.free_descriptors(node, _descriptors_needed(request))
        request.caller.check()
        if _lacking(node, request) <= 0 and _can_take(node, request, request.sizes):
            try:
                return await _take(node, request, request.sizes)
            except OutOfMemoryError as refusal:
                # Others use the device too. Believe the driver, but ask it for less next time.
                spare = min(refusal.free_bytes, request.size - pool.granule)
                request.ceiling, request.refusal = pool.used + pool.cached + spare, refusal
                continue
        freed_before = pool.freed_ever
        for relieve in () if request.only_if_free else (_trim_heaps, _move_buffers_out):
            if pool.freed_ever == freed_before:
                await relieve(node, request)
        if pool.freed_ever == freed_before:
            break
    return None


def _can_take(node: Node, request: Request, sizes: list[int]) -> bool:
    return not request.over_quota(sum(sizes)) and segments.fits(
        node, request.pool, sizes, request.backing, request.tenant.uid
    )


async def _take(node: Node, request: Request, sizes: list[int]) -> list[Segment]:
    pool = request.pool
    if pool.line and request.size + _ahead(request) > pool.capacity - pool.used:
        pool.allowance -= request.size
    _leave_line(node, request)
    return await segments.take(node, pool, sizes, request.backing, request.tenant, request.lease)


def _leave_line(node: Node, request: Request) -> None:
    if request in request.pool.line:
        request.pool.line.remove(request)
        node.scheduler.notify(request.pool)


def _ahead(request: Request) -> int:
    """Bytes that earlier requests wait for. One that waits for its own quota holds up nobody."""
    line = request.pool.line
    earlier = line[: line.index(request)] if request in line else line
    return sum(other.size for other in earlier if not other.over_quota(other.size))


def _misses(request: Request) -> list[int]:
    return segments.misses(request.pool, request.sizes, request.backing, request.tenant.uid)


def _descriptors_needed(request: Request) -> int:
    return len(_misses(request)) * request.pool.descriptors_for(request.backing)


def _lacking(node: Node, request: Request) -> int:
    """How many more bytes must be free on the device before it is this request's turn."""
    pool = request.pool
    may_pass = node.scheduler.now >= request.deadline and request.size <= pool.allowance
    needed = sum(_misses(request)) + (0 if may_pass else _ahead(request))
    return needed - (request.ceiling - pool.used - pool.cached)


def _shortage(node: Node, request: Request) -> tuple[int, list[Lease], list[Buffer]]:
    """The bytes to find, and the leases and buffers that may have them."""
    pool, lease = request.pool, request.lease
    if lease and (size := request.over_quota(request.size)):
        return size, [lease], _movable(pool, lease.buffers)
    # Even a lease with nothing idle is asked: it may be dying, or have a release on its way.
    holds = [hold for buffer in node.buffers.values() for hold in buffer.holds]
    involved = {hold.lease for hold in holds if hold.wanted}
    leases = [each for each in node.leases.values() if each.charged[pool] or each in involved]
    return _lacking(node, request), leases, _movable(pool, node.buffers.values())


def _movable(pool: Pool, buffers: Iterable[Buffer]) -> list[Buffer]:
    """Those not known to be in use, in the order in which they should go."""
    found = [
        buffer
        for buffer in buffers
        if not buffer.locked and buffer.memory.pool is pool and not moves.why_fixed(buffer)
        if not any(hold.wanted for hold in moves.obstacles(buffer))
    ]
    return sorted(found, key=lambda buffer: (buffer.priority, buffer.used_at))


async def _trim_heaps(node: Node, request: Request) -> None:
    pool = request.pool
    size, leases, buffers = _shortage(node, request)
    if size <= 0:
        return
    idle = {lease: lease.heap[pool] - node.live_heap(lease, pool) for lease in leases}
    helps = sum(idle.values()) + sum(buffer.memory.size for buffer in buffers) >= size
    goal = pool.freed_ever + size
    own = [lease for lease in leases if lease is request.caller.lease and idle[lease]]
    for group in own, [lease for lease in leases if lease not in own]:
        wanted = goal - pool.freed_ever
        if wanted > 0:
            for lease in group:
                asks.want_heap(node, lease, pool, wanted if helps and idle[lease] else 0)
            await asks.hear_from(node, group, lambda: pool.freed_ever >= goal)
    _note_silent(request, leases)


async def _move_buffers_out(node: Node, request: Request) -> None:
    """Moves nothing until it has found, and cleared with their users, enough buffers."""
    chosen: list[Buffer] = []
    try:
        while True:
            size, _, candidates = _shortage(node, request)
            more = _choose(candidates, size - sum(buffer.memory.size for buffer in chosen))
            if more is None:
                return
            if not more:
                break
            for buffer in more:
                buffer.locked = True
            chosen += more
            await moves.ask_to_let_go(node, more)
            for buffer in more:
                if holds := moves.obstacles(buffer):
                    _note_silent(request, [hold.lease for hold in holds])
                    chosen.remove(buffer)
                    moves.unlock(node, buffer)
        await _move_out(node, request, _choose(chosen, size) or [])
    finally:
        for buffer in chosen:
            moves.unlock(node, buffer)


async def _move_out(node: Node, request: Request, buffers: list[Buffer]) -> None:
    room = sum(tier.capacity - tier.used for tier in moves.tiers_below(node, request.pool))
    if sum(buffer.size for buffer in buffers) > room:
        request.refusal = OutOfMemoryError("no tier has room for the idle buffers", "tier")
        return
    try:
        for buffer in buffers:
            await moves.swap_out(node, buffer)
    except Error as failure:
        request.refusal = OutOfMemoryError(f"an idle buffer could not move: {failure}", "tier")


def _choose(candidates: list[Buffer], size: int) -> list[Buffer] | None:
    """The earliest candidates that add up to `size`, less any that the rest make needless."""
    chosen, spare = [], -size
    for buffer in candidates:
        if spare >= 0:
            break
        chosen.append(buffer)
        spare += buffer.memory.size
    if spare < 0:
        return None
    needed = []
    for buffer in reversed(chosen):
        if buffer.memory.size <= spare:
            spare -= buffer.memory.size
        else:
            needed.append(buffer)
    return needed[::-1]


def _note_silent(request: Request, leases: Iterable[Lease]) -> None:
    request.silent.update(dict.fromkeys(lease for lease in leases if asks.is_pending(lease)))


def _explain(node: Node, request: Request) -> OutOfMemoryError:
    pool, refusal = request.pool, request.refusal
    cause, free = "capacity", max(request.ceiling - pool.used, 0)
    limit = f"{format_size(free)} of {format_size(pool.capacity)} is free"
    if request.over_quota(request.size) and (left := request.quota_left()) is not None:
        cause, free = "quota", max(left, 0)
        limit = f"{format_size(free)} of this lease's quota is left"
    elif node.descriptors + _descriptors_needed(request) > node.descriptor_limit:
        cause, limit = "descriptors", f"the daemon has all {node.descriptor_limit} in use"
    elif refusal:
        cause = "descriptors" if refusal.cause == "descriptors" else cause
        limit += f", and {refusal}"
    elif ahead := _ahead(request):
        limit += f", and earlier requests wait for {format_size(ahead)}"

    silent = [lease.pid for lease in request.silent if asks.is_pending(lease)]
    return out_of_memory(node, pool, cause, request.shown_size, free, limit, silent)
