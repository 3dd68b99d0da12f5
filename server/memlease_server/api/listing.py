"""Describing buffers in the API's messages, and the handler of ListBuffers."""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Iterator

from memlease_common import table as native
from memlease_common.errors import InvalidArgumentError
from memlease_common.v1 import buffer_pb2
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import MAX_PAGE
from memlease_server.core.model import (
    PRIVATE,
    Backing,
    Buffer,
    BufferState,
    Caller,
    PoolKind,
    Role,
    Segment,
    Tenant,
)
from memlease_server.core.node import Node
from memlease_server.engine import epoch
from memlease_server.tables import slabs
from memlease_server.tables.entries import last_use_of
from memlease_server.tables.registry import Tables

_USUAL_PAGE = 1000
_MAX_READERS = 64
_TIER_STATES = {
    PoolKind.PINNED: buffer_pb2.BUFFER_STATE_PINNED_HOST,
    PoolKind.DISK: buffer_pb2.BUFFER_STATE_DISK,
}

# The order of a listing. The last item is 0 for the buffer that has the name, and otherwise its id.
_Place = tuple[Tenant, str, int]
_SmallValue = tuple[native.Entry, Buffer]  # With its slab.


def describe(node: Node, caller: Caller, buffer: Buffer, into: buffer_pb2.Buffer) -> None:
    # A client chose the alias, so it is neither shown to other users nor accepted from them.
    into.id = buffer.alias if buffer.alias and caller.owns(buffer) else buffer.id
    into.version, into.uid = buffer.version, buffer.tenant.uid
    for number, part in buffer.parts.items():
        describe(node, caller, part, into.parts[number])
    into.name = buffer.name
    into.size_bytes = buffer.size
    into.device = buffer.device.id
    into.state = _state_of(buffer)
    if buffer.state is BufferState.LOST:
        into.id, into.state = buffer.original_id, buffer_pb2.BUFFER_STATE_LOST
    into.published = buffer.state is BufferState.PUBLISHED
    into.persistent = buffer.persistent
    into.ipc = buffer_pb2.IPC_LEGACY if buffer.backing is Backing.LEGACY else buffer_pb2.IPC_FD
    into.tenant = str(buffer.tenant)
    if buffer.readers != PRIVATE:
        into.readers.CopyFrom(buffer_pb2.Readers(**buffer.readers._asdict()))
    if buffer.move:
        into.moved_bytes = min(buffer.move.copied, buffer.size)
    if buffer.expires_at is not None:
        into.ttl_seconds = max(buffer.expires_at - node.scheduler.now, 0)


def _state_of(buffer: Buffer) -> buffer_pb2.BufferState:
    if buffer.resident:
        return buffer_pb2.BUFFER_STATE_RESIDENT
    return _TIER_STATES[buffer.memory.pool.kind]


class ListingHandlers:
    def __init__(self, node: Node, tables: Tables) -> None:
        self._node, self._tables = node, tables

    async def ListBuffers(
        self, caller: Caller, request: pb.ListBuffersRequest
    ) -> pb.ListBuffersResponse:
        if request.page_size < 0:
            raise InvalidArgumentError(f"a page size is 0 to {MAX_PAGE}")
        count = min(request.page_size or _USUAL_PAGE, MAX_PAGE)
        token = request.page_token
        is_by_name = not (request.all or request.unnamed)
        after = (caller.tenant, token, 0) if is_by_name else _parse_token(token)

        def is_listed(tenant: Tenant) -> bool:
            may_see = caller.peer.admin or tenant.uid == caller.tenant.uid
            return may_see if request.all else tenant == caller.tenant

        rows: dict[_Place, list[Buffer] | _SmallValue] = {}
        for tenant in [] if request.lost else filter(is_listed, self._tables.tenants()):
            if tenant >= after[0] and len(rows) <= count:
                start = after[1] if tenant == after[0] else ""
                page = await self._tables.page(tenant, start, count + 1, request.name)
                rows |= {(tenant, name, 0): (entry, slab) for name, entry, slab in page}
                for name, entry, slab in self._tables.deleted(tenant) if request.unnamed else ():
                    place = tenant, name, entry.id or 1
                    if place > after and request.name in ("", name):
                        rows[place] = entry, slab
        for place, buffer in self._candidates(request):
            is_shown = is_listed(buffer.tenant) or (request.all and caller.may_read(buffer))
            if is_shown and place > after and request.name in ("", place[1]):
                known = rows.get(place)
                rows[place] = [*known, buffer] if isinstance(known, list) else [buffer]

        places, response = heapq.nsmallest(count + 1, rows), pb.ListBuffersResponse()
        writer = _Writer(self._node, caller, response)
        for place in places[:count]:
            if isinstance(row := rows[place], list):
                writer.add_buffers(row)
            else:
                writer.add_small_value(place[1], *row, is_deleted=bool(place[2]))
        if len(places) > count:
            (uid, label), name, number = places[count - 1]
            response.next_page_token = name if is_by_name else f"{uid}/{label}/{number}/{name}"
        return response

    def _candidates(self, request: pb.ListBuffersRequest) -> Iterator[tuple[_Place, Buffer]]:
        """Yield the core's buffers. Those that are listed as one have the same place."""
        node = self._node
        if request.lost or not request.unnamed:
            named = node.lost if request.lost else node.published
            yield from (((*key, 0), each) for key, each in named.items() if each.role is Role.VALUE)
            return
        for buffer in node.buffers.values():
            if not buffer.segment or buffer.whole or buffer.copied_to in node.buffers:
                continue
            if buffer.role not in (Role.VALUE, Role.PART):
                yield (buffer.tenant, buffer.name, 1), buffer
            elif buffer.name:
                has_name = buffer.state is BufferState.PUBLISHED
                yield (buffer.tenant, buffer.name, 0 if has_name else buffer.id), buffer
            elif not (buffer.slab or buffer.segment.lease):  # Blocks that outlive their lender.
                yield (buffer.tenant, "", buffer.segment.id), buffer


