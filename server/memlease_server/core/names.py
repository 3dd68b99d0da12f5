"""Finding, publishing and deleting buffers. A name behaves like a file's: deleting is unlinking."""

from collections.abc import Container

from memlease_common.errors import (
    AlreadyExistsError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    PossibleLossError,
    quote,
)
from memlease_common.wire import TABLE_NAME, check_name
from memlease_server.core import moves, reclaim, segments, snapshots
from memlease_server.core.events import Kind
from memlease_server.core.model import (
    Backing,
    Buffer,
    BufferState,
    Caller,
    ClaimHold,
    Name,
    Readers,
    ReferenceHold,
    Role,
    Tenant,
    advance,
)
from memlease_server.core.node import Node

UNOWNED_DRAFT_SECONDS = 600.0  # How long a caller with no lease has to publish.
LOSS_SECONDS = 7 * 24 * 3600.0  # How long a lost name is remembered.


def find(
    node: Node,
    caller: Caller,
    name: str,
    buffer_id: int,
    *,
    owner: Tenant | None = None,
    writable: bool = True,
    roles: Container[Role] = (Role.VALUE,),
) -> Buffer:
    """Find a published buffer or the caller's draft by name, or any readable buffer by id."""
    if buffer_id:
        buffer = by_id(node, caller, buffer_id)
        if not (buffer and buffer.segment and buffer.role in roles):
            lost = node.lost.get((owner or caller.tenant, name))
            if lost and lost.original_id == buffer_id:
                raise missing_error(node, lost.key)
            raise gone_error(name)
        check_access(caller, buffer, writable)
        return buffer
    key = owner or caller.tenant, check_name(name)
    if key in node.published:
        check_access(caller, node.published[key], writable)
        return node.published[key]
    draft = node.reserved.get(key)
    is_own = isinstance(draft, Buffer) and caller.owns(draft) and draft.creator is caller.lease
    if isinstance(draft, Buffer) and is_own and draft.segment:
        return draft
    raise missing_error(node, key)


def by_id(node: Node, caller: Caller, buffer_id: int) -> Buffer | None:
    return node.aliases.get((caller.tenant.uid, buffer_id)) or node.buffers.get(buffer_id)


def check_access(caller: Caller, buffer: Buffer, writable: bool) -> None:
    if not caller.may_read(buffer):
        raise unshared_error(caller, buffer.tenant)
    if writable and not caller.owns(buffer):
        raise PermissionDeniedError(
            f"{buffer} is shared read-only: only uid {buffer.tenant.uid} may change it"
        )


def share(node: Node, buffer: Buffer, readers: Readers) -> None:
    if buffer.backing is Backing.LEGACY or not buffer.name:
        raise InvalidArgumentError(f"{buffer} cannot be made read-only: put it without legacy IPC")
    for each in buffer, *buffer.parts.values():
        each.readers = readers
        node.mark_changed(each)
    node.scheduler.notify(buffer.key)


def unshared_error(caller: Caller, owner: Tenant) -> PermissionDeniedError:
    return PermissionDeniedError(
        f"uid {owner.uid} has not shared this buffer with uid {caller.tenant.uid}: "
        "ask its owner to share it"
    )


def gone_error(name: str) -> NotFoundError:
    what = f"buffer {quote(name)}" if name else "this buffer"
    return NotFoundError(f"{what} is gone: it was deleted or replaced, or ended with its creator")


def missing_error(node: Node, key: Name) -> NotFoundError | DataLossError:
    tenant, name = key
    if key in node.lost:
        return DataLossError(
            f"buffer {quote(name)} was lost when the daemon stopped: put it again, or delete it. "
            "`memlease events` says why"
        )
    if (tenant, TABLE_NAME) in node.lost and key not in node.reserved:
        return PossibleLossError(
            f"tenant {tenant} has no buffer {quote(name)}. If it had one, that was among the small "
            "values that were lost with their names: put it again. `memlease events` says why"
        )
    hint = "it is not published yet" if key in node.reserved else "`memlease ls` lists its buffers"
    return NotFoundError(f"tenant {tenant} has no buffer {quote(name)}: {hint}")


