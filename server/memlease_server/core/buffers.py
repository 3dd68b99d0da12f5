"""Creating, opening, reading, writing and swapping buffers."""

import contextlib
from dataclasses import dataclass

from memlease_common.errors import (
    Error,
    InUseError,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
)
from memlease_common.layout import MAX_PARTS
from memlease_common.units import format_size
from memlease_common.wire import MAX_DATA, check_name
from memlease_server.core import holds, moves, names, pressure, segments, snapshots, tiers, transit
from memlease_server.core.actions import Clear, Export, Read, Write
from memlease_server.core.explain import out_of_memory, recorded
from memlease_server.core.model import (
    Backing,
    Buffer,
    BufferState,
    Caller,
    ClaimHold,
    Hold,
    LoanHold,
    MappingHold,
    Name,
    PoolKind,
    Receivers,
    ReferenceHold,
    Segment,
    Tenant,
    ViewHold,
)
from memlease_server.core.node import Node
from memlease_server.core.requests import Request
from memlease_server.core.scheduler import Cancelled

MAX_BUFFERS = 1_000_000
MAX_LAYOUT_BYTES = 1 << 30  # Of all buffers together.


@dataclass(slots=True)
class View:
    buffer: Buffer
    hold: ViewHold
    mapping: MappingHold | None = None
    ipc_handle: bytes = b""


async def create(
    node: Node,
    caller: Caller,
    draft: Buffer,
    *,
    claim_id: int = 0,
    zero: bool = True,
    data: bytes = b"",
    publish: bool = False,
    view: bool = False,
    timeout: float = 0.0,
    part: int = 0,
) -> View | None:
    """Create a draft's memory. If the draft has a `whole`, `part` is its number there."""
    check_name(draft.name)
    if whole := draft.whole:
        _check_part(caller, whole, part, publish)
    _check_range(draft, 0, len(data))
    if view and publish:
        raise InvalidArgumentError("a buffer that is opened for writing is published afterwards")
    if view or not draft.persistent:
        caller.require_lease()
    if draft.backing is Backing.LEGACY and draft.device.kind is not PoolKind.GPU:
        raise InvalidArgumentError("legacy IPC is for GPUs: create a host buffer without it")
    check_limits(node, draft.tenant.uid, len(draft.layout))
    _check_overdraft(node, draft)
    caller.check()

    draft.locked = True
    draft.creator, draft.request_id = caller.lease, caller.request_id
    if caller.lease:
        draft.creator_pid, draft.program = caller.lease.pid, caller.lease.program
    moves.note_use(node, draft)
    names.register_draft(node, caller, draft, claim_id)
    if whole:
        whole.parts[part] = draft
    request = request_for(node, caller, draft)
    request.deadline += timeout
    request.will_retry = draft.is_table  # Without a table, a value gets memory of its own.
    request.replaces = (whole or draft).key if (whole or draft).replace else None
    try:
        (segment,) = await pressure.obtain(node, request)
        moves.place(node, draft, segment)
        segments.charge_to(segment, draft.creator)  # Its creator may have gone meanwhile.
        is_zero = not segment.recycled and segment.pool.kind is PoolKind.HOST
        if zero and not is_zero and len(data) < draft.size:
            await Clear(segment)
        if data:
            await Write(segment, 0, data)
        if publish:
            await _snapshot_if_needed(node, draft)
        opened = await _view(node, caller, draft, writable=True) if view else None
        caller.check()
        if publish:
            names.publish(node, draft)
        elif caller.lease is None and draft.state is BufferState.DRAFT:
            names.expire_after(node, draft, names.UNOWNED_DRAFT_SECONDS)
    except BaseException:
        if draft.state is BufferState.DRAFT:
            names.unlink(node, draft)
        raise
    finally:
        node.mark_changed(draft)
        moves.unlock(node, draft)
    return opened


def _check_part(caller: Caller, whole: Buffer, number: int, publish: bool) -> None:
    if whole.state is not BufferState.DRAFT or whole.creator is not caller.lease or publish:
        raise InvalidArgumentError("add parts to your own unpublished buffer, and then publish it")
    if not 1 <= number <= MAX_PARTS or number in whole.parts:
        raise InvalidArgumentError(f"give each part a number of its own, from 1 to {MAX_PARTS}")


async def publish(node: Node, buffer: Buffer) -> None:
    for part in list(buffer.parts.values()):
        async with _LockOrRaise(node, part):
            await _snapshot_if_needed(node, part)
    if buffer.memory.stored and not buffer.locked:
        names.publish(node, buffer)
        return
    async with _LockOrRaise(node, buffer):
        await _snapshot_if_needed(node, buffer)
        names.publish(node, buffer)


