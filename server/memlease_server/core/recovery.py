"""Restores an earlier daemon's state from its records, and marks what has been lost.

Only the catalogue decides what a lease holds. A client can release holds and return descriptors, so
it gains nothing by a false claim.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from memlease_server.core import holds, leases, moves, names, reclaim, segments, snapshots, transit
from memlease_server.core.model import (
    MISSING,
    UNKNOWN,
    Backing,
    Buffer,
    BufferState,
    ClaimHold,
    CopyHold,
    HeapHold,
    Hold,
    Lease,
    LoanHold,
    MappingHold,
    Peer,
    Pool,
    PoolKind,
    Readers,
    Receivers,
    ReferenceHold,
    RegionMark,
    Role,
    SavedResponse,
    Segment,
    SegmentHold,
    Tenant,
    ViewHold,
)
from memlease_server.core.node import Node
from memlease_server.core.records import Record, on_disk

_UNRECORDED_IDS = 1 << 36  # More ids than a daemon can use after its last record.


class Restorer:
    """Restores records, with every lease disconnected and every segment's handle MISSING."""

    def __init__(self, node: Node, epoch: float) -> None:
        self.descriptions: dict[Segment, str] = {}
        self.dormant: list[Record] = []  # Swapped buffers of a device that is not here today.
        self._node, self._epoch = node, epoch
        self._pools = {pool.id: pool for pool in node.pools}

    def restore(self, records: Sequence[Record]) -> None:
        node = self._node
        # A record refers only to earlier kinds. Mappings come last, because their records may name
        # a segment's previous tenant.
        order = {"lease": 0, "buffer": 1, "hold": 2, "receipt": 3}
        for each in sorted(records, key=lambda r: (order[r.kind], _is_mapping(r), r.id)):
            getattr(self, f"_{each.kind}")(each.id, each.fields, each.data)
        highest = max((each.id for each in records), default=0)
        if highest >= next(node.ids):  # The clock has been set back.
            node.ids = itertools.count(highest + _UNRECORDED_IDS)
        node.lease_ids = itertools.count(max(node.leases, default=0) + 1)
        for buffer in list(node.buffers.values()):
            if buffer.orphaned_messages or transit.sender_of(buffer):
                node.in_transit[buffer] = None
            if buffer.state is BufferState.UNLINKED:
                names.request_views(node, buffer)
                moves.free_if_unused(node, buffer)
        for segment in self.descriptions:
            segments.free(node, segment)  # Drop the reference that `_segment` created.

    def _lease(self, lease_id: int, fields: dict[str, Any], key: bytes) -> None:
        lease = Lease(
            lease_id,
            Tenant(*fields["tenant"]),
            fields["pid"],
            fields["priority"],
            fields["quota"],
            Peer(fields["uid"]),
            fields.get("device_quotas", {}),
            key=key,
            birth=fields["birth"],
            lock_file=fields.get("lock_file", ""),
            command=fields.get("command", ""),
            open=fields["open"],
            recovered=True,
            disconnected=True,
        )
        leases.register(self._node, lease)

    def _receipt(self, saved_id: int, fields: dict[str, Any], response: bytes) -> None:
        lease = self._node.leases[fields["lease"]]
        lease.saved_responses.append(SavedResponse(saved_id, lease, fields["request"], response))
        lease.recovered_requests.add(fields["request"])

    def _buffer(self, buffer_id: int, fields: dict[str, Any], layout: bytes) -> None:
        node, state = self._node, BufferState[fields["state"]]
        whole_id, number = fields.get("whole", (0, 0))
        whole, slab = node.buffers.get(whole_id), node.buffers.get(fields.get("slab", 0))
        if whole_id and not (whole or any(each.id == whole_id for each in self.dormant)):
            return
        if "slab" in fields and not slab:
            if state is not BufferState.PUBLISHED:
                return
            state = BufferState.LOST
        if fields["device"] not in node.devices or (whole_id and not whole):
            if dormant := on_disk(Record(buffer_id, "buffer", fields, layout)):
                self.dormant.append(dormant)
            return
        buffer = Buffer(
            buffer_id,
            Tenant(*fields["tenant"]),
            fields["name"],
            fields["size"],
            node.devices[fields["device"]],
            layout,
            Backing.LEGACY if fields.get("legacy") else Backing.SHARED,
            persistent=fields["persistent"],
            replace=fields["replace"],
            ttl=fields["ttl"],
            priority=fields["priority"],
            readers=Readers(*fields["readers"]),
            state=state,
            offset=fields["offset"],
            creator=node.leases[fields["creator"]] if fields["creator"] else None,
            request_id=fields["request"],
            original_id=fields["was"],
            orphaned_messages=fields["awaited"],
            receivers=_receivers(*fields.get("receivers", UNKNOWN)),
            inherited_by=tuple(fields.get("inherited_by", ())),
            name_released=fields.get("yielded", False),
            role=Role[fields.get("role", "VALUE")],
            version=fields.get("version", buffer_id),
            alias=fields.get("alias", 0),
            whole=whole,
            slab=slab,
            copied_to=fields.get("copied_to", 0),
            slot_size=fields.get("slot_size", 0),
            names_of=fields.get("names_of", 0),
            overridden=tuple(fields.get("overridden", ())),
            creator_pid=fields.get("creator_pid", 0),
            program=fields.get("program", ""),
        )
        buffer.saved_use = fields["used"] - self._epoch if "used" in fields else node.scheduler.now
        buffer.last_use = min(buffer.saved_use, node.scheduler.now)
        if whole:
            whole.parts[number] = buffer
        if state is not BufferState.LOST:
            self._give_memory(buffer, fields["segment"])
        if described := fields.get("snapshot"):
            buffer.snapshot = self._segment(described)
            buffer.snapshot.users += 1
        if state is BufferState.LOST and buffer.key in node.published:
            node.mark_changed(buffer)  # The buffer was restored from its swap file's footer.
            return
        if state is BufferState.LOST:
            names.forget_loss(node, buffer.key)
            node.lost[buffer.key] = buffer
        elif state is BufferState.PUBLISHED:
            names.forget_loss(node, buffer.key)
            if older := node.published.get(buffer.key):  # The older buffer was dormant.
                names.unlink(node, older)
            node.published[buffer.key] = buffer
        elif state is BufferState.DRAFT and not (buffer.replace or buffer.name_released):
            node.reserved[buffer.key] = buffer
        if fields["expires"] is not None:
            names.expire_after(node, buffer, fields["expires"] - self._epoch - node.scheduler.now)

    def _give_memory(self, buffer: Buffer, described: list[Any]) -> None:
        moves.register(self._node, buffer)
        if buffer.creator:
            buffer.creator.buffers[buffer] = None
            buffer.creator.recovered_requests.add(buffer.request_id)
        if buffer.slab:
            return
        segment = self._segment(described)
        if segment.backing is Backing.LEGACY:
            buffer.backing = segment.backing
        moves.place(self._node, buffer, segment)
        segment.users += 1
        if buffer.creator:
            segments.charge_to(segment, buffer.creator)

    def _hold(self, hold_id: int, fields: dict[str, Any], _: bytes) -> None:
        node, lease = self._node, self._node.leases[fields["lease"]]
        if (hold := self._read_hold((hold_id, lease, fields["request"]), fields)) is None:
            return
        lease.recovered_requests.add(hold.request_id)
        if isinstance(hold, ClaimHold):
            draft = node.reserved.get(hold.name)
            if isinstance(draft, Buffer) and draft.creator is lease:
                draft.claim = hold
            if not lease.open or hold.name in node.published or isinstance(draft, Buffer):
                lease.holds[hold.id] = hold  # The claim has been used, and reserves nothing.
                return
        holds.register(node, hold)
        match hold:
            case MappingHold(segment=segment):
                segment.exposed |= lease.tenant.uid != segment.tenant.uid
            case SegmentHold(segment=segment):
                segment.users += 1
                segments.charge_to(segment, lease)
            case LoanHold() if hold.buffer.state is BufferState.GONE:
                reclaim.request_holds(node, [hold])

    def _read_hold(self, common: tuple[int, Lease, int], fields: dict[str, Any]) -> Hold | None:
        """Build a hold, or return None if its memory was on a device that is no longer present."""
        node, tenant, writable = self._node, common[1].tenant, fields.get("writable", False)
        buffer = node.buffers.get(fields.get("buffer", 0))
        match fields["kind"]:
            case "CLAIM":
                return ClaimHold(*common, (tenant, fields["name"]))
            case "VIEW":
                return ViewHold(*common, buffer, writable) if buffer else None
            case "KEEP":
                in_transit = fields.get("in_transit", False)
                return ReferenceHold(*common, buffer, in_transit) if buffer else None
            case "LOAN":
                gone = Buffer(
                    fields["buffer"], tenant, "", 0, node.pools[0], state=BufferState.GONE
                )
                return LoanHold(*common, buffer or gone)
        if (device := self._pools.get(fields.get("device") or fields["segment"][1])) is None:
            return None
        match fields["kind"]:
            case "MARK":
                now = node.scheduler.now
                return RegionMark(*common, device, fields["size"], fields["parked"], now)
            case "HEAP":
                return HeapHold(*common, self._segment(fields["segment"]))
            case "MAPPING":
                return MappingHold(*common, self._segment(fields["segment"]), writable)
            case "COPY":
                return CopyHold(*common, self._segment(fields["segment"]), device, fields["size"])
        raise ValueError(f"{fields['kind']!r} is not a kind of hold")

    def _segment(self, described: list[Any]) -> Segment:
        segment_id, pool, size, backing, tenant, description = described
        if segment_id not in self._node.segments:
            segment = Segment(
                segment_id, self._pools[pool], size, Backing[backing], Tenant(*tenant)
            )
            # It is unknown whether all of its users released it cleanly.
            segment.reusable = False
            segment.handle = None if segment.backing is Backing.BUDGET else MISSING
            segments.register(self._node, segment)
            self.descriptions[segment] = description
        return self._node.segments[segment_id]


