"""Makes room on a device: first from idle heap memory, then from idle buffers and regions."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from memlease_common.errors import Error, OutOfMemoryError
from memlease_common.units import MAX_SIZE, format_size
from memlease_server.core import moves, reclaim, requests, tiers
from memlease_server.core.explain import TIER_FLAGS
from memlease_server.core.model import Buffer, Lease, Pool, RegionMark
from memlease_server.core.node import Node
from memlease_server.core.requests import Limit, Request

_PING_SECONDS = 0.1  # How often a worker that is copying a region out must show that it is alive.
# A region must be asleep within this time, plus the time to copy it at this rate.
_SLEEP_GRACE_SECONDS = 30.0
_MIN_BYTES_PER_SECOND = 10 << 20
_NO_TIER = f"no tier has room for the idle memory (raise {TIER_FLAGS})"

Candidate = Buffer | RegionMark


class _Shortage(NamedTuple):
    size: int
    idle: dict[Lease, int]  # The idle heap bytes of each lease that the limit covers.
    candidates: list[Candidate]  # In eviction order, and no more than are needed.

    @property
    def can_be_met(self) -> bool:
        return sum(self.idle.values()) + sum(map(_size, self.candidates)) >= self.size


async def trim_heaps(node: Node, request: Request) -> bool:
    """Ask workers to release idle heap memory. Return whether anything was freed."""
    pool, start = request.pool, request.pool.total_freed
    if not (shortages := _shortages(node, request)):
        return False
    size, idle, _ = shortages[0]
    helps = not request.sizes or all(shortage.can_be_met for shortage in shortages)
    # The first pass also asks leases with nothing idle, because they may be dying or have a release
    # in flight. Asking all at once also makes unresponsive leases time out together.
    first, request.has_reclaimed = not request.has_reclaimed, True
    asked = [lease for lease in idle if first or (helps and idle[lease])]
    own = [lease for lease in asked if lease is request.caller.lease and idle[lease]]
    for group in own, [lease for lease in asked if lease not in own]:
        if (wanted := start + size - pool.total_freed) > 0:
            for lease in group:
                reclaim.request_heap(node, lease, pool, wanted if helps and idle[lease] else 0)
            await reclaim.await_answers(node, group, lambda: pool.total_freed >= start + size)
    _record_silent(request, asked)
    # A client updates its count of a framework's cached memory only when it is asked.
    if first and pool.total_freed == start and any(_idle(node, e, pool) > idle[e] for e in asked):
        return await trim_heaps(node, request)
    return pool.total_freed > start


def could_be_met(node: Node, request: Request) -> bool:
    return all(shortage.can_be_met for shortage in _shortages(node, request))


async def evict(node: Node, request: Request) -> bool:
    """Swap out idle buffers and parked regions. Return whether to retry the request.

    Nothing moves until enough candidates are found and their users have released them.
    """
    pool, start = request.pool, request.pool.total_freed
    chosen: dict[Candidate, None] = {}  # The buffers among them are locked.
    pool.swapping_in += request.swaps_in
    try:
        while True:
            if not (shortages := _shortages(node, request)):
                return bool(request.sizes)  # It may fit now, though nothing was freed for it.
            (size, _, candidates), *wider = shortages
            coming = sum(map(_size, chosen))
            candidates = [each for each in candidates if each not in chosen]
            more = _choose(candidates, size - coming)
            unreachable = any(
                not each._replace(size=each.size - coming).can_be_met for each in wider
            )
            if request.sizes and (more is None or unreachable):
                return await _wait_for_other_evictions(node, pool)
            more = candidates if more is None else more  # Under a lowered quota, any part helps.
            if not more:
                break
            chosen |= dict.fromkeys(more)
            await _lock_and_reclaim(node, request, more, chosen)
        if (needed := _choose(list(chosen), size)) is not None:
            spared = chosen.keys() - needed
            _deselect(node, chosen, [each for each in chosen if each in spared])
        regions_answered = await _swap_out(node, request, chosen)
    finally:
        pool.swapping_in -= request.swaps_in
        _deselect(node, chosen, list(chosen))
    return regions_answered or pool.total_freed > start


def _deselect(node: Node, chosen: dict[Candidate, None], candidates: list[Candidate]) -> None:
    for each in candidates:
        del chosen[each]
        if isinstance(each, Buffer):
            moves.unlock(node, each)


def _shortages(node: Node, request: Request) -> list[_Shortage]:
    """Return a shortage for each limit that the request exceeds, the narrowest limit first."""
    short = requests.shortages(node, request)
    if not request.sizes:  # A quota was lowered, and nothing else matters.
        short = [(quota, -quota.left) for quota in request.quotas() if quota.left < 0]
    return [_shortage(node, request, limit, size) for limit, size in short]


def _shortage(node: Node, request: Request, limit: Limit, size: int) -> _Shortage:
    pool = request.pool
    idle = {
        lease: _idle(node, lease, pool)
        for lease in node.leases.values()
        if (lease.holds or lease.charged[pool]) and limit.covers(lease.tenant, lease)
    }
    marks = [
        mark
        for mark in pool.marks
        if mark.parked and not mark.wanted and mark.lease in idle
        if not reclaim.is_silent(node, mark.lease)
    ]
    room = max(tier.capacity - tier.used for tier in tiers.below(node, pool))
    room = MAX_SIZE if request.swaps_in else room
    buffers, too_large = _idle_buffers(node, pool, limit, size, room, _spared(node, request))
    candidates = [*buffers, *(mark for mark in marks if _size(mark) <= room)]
    if (too_large or len(candidates) < len(buffers) + len(marks)) and not request.refusal:
        request.refusal = OutOfMemoryError(_NO_TIER, "tier")
    return _Shortage(size, idle, sorted(candidates, key=lambda each: _rank(pool, each)))


def _spared(node: Node, request: Request) -> Buffer | None:
    """Return the buffer that a waiting request will replace, if readers hold older versions.

    Those readers are about to move on to it, which frees the older versions without any copying.
    """
    current = node.published.get(request.replaces) if request.replaces else None
    if not current or node.scheduler.now >= request.deadline:
        return None
    return current if any(older.holds for older in current.superseded) else None


def _idle_buffers(
    node: Node, pool: Pool, limit: Limit, size: int, room: int, spared: Buffer | None
) -> tuple[list[Candidate], bool]:
    """Return idle buffers that total `size`, and whether any was skipped for exceeding `room`."""
    queues = [queue for payer, queue in pool.lru.items() if limit.covers(payer.tenant, payer.lease)]
    found: list[Candidate] = []
    in_use, too_large = [], False
    for buffer in heapq.merge(*queues, key=lambda each: _rank(pool, each)):
        if size <= 0 or (too_large and room < pool.granule):
            break
        if buffer.locked or (buffer.whole or buffer) is spared:
            continue
        if any(hold.wanted for hold in moves.blocking_holds(buffer)):
            in_use.append(buffer)
        elif _size(buffer) > room:
            too_large = True
        else:
            found.append(buffer)
            size -= _size(buffer)
    for buffer in in_use:  # This saves the next request from examining them again.
        moves.mark_used(node, buffer)
    return found, too_large


def _idle(node: Node, lease: Lease, pool: Pool) -> int:
    return lease.heap[pool] - node.live_heap(lease, pool)


def _size(candidate: Candidate) -> int:
    return candidate.memory.size if isinstance(candidate, Buffer) else candidate.size


def _rank(pool: Pool, candidate: Candidate) -> tuple[int, float]:
    owner = candidate if isinstance(candidate, Buffer) else candidate.lease
    since = candidate.used_at if isinstance(candidate, Buffer) else candidate.since
    return owner.priority + sum(pool.priorities.get(t, 0) for t in owner.tenant.lineage()), since


def _choose(candidates: list[Candidate], size: int) -> list[Candidate] | None:
    """Return the earliest candidates that total `size`, without any that are then unnecessary."""
    chosen, spare = [], -size
    for candidate in candidates:
        if spare >= 0:
            break
        chosen.append(candidate)
        spare += _size(candidate)
    if spare < 0:
        return None
    needed = []
    for candidate in reversed(chosen):
        if _size(candidate) <= spare:
            spare -= _size(candidate)
        else:
            needed.append(candidate)
    return needed[::-1]


async def _lock_and_reclaim(
    node: Node, request: Request, more: list[Candidate], chosen: dict[Candidate, None]
) -> None:
    """Lock the buffers in `more` and reclaim their holds. Deselect any that are still in use."""
    buffers = [each for each in more if isinstance(each, Buffer)]
    for buffer in buffers:
        buffer.locked = True
    await moves.reclaim_holds(node, buffers)
    for buffer in buffers:
        if (holds := moves.blocking_holds(buffer)) or buffer.inherited_by:
            _record_silent(request, [hold.lease for hold in holds])
            _deselect(node, chosen, [buffer])


async def _swap_out(node: Node, request: Request, chosen: dict[Candidate, None]) -> bool:
    """Swap out the chosen candidates. Return whether any region's owner has responded."""
    pool = request.pool
    if not (request.swaps_in or tiers.have_room(node, pool, [_size(each) for each in chosen])):
        request.refusal = OutOfMemoryError(_NO_TIER, "tier")
        return False
    # Workers move their own regions, while the daemon moves the buffers.
    marks = [each for each in chosen if isinstance(each, RegionMark) and each in pool.marks]
    why = _purpose(request)
    for mark in marks:
        mark.why_wanted = why
    reclaim.request_holds(node, marks)
    try:
        for buffer in [each for each in chosen if isinstance(each, Buffer)]:
            # New pages cost a third as much as reading a buffer back into them.
            fits = request.sizes == [_size(buffer)] and request.tenant.uid == buffer.tenant.uid
            await moves.swap_out(node, buffer, why, recycle=fits and request.swaps_in)
            _deselect(node, chosen, [buffer])
    except Error as failure:
        request.refusal = OutOfMemoryError(f"an idle buffer could not move: {failure}", "tier")
    await _wait_until_asleep(node, pool, marks)
    _record_silent(request, [mark.lease for mark in marks if mark in pool.marks])
    return any(mark not in pool.marks for mark in marks)