class _Writer:
    """Fills one response."""

    def __init__(self, node: Node, caller: Caller, response: pb.ListBuffersResponse) -> None:
        self._node, self._caller, self._add = node, caller, response.buffers.add
        self._epoch = epoch()
        self._now = node.scheduler.now + self._epoch
        self._pins = functools.cache(functools.partial(slabs.readers, node))
        self._in_common = functools.cache(self._serialise_common)
        self._programs = {(each.tenant, each.pid): each.program for each in node.leases.values()}

    def add_buffers(self, buffers: list[Buffer]) -> None:
        """Add one entry, which usually stands for one buffer."""
        first, into = buffers[0], self._add()
        describe(self._node, self._caller, first, into)
        into.size_bytes = sum(each.size for each in buffers)
        into.deleted = all(each.state is BufferState.UNLINKED for each in buffers)
        if first.role not in (Role.VALUE, Role.PART):
            into.published = False  # A table's name is none that a caller could open.
        into.creator_pid, into.published_seconds = first.creator_pid, first.version / 1e6
        if self._caller.peer.admin or self._caller.owns(first):
            into.creator = first.program or self._programs.get((first.tenant, into.creator_pid), "")
        pids = {pid for each in buffers for pid in self._node.reader_pids(each)}
        in_slot = self._node.left_slots.get(first.id, first)  # Earlier views stay on the slot.
        if slab := in_slot.slab:
            pids.update(self._node.reader_pids(in_slot))
            pids.update(self._pins(slab).get(slabs.slot_at(slab, in_slot.offset), ()))
        into.reader_pids.extend(sorted(pids)[:_MAX_READERS])
        is_viewed = pids and (slab or any(each.views for each in (first, *first.parts.values())))
        last_use = max(each.last_use for each in buffers) + self._epoch
        if first.state is not BufferState.LOST:
            into.used_seconds = self._now if is_viewed else last_use
        charges: Counter[tuple[str, int]] = Counter()
        for each in _segments_of(buffers):
            charges[each.pool.name, each.lease.id if each.lease else 0] += each.size
        for (pool, lease_id), size in charges.items():
            into.charges.add(pool=pool, size_bytes=size, lease_id=lease_id)

    def add_small_value(
        self, name: str, entry: native.Entry, slab: Buffer, *, is_deleted: bool
    ) -> None:
        version, pid = entry.version or 1, entry.creator_pid
        into = self._add()
        into.MergeFromString(self._in_common(slab, pid, not entry.lease_mark))
        into.id, into.name, into.size_bytes, into.version = entry.id or 1, name, entry.size, version
        into.published_seconds = version / 1e6
        if is_deleted:
            into.published, into.deleted = False, True
        into.used_seconds = min(last_use_of(entry), self._now)
        if entry.expires != math.inf:
            into.ttl_seconds = max(entry.expires - self._now, 0)
        if pids := self._pins(slab).get(entry.slot):
            into.reader_pids.extend(sorted(set(pids)))
            into.used_seconds = self._now

    def _serialise_common(self, slab: Buffer, pid: int, persistent: bool) -> bytes:
        """Return the fields that many small values have in common."""
        return buffer_pb2.Buffer(
            device=slab.device.id,
            state=_state_of(slab),
            published=True,
            persistent=persistent,
            ipc=buffer_pb2.IPC_FD,
            tenant=str(slab.tenant),
            uid=slab.tenant.uid,
            creator_pid=pid,
            creator=self._programs.get((slab.tenant, pid), ""),
        ).SerializeToString()


def _segments_of(buffers: list[Buffer]) -> dict[Segment, None]:
    own = [part for each in buffers for part in (each, *each.parts.values()) if not part.slab]
    return {found: None for each in own for found in (each.segment, each.snapshot) if found}


def _parse_token(token: str) -> _Place:
    try:
        uid, label, number, name = (token or "-1//0/").split("/", 3)
        return Tenant(int(uid), label), name, int(number)
    except ValueError:
        raise InvalidArgumentError("give the page token that the last page had, or none") from None