def raise_limits(node: Node) -> list[Pool]:
    """Raise each limit to cover what is already in use, and return the pools that grew."""
    node.descriptor_limit = max(node.descriptor_limit, node.descriptors.total())
    needs = {pool: pool.used + pool.cached for pool in node.pools}
    for buffer in node.buffers.values():
        needs[buffer.device] = max(needs[buffer.device], buffer.device.exact(buffer.size))
    grown = [pool for pool, size in needs.items() if size > pool.capacity]
    for pool in grown:
        pool.capacity = needs[pool]
    return grown


def resolve_missing(node: Node) -> list[Buffer]:
    """Restore buffers with missing memory from their snapshots. Return those that are lost."""
    disconnected = [lease for lease in node.leases.values() if lease.disconnected]
    may_return = {hold.segment for lease in disconnected for hold in lease.holds_of(SegmentHold)}
    # A slab has a snapshot only while its clients can put no value into it.
    views = (view for lease in disconnected for view in lease.holds_of(ViewHold))
    written = {v.buffer.slab or v.buffer for v in views if v.writable and not v.buffer.is_table}
    may_change = {buffer for buffer in written if buffer.segment in may_return}
    named = {}
    for buffer in list(node.buffers.values()):
        segment = buffer.segment
        if not segment or segment.handle is not MISSING:
            continue
        file = buffer.snapshot if buffer.state is BufferState.PUBLISHED else None
        if file and file.handle is not MISSING and buffer not in may_change:
            _restore_from_snapshot(node, buffer, file)
        elif segment not in may_return:
            whole = buffer.whole or buffer
            # A directory's table decides whether any value was lost with it.
            if whole.state is BufferState.PUBLISHED and whole.role is not Role.DIRECTORY:
                lost = names.record_loss(node, whole, _why_lost(segment))
                named[lost.key] = lost
            names.unlink(node, whole, None)
    review_snapshots(node)
    return list(named.values())


