"""Grants and releases holds. A hold is one resource that a lease has from the daemon."""

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from memlease_common.errors import InvalidArgumentError, NotFoundError
from memlease_server.core import moves, reclaim, segments, snapshots
from memlease_server.core.events import Kind
from memlease_server.core.model import (
    Backing,
    BufferState,
    Caller,
    ClaimHold,
    CopyHold,
    HeapHold,
    Hold,
    Lease,
    LoanHold,
    MappingHold,
    ReferenceHold,
    RegionMark,
    Segment,
    ViewHold,
)
from memlease_server.core.node import Node

P = ParamSpec("P")
H = TypeVar("H", bound=Hold)

MAX_HOLDS = 1_000_000  # For one lease.


class Released(Protocol):
    id: int
    kept_bytes: int
    direct: bool


def check_hold_limit(caller: Caller) -> Lease:
    """Raise unless the caller may have another hold. Call this after the last await."""
    lease = caller.require_lease()
    if len(lease.holds) >= MAX_HOLDS:
        raise InvalidArgumentError(f"a lease may have at most {MAX_HOLDS} holds: drop some views")
    return lease


def grant(
    node: Node,
    caller: Caller,
    kind: Callable[Concatenate[int, Lease, int, P], H],
    *fields: P.args,
    **named: P.kwargs,
) -> H:
    """Create a hold of this class for the caller's lease."""
    hold = kind(next(node.ids), caller.require_lease(), caller.request_id, *fields, **named)
    node.mark_changed(hold)
    register(node, hold)
    return hold


def register(node: Node, hold: Hold) -> None:
    """Add a new or a recovered hold to the accounting. `drop` is the inverse."""
    lease = hold.lease
    lease.holds[hold.id] = hold
    match hold:
        case ViewHold() | ReferenceHold():
            hold.buffer.holds[hold] = None
        case MappingHold():
            hold.segment.mappings[hold] = None
        case HeapHold(segment=segment):
            segments.tally(lease.heap, segment.pool, segment.size)
        case ClaimHold():
            node.reserved[hold.name] = hold
        case RegionMark():
            hold.pool.marks[hold] = None
        case CopyHold():
            hold.device.swapped += hold.size
            segments.charge_to(hold.segment, lease)
        case LoanHold():
            hold.buffer.loan = hold


def find(lease: Lease, hold_id: int) -> Hold:
    if hold_id in lease.holds:
        return lease.holds[hold_id]
    raise NotFoundError(f"this lease has no hold {hold_id}: was it released already?")


def heap_segment(lease: Lease, hold_id: int) -> Segment:
    hold = find(lease, hold_id)
    if not isinstance(hold, HeapHold) or hold.segment.backing is not Backing.SHARED:
        raise InvalidArgumentError(f"hold {hold_id} is not a shared segment of a heap")
    return hold.segment


def budget_size(hold: Hold) -> int:
    """Return the size of a budget, which can be released in parts, or 0 for any other hold."""
    if isinstance(hold, HeapHold) and hold.segment.backing is Backing.BUDGET:
        return hold.segment.size
    return 0


def release(node: Node, lease: Lease, released: Sequence[Released], if_held: bool = False) -> None:
    """Release all of the holds. If any of them is invalid, release none."""
    left: dict[Hold, int] = {}
    direct = set()
    for each in released:
        if if_held and (each.id not in lease.holds or left.get(lease.holds[each.id]) == 0):
            continue
        hold = find(lease, each.id)
        budget = budget_size(hold)
        have = left.get(hold, budget or 1)
        if not have:
            raise NotFoundError(f"hold {hold.id} is released twice")
        if each.kept_bytes and not (budget and each.kept_bytes > 0):
            raise InvalidArgumentError(f"hold {hold.id} cannot shrink to {each.kept_bytes} bytes")
        left[hold] = min(have, each.kept_bytes)
        if each.direct:
            direct.add(hold)
    for hold, size in left.items():
        if size and isinstance(hold, HeapHold):
            segments.tally(lease.heap, hold.segment.pool, size - hold.segment.size)
            segments.shrink(node, hold.segment, hold.segment.size - size)
            node.mark_changed(hold)
        else:
            drop(node, hold, clean=hold not in direct)


def note_use(node: Node, lease: Lease, hold_ids: Sequence[int]) -> None:
    for hold_id in hold_ids:
        if isinstance(hold := lease.holds.get(hold_id), ViewHold):
            moves.note_use(node, hold.buffer)


def drop(node: Node, hold: Hold, *, clean: bool) -> None:
    """Remove a hold. Unless `clean`, its memory may still be mapped and is never reused."""
    lease = hold.lease
    del lease.holds[hold.id]
    node.mark_changed(hold)
    if lease.next_reclaim:
        lease.next_reclaim.holds.pop(hold, None)
    match hold:
        case ViewHold(buffer=buffer):
            del buffer.holds[hold]
            buffer.memory.reusable &= clean
            moves.note_use(node, buffer)
            if hold.writable:
                snapshots.invalidate(node, buffer)
                moves.schedule_snapshot(node, buffer.slab or buffer)
            moves.free_if_unused(node, buffer)
        case ReferenceHold(buffer=buffer):
            del buffer.holds[hold]
            if buffer.state is BufferState.UNLINKED:
                reclaim.request_holds(node, [view for view in buffer.views if view.lease is lease])
            moves.free_if_unused(node, buffer)
        case MappingHold(segment=segment):
            del segment.mappings[hold]
            segments.on_unmapped(node, segment, clean=clean)
        case HeapHold(segment=segment):
            segments.tally(lease.heap, segment.pool, -segment.size)
            segments.charge_to(segment, None)  # Blocks that were lent from it may keep it.
            segments.free(node, segment, direct=not clean)
        case ClaimHold(name=name) if node.reserved.get(name) is hold:
            del node.reserved[name]
            node.scheduler.notify(name)
        case RegionMark(pool=pool):
            del pool.marks[hold]
            node.scheduler.notify(pool)
        case CopyHold(segment=segment):
            hold.device.swapped -= hold.size
            if lease.open and lease.id in node.leases:
                record_copy_event(node, Kind.REGION_WOKE, hold)
            segments.charge_to(segment, None)
            segments.free(node, segment)  # Only the daemon maps a tier's memory.
        case LoanHold():
            hold.buffer.loan = None


def record_copy_event(
    node: Node, kind: Kind, hold: CopyHold, seconds: float = 0.0, name: str = ""
) -> None:
    what = {"device": hold.device.name, "size": hold.size, "detail": hold.segment.pool.name}
    if kind is Kind.REGION_SLEPT:
        wanted = (each for each in hold.device.marks if each.wanted and each.lease is hold.lease)
        what |= {"name": name, "message": next((each.why_wanted for each in wanted), "")}
    node.events.note(kind, hold.lease.tenant, hold.lease, seconds=seconds, **what)
