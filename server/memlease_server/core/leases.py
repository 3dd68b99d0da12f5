"""Opening and ending leases, and granting memory to their heaps."""

from collections.abc import Sequence

from memlease._errors import InvalidArgumentError, OutOfMemoryError
from memlease._units import round_up
from memlease._wire import MAX_DESCRIPTORS
from memlease_server.core import asks, holds, names, pressure, segments
from memlease_server.core.actions import Export
from memlease_server.core.model import (
    Backing,
    Caller,
    Hold,
    HoldKind,
    Lease,
    Node,
    Pool,
    PoolKind,
    Stage,
    Tenant,
)

MAX_LEASES = 4096
# Its stream, a connection for calls, its pidfd and its counter page.
DESCRIPTORS_PER_LEASE = 4
_LARGEST_PIECE = 64 << 20


async def open_lease(
    node: Node, tenant: Tenant, pid: int, priority: int, quota: int | None
) -> Lease:
    if quota is not None and quota < 0:
        raise InvalidArgumentError(f"a quota cannot be {quota} bytes: give 0 or more, or none")
    await segments.free_descriptors(node, DESCRIPTORS_PER_LEASE)
    full = node.descriptors + DESCRIPTORS_PER_LEASE > node.descriptor_limit
    if full or len(node.leases) >= MAX_LEASES:
        raise OutOfMemoryError(
            f"the daemon cannot take a lease beyond its {len(node.leases)}: it allows "
            f"{MAX_LEASES}, and {node.descriptor_limit} descriptors for leases and host buffers. "
            "Close a client, delete buffers, or raise the daemon's `ulimit -Hn`",
            "descriptors",
        )
    lease = Lease(next(node.lease_ids), tenant, pid, priority, quota)
    node.leases[lease.id] = lease
    node.descriptors += DESCRIPTORS_PER_LEASE
    return lease


def close(node: Node, lease: Lease) -> None:
    """Takes a lease off the books. Its process lives on, and its views go on holding."""
    if not lease.open:
        return
    lease.open = False
    lease.strays = lease.heap.copy()
    for hold in list(lease.holds.values()):
        if hold.kind is HoldKind.HEAP:
            holds.drop(node, hold, clean=False)
    for buffer in list(lease.buffers):
        names.unlink(node, buffer)
    for key, reservation in list(node.reserved.items()):
        if isinstance(reservation, Hold) and reservation.lease is lease:
            del node.reserved[key]
            node.scheduler.notify(key)


def end(node: Node, lease: Lease) -> None:
    """Its stream or its process has gone, and whatever it had not released may still be mapped."""
    if node.leases.pop(lease.id, None) is None:
        return
    node.descriptors -= DESCRIPTORS_PER_LEASE
    for hold in list(lease.holds.values()):
        holds.drop(node, hold, clean=False)
    close(node, lease)
    asks.excuse(node, lease)


def release(node: Node, lease: Lease, released: Sequence[holds.Released], abandoned: int) -> None:
    holds.release(node, lease, released)
    if abandoned:
        _abandon(node, lease, abandoned)


def _abandon(node: Node, lease: Lease, request_id: int) -> None:
    """The client never saw the answer to this call, or could not use it."""
    lease.abandoned.append(request_id)
    for buffer in list(lease.buffers):
        if buffer.request_id == request_id and buffer.state is Stage.DRAFT:
            names.unlink(node, buffer)
    for hold in list(lease.holds.values()):
        if hold.request_id == request_id:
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
    timeout: float = 0.0,
) -> list[Hold]:
    lease = holds.check_room(caller)
    if size <= 0:
        raise InvalidArgumentError(f"a heap cannot grow by {size} bytes: ask for 1 or more")
    if budget and pool.kind is not PoolKind.HOST:
        raise InvalidArgumentError(f"{pool.name} is a GPU, and only the host grants budgets")
    request = pressure.Request(
        caller,
        pool,
        Backing.BUDGET if budget else Backing.SHARED,
        lease.tenant,
        lease,
        sizes=_pieces(pool, size),
        preferred=_pieces(pool, max(size, preferred)),
        shown_size=shown_size if shown_size > 0 else size,
        deadline=node.scheduler.now + timeout,
        only_if_free=only_if_free,
    )
    taken = await pressure.obtain(node, request)
    try:
        for segment in () if budget else taken:
            await Export(segment, True, caller.descriptors)
        holds.check_room(caller)
    except BaseException:
        for segment in taken:
            segments.free(node, segment)
        raise
    return [holds.grant(node, caller, HoldKind.HEAP, segment) for segment in taken]


def _pieces(pool: Pool, size: int) -> list[int]:
    """A GPU segment goes back only whole, so one small block could pin a large one."""
    size = pool.exact(size)
    if pool.kind is not PoolKind.GPU:
        return [size]
    usual = min(pool.capacity // 128, _LARGEST_PIECE)
    piece = pool.exact(max(usual, round_up(size, MAX_DESCRIPTORS) // MAX_DESCRIPTORS))
    count, rest = divmod(size, piece)
    return [piece] * count + [rest] * bool(rest)