def _why_lost(segment: Segment) -> str:
    if segment.pool.kind is PoolKind.DISK:
        return "its swap file is missing or damaged"
    return "it was only in memory, and no supervisor or process kept that through the restart"


def review_snapshots(node: Node) -> None:
    """Take the snapshots that a running daemon needs, and discard the others."""
    for buffer in node.published.values():
        if snapshots.is_needed(buffer, buffer.memory):
            moves.schedule_snapshot(node, buffer)
        else:
            snapshots.invalidate(node, buffer)


def _restore_from_snapshot(node: Node, buffer: Buffer, snapshot: Segment) -> None:
    """Move a buffer to its snapshot. Its old memory stays charged while it has views."""
    old = Buffer(next(node.ids), buffer.tenant, buffer.name, buffer.size, buffer.device)
    old.state, old.backing, buffer.snapshot = BufferState.UNLINKED, buffer.backing, None
    moves.register(node, old)
    moves.place(node, old, moves.place(node, buffer, snapshot))
    segments.charge_to(old.memory, None)
    segments.charge_to(snapshot, buffer.creator)
    moves.hand_over_views(node, buffer, old)


def _receivers(channels: list[str], processes: list[list[int]], *rest: Any) -> Receivers:
    return Receivers(tuple(channels), tuple((pid, birth) for pid, birth in processes), *rest)


def _is_mapping(record: Record) -> bool:
    return record.fields.get("kind") == "MAPPING"
