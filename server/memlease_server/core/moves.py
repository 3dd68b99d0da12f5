"""Locks buffers, moves them between a device and the tiers, and frees them.

An operation that uses a buffer's memory across an await must hold the buffer's lock. A move copies
into a new segment before it frees the old one, so it either completes or changes nothing.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from memlease_common.errors import Error, InUseError
from memlease_server.core import reclaim, segments, snapshots, tiers
from memlease_server.core.actions import Copy
from memlease_server.core.events import Kind
from memlease_server.core.model import (
    Backing,
    Buffer,
    BufferState,
    Hold,
    LruKey,
    PoolKind,
    Role,
    Segment,
    ViewHold,
    advance,
)
from memlease_server.core.node import Node
from memlease_server.core.scheduler import Cancelled

_SAVED_USE_SECONDS = 3600.0


@dataclass(slots=True)
class Lock:
    """Locks a buffer and its slab for an `async with` block. The buffer may be freed meanwhile."""

    node: Node
    buffer: Buffer
    slab: Buffer | None = None  # The buffer may leave its slab while it is locked.

    async def __aenter__(self) -> None:
        buffer = self.buffer
        while buffer.locked or (buffer.slab and buffer.slab.locked):
            await self.node.scheduler.wait(buffer.slab or buffer)
        buffer.locked, self.slab = True, buffer.slab
        if self.slab:
            self.slab.locked = True

    async def __aexit__(self, *_: object) -> None:
        unlock(self.node, self.buffer)
        if self.slab:
            unlock(self.node, self.slab)


def unlock(node: Node, buffer: Buffer) -> None:
    buffer.locked = False
    node.scheduler.notify(buffer)
    free_if_unused(node, buffer)


def register(node: Node, buffer: Buffer) -> None:
    node.buffers[buffer.id] = buffer
    _count(node, buffer, 1)
    if buffer.alias:
        node.aliases[buffer.tenant.uid, buffer.alias] = buffer
    if buffer.copied_to:
        node.left_slots[buffer.copied_to] = buffer
    if buffer.slab:
        buffer.slab.in_slots[buffer] = None
        buffer.segment = buffer.slab.segment


def _count(node: Node, buffer: Buffer, sign: int) -> None:
    node.value_count += sign * (buffer.role is Role.VALUE)
    segments.tally(node.buffer_counts, buffer.tenant.uid, sign)
    segments.tally(node.layout_bytes, buffer.tenant.uid, sign * len(buffer.layout))


def free_if_unused(node: Node, buffer: Buffer) -> None:
    """Free a buffer that has no name, unless something holds it."""
    if buffer.state is not BufferState.UNLINKED or buffer.is_held:
        return
    advance(buffer, BufferState.GONE)
    del node.buffers[buffer.id]
    _count(node, buffer, -1)
    node.mark_changed(buffer)
    if node.aliases.get(alias := (buffer.tenant.uid, buffer.alias)) is buffer:
        del node.aliases[alias]
    if slab := buffer.slab:
        buffer.segment = None
        del slab.in_slots[buffer]
        free_if_unused(node, slab)
    elif old := place(node, buffer, None):
        segments.free(node, old)
    for part in buffer.parts.values():
        part.whole = None
        node.mark_changed(part)
        free_if_unused(node, part)
    if buffer.loan:
        reclaim.request_holds(node, [buffer.loan])


def why_unmovable(buffer: Buffer) -> str | None:
    if buffer.backing is Backing.LEGACY:
        return "the daemon cannot see who has opened its legacy IPC handle"
    if buffer.role is Role.DIRECTORY:
        return "the daemon needs it to find names"
    if buffer.inherited_by and not buffer.slab:
        return "it is kept for the forked children of a process that has ended"
    return None if buffer.name else "it is part of its lender's heap"


def is_in_use(buffer: Buffer) -> bool:
    """Return whether a client has kept a view of the buffer after a reclaim request."""
    return any(view.wanted for view in _views_into(buffer))


def blocking_holds(buffer: Buffer) -> list[Hold]:
    """Return the holds that must be released before the buffer can move."""
    return [*_views_into(buffer), *buffer.memory.mappings]


def _views_into(buffer: Buffer) -> list[ViewHold]:
    return [view for each in (buffer, *buffer.in_slots) for view in each.views]


async def reclaim_holds(node: Node, buffers: Iterable[Buffer]) -> None:
    await ask_for_holds(node, [hold for buffer in buffers for hold in blocking_holds(buffer)])


async def ask_for_holds(node: Node, holds: Sequence[Hold]) -> None:
    """Ask the holders to let go, and wait for their answers."""
    reclaim.request_holds(node, holds)
    await reclaim.await_answers(node, [hold.lease for hold in holds])


async def swap_out(node: Node, buffer: Buffer, why: str = "", *, recycle: bool = False) -> None:
    """Move a locked, resident buffer to the first tier with room. `why` is for the history.

    With `recycle`, its memory goes to the cache, for a request that is about to take it.
    """
    if not why_unmovable(buffer):
        await reclaim_holds(node, [buffer])
    if reason := why_unmovable(buffer):
        raise InUseError(f"{buffer} cannot move: {reason}")
    if holds := blocking_holds(buffer):
        raise _in_use(buffer, holds)
    source = buffer.memory
    with tiers.swapping_out(node, buffer.device):
        if buffer.role is Role.SLAB and node.before_swapping_slab:
            await node.before_swapping_slab(buffer)
        device, size = buffer.device, buffer.size
        faster = any(t.used + t.exact(size) <= t.capacity for t in tiers.below(node, device)[:-1])
        clean = None if faster else await tiers.take_clean_copy(node, buffer)
        target = clean or await tiers.obtain(node, device, buffer.tenant, size, str(buffer))
        await move(node, buffer, target, is_copied=bool(clean), why=why, recycle=recycle)
    with contextlib.suppress(Cancelled):
        await segments.wait_until_destroyed(node, [source])


async def move(
    node: Node,
    buffer: Buffer,
    target: Segment,
    *,
    is_copied: bool = False,
    why: str = "",
    recycle: bool = False,
) -> None:
    source, start = buffer.memory, node.scheduler.now
    buffer.move = Copy(source, target, buffer.size)
    try:
        if not is_copied:
            await buffer.move
            target.sparse = False
        if source.pool.kind is not PoolKind.DISK:
            await ensure_snapshot(node, buffer, target)
    except BaseException:
        segments.free(node, target)
        raise
    finally:
        buffer.move = None
    segments.charge_to(target, source.lease)  # The charged lease may have changed.
    place(node, buffer, target)
    node.mark_changed(buffer)
    node.events.note(
        Kind.SWAPPED_IN if buffer.resident else Kind.SWAPPED_OUT,
        buffer.tenant,
        name=buffer.name,
        device=buffer.device.name,
        size=buffer.size,
        seconds=node.scheduler.now - start,
        detail=(source if buffer.resident else target).pool.name,
        message=why,
    )
    if not snapshots.is_needed(buffer, target):
        snapshots.discard(node, buffer)
    elif source.pool.kind is PoolKind.DISK and buffer.state is BufferState.PUBLISHED:
        buffer.snapshot = source
        segments.charge_to(source, None)
        return
    is_named = buffer.state is BufferState.PUBLISHED
    if target.pool.kind is PoolKind.DISK:
        segments.drop_clean(node, buffer)
    # A table changes without the daemon's knowledge.
    elif source.pool.kind is PoolKind.DISK and is_named and buffer.size and not buffer.is_table:
        segments.keep_clean(node, buffer, source)
        return
    # Bypass the cache when leaving a device, so that the memory is really free.
    segments.free(node, source, direct=source.pool is buffer.device and not recycle)


async def ensure_snapshot(node: Node, buffer: Buffer, memory: Segment) -> None:
    """Take a snapshot of a locked buffer if it would need one in `memory`."""
    if snapshots.is_needed(buffer, memory) and snapshots.lacks_disk_copy(buffer):
        await snapshots.take(node, buffer)


def schedule_snapshot(node: Node, buffer: Buffer) -> None:
    async def operation() -> None:
        async with Lock(node, buffer):
            if buffer.segment:
                with contextlib.suppress(Error):
                    await ensure_snapshot(node, buffer, buffer.segment)

    if snapshots.is_needed(buffer, buffer.memory) and snapshots.lacks_disk_copy(buffer):
        node.scheduler.spawn(operation())


def place(node: Node, buffer: Buffer, segment: Segment | None) -> Segment | None:
    old = buffer.segment
    if old and not buffer.resident:
        buffer.device.swapped -= buffer.device.exact(buffer.size)
    if old:
        del old.pool.by_size[size := old.pool.exact(buffer.size)][buffer]
        if not old.pool.by_size[size]:
            del old.pool.by_size[size]
    if segment:
        segment.pool.by_size.setdefault(segment.pool.exact(buffer.size), {})[buffer] = None
    for each in buffer, *buffer.in_slots:
        each.segment = segment
    if not buffer.resident:
        buffer.device.swapped += buffer.device.exact(buffer.size)
    mark_used(node, buffer)
    return old


def hand_over_views(node: Node, buffer: Buffer, old: Buffer) -> None:
    """Leave a buffer's views with `old`, an unlinked buffer that has taken over their memory."""
    for hold in buffer.views:
        del buffer.holds[hold]
        hold.buffer, old.holds[hold] = old, None
        node.mark_changed(hold)
    old.inherited_by, buffer.inherited_by = buffer.inherited_by, ()
    mark_used(node, buffer)
    node.mark_changed(buffer)
    node.mark_changed(old)
    reclaim.request_holds(node, old.views)
    free_if_unused(node, old)