async def _snapshot_if_needed(node: Node, draft: Buffer) -> None:
    if snapshots.is_needed(draft, draft.memory) and not draft.snapshot:
        try:
            await snapshots.take(node, draft)
        except OutOfMemoryError as error:
            limit = f"the descriptor store is full, so the buffer must go to disk, where {error}"
            refusal = out_of_memory(
                node, node.tiers[-1], draft.tenant, "tier", draft.size, 0, limit
            )
            raise recorded(node, refusal, draft.tenant, draft.creator, draft.device) from None


async def open_named(
    node: Node,
    caller: Caller,
    key: Name,
    deadline: float,
    *,
    claim: bool,
    seen: int = 0,
    **how: bool,
) -> View | ClaimHold:
    """Open a buffer once it is published, with another version than `seen`.

    With `claim`, reserve the name if nobody has it.
    """
    check_name(key[1])
    while True:
        holds.check_hold_limit(caller)
        buffer, late = node.published.get(key), node.scheduler.now >= deadline
        if buffer and buffer.version == seen:
            if late:
                raise NotFoundError(f"{buffer} has no newer version yet: wait longer for one")
            await node.scheduler.wait(key, deadline)
        elif buffer and (late or caller.may_read(buffer)):
            names.check_access(caller, buffer, how["writable"])
            if view := await _open_unless_deleted(node, caller, buffer, deadline, **how):
                return view
        elif claim and key[0] == caller.tenant and key not in node.reserved:
            return holds.grant(node, caller, ClaimHold, key)
        elif not late and not _should_report_loss(node, caller, key):
            await node.scheduler.wait(key, deadline)
        else:
            raise names.missing_error(node, key)


async def _open_unless_deleted(
    node: Node, caller: Caller, buffer: Buffer, deadline: float, **how: bool
) -> View | None:
    """Open a buffer. Return None if it must be looked up again, as when its state has changed."""
    may_wait, state = node.scheduler.now < deadline, buffer.state
    async with moves.Lock(node, buffer):
        try:
            if buffer.state is not state:
                return None
            await make_resident(node, caller, buffer, will_retry=may_wait)
            return await _view(node, caller, buffer, **how)
        except OutOfMemoryError:
            if buffer.resident or not may_wait:
                raise
    return await _open_after_waiting(node, caller, buffer, state, deadline, **how)


async def _open_after_waiting(
    node: Node, caller: Caller, buffer: Buffer, state: BufferState, deadline: float, **how: bool
) -> View | None:
    """Wait for room on the device, and then swap the buffer in and open it.

    The buffer is not locked during the wait, so that other calls can meet their own deadlines.
    """

    def obsolete() -> bool:
        return buffer.state is not state or moved.resident or moved.move is not None

    moved = buffer.slab or buffer
    request = request_for(node, caller, moved)
    request.deadline, request.obsolete = deadline, obsolete
    room = await pressure.obtain(node, request)
    try:
        async with moves.Lock(node, buffer):
            if not room or obsolete():
                return None
            await moves.move(node, moved, room.pop())
            return await _view(node, caller, buffer, **how)
    finally:
        for unused in room:
            segments.free(node, unused)


def _should_report_loss(node: Node, caller: Caller, key: Name) -> bool:
    """Report a loss only to leases that predate it. A newer lease waits for the next buffer."""
    return key in node.lost and key not in node.reserved and caller.require_lease().recovered


async def open_buffer(
    node: Node, caller: Caller, buffer: Buffer, deadline: float = 0, **how: bool
) -> View:
    while buffer.state is not BufferState.GONE:
        holds.check_hold_limit(caller)
        if view := await _open_unless_deleted(node, caller, buffer, deadline, **how):
            return view
    raise names.gone_error(buffer.name)


def keep(node: Node, caller: Caller, buffer: Buffer) -> Hold:
    holds.check_hold_limit(caller)
    hold = holds.grant(node, caller, ReferenceHold, buffer)
    transit.receive(node, buffer)
    return hold


def lend(
    node: Node, caller: Caller, hold_id: int, offset: int, size: int, receivers: Receivers
) -> tuple[Buffer, Hold | None]:
    """Lend a block. Return the buffer that stands for it, and the loan if it is a new one."""
    held = holds.find(holds.check_hold_limit(caller), hold_id)
    if isinstance(held, ViewHold) and not held.buffer.is_table:
        buffer, loan = held.buffer, None
    else:
        buffer = _lent_buffer(node, holds.heap_segment(held.lease, hold_id), offset, size)
        loan = holds.grant(node, caller, LoanHold, buffer)
    transit.send(node, caller, buffer, receivers)
    return buffer, loan


