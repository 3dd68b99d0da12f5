"""Recomputes every total from the things themselves, and checks each index both ways."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from memlease_server.core.leases import DESCRIPTORS_PER_LEASE
from memlease_server.core.model import (
    BrokenInvariant,
    Buffer,
    BufferState,
    CopyHold,
    HeapHold,
    Hold,
    Lease,
    LruKey,
    MappingHold,
    Pool,
    ReferenceHold,
    RegionMark,
    Segment,
    SegmentState,
    ViewHold,
)
from memlease_server.core.moves import is_in_use, why_unmovable
from memlease_server.core.node import Node

K = TypeVar("K")


def validate(node: Node) -> None:
    """Holds between any two events."""
    segments = list(node.segments.values())
    for pool in node.pools:
        _pool(node, pool, [segment for segment in segments if segment.pool is pool])
    for lease in node.leases.values():
        _lease(node, lease)
    for buffer in node.buffers.values():
        _buffer(node, buffer)
    for segment in segments:
        _segment(node, segment)

    uids = [lease.tenant.uid for lease in node.leases.values()]
    descriptors = _totals((s.tenant.uid, s.pool.descriptors_for(s.backing)) for s in segments)
    descriptors.update(uids * DESCRIPTORS_PER_LEASE)
    _expect(node.descriptors == descriptors, "descriptors")
    _expect(descriptors.total() <= node.descriptor_limit, "the limit on descriptors")
    _expect(node.lease_counts == Counter(uids), "the count of leases")
    layouts = [(buffer.tenant.uid, len(buffer.layout)) for buffer in node.buffers.values()]
    _expect(node.layout_bytes == _totals(layouts), "layout bytes")
    _expect(node.buffer_counts == Counter(uid for uid, _ in layouts), "the count of buffers")
    for key, buffer in node.published.items():
        _expect(buffer.key == key and buffer.state is BufferState.PUBLISHED, "a published name")
        _expect(key not in node.reserved, "a name taken twice")
    for key, buffer in node.lost.items():
        _expect(buffer.key == key and key not in node.published, "a lost name")
    for key, reservation in node.reserved.items():
        if isinstance(reservation, Buffer):
            _expect(
                reservation.key == key and reservation.state is BufferState.DRAFT, "a reserved name"
            )
        else:
            _expect(_is_held(node, reservation) and reservation.lease.open, "a claimed name")


def _pool(node: Node, pool: Pool, segments: list[Segment]) -> None:
    used = [segment for segment in segments if segment.state is SegmentState.USED]
    cached = {segment for segment in segments if segment.state is SegmentState.CACHED}
    retiring = {segment for segment in segments if segment.state is SegmentState.RETIRING}
    away = [b for b in node.buffers.values() if b.device is pool and not b.resident]
    _expect(pool.used == sum(segment.size for segment in used), "used bytes")
    _expect(pool.cached == sum(segment.size for segment in cached | retiring), "cached bytes")
    held = [hold for lease in node.leases.values() for hold in lease.holds.values()]
    copies = [h for h in held if isinstance(h, CopyHold) and h.device is pool]
    swapped = sum(pool.exact(buffer.size) for buffer in away) + sum(copy.size for copy in copies)
    _expect(pool.swapped == swapped, "swapped bytes")
    _expect(all(copy.segment.state is SegmentState.USED for copy in copies), "a region's copy")
    marks = {h for h in held if isinstance(h, RegionMark) and h.pool is pool}
    _expect(set(pool.marks) == marks, "regions' marks")
    _expect(pool.free >= 0 or pool.overdrawn, "capacity")
    listed = {(payer, buffer) for payer, queue in pool.lru.items() for buffer in queue}
    here = [b for b in node.buffers.values() if b.segment and b.segment.pool is b.device is pool]
    candidate = {(LruKey(b.tenant, b.creator, b.priority), b) for b in here if not why_unmovable(b)}
    _expect(
        listed <= candidate and all(is_in_use(b) for _, b in candidate - listed), "eviction order"
    )
    sized = {(size, buffer) for size, buffers in pool.by_size.items() for buffer in buffers}
    placed = [b for b in node.buffers.values() if b.segment and b.segment.pool is pool]
    _expect(sized == {(pool.exact(b.size), b) for b in placed}, "buffers by size")
    charges = _totals((tenant, s.size) for s in used for tenant in s.tenant.lineage())
    _expect(pool.by_tenant == charges, "tenants' charges")
    for buffer, file in pool.clean.items():
        writers = any(view.writable for view in buffer.views)
        _expect(buffer.state is BufferState.PUBLISHED and not writers, "a clean copy's buffer")
        _expect(file in cached, "a clean copy")
    cached -= set(pool.clean.values())
    _expect(set(pool.oldest_first) == cached and set(pool.retiring) == retiring, "the cache")
    indexed = {(key, segment) for key, bucket in pool.cache.items() for segment in bucket}
    _expect(indexed == {((s.tenant.uid, s.size), s) for s in cached}, "the cache's index")
    _expect(all(segment.reusable for segment in cached), "an unfit segment in the cache")


def _lease(node: Node, lease: Lease) -> None:
    charged = [segment for segment in node.segments.values() if segment.lease is lease]
    heap = [hold.segment for hold in lease.holds_of(HeapHold)]
    _expect(lease.charged == _totals((s.pool, s.size) for s in charged), "a lease's charges")
    _expect(lease.heap == _totals((s.pool, s.size) for s in heap), "a lease's heap")
    _expect(
        all(s.state is SegmentState.USED and s.lease is lease for s in heap), "a heap's segment"
    )
    _expect(all(buffer.creator is lease for buffer in lease.buffers), "a lease's buffers")
    for pool in node.devices.values():
        _expect((quota := lease.quota_on(pool)) is None or lease.charged[pool] <= quota, "a quota")
    for hold in lease.holds.values():
        if isinstance(hold, ViewHold | ReferenceHold):
            _expect(hold in hold.buffer.holds and hold.buffer.id in node.buffers, "a hold's buffer")
        if isinstance(hold, MappingHold):
            _expect(hold in hold.segment.mappings, "a hold's segment")
            _expect(hold.segment.id in node.segments, "a destroyed segment is mapped")


def _buffer(node: Node, buffer: Buffer) -> None:
    _expect(all(_is_held(node, hold) for hold in buffer.holds), "a buffer's holds")
    if buffer.state is BufferState.PUBLISHED:
        _expect(node.published.get(buffer.key) is buffer, "a buffer's name")
    if buffer.state is BufferState.UNLINKED:
        _expect(buffer.is_held, "a buffer that nothing holds")
    if buffer.orphaned_messages or any(
        isinstance(h, ReferenceHold) and h.in_transit for h in buffer.holds
    ):
        _expect(buffer in node.in_transit, "the buffers in transit")
    if buffer.creator:
        _expect(buffer.creator.open and buffer in buffer.creator.buffers, "a buffer's creator")
    if buffer.segment is None:
        _expect(buffer.locked, "a buffer with no memory")
        return
    _expect(buffer.segment.state is SegmentState.USED, "a buffer's segment")
    if file := buffer.snapshot:
        _expect(
            file.state is SegmentState.USED and file.pool is node.tiers[-1], "a snapshot's segment"
        )
        _expect(buffer.segment.pool is not file.pool, "a snapshot of what is on disk")
    _expect(buffer.offset + buffer.size <= buffer.segment.size, "a buffer's size")
    _expect(not buffer.name or buffer.segment.lease is buffer.creator, "who pays for a buffer")
    if buffer.views:
        _expect(buffer.resident, "a buffer was moved under a view")


def _segment(node: Node, segment: Segment) -> None:
    _expect(all(_is_held(node, hold) for hold in segment.mappings), "a segment's mappings")
    _expect((segment.state is SegmentState.USED) == (segment.users > 0), "a segment's users")
    if any(hold.lease.tenant.uid != segment.tenant.uid for hold in segment.mappings):
        _expect(segment.exposed and not segment.reusable, "a segment that another uid has")


def _is_held(node: Node, hold: Hold) -> bool:
    return hold.lease.id in node.leases and hold.lease.holds.get(hold.id) is hold


def _totals(amounts: Iterable[tuple[K, int]]) -> Counter[K]:
    totals: Counter[K] = Counter()
    for key, amount in amounts:
        totals[key] += amount
    return totals


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise BrokenInvariant(f"the accounting is wrong: {what}")
