"""Creates, caches and destroys segments of physical memory, and charges for them.

Reuse makes sharing fast: a recycled segment already has its pages, and its last users may still
have it mapped. A segment is reused only by the same user, and only if every holder released it.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from memlease_server.core import reclaim
from memlease_server.core.actions import CheckRoom, Create, Destroy
from memlease_server.core.model import (
    Backing,
    Buffer,
    Lease,
    Pool,
    PoolKind,
    Segment,
    SegmentState,
    Tenant,
    advance,
)
from memlease_server.core.node import Node

_DESTROY_TIMEOUT = 30.0  # Seconds to wait for a driver that is slow to free.


def cache_misses(pool: Pool, sizes: list[int], backing: Backing, uid: int) -> list[int]:
    """Return the sizes that the cache cannot serve."""
    if backing is not Backing.SHARED:
        return sizes
    seen: dict[int, int] = {}
    missed = []
    for size in sizes:
        seen[size] = seen.get(size, 0) + 1
        if seen[size] > len(pool.cache.get((uid, size), ())):
            missed.append(size)
    return missed


def fits(node: Node, pool: Pool, sizes: list[int], backing: Backing, uid: int) -> bool:
    missed = cache_misses(pool, sizes, backing, uid)
    descriptors = len(missed) * pool.descriptors_for(backing)
    return sum(missed) <= pool.free and descriptors <= node.descriptors_left(uid)


async def take(
    node: Node,
    pool: Pool,
    sizes: list[int],
    backing: Backing,
    tenant: Tenant,
    lease: Lease | None,
    *,
    sparse: bool = False,
) -> list[Segment]:
    """Take segments that `fits` has just allowed. They are charged before the first await."""
    taken = [_reserve(node, pool, size, backing, tenant, lease) for size in sizes]
    fresh = [segment for segment in taken if not segment.recycled]
    for segment in fresh:
        segment.sparse = sparse
    if fresh and pool.free * 100 < pool.capacity * pool.policy.reserve:
        empty_cache(node, pool)
    try:
        if fresh and backing is not Backing.BUDGET:
            handles = await Create(pool, backing, fresh)
            for segment, handle in zip(fresh, handles, strict=True):
                segment.handle = handle
        elif fresh and pool.kind is PoolKind.GPU:
            # Contexts and other programs use the GPU too, and only the daemon can make room.
            await CheckRoom(pool, sum(sizes))
    except BaseException:
        for segment in taken:
            free(node, segment)
        raise
    return taken


def free(node: Node, segment: Segment, *, direct: bool = False) -> None:
    """Drop one reference to a segment. After the last, cache or destroy the segment."""
    segment.reusable &= not (direct or segment.sparse)
    segment.users -= 1
    if segment.users:
        return
    pool = segment.pool
    _discharge(node, segment, segment.size)
    segment.lease = None
    if segment.handle is None:
        _unregister(node, segment)
        return
    pool.cached += segment.size
    if segment.reusable and segment.backing is Backing.SHARED and pool.policy.caches:
        _cache(node, segment)
    else:
        _retire(node, segment)


def keep_clean(node: Node, buffer: Buffer, file: Segment) -> None:
    """Free the swap file that a buffer came from, but keep its contents until room is needed."""
    _discharge(node, file, file.size)
    advance(file, SegmentState.CACHED)
    file.lease, file.users = None, 0
    file.pool.cached += file.size
    file.pool.clean[buffer] = file


def take_clean(buffer: Buffer, disk: Pool) -> Segment | None:
    if file := disk.clean.pop(buffer, None):
        _reuse(file, buffer.tenant, None)
    return file


def drop_clean(node: Node, buffer: Buffer) -> None:
    if file := node.tiers[-1].clean.pop(buffer, None):
        _retire(node, file)


@contextlib.contextmanager
def retained(node: Node, segments: Iterable[Segment]) -> Iterator[None]:
    """Keep segments alive while an action uses them, even if their holders release them."""
    unique = dict.fromkeys(segments)
    for segment in unique:
        segment.users += 1
    try:
        yield
    finally:
        for segment in unique:
            free(node, segment)


def shrink(node: Node, budget: Segment, size: int) -> None:
    _discharge(node, budget, size)
    budget.size -= size


def charge_to(segment: Segment, lease: Lease | None) -> None:
    """Change the lease that is charged for a segment."""
    _charge(segment, -segment.size)
    segment.lease = lease
    _charge(segment, segment.size)


def on_unmapped(node: Node, segment: Segment, *, clean: bool) -> None:
    """Handle the end of a mapping. `clean` is false if its process died without releasing it."""
    segment.reusable &= clean
    if segment.state is SegmentState.RETIRING:
        _destroy_if_unmapped(node, segment)
    elif segment.state is SegmentState.CACHED and not clean:
        _uncache(segment)
        _retire(node, segment)


def empty_cache(node: Node, pool: Pool) -> None:
    while pool.oldest_first or pool.clean:
        _retire_oldest(node, pool)


async def shrink_cache(node: Node, pool: Pool, shortfall: Callable[[], int]) -> None:
    """Destroy cached segments, oldest first, until there is no shortfall or none is left."""
    for _ in range(2):  # The first choice may be mapped by an unresponsive client.
        leaving = sum(segment.size for segment in pool.retiring if not _is_stuck(node, segment))
        while (pool.oldest_first or pool.clean) and leaving < shortfall():
            leaving += _retire_oldest(node, pool).size
        await _wait_for_destruction(node, pool, list(pool.retiring), lambda: shortfall() <= 0)


async def free_descriptors(node: Node, uid: int, wanted: int) -> None:
    def enough() -> bool:
        return wanted <= node.descriptors_left(uid)

    for pool in node.pools:
        if pool.descriptors_for(Backing.SHARED) and not enough():
            empty_cache(node, pool)
            await _wait_for_destruction(node, pool, list(pool.retiring), enough)


async def wait_until_destroyed(node: Node, segments: list[Segment]) -> None:
    """Wait until retiring segments are destroyed, unless a client or the driver holds them up."""
    for pool in dict.fromkeys(segment.pool for segment in segments):
        leaving = [
            each for each in segments if each.pool is pool and each.state is SegmentState.RETIRING
        ]
        await _wait_for_destruction(node, pool, leaving)


async def _wait_for_destruction(
    node: Node, pool: Pool, leaving: list[Segment], enough: Callable[[], bool] = lambda: False
) -> None:
    mappers = {hold.lease: None for segment in leaving for hold in segment.mappings}
    await reclaim.await_answers(node, mappers, enough)
    deadline = node.scheduler.now + _DESTROY_TIMEOUT
    for segment in leaving:
        while segment.state is SegmentState.RETIRING and not segment.mappings:
            if enough() or node.scheduler.now >= deadline:
                return
            await node.scheduler.wait(pool, deadline)


def _is_stuck(node: Node, segment: Segment) -> bool:
    """Return whether a client still maps the segment after a reclaim request."""
    leases = [hold.lease for hold in segment.mappings]
    return any(not reclaim.is_pending(lease) or reclaim.is_silent(node, lease) for lease in leases)


def _reserve(
    node: Node, pool: Pool, size: int, backing: Backing, tenant: Tenant, lease: Lease | None
) -> Segment:
    cached = pool.cache.get((tenant.uid, size)) if backing is Backing.SHARED else None
    if cached:
        segment = next(reversed(cached))  # The most recent is likeliest to be mapped and warm.
        _uncache(segment)
        _reuse(segment, tenant, lease)
    else:
        segment = Segment(next(node.ids), pool, size, backing, tenant, lease)
        register(node, segment)
    return segment


def _reuse(segment: Segment, tenant: Tenant, lease: Lease | None) -> None:
    advance(segment, SegmentState.USED)
    segment.pool.cached -= segment.size
    segment.tenant, segment.lease, segment.users, segment.recycled = tenant, lease, 1, True
    _charge(segment, segment.size)


def register(node: Node, segment: Segment) -> None:
    node.segments[segment.id] = segment
    tally(node.descriptors, segment.tenant.uid, segment.pool.descriptors_for(segment.backing))
    _charge(segment, segment.size)


def _charge(segment: Segment, size: int) -> None:
    segment.pool.used += size
    for tenant in segment.tenant.lineage():
        tally(segment.pool.by_tenant, tenant, size)
    if segment.lease:
        tally(segment.lease.charged, segment.pool, size)


def _discharge(node: Node, segment: Segment, size: int) -> None:
    _charge(segment, -size)
    segment.pool.total_freed += size
    node.scheduler.notify(segment.pool)


def tally(totals: Counter[Any], key: object, size: int) -> None:
    if total := totals.get(key, 0) + size:
        totals[key] = total
    else:
        totals.pop(key, None)


def _cache(node: Node, segment: Segment) -> None:
    pool = segment.pool
    advance(segment, SegmentState.CACHED)
    segment.freed_at = node.scheduler.now
    pool.cache.setdefault((segment.tenant.uid, segment.size), {})[segment] = None
    pool.oldest_first[segment] = None
    if not pool.expiring_cache:
        pool.expiring_cache = True
        node.scheduler.spawn(_expire_cache(node, pool))


def _uncache(segment: Segment) -> None:
    pool, key = segment.pool, (segment.tenant.uid, segment.size)
    del pool.oldest_first[segment], pool.cache[key][segment]
    if not pool.cache[key]:
        del pool.cache[key]


async def _expire_cache(node: Node, pool: Pool) -> None:
    """Destroy the segments that have been cached for too long."""
    while pool.oldest_first:
        expiry = next(iter(pool.oldest_first)).freed_at + node.cache_seconds
        if expiry > node.scheduler.now:
            await node.scheduler.wait(None, expiry)
        else:
            _retire_oldest(node, pool)
    pool.expiring_cache = False


def _retire_oldest(node: Node, pool: Pool) -> Segment:
    if pool.oldest_first:
        _uncache(segment := next(iter(pool.oldest_first)))
    else:
        segment = pool.clean.pop(next(iter(pool.clean)))
    _retire(node, segment)
    return segment


def _retire(node: Node, segment: Segment) -> None:
    advance(segment, SegmentState.RETIRING)
    segment.pool.retiring[segment] = None
    reclaim.request_holds(node, segment.mappings)
    _destroy_if_unmapped(node, segment)


def _destroy_if_unmapped(node: Node, segment: Segment) -> None:
    if not segment.mappings:
        node.scheduler.spawn(_destroy(node, segment))


async def _destroy(node: Node, segment: Segment) -> None:
    try:
        await Destroy(segment)
    finally:
        pool = segment.pool
        del pool.retiring[segment]
        pool.cached -= segment.size
        _unregister(node, segment)
        node.scheduler.notify(pool)


def _unregister(node: Node, segment: Segment) -> None:
    advance(segment, SegmentState.GONE)
    del node.segments[segment.id]
    tally(node.descriptors, segment.tenant.uid, -segment.pool.descriptors_for(segment.backing))
