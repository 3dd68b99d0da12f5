"""Converts the daemon's state to the catalogue's records, in format 2.

There is a record for each lease, buffer, hold and saved response. A field may be added if it has a
default. A segment is described inside the record that uses it. A cached or half-created segment
therefore has no record, and a new daemon frees it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from memlease_server.core.model import (
    UNKNOWN,
    Backing,
    Buffer,
    BufferHold,
    BufferState,
    ClaimHold,
    CopyHold,
    HeapHold,
    Hold,
    Lease,
    LoanHold,
    MappingHold,
    PoolKind,
    Recordable,
    ReferenceHold,
    RegionMark,
    Role,
    SavedResponse,
    Segment,
    SegmentHold,
    ViewHold,
)
from memlease_server.core.node import Node

# Returns the text by which a back end identifies a segment.
Describe = Callable[[Segment], str]

# The catalogue's name for each class of hold.
_HOLD_KINDS: dict[type[Hold], str] = {
    HeapHold: "HEAP",
    MappingHold: "MAPPING",
    CopyHold: "COPY",
    ViewHold: "VIEW",
    ReferenceHold: "KEEP",
    LoanHold: "LOAN",
    ClaimHold: "CLAIM",
    RegionMark: "MARK",
}


class Record(NamedTuple):
    id: int
    kind: str
    fields: dict[str, Any]
    data: bytes = b""


def everything(node: Node) -> list[Recordable]:
    items: list[Recordable] = [*node.buffers.values(), *node.lost.values()]
    for lease in node.leases.values():
        items += [lease, *lease.holds.values(), *lease.saved_responses]
    return items


def record(node: Node, item: Recordable, describe: Describe, epoch: float) -> Record | None:
    """Return an item's record, or None if it is gone. `epoch` converts to Unix time."""
    if isinstance(item, Hold):
        return _hold(item, describe) if item.id in item.lease.holds else None
    if isinstance(item, Buffer):
        is_lost = item.state is BufferState.LOST and node.lost.get(item.key) is item
        return _buffer(item, describe, epoch) if item.segment or is_lost else None
    if isinstance(item, SavedResponse):
        lease = item.lease
        if lease.id in node.leases and item.id >= lease.saved_responses[0].id:
            fields = {"lease": lease.id, "request": item.request_id}
            return Record(item.id, "receipt", fields, item.response)
        return None
    return _lease(item) if item.id in node.leases else None


def on_disk(buffer: Record) -> Record | None:
    """Return the record of a buffer as if only its swap file were left, or None if it has none."""
    fields = buffer.fields
    if fields["state"] != BufferState.PUBLISHED.name or not fields["persistent"]:
        return None
    file = fields.get("snapshot") or fields["segment"]
    if not file or file[1] != PoolKind.DISK.value:
        return None
    rest = {key: value for key, value in fields.items() if key != "snapshot"}
    return buffer._replace(fields=rest | {"segment": file})


def _lease(lease: Lease) -> Record:
    fields = {
        "tenant": lease.tenant,
        "pid": lease.pid,
        "birth": lease.birth,
        "priority": lease.priority,
        "quota": lease.quota,
        "device_quotas": lease.device_quotas,
        "uid": lease.peer.uid,
        "open": lease.open,
        "lock_file": lease.lock_file,
        "command": lease.command,
    }
    return Record(lease.id, "lease", fields, lease.key)


def _buffer(buffer: Buffer, describe: Describe, epoch: float) -> Record:
    fields = {
        "tenant": buffer.tenant,
        "name": buffer.name,
        "size": buffer.size,
        "device": buffer.device.id,
        "state": buffer.state.name,
        "persistent": buffer.persistent,
        "replace": buffer.replace,
        "ttl": buffer.ttl,
        "expires": None if buffer.expires_at is None else buffer.expires_at + epoch,
        "priority": buffer.priority,
        "readers": buffer.readers,
        "segment": None if buffer.slab else buffer.segment and _segment(buffer.segment, describe),
        "offset": buffer.offset,
        "creator": buffer.creator and buffer.creator.id,
        "request": buffer.request_id,
        "awaited": buffer.orphaned_messages,
        "was": buffer.original_id,
        "version": buffer.version,
        "used": round(max(buffer.saved_use, buffer.last_use) + epoch),
        "creator_pid": buffer.creator_pid,
        "program": buffer.program,
    }
    if buffer.role is not Role.VALUE:
        fields["role"], fields["slot_size"] = buffer.role.name, buffer.slot_size
    if whole := buffer.whole:
        fields["whole"] = whole.id, next(n for n, part in whole.parts.items() if part is buffer)
    if buffer.slab:
        fields["slab"] = buffer.slab.id
    if buffer.copied_to:
        fields["copied_to"] = buffer.copied_to
    if buffer.names_of:
        fields["names_of"] = buffer.names_of
    if buffer.overridden:
        fields["overridden"] = buffer.overridden
    if buffer.alias:
        fields["alias"] = buffer.alias
    if buffer.snapshot:
        fields["snapshot"] = _segment(buffer.snapshot, describe)
    if buffer.receivers != UNKNOWN:
        fields["receivers"] = buffer.receivers
    if buffer.inherited_by:
        fields["inherited_by"] = buffer.inherited_by
    if buffer.name_released:
        fields["yielded"] = True
    if buffer.backing is Backing.LEGACY:
        fields["legacy"] = True
    return Record(buffer.id, "buffer", fields, buffer.layout)


def _hold(hold: Hold, describe: Describe) -> Record:
    kind = _HOLD_KINDS[type(hold)]
    fields: dict[str, Any] = {"lease": hold.lease.id, "kind": kind, "request": hold.request_id}
    if isinstance(hold, SegmentHold):
        fields["segment"] = _segment(hold.segment, describe)
    elif isinstance(hold, BufferHold):
        fields["buffer"] = hold.buffer.id
    match hold:
        case ViewHold(writable=True) | MappingHold(writable=True):
            fields["writable"] = True
        case ReferenceHold(in_transit=True):
            fields["in_transit"] = True
        case ClaimHold():
            fields["name"] = hold.name[1]
        case RegionMark():
            fields |= {"device": hold.pool.id, "size": hold.size, "parked": hold.parked}
        case CopyHold():
            fields |= {"device": hold.device.id, "size": hold.size}
    return Record(hold.id, "hold", fields)


def _segment(segment: Segment, describe: Describe) -> list[Any]:
    backing, pool = segment.backing.name, segment.pool.id
    return [segment.id, pool, segment.size, backing, segment.tenant, describe(segment)]
