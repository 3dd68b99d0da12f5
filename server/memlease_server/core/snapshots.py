"""Snapshots, which are copies on disk of buffers that stay on their device.

A buffer has a snapshot while its memory would not outlast the daemon: during a stop, and when the
descriptor store is full. The next daemon uses the snapshot if the memory is not recovered.
"""

from memlease_server.core import segments, tiers
from memlease_server.core.actions import Copy
from memlease_server.core.model import (
    MISSING,
    Backing,
    Buffer,
    BufferState,
    PoolKind,
    Role,
    Segment,
)
from memlease_server.core.node import Node


def lacks_disk_copy(buffer: Buffer) -> bool:
    """Return whether the buffer is published and has no copy on disk."""
    if buffer.state is not BufferState.PUBLISHED or buffer.snapshot or buffer.slab:
        return False
    return buffer.memory.pool.kind is not PoolKind.DISK


def is_needed(buffer: Buffer, memory: Segment) -> bool:
    """Return whether a running daemon keeps a snapshot. A writable buffer cannot have one."""
    if memory.stored or buffer.state is BufferState.UNLINKED or buffer.slab:
        return False
    if buffer.is_table:  # A slab that is not stored takes no new values.
        writers = any(view.writable for value in buffer.in_slots for view in value.views)
        return buffer.role is Role.SLAB and not writers
    writers = any(view.writable for view in buffer.views)
    return not writers and buffer.backing is not Backing.LEGACY


async def take(node: Node, buffer: Buffer, *, overdraw: bool = False) -> None:
    """Take a snapshot of a locked buffer."""
    disk, clean = node.tiers[-1], await tiers.take_clean_copy(node, buffer)
    file = clean or await tiers.take(node, disk, buffer.tenant, buffer.size, overdraw=overdraw)
    buffer.move = Copy(buffer.memory, file, buffer.size)
    try:
        if not clean:
            await buffer.move
    except BaseException:
        segments.free(node, file)
        raise
    finally:
        buffer.move = None
    buffer.snapshot = file
    node.mark_changed(buffer)
    if buffer.state is BufferState.UNLINKED:
        discard(node, buffer)


def discard(node: Node, buffer: Buffer) -> None:
    if file := buffer.snapshot:
        buffer.snapshot = None
        node.mark_changed(buffer)
        segments.free(node, file)


def invalidate(node: Node, buffer: Buffer) -> None:
    """Discard a snapshot that may be stale, unless it is the buffer's only remaining copy."""
    segments.drop_clean(node, buffer)
    is_sealed = buffer.role is Role.SLAB and is_needed(buffer, buffer.memory)
    if buffer.memory.handle is not MISSING and not is_sealed:
        discard(node, buffer.slab or buffer)
