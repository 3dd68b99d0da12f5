"""Obtains memory on a device: takes what is free, makes room, or waits.

Room is made first from the daemon's own cache, then from idle heap memory, and then by evicting
parked regions and buffers with no live view.
"""

import contextlib
import math

from memlease_common.errors import OutOfMemoryError
from memlease_common.units import format_size
from memlease_server.core import eviction, reclaim, requests, segments
from memlease_server.core.events import Kind
from memlease_server.core.explain import out_of_memory, recorded
from memlease_server.core.model import Backing, Caller, Lease, Pool, PoolKind, Segment, Tenant
from memlease_server.core.node import Node
from memlease_server.core.requests import Request

_POLL = 0.05  # Seconds. Waiters poll, because a heap becomes idle without a message.
_MAX_ROUNDS = 16  # How often to free memory again when other requests take it first.
_DEADLOCK_SECONDS = 1.0  # Time for another thread of a waiting process to free memory.


async def obtain(node: Node, request: Request) -> list[Segment]:
    """Return the segments for a request, or raise `OutOfMemoryError` at its deadline."""
    pool = request.pool
    if not pool.queue and _can_take(node, request, request.preferred):
        with contextlib.suppress(OutOfMemoryError):
            return await _take(node, request, request.preferred)

    if any(request.size > limit.total for limit in request.limits()):
        raise _out_of_memory(node, request)
    if request.deadline > node.scheduler.now:
        pool.queue.append(request)
    try:
        return await _wait(node, request)
    finally:
        _leave_queue(node, request)


async def set_quota(node: Node, pool: Pool, tenant: Tenant, quota: int | None) -> None:
    """Set a quota, and reclaim idle memory above it. Memory that is in use stays."""
    if quota is None:
        pool.quotas.pop(tenant, None)
    else:
        pool.quotas[tenant] = quota
    node.mark_changed(None)
    message = f"the quota on {pool.name} is {'removed' if quota is None else format_size(quota)}"
    node.events.note(Kind.QUOTA_CHANGED, tenant, device=pool.name, size=quota or 0, message=message)
    node.scheduler.notify(pool)
    node.on_shortage(pool)
    empty_request = Request(Caller(tenant), pool, Backing.BUDGET, tenant, None, [], [], 0, 0.0)
    for _ in range(_MAX_ROUNDS):
        if not await _free_memory(node, empty_request):
            return


async def _wait(node: Node, request: Request) -> list[Segment]:
    """Repeat `_try` until it succeeds, the deadline passes, or waiting would be a deadlock."""
    scheduler, stuck_since = node.scheduler, math.inf
    while not request.obsolete():
        worth_waiting = not request.turn or requests.turn_is_coming(request)
        if taken := await _try(node, request):
            return taken
        worth_waiting = worth_waiting or requests.turn_is_coming(request)
        if scheduler.now >= request.deadline or not worth_waiting:
            raise _out_of_memory(node, request)
        others = requests.deadlocked_with(node, request)
        stuck_since = min(stuck_since, scheduler.now) if others else math.inf
        if scheduler.now >= stuck_since + _DEADLOCK_SECONDS:
            raise _out_of_memory(node, request, others)
        await scheduler.wait(request.pool, min(request.deadline, scheduler.now + _POLL))
    return []


async def _try(node: Node, request: Request) -> list[Segment] | None:
    """Make room and take the segments. Return None if no more room can be made now."""
    pool = request.pool
    request.ceiling, request.refusal = pool.capacity, None
    if not request.only_if_free:
        node.on_shortage(pool)
    for _ in range(_MAX_ROUNDS):
        if not request.only_if_free:
            await segments.shrink_cache(
                node, pool, lambda: requests.shortfall(node, request, request.capacity())
            )
            await segments.free_descriptors(node, request.tenant.uid, request.descriptors_needed())
        request.caller.check()
        if not requests.shortages(node, request) and _can_take(node, request, request.sizes):
            try:
                return await _take(node, request, request.sizes)
            except OutOfMemoryError as refusal:
                # Other programs use the device too. Lower the ceiling to what the driver has.
                spare = min(refusal.free_bytes, request.size - pool.granule)
                request.ceiling, request.refusal = pool.used + pool.cached + spare, refusal
        elif request.only_if_free or not await _free_memory(node, request):
            break
    if not _must_overdraw(node, request):
        return None
    pool.overdrawn = True
    return await _take(node, request, request.sizes)


