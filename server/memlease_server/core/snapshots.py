"""Snapshots: copies on disk of buffers that stay where they are.

A buffer has one while its memory would not outlast the daemon: at a stop, and when the descriptor
store is full. The next daemon falls back on it if the memory does not come back.
"""

from memlease_server.core import segments, tiers
from memlease_server.core.actions import Copy
from memlease_server.core.model import (
    MISSING,
    Backing,
    Buffer,
    BufferState,
    Node,
    PoolKind,
    Segment,
)


def lacks_disk_copy(buffer: Buffer) -> bool:
    """Whether the buffer has a name, and has no copy on disk."""
    if buffer.state is not BufferState.PUBLISHED or buffer.snapshot:
        return False
    return buffer.memory.pool.kind is not PoolKind.DISK


def is_needed(buffer: Buffer, memory: Segment) -> bool:
    """Whether a running daemon keeps one. It cannot while someone may write to the buffer."""
    if memory.stored or buffer.state is BufferState.UNLINKED:
        return False
    writers = any(view.writable for view in buffer.views)
    return not writers and buffer.backing is not Backing.LEGACY


async def take(node: Node, buffer: Buffer, *, overdraw: bool = False) -> None:
    """Of a locked buffer."""
    file = await tiers.take(node, node.tiers[-1], buffer.tenant, buffer.size, overdraw=overdraw)
    buffer.move = Copy(buffer.memory, file, buffer.size)
    try:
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
    """The bytes may have changed. If their memory is missing, the snapshot is all that is left."""
    if buffer.memory.handle is not MISSING:
        discard(node, buffer)
