"""Opening and ending leases, and granting memory to their heaps."""

from collections.abc import Container, Mapping, Sequence

from memlease_common.devices import HOST
from memlease_common.errors import InvalidArgumentError, OutOfMemoryError
from memlease_common.quota import EVERY_GPU, MAX_DEVICES, is_wire_key
from memlease_common.units import format_size, round_up
from memlease_common.wire import MAX_DESCRIPTORS
from memlease_server.core import holds, names, pressure, reclaim, segments, transit
from memlease_server.core.actions import Export
from memlease_server.core.events import Kind
from memlease_server.core.explain import recorded
from memlease_server.core.model import (
    NOBODY,
    Backing,
    BufferState,
    Caller,
    ClaimHold,
    CopyHold,
    HeapHold,
    Lease,
    Peer,
    Pool,
    PoolKind,
    RegionMark,
    SavedResponse,
    Tenant,
)
from memlease_server.core.node import Node
from memlease_server.core.requests import Request

MAX_LEASES = 4096
_MAX_SEGMENTS = 65_536  # In one grant.
# A lease uses a stream, a connection for calls, a pidfd and a counter page.
DESCRIPTORS_PER_LEASE = 4
# A client repeats only the calls that were in flight when the daemon died.
_SAVED_RESPONSES = 256
_LARGEST_PIECE = 64 << 20


async def open_lease(
    node: Node,
    tenant: Tenant,
    pid: int,
    priority: int,
    quota: int | None,
    peer: Peer = NOBODY,
    device_quotas: Mapping[str, int] | None = None,
) -> Lease:
    caps = dict(device_quotas or {})
    if (least := min([quota or 0, *caps.values()])) < 0:
        raise InvalidArgumentError(f"a quota cannot be {least} bytes: give 0 or more, or none")
    if len(caps) > MAX_DEVICES or not all(map(is_wire_key, caps)):
        raise InvalidArgumentError(
            f"give at most {MAX_DEVICES} quotas, each for {HOST}, {EVERY_GPU} or a GPU's UUID"
        )
    await segments.free_descriptors(node, tenant.uid, DESCRIPTORS_PER_LEASE)
    full = node.descriptors_left(tenant.uid) < DESCRIPTORS_PER_LEASE
    if full or node.room(MAX_LEASES, node.lease_counts, tenant.uid) < 1:
        refusal = OutOfMemoryError(
            f"the daemon has {len(node.leases)} leases and cannot open another: it allows "
            f"{MAX_LEASES}, and {node.descriptor_limit} descriptors for leases and host buffers. "
            "Close a client, delete buffers, or raise the daemon's `ulimit -Hn`",
            "descriptors",
        )
        raise recorded(node, refusal, tenant)
    lease = Lease(next(node.lease_ids), tenant, pid, priority, quota, peer, caps)
    register(node, lease)
    node.mark_changed(lease)
    node.events.note(Kind.LEASE_OPENED, tenant, pid=pid)
    return lease


def register(node: Node, lease: Lease) -> None:
    node.leases[lease.id] = lease
    _count(node, lease, 1)


def _count(node: Node, lease: Lease, sign: int) -> None:
    segments.tally(node.lease_counts, lease.tenant.uid, sign)
    segments.tally(node.descriptors, lease.tenant.uid, sign * DESCRIPTORS_PER_LEASE)


def close(node: Node, lease: Lease) -> None:
    """Free a lease's heaps and drafts. Its process is alive, so its views remain."""
    if not lease.open:
        return
    lease.open = False
    node.mark_changed(lease)
    node.events.note(Kind.LEASE_ENDED, lease.tenant, pid=lease.pid)
    lease.orphaned_heap = lease.heap.copy()
    for hold in list(lease.holds.values()):
        if isinstance(hold, HeapHold | RegionMark | CopyHold):
            holds.drop(node, hold, clean=False)
    for buffer in list(lease.buffers):
        names.unlink(node, buffer)
    for key, reservation in list(node.reserved.items()):
        if isinstance(reservation, ClaimHold) and reservation.lease is lease:
            del node.reserved[key]
            node.scheduler.notify(key)
    node.on_lease_closed(lease)


def record_death(node: Node, lease: Lease, how: str) -> None:
    if lease.open and lease.id in node.leases:
        had = [f"{format_size(size)} on {pool.name}" for pool, size in lease.charged.items()]
        message = f"{how}. It had {', '.join(had)}" if had else how
        node.events.note(Kind.WORKER_DIED, lease.tenant, lease, message=message)