def _lent_buffer(node: Node, segment: Segment, offset: int, size: int) -> Buffer:
    if not 0 <= offset <= offset + size <= segment.size:
        raise InvalidArgumentError(f"the block lies outside its segment of {segment.size} bytes")
    check_limits(node, segment.tenant.uid, 0)
    buffer = Buffer(next(node.ids), segment.tenant, "", size, segment.pool, persistent=False)
    buffer.state, buffer.offset = BufferState.UNLINKED, offset
    buffer.last_use = node.scheduler.now
    moves.place(node, buffer, segment)
    segment.users += 1
    moves.register(node, buffer)
    node.mark_changed(buffer)
    return buffer


async def read(node: Node, caller: Caller, buffer: Buffer, offset: int, size: int) -> bytes:
    size = size or max(buffer.size - offset, 0)
    _check_range(buffer, offset, size)
    async with _LockOrRaise(node, buffer):
        await make_resident(node, caller, buffer)
        moves.note_use(node, buffer)
        return await Read(buffer.memory, buffer.offset + offset, size)


async def write(node: Node, caller: Caller, buffer: Buffer, offset: int, data: bytes) -> None:
    _check_range(buffer, offset, len(data))
    async with _LockOrRaise(node, buffer):
        await _check_write(node, buffer)
        await make_resident(node, caller, buffer)
        moves.note_use(node, buffer)
        snapshots.invalidate(node, buffer)
        await Write(buffer.memory, buffer.offset + offset, data)
        await moves.ensure_snapshot(node, buffer.slab or buffer, buffer.memory)


async def swap_out(node: Node, buffer: Buffer) -> None:
    async with _LockOrRaise(node, buffer):
        if buffer.resident:
            await moves.swap_out(node, buffer)


async def swap_in(node: Node, caller: Caller, buffer: Buffer) -> None:
    async with _LockOrRaise(node, buffer):
        await make_resident(node, caller, buffer)


async def copy_out_of_slot(node: Node, caller: Caller, buffer: Buffer, *, to_move: bool) -> None:
    """Give a locked, resident buffer in a slot memory of its own. Its views stay on the slot."""
    host, slab, size = buffer.device, buffer.slab, buffer.device.exact(buffer.size)
    assert slab, "only a buffer in a slot can leave it"
    if to_move and tiers.have_room(node, host, [size]) and node.descriptors_left(slab.tenant.uid):
        # It is about to go to disk, so nothing is evicted for it.
        host.overdrawn |= host.free < size
        (segment,) = await segments.take(node, host, [size], Backing.SHARED, slab.tenant, None)
    else:
        (segment,) = await pressure.obtain(node, request_for(node, caller, buffer))
    try:
        await Write(segment, 0, await Read(buffer.memory, buffer.offset, buffer.size))
    except BaseException:
        segments.free(node, segment)
        raise
    old = Buffer(next(node.ids), buffer.tenant, buffer.name, buffer.size, host)
    old.state, old.slab, old.offset = BufferState.UNLINKED, slab, buffer.offset
    old.copied_to, old.version, old.last_use = buffer.id, buffer.version, buffer.last_use
    old.creator_pid, old.program = buffer.creator_pid, buffer.program
    moves.register(node, old)
    node.on_slot_left(buffer)
    del slab.in_slots[buffer]
    buffer.slab, buffer.segment, buffer.offset = None, None, 0
    moves.place(node, buffer, segment)
    segments.charge_to(segment, buffer.creator)
    moves.hand_over_views(node, buffer, old)
    moves.schedule_snapshot(node, buffer)


async def _check_write(node: Node, buffer: Buffer) -> None:
    """Refuse a write that the views of the buffer's old slot would not see."""
    old, ask_viewers = node.left_slots.get(buffer.id), node.ask_viewers_of_slot
    if old and ask_viewers and (viewers := await ask_viewers(old)):
        raise InUseError(
            f"{buffer} moved when it was shared, so the earlier view in "
            f"{' and '.join(viewers[:10])} would miss a write: drop that view and get it "
            "again, or share the buffer before you get it"
        )


async def save(node: Node, buffer: Buffer, *, overdraw: bool) -> None:
    """Copy a buffer to disk before the daemon stops."""
    async with moves.Lock(node, buffer):
        if snapshots.lacks_disk_copy(buffer):
            await snapshots.take(node, buffer, overdraw=overdraw)


async def prefetch(node: Node, caller: Caller, buffer: Buffer) -> None:
    """Swap a buffer in, and ignore errors. The buffer's next user will retry and see them."""
    with contextlib.suppress(Error, Cancelled):
        await swap_in(node, caller, buffer)