def register_draft(node: Node, caller: Caller, draft: Buffer, claim_id: int) -> None:
    """Register a new buffer, and reserve its name unless it will replace another buffer."""
    claim = caller.lease.holds.get(claim_id) if caller.lease else None
    reservation = node.reserved.get(draft.key)
    if reservation not in (None, claim) or (draft.key in node.published and not draft.replace):
        raise _name_taken_error(node, draft)
    if isinstance(reservation, ClaimHold):
        draft.claim = reservation
    if not draft.replace or reservation:
        node.reserved[draft.key] = draft
    moves.register(node, draft)
    if draft.creator:
        draft.creator.buffers[draft] = None


def publish(node: Node, buffer: Buffer) -> None:
    if buffer.state is BufferState.PUBLISHED:
        return
    if buffer.state is not BufferState.DRAFT:
        raise gone_error(buffer.name)
    key = buffer.key
    published_meanwhile = buffer.name_released and key in node.published
    if published_meanwhile or node.reserved.get(key, buffer) is not buffer:
        raise _name_taken_error(node, buffer)
    if not all(part.segment for part in buffer.parts.values()):
        raise InvalidArgumentError(f"a part of {buffer} is being created: publish it afterwards")
    for part in buffer.parts.values():
        publish(node, part)
    # Versions come from the clock, so that they go on rising after a name or a catalogue is gone.
    node.last_version = max(node.last_version + 1, int((node.scheduler.now + node.epoch) * 1e6))
    buffer.version = max(node.last_version, buffer.version)
    if old := node.published.get(key):
        buffer.version = max(buffer.version, old.version + 1)
        unlink(node, old)
        earlier, old.superseded = (old, *old.superseded), ()
        buffer.superseded = tuple(each for each in earlier if each.state is not BufferState.GONE)
    node.reserved.pop(key, None)
    buffer.claim = None
    forget_loss(node, key)
    node.published[key] = buffer
    node.mark_changed(buffer)
    _record_event(node, Kind.BUFFER_PUBLISHED, buffer)
    advance(buffer, BufferState.PUBLISHED)
    if buffer.persistent:
        _transfer_to_tenant(buffer)
    moves.note_use(node, buffer)
    expire_after(node, buffer, buffer.ttl)
    node.scheduler.notify(key)


def install(node: Node, buffer: Buffer) -> None:
    """Give the name to a buffer that stands for a value which was published earlier."""
    buffer.state, node.published[buffer.key] = BufferState.PUBLISHED, buffer
    moves.register(node, buffer)
    node.mark_changed(buffer)
    if buffer.creator:
        buffer.creator.buffers[buffer] = None
    if buffer.expires_at is not None:
        expire_after(node, buffer, buffer.expires_at - node.scheduler.now)


def delete(node: Node, buffer: Buffer) -> None:
    if buffer.state is BufferState.UNLINKED:
        raise gone_error(buffer.name)
    unlink(node, buffer)


def release_name(node: Node, draft: Buffer) -> None:
    draft.name_released = True
    node.mark_changed(draft)
    if node.reserved.get(draft.key) is draft:
        del node.reserved[draft.key]
        node.scheduler.notify(draft.key)


def record_loss(node: Node, buffer: Buffer, why: str) -> Buffer:
    """Remember that a published buffer's name was lost. The caller unlinks the buffer."""
    lost = Buffer(next(node.ids), buffer.tenant, buffer.name, buffer.size, buffer.device)
    lost.state, lost.original_id = BufferState.LOST, buffer.alias or buffer.id
    if node.published.get(lost.key, buffer) is buffer:
        forget_loss(node, lost.key)
        node.lost[lost.key] = lost
        node.mark_changed(lost)
        _record_event(node, Kind.BUFFER_LOST, lost, why)
        left = LOSS_SECONDS if buffer.expires_at is None else buffer.expires_at - node.scheduler.now
        expire_after(node, lost, min(left, LOSS_SECONDS))
        node.scheduler.notify(lost.key)
    return lost