def end(node: Node, lease: Lease) -> None:
    """Remove a lease whose stream or process has gone. Its memory may still be mapped."""
    if node.leases.pop(lease.id, None) is None:
        return
    _count(node, lease, -1)
    node.mark_changed(lease)
    for saved in lease.saved_responses:
        node.mark_changed(saved)
    transit.orphan_messages(node, lease)
    for hold in list(lease.holds.values()):
        holds.drop(node, hold, clean=False)
    close(node, lease)
    reclaim.cancel(node, lease)


def save_response(node: Node, lease: Lease, request_id: int, response: bytes) -> None:
    lease.saved_responses.append(SavedResponse(next(node.ids), lease, request_id, response))
    node.mark_changed(lease.saved_responses[-1])
    if len(lease.saved_responses) > _SAVED_RESPONSES:
        node.mark_changed(lease.saved_responses.popleft())


def cancel(node: Node, lease: Lease, request_id: int, spared: Container[int] = ()) -> None:
    """Roll back a call whose response the client could not use, even if it is still running."""
    if request_id:
        lease.cancelled_requests.append(request_id)
        roll_back(node, lease, request_id, spared)


def roll_back(node: Node, lease: Lease, request_id: int, spared: Container[int] = ()) -> None:
    """Delete the drafts and drop the holds that a call has created, except the `spared` holds."""
    for buffer in list(lease.buffers):
        if buffer.request_id == request_id and buffer.state is BufferState.DRAFT:
            names.unlink(node, buffer)
    for hold in list(lease.holds.values()):
        if hold.request_id == request_id and hold.id not in spared:
            holds.drop(node, hold, clean=False)


async def allocate(
    node: Node,
    caller: Caller,
    pool: Pool,
    size: int,
    *,
    preferred: int = 0,
    shown_size: int = 0,
    budget: bool = False,
    only_if_free: bool = False,
    will_retry: bool = False,
    timeout: float = 0.0,
    exactly: Sequence[int] = (),
    turn_id: int = 0,
    copy_id: int = 0,
) -> list[HeapHold]:
    """Grant heap memory. With `exactly`, grant segments of those sizes and no descriptors."""
    lease = holds.check_hold_limit(caller)
    if len(exactly) > _MAX_SEGMENTS or any(each != pool.exact(each) for each in exactly):
        raise InvalidArgumentError(f"give up to {_MAX_SEGMENTS} sizes, in whole granules")
    size = sum(exactly) or size
    if size <= 0:
        raise InvalidArgumentError(f"a heap cannot grow by {size} bytes: ask for 1 or more")
    request = Request(
        caller,
        pool,
        Backing.BUDGET if budget else Backing.SHARED,
        lease.tenant,
        lease,
        sizes=list(exactly) or _pieces(pool, size, budget),
        preferred=list(exactly) or _pieces(pool, max(size, preferred), budget),
        shown_size=shown_size if shown_size > 0 else size,
        deadline=node.scheduler.now + timeout,
        only_if_free=only_if_free,
        will_retry=will_retry,
        turn=holds.find(lease, turn_id) if turn_id else None,
        swaps_in=bool(copy_id) and isinstance(holds.find(lease, copy_id), CopyHold),
    )
    taken = await pressure.obtain(node, request)
    try:
        for segment in () if budget or exactly else taken:
            await Export(segment, True, caller.descriptors)
        holds.check_hold_limit(caller)
    except BaseException:
        for segment in taken:
            segments.free(node, segment)
        raise
    return [holds.grant(node, caller, HeapHold, segment) for segment in taken]


async def export(node: Node, caller: Caller, hold_ids: Sequence[int]) -> None:
    if len(hold_ids) > MAX_DESCRIPTORS:
        raise InvalidArgumentError(f"one call gives at most {MAX_DESCRIPTORS} descriptors")
    wanted = [holds.heap_segment(caller.require_lease(), hold_id) for hold_id in hold_ids]
    with segments.retained(node, wanted):
        for segment in wanted:
            await Export(segment, True, caller.descriptors)


def _pieces(pool: Pool, size: int, budget: bool) -> list[int]:
    """Split a GPU grant into segments, so that one small block cannot pin much memory."""
    size = pool.exact(size)
    if budget or pool.kind is not PoolKind.GPU:
        return [size]
    usual = min(pool.capacity // 128, _LARGEST_PIECE)
    piece = pool.exact(max(usual, round_up(size, MAX_DESCRIPTORS) // MAX_DESCRIPTORS))
    count, rest = divmod(size, piece)
    return [piece] * count + [rest] * bool(rest)