async def ipc_handle(node: Node, buffer: Buffer) -> bytes:
    if buffer.backing is not Backing.LEGACY:
        raise InvalidArgumentError(f"{buffer} has no IPC handle: create it with legacy IPC")
    async with _LockOrRaise(node, buffer):
        return await Export(buffer.memory, True, [])


class _LockOrRaise(moves.Lock):
    """Locks a buffer, and raises `NotFoundError` if the buffer has been freed."""

    async def __aenter__(self) -> None:
        await super().__aenter__()
        if self.buffer.state is BufferState.GONE:
            await self.__aexit__()
            raise names.gone_error(self.buffer.name)


async def _view(
    node: Node, caller: Caller, buffer: Buffer, *, writable: bool, need_descriptor: bool = False
) -> View:
    if writable:
        await _check_write(node, buffer)
    segment = buffer.memory
    if not caller.owns(buffer) and not segment.exposed:
        # A descriptor exposes the whole segment and cannot be revoked, so clear the unused tail.
        if buffer.size < segment.size:
            await Clear(segment, buffer.size)
        segment.exposed, segment.reusable = True, False
    export = need_descriptor or not any(
        hold.lease is caller.lease and hold.writable == writable and not hold.wanted
        for hold in segment.mappings
    )
    handle = await Export(segment, writable, caller.descriptors) if export else b""
    holds.check_hold_limit(caller)
    view = View(buffer, holds.grant(node, caller, ViewHold, buffer, writable), None, handle)
    moves.note_use(node, buffer)
    if export:
        view.mapping = holds.grant(node, caller, MappingHold, segment, writable)
    if writable:
        snapshots.invalidate(node, buffer)
    if buffer.state is BufferState.UNLINKED:
        names.request_views(node, buffer)
    return view


async def make_resident(
    node: Node, caller: Caller, buffer: Buffer, will_retry: bool = False
) -> None:
    """Swap in a locked buffer, or its slab."""
    buffer = buffer.slab or buffer
    moves.mark_used(node, buffer)
    if not buffer.resident:
        request = request_for(node, caller, buffer)
        request.will_retry = will_retry
        # To allocate the pages takes half as long as to read them, so the two overlap.
        request.sparse = buffer.device.kind is PoolKind.HOST
        (segment,) = await pressure.obtain(node, request)
        try:
            await moves.move(node, buffer, segment)
        except OutOfMemoryError:
            if not segment.sparse:
                raise
            request.sparse = False  # The kernel has refused pages, so room must be made first.
            (segment,) = await pressure.obtain(node, request)
            await moves.move(node, buffer, segment)


def request_for(node: Node, caller: Caller, buffer: Buffer) -> Request:
    """Build a request for the buffer's memory on its device. The request does not wait."""
    pool, size = buffer.device, buffer.size
    return Request(
        caller,
        pool,
        buffer.backing,
        buffer.tenant,
        buffer.creator,
        sizes=[pool.exact(size)],
        preferred=[pool.rounded(size)],
        shown_size=size,
        deadline=node.scheduler.now,
        swaps_in=not buffer.resident,
    )


def _check_range(buffer: Buffer, offset: int, size: int) -> None:
    if size > MAX_DATA:
        raise InvalidArgumentError(f"one call moves at most {MAX_DATA} bytes: use several calls")
    if not 0 <= offset <= offset + size <= buffer.size:
        raise InvalidArgumentError(
            f"{size} bytes at offset {offset} lie outside {buffer}, which has {buffer.size} bytes"
        )


def _check_overdraft(node: Node, draft: Buffer) -> None:
    """Refuse a new buffer that would use room which a swap-in made by overfilling a tier."""
    pool, owed = draft.device, tiers.overdraft(node)
    if owed and pool.used + owed + draft.size > pool.capacity:
        limit = f"the tiers are {format_size(owed)} over their capacity"
        refusal = out_of_memory(node, pool, draft.tenant, "tier", draft.size, 0, limit)
        raise recorded(node, refusal, draft.tenant, draft.creator, pool)


def check_limits(node: Node, uid: int, layout_bytes: int) -> None:
    too_many = node.room(MAX_BUFFERS, node.buffer_counts, uid) < 1
    if too_many or node.room(MAX_LAYOUT_BYTES, node.layout_bytes, uid) < layout_bytes:
        refusal = OutOfMemoryError(
            f"the daemon keeps at most {MAX_BUFFERS} buffers and {MAX_LAYOUT_BYTES} bytes of "
            "layouts, and this user's share is used up: delete some buffers",
            "descriptors",
        )
        raise recorded(node, refusal, Tenant(uid))