def _must_overdraw(node: Node, request: Request) -> bool:
    """Return whether a swap-in to the host is blocked only because the disk tier is full.

    The host then exceeds its capacity. That frees a swap file, so the next request can evict.
    """
    pool, refusal = request.pool, request.refusal
    return (
        request.swaps_in
        and pool.kind is PoolKind.HOST
        and refusal is not None
        and refusal.cause == "tier"
        and all(request.size <= quota.left for quota in request.quotas())
        and request.descriptors_needed() <= node.descriptors_left(request.tenant.uid)
        and eviction.could_be_met(node, request)
    )


async def _free_memory(node: Node, request: Request) -> bool:
    return await eviction.trim_heaps(node, request) or await eviction.evict(node, request)


def _can_take(node: Node, request: Request, sizes: list[int]) -> bool:
    return all(sum(sizes) <= quota.left for quota in request.quotas()) and segments.fits(
        node, request.pool, sizes, request.backing, request.tenant.uid
    )


async def _take(node: Node, request: Request, sizes: list[int]) -> list[Segment]:
    pool = request.pool
    if pool.queue:
        requests.charge_bypass(node, request)
        _leave_queue(node, request)
    return await segments.take(
        node, pool, sizes, request.backing, request.tenant, request.lease, sparse=request.sparse
    )


def _leave_queue(node: Node, request: Request) -> None:
    pool = request.pool
    if request in pool.queue:
        if request is pool.queue[0]:
            pool.bypass_bytes.clear()
        pool.queue.remove(request)
        node.scheduler.notify(pool)


def _out_of_memory(
    node: Node, request: Request, cycle: list[Lease] | None = None
) -> OutOfMemoryError:
    pool, refusal = request.pool, request.refusal
    limit, _ = next(iter(requests.shortages(node, request)), (request.capacity(), 0))
    exceeded = [each for each in request.limits() if request.size > each.total]
    limit = exceeded[0] if exceeded else limit
    free = max(limit.left, 0)
    cause, text = "capacity", f"{format_size(free)} of {format_size(pool.capacity)} is free"
    if limit.owner is not pool:
        whose = "this lease" if limit.owner is request.lease else f"tenant {limit.owner}"
        cause = "quota"
        text = f"{whose} has {format_size(free)} left of its quota of {format_size(limit.total)}"
    elif request.descriptors_needed() > node.descriptors_left(request.tenant.uid):
        cause = "descriptors"
        text = f"none of the daemon's {node.descriptor_limit} file descriptors is left for it"

    if exceeded and not refusal:
        text += ", and the request is larger than this whole limit"
    elif cycle:
        pids = ", ".join(f"pid {lease.pid}" for lease in cycle[:10])
        text += f", and waiting would be a deadlock: {pids} and this process wait for each other"
    elif refusal:
        cause = "descriptors" if refusal.cause == "descriptors" else cause
        text += f", and {refusal}"
    elif ahead := requests.queued_ahead(node, request, limit):
        text += f", and earlier requests wait for {format_size(ahead)}"

    silent = [lease.pid for lease in request.silent if reclaim.is_silent(node, lease)]
    requester, lease = request.caller.tenant, request.caller.lease
    remedy = f"Ask for less, or raise the {cause}" if exceeded and cause != "descriptors" else ""
    error = out_of_memory(
        node, pool, requester, cause, request.shown_size, free, text, silent, limit.covers, remedy
    )
    is_final = not (request.only_if_free or request.will_retry)
    return recorded(node, error, requester, lease, pool) if is_final else error
