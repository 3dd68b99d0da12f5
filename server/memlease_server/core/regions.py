"""The daemon's side of regions: records their state, and stores their contents in a tier."""

from collections.abc import Sequence
from typing import Protocol

from memlease_common.drivers.pages import PAGE
from memlease_common.errors import InvalidArgumentError
from memlease_common.wire import MAX_EXTENTS
from memlease_server.core import holds, requests, segments, tiers
from memlease_server.core.actions import Copy, Export
from memlease_server.core.events import Kind
from memlease_server.core.model import Caller, CopyHold, Extent, Lease, Pool, PoolKind, RegionMark
from memlease_server.core.node import Node


class Part(Protocol):
    hold_id: int
    offset_bytes: int
    size_bytes: int


def mark(
    node: Node, caller: Caller, pool: Pool, size: int, *, parked: bool, replaces: int
) -> tuple[RegionMark, bool]:
    """Mark a region as parked or in use. Also return whether it should yield to a waiter."""
    lease = holds.check_hold_limit(caller)
    if not 0 <= size <= (lease.heap[pool] if parked else pool.capacity):
        raise InvalidArgumentError(f"this lease has no region of {size} bytes on {pool.name}")
    give_way = False
    if isinstance(old := lease.holds.get(replaces), RegionMark):
        helps = requests.would_be_helped(pool, lease, old.size)
        give_way = old.parked and not parked and (old.wanted or helps)
        holds.drop(node, old, clean=True)
    if parked and size:
        node.scheduler.spawn(tiers.warm(node, pool, lease.tenant, size))
    node.scheduler.notify(pool)
    return holds.grant(node, caller, RegionMark, pool, size, parked, node.scheduler.now), give_way


async def store(
    node: Node, caller: Caller, pool: Pool, size: int, parts: Sequence[Part], name: str = ""
) -> CopyHold:
    lease = holds.check_hold_limit(caller)
    if not 0 < size <= lease.heap[pool] or size % PAGE:
        raise InvalidArgumentError(f"{size} bytes are not whole pages of this lease's heap")
    on_gpu, start = pool.kind is PoolKind.GPU, node.scheduler.now
    extents = _resolve(lease, pool, size, parts) if on_gpu else []
    with (
        tiers.swapping_out(node, pool),
        segments.retained(node, [each.segment for each in extents]),
    ):
        target = await tiers.obtain(node, pool, lease.tenant, size, "a region")
        try:
            if on_gpu:
                await Copy(extents, target, size)
            if not on_gpu or target.pool.kind is PoolKind.PINNED:
                await Export(target, not on_gpu, caller.descriptors)
            holds.check_hold_limit(caller)
        except BaseException:
            segments.free(node, target)
            raise
    hold = holds.grant(node, caller, CopyHold, target, pool, size)
    holds.record_copy_event(node, Kind.REGION_SLEPT, hold, node.scheduler.now - start, name)
    return hold


async def load(node: Node, caller: Caller, hold_id: int, parts: Sequence[Part]) -> None:
    hold = holds.find(caller.require_lease(), hold_id)
    if not isinstance(hold, CopyHold) or hold.device.kind is not PoolKind.GPU:
        raise InvalidArgumentError(f"hold {hold_id} is not the copy of a GPU's region")
    extents = _resolve(hold.lease, hold.device, hold.size, parts)
    with segments.retained(node, [hold.segment, *(extent.segment for extent in extents)]):
        await Copy(hold.segment, extents, hold.size)


def _resolve(lease: Lease, pool: Pool, size: int, parts: Sequence[Part]) -> list[Extent]:
    if len(parts) > MAX_EXTENTS or sum(part.size_bytes for part in parts) != size:
        raise InvalidArgumentError(f"give at most {MAX_EXTENTS} extents that total {size} bytes")
    extents = []
    for part in parts:
        segment, start = holds.heap_segment(lease, part.hold_id), part.offset_bytes
        if segment.pool is not pool or not 0 <= start < start + part.size_bytes <= segment.size:
            raise InvalidArgumentError(f"an extent lies outside hold {part.hold_id} on {pool.name}")
        extents.append(Extent(segment, start, part.size_bytes))
    return extents