def _purpose(request: Request) -> str:
    if not request.sizes:
        return "evicted because a quota was lowered"
    who = f"pid {lease.pid}" if (lease := request.caller.lease) else "a command"
    return f"evicted because {who} needed {format_size(request.shown_size)}"


async def _wait_for_other_evictions(node: Node, pool: Pool) -> bool:
    """Wait for other requests' evictions, which may leave room to spare."""
    start = pool.total_freed
    await _wait_until_asleep(node, pool, [mark for mark in pool.marks if mark.wanted])
    while pool.leaving and pool.total_freed == start:
        await node.scheduler.wait(pool)
    return pool.total_freed > start


async def _wait_until_asleep(node: Node, pool: Pool, marks: list[RegionMark]) -> None:
    """Wait for regions to sleep, while their owners respond and the deadline has not passed."""
    deadline = (
        node.scheduler.now + _SLEEP_GRACE_SECONDS + sum(map(_size, marks)) / _MIN_BYTES_PER_SECOND
    )
    while marks := [m for m in marks if m in pool.marks and not reclaim.is_silent(node, m.lease)]:
        if node.scheduler.now >= deadline:
            return
        reclaim.request_holds(node, marks)
        await node.scheduler.wait(pool, node.scheduler.now + _PING_SECONDS)


def _record_silent(request: Request, leases: Iterable[Lease]) -> None:
    request.silent.update(dict.fromkeys(lease for lease in leases if reclaim.is_pending(lease)))