def forget_loss(node: Node, key: Name) -> Buffer | None:
    if lost := node.lost.pop(key, None):
        node.mark_changed(lost)
        expire_after(node, lost, None)
    return lost


def unlink(node: Node, buffer: Buffer, why: Kind | None = Kind.BUFFER_DELETED) -> None:
    """Remove a buffer's name, together with its parts'. `why` is the event to record."""
    if buffer.state not in (BufferState.DRAFT, BufferState.PUBLISHED):
        return
    if (whole := buffer.whole) and whole.state is BufferState.DRAFT:
        whole.parts = {number: each for number, each in whole.parts.items() if each is not buffer}
        buffer.whole = None
    key = buffer.key
    node.mark_changed(buffer)
    if buffer.state is BufferState.PUBLISHED:
        del node.published[key]
        if why:
            _record_event(node, why, buffer)
        if why and buffer.slab:  # With no event, the value has only gone back to its table.
            node.on_slot_left(buffer)
        if not buffer.resident:  # A reader may be waiting for room to swap it in.
            node.scheduler.notify(buffer.device)
    elif node.reserved.get(key) is buffer:
        claim = buffer.claim
        if claim and claim.lease.open and claim.id in claim.lease.holds:
            # The creator may try again, for example after a restart.
            node.reserved[key] = claim
        else:
            del node.reserved[key]
            node.scheduler.notify(key)
    for each in list(buffer.in_slots):  # No table sweeps this slab any more.
        moves.release_left_slot(node, each)
    advance(buffer, BufferState.UNLINKED)
    for part in buffer.parts.values():
        unlink(node, part)
    snapshots.discard(node, buffer)
    segments.drop_clean(node, buffer)
    if buffer.creator:
        _transfer_to_tenant(buffer)
        moves.mark_used(node, buffer)
    expire_after(node, buffer, None)
    request_views(node, buffer)
    moves.free_if_unused(node, buffer)


def request_views(node: Node, buffer: Buffer) -> None:
    """Ask clients to release their views, which they cache after their arrays are gone.

    A lease that keeps the buffer anyway is not asked, so that it can still be asked to let it move.
    """
    if buffer.holds:
        keepers = {
            e.lease for e in buffer.holds if isinstance(e, ReferenceHold) and not e.in_transit
        }
        reclaim.request_holds(node, [view for view in buffer.views if view.lease not in keepers])


def expire_after(node: Node, buffer: Buffer, seconds: float | None) -> None:
    if buffer.expires_at is not None:
        node.scheduler.notify((buffer, "expiry"))
    buffer.expires_at = None
    if seconds is not None:
        buffer.expires_at = node.scheduler.now + seconds
        node.scheduler.spawn(_expire(node, buffer, buffer.expires_at))


async def _expire(node: Node, buffer: Buffer, deadline: float) -> None:
    while buffer.expires_at == deadline:
        if node.scheduler.now < deadline:
            await node.scheduler.wait((buffer, "expiry"), deadline)
        elif buffer.state is BufferState.LOST:
            forget_loss(node, buffer.key)
        else:
            unlink(node, buffer)


def _record_event(node: Node, kind: Kind, buffer: Buffer, message: str = "") -> None:
    if buffer.role is not Role.VALUE:
        return
    what = {"name": buffer.name, "device": buffer.device.name, "size": buffer.size}
    pid = buffer.creator.pid if buffer.creator else 0
    node.events.note(kind, buffer.tenant, pid=pid, message=message, **what)


def _transfer_to_tenant(buffer: Buffer) -> None:
    if buffer.creator:
        del buffer.creator.buffers[buffer]
        buffer.creator = None
        if buffer.segment and not buffer.slab:
            segments.charge_to(buffer.segment, None)


def _name_taken_error(node: Node, buffer: Buffer) -> AlreadyExistsError:
    if buffer.key in node.reserved:
        return AlreadyExistsError(f"{buffer} is being created: wait until it is published")
    return AlreadyExistsError(f"{buffer} already exists: delete it, or choose another name")