def release_left_slot(node: Node, old: Buffer) -> None:
    if node.left_slots.pop(old.copied_to, None):
        old.copied_to = 0
        node.mark_changed(old)
        free_if_unused(node, old)


def note_use(node: Node, buffer: Buffer) -> None:
    """Record that a caller has used a buffer."""
    mark_used(node, buffer)
    buffer = buffer.whole or buffer
    buffer.last_use = node.scheduler.now
    if buffer.last_use > buffer.saved_use:
        buffer.saved_use = buffer.last_use + _SAVED_USE_SECONDS
        node.mark_changed(buffer)


def mark_used(node: Node, buffer: Buffer) -> None:
    """Make a buffer the last to be evicted. Also call this when its memory or lease changes."""
    buffer = buffer.slab or buffer
    lru, buffer.used_at = buffer.device.lru, node.scheduler.now
    if key := buffer.lru_key:
        del lru[key][buffer]
        if not lru[key]:
            del lru[key]
        buffer.lru_key = None
    if buffer.segment and buffer.resident and not (why_unmovable(buffer) or is_in_use(buffer)):
        key = buffer.lru_key = LruKey(buffer.tenant, buffer.creator, buffer.priority)
        lru.setdefault(key, OrderedDict())[buffer] = None


def _in_use(buffer: Buffer, holds: list[Hold]) -> InUseError:
    who = {
        f"pid {lease.pid} " + ("did not answer" if reclaim.is_pending(lease) else "has a live view")
        for lease in (hold.lease for hold in holds)
    }
    is_silent = any(reclaim.is_pending(hold.lease) for hold in holds)
    remedy = "Resume or end each process that did not answer," if is_silent else "Drop the views"
    obstacles = ", ".join(sorted(who)[:10])
    return InUseError(f"{buffer} cannot move: {obstacles}. {remedy} and try again")
