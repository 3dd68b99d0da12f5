"""Out-of-memory errors that say who has the memory."""

from collections.abc import Callable, Sequence
from itertools import islice

from memlease_common.errors import Holder, OutOfMemoryError
from memlease_common.units import format_size
from memlease_server.core.events import Kind
from memlease_server.core.model import Buffer, BufferState, Lease, Pool, Tenant
from memlease_server.core.node import Node

Covers = Callable[[Tenant, Lease | None], bool]

_MAX_LISTED = 50  # For each list of pids.
_TOP_HOLDERS = 5
_MAX_PIDS = 8  # For each buffer.
_MAX_EXAMINED = 1000  # How many of the largest buffers to search for those with no lease.
TIER_FLAGS = "`memlease serve --pinned-capacity` or `memlease serve --swap-capacity`"
_REMEDIES = {
    "capacity": "Free some memory, wait until some is freed, or give the daemon more capacity",
    "quota": "Free some memory, or raise the quota",
    "tier": f"Delete a swapped buffer, or raise {TIER_FLAGS}",
    "descriptors": "Combine small buffers into one, or raise the daemon's `ulimit -Hn`",
}


def out_of_memory(
    node: Node,
    pool: Pool,
    requester: Tenant,
    cause: str,
    size: int,
    free: int,
    limit: str,
    silent: Sequence[int] = (),
    counts: Covers = lambda tenant, lease: True,
    remedy: str = "",
) -> OutOfMemoryError:
    """Build the error. `limit` describes the obstacle, and `silent` lists unresponsive pids.

    The error names only the holders whose memory `counts` against the limit.
    """
    holders, silent = _top_holders(node, pool, requester.uid, counts), silent[:_MAX_LISTED]
    sentences = [f"cannot allocate {format_size(size)} on {pool.name} ({cause}): {limit}"]
    pinned = [(holder, pieces, _pinning(node, pieces)) for holder, pieces in holders]
    if holders:
        sentences.append("Held by " + ", ".join(_describe(*each) for each in pinned))
    if silent:
        sentences.append("No answer from " + ", ".join(f"pid {pid}" for pid in silent))
    message = ". ".join([*sentences, remedy or _REMEDIES[cause]])
    pinning = sorted({pid for _, _, pids in pinned for pid in pids})[:_MAX_LISTED]
    largest = [each for each, _ in holders]
    return OutOfMemoryError(message, cause, size, free, largest, silent, pinning)


def recorded(
    node: Node,
    refusal: OutOfMemoryError,
    tenant: Tenant,
    lease: Lease | None = None,
    device: Pool | None = None,
) -> OutOfMemoryError:
    """Add a refusal to the events, and return it."""
    node.events.note(
        Kind.OUT_OF_MEMORY,
        tenant,
        lease,
        device=device.name if device else "",
        size=refusal.requested_bytes,
        detail=refusal.cause,
        message=str(refusal),
        holders=refusal.holders,
        pinning_pids=refusal.pinning_pids,
    )
    return refusal


def _top_holders(
    node: Node, pool: Pool, uid: int, counts: Covers
) -> list[tuple[Holder, list[Buffer]]]:
    """Return the largest holders of a pool's memory, without other users' buffer names."""
    holders: list[tuple[Holder, list[Buffer]]] = [
        (Holder(lease.charged[pool], str(lease.tenant), pid=lease.pid), [])
        for lease in node.leases.values()
        if lease.charged[pool] and counts(lease.tenant, lease)
    ]
    largest = (each for size in sorted(pool.by_size, reverse=True) for each in pool.by_size[size])
    unleased = (
        each
        for each in islice(largest, _MAX_EXAMINED)
        if not each.memory.lease and counts(each.tenant, None)
    )
    tables: dict[Tenant, list[Buffer]] = {}  # A table's pieces count as one holder.
    values: list[list[Buffer]] = []
    for buffer in unleased:
        if buffer.is_table:
            tables.setdefault(buffer.tenant, []).append(buffer)
        elif len(values) < _TOP_HOLDERS:
            values.append([buffer])
    for pieces in *values, *tables.values():
        tenant, size = pieces[0].tenant, sum(each.memory.size for each in pieces)
        name = pieces[0].name if tenant.uid == uid else ""
        holders.append((Holder(size, str(tenant), buffer=name), pieces))
    return sorted(holders, key=lambda each: -each[0].size_bytes)[:_TOP_HOLDERS]


def _pinning(node: Node, pieces: list[Buffer]) -> list[int]:
    lists = (node.pinning_pids_of_table(b) if b.is_table else node.reader_pids(b) for b in pieces)
    return sorted({pid for pids in lists for pid in pids})


def _describe(holder: Holder, pieces: list[Buffer], pids: list[int]) -> str:
    who, facts = f"pid {holder.pid}", [format_size(holder.size_bytes)]
    if pieces:
        who = f"buffer {holder.buffer[:60]!r}" if holder.buffer else "a buffer"
        if all(each.state is BufferState.UNLINKED and each.name for each in pieces):
            facts.append("deleted")
        if pids:
            more = f" and {len(pids) - _MAX_PIDS} more" if len(pids) > _MAX_PIDS else ""
            facts.append(f"pinned by pid {' '.join(map(str, pids[:_MAX_PIDS]))}{more}")
        if any(each.inherited_by for each in pieces):
            facts.append("kept for the forked children of a process that has ended")
    return f"{who} of tenant {holder.tenant} ({', '.join(facts)})"
