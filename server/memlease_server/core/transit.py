"""Keeps a buffer alive for processes that have no hold yet: receivers and forked children.

The core cannot see processes. It records which they may be, and is told when they have exited.
"""

from memlease_common.wire import MAX_RECEIVERS
from memlease_server.core import holds, moves, snapshots
from memlease_server.core.model import Buffer, Caller, Lease, Receivers, ReferenceHold, ViewHold
from memlease_server.core.node import Node


def send(node: Node, caller: Caller, buffer: Buffer, receivers: Receivers) -> None:
    """Record a message that names the buffer. Its messages share one set of receivers."""
    if buffer.orphaned_messages or sender_of(buffer):
        old = buffer.receivers
        receivers = Receivers(
            tuple(dict.fromkeys(receivers.channels + old.channels))[: 2 * MAX_RECEIVERS],
            tuple(dict.fromkeys(receivers.processes + old.processes))[: 2 * MAX_RECEIVERS],
            piped=receivers.piped and old.piped,
            hidden=receivers.hidden or old.hidden,
        )
    buffer.receivers, node.in_transit[buffer] = receivers, None
    node.mark_changed(buffer)
    holds.grant(node, caller, ReferenceHold, buffer, in_transit=True)


def receive(node: Node, buffer: Buffer) -> None:
    """Record that one of a buffer's messages has been received."""
    if sent := sender_of(buffer):
        holds.drop(node, sent, clean=True)
    elif buffer.orphaned_messages:
        buffer.orphaned_messages -= 1
        node.mark_changed(buffer)


def sender_of(buffer: Buffer) -> ReferenceHold | None:
    """Return the hold of a message in transit whose sender still has its lease."""
    return next(iter(_in_transit(buffer)), None)


def _in_transit(buffer: Buffer) -> list[ReferenceHold]:
    return [hold for hold in buffer.holds if isinstance(hold, ReferenceHold) and hold.in_transit]


def orphan_messages(node: Node, lease: Lease) -> None:
    """Keep an ending lease's messages alive. A pool's worker may exit right after it sends."""
    for hold in lease.holds_of(ReferenceHold):
        if hold.in_transit:
            buffer = hold.buffer
            buffer.orphaned_messages += 1
            buffer.receivers = buffer.receivers._replace(sender=lease.pid)
            node.mark_changed(buffer)


def abandon(node: Node, buffer: Buffer) -> None:
    """Drop a buffer's messages, because no possible receiver is left."""
    del node.in_transit[buffer]
    if buffer.orphaned_messages:
        buffer.orphaned_messages = 0
        node.mark_changed(buffer)
    for hold in _in_transit(buffer):
        holds.drop(node, hold, clean=True)
    moves.free_if_unused(node, buffer)


def borrowed_blocks(lease: Lease) -> list[Buffer]:
    """Return the blocks and slots that a lease views, which its forked children may still map."""
    viewed = (view.buffer for view in lease.holds_of(ViewHold))
    return list(dict.fromkeys(buffer for buffer in viewed if buffer.loan or buffer.slab))


def keep_for_children(node: Node, buffers: list[Buffer], lock_file: str) -> None:
    """Stop the buffers from moving or being freed. The children's views may be writable."""
    for buffer in buffers:
        buffer.inherited_by += (lock_file,)
        node.mark_changed(buffer)


def release_from_children(node: Node, buffer: Buffer, lock_file: str) -> None:
    buffer.inherited_by = tuple(each for each in buffer.inherited_by if each != lock_file)
    node.mark_changed(buffer)
    if buffer.name and not buffer.slab:
        moves.note_use(node, buffer)
        snapshots.invalidate(node, buffer)
        moves.schedule_snapshot(node, buffer)
    moves.free_if_unused(node, buffer)
