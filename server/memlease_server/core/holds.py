"""What a lease has of the daemon, and what happens when it gives that back."""

from collections.abc import Sequence
from typing import Any, Protocol

from memlease_common.errors import InvalidArgumentError, NotFoundError
from memlease_server.core import moves, segments, snapshots
from memlease_server.core.events import Kind
from memlease_server.core.model import Backing, Caller, Hold, HoldKind, Lease, Node, Segment

MAX_HOLDS = 1_000_000  # For one lease.


class Released(Protocol):
    id: int
    kept_bytes: int
    direct: bool


def check_room(caller: Caller) -> Lease:
    """Call this after the last await, and then `grant` cannot fail."""
    lease = caller.require_lease()
    if len(lease.holds) >= MAX_HOLDS:
        raise InvalidArgumentError(f"a lease may have {MAX_HOLDS} holds: drop some views")
    return lease


def grant(node: Node, caller: Caller, kind: HoldKind, target: Any, writable: bool = False) -> Hold:
    lease = caller.require_lease()
    hold = Hold(next(node.ids), lease, kind, target, caller.request_id, writable)
    node.touch(hold)
    return enter(node, hold)


def enter(node: Node, hold: Hold) -> Hold:
    lease, kind, target = hold.lease, hold.kind, hold.target
    lease.holds[hold.id] = hold
    if kind is HoldKind.VIEW or kind is HoldKind.KEEP:
        target.holds[hold] = None
    elif kind is HoldKind.MAPPING:
        target.mappings[hold] = None
    elif kind is HoldKind.HEAP:
        segments.tally(lease.heap, target.pool, target.size)
    elif kind is HoldKind.CLAIM:
        node.reserved[target] = hold
    elif kind is HoldKind.MARK:
        target.pool.marks[hold] = None
    elif kind is HoldKind.COPY:
        target.device.swapped += target.size
        segments.charge_to(target.segment, lease)
    else:
        target.loan = hold
    return hold


def find(lease: Lease, hold_id: int) -> Hold:
    if hold_id in lease.holds:
        return lease.holds[hold_id]
    raise NotFoundError(f"this lease has no hold {hold_id}: was it released already?")


def heap_segment(lease: Lease, hold_id: int) -> Segment:
    hold = find(lease, hold_id)
    if hold.kind is not HoldKind.HEAP or hold.target.backing is not Backing.SHARED:
        raise InvalidArgumentError(f"hold {hold_id} is not a shared segment of a heap")
    segment: Segment = hold.target
    return segment


def release(node: Node, lease: Lease, released: Sequence[Released], if_held: bool = False) -> None:
    """Gives back all of the holds or, if one is wrong, none."""
    left: dict[Hold, int] = {}
    direct = set()
    for each in released:
        if if_held and (each.id not in lease.holds or left.get(lease.holds[each.id]) == 0):
            continue
        hold = find(lease, each.id)
        divisible = hold.kind is HoldKind.HEAP and hold.target.backing is Backing.BUDGET
        have = left.get(hold, hold.target.size if divisible else 1)
        if not have:
            raise NotFoundError(f"hold {hold.id} is released twice")
        if each.kept_bytes and not (divisible and each.kept_bytes > 0):
            raise InvalidArgumentError(f"hold {hold.id} is no budget of {each.kept_bytes} bytes")
        left[hold] = min(have, each.kept_bytes)
        if each.direct:
            direct.add(hold)
    for hold, size in left.items():
        if size:
            segments.tally(lease.heap, hold.target.pool, size - hold.target.size)
            segments.shrink(node, hold.target, hold.target.size - size)
            node.touch(hold)
        else:
            drop(node, hold, clean=hold not in direct)


def drop(node: Node, hold: Hold, *, clean: bool) -> None:
    """Unless it was let go of cleanly, someone may still map the memory: it is never reused."""
    lease, kind, target = hold.lease, hold.kind, hold.target
    del lease.holds[hold.id]
    node.touch(hold)
    if lease.next_reclaim:
        lease.next_reclaim.holds.pop(hold, None)
    if kind is HoldKind.VIEW or kind is HoldKind.KEEP:
        del target.holds[hold]
        if kind is HoldKind.VIEW:
            target.memory.reusable &= clean
            moves.mark_used(node, target)
            if hold.writable:
                snapshots.invalidate(node, target)
                moves.protect_soon(node, target)
        moves.collect(node, target)
    elif kind is HoldKind.MAPPING:
        del target.mappings[hold]
        segments.unmapped(node, target, clean=clean)
    elif kind is HoldKind.HEAP:
        segments.tally(lease.heap, target.pool, -target.size)
        segments.charge_to(target, None)  # Blocks that were lent from it may keep it.
        segments.free(node, target, direct=not clean)
    elif kind is HoldKind.CLAIM:
        if node.reserved.get(target) is hold:
            del node.reserved[target]
            node.scheduler.notify(target)
    elif kind is HoldKind.MARK:
        del target.pool.marks[hold]
        node.scheduler.notify(target.pool)
    elif kind is HoldKind.COPY:
        target.device.swapped -= target.size
        if lease.open and lease.id in node.leases:
            note_copy(node, Kind.REGION_WOKE, hold)
        segments.charge_to(target.segment, None)
        segments.free(node, target.segment)  # Nobody but the daemon maps a tier's memory.
    else:
        target.loan = None


def note_copy(node: Node, kind: Kind, hold: Hold, seconds: float = 0.0) -> None:
    segment, device, size = hold.target
    what = {"device": device.name, "size": size, "seconds": seconds, "detail": segment.pool.name}
    node.events.note(kind, hold.lease.tenant, pid=hold.lease.pid, **what)
