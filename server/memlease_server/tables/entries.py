"""Which buffers a table can hold, and the directory's entry for such a buffer."""

import math

from xxhash import xxh64_intdigest

from memlease_common import table as native
from memlease_server.core.model import PRIVATE, Buffer, Lease, PoolKind
from memlease_server.engine import epoch
from memlease_server.tables import slabs


def mark_of(lease: Lease) -> int:
    """Return the number that marks a lease's own values, or 0 if they cannot be in a table."""
    return xxh64_intdigest(lease.key) if lease.key else 0


def could_hold(buffer: Buffer) -> bool:
    """Return whether a buffer is of the kind that tables are for."""
    largest = slabs.max_transient_size(buffer.creator, buffer.device)
    is_small = buffer.size <= largest and len(buffer.layout) <= native.MAX_LAYOUT
    is_plain = buffer.device.kind is PoolKind.HOST and buffer.readers == PRIVATE
    is_markable = not buffer.creator or bool(mark_of(buffer.creator))
    return is_small and is_plain and is_markable and not buffer.parts


def entry_of(buffer: Buffer, slab: Buffer, slot: int) -> native.Entry:
    expires = math.inf if buffer.expires_at is None else buffer.expires_at + epoch()
    mark = mark_of(buffer.creator) if buffer.creator else 0
    record = slab.id, slot, buffer.size, expires, mark, buffer.alias or buffer.id, buffer.version
    used = max(int(buffer.last_use + epoch()), 0)
    return native.Entry(buffer.name, buffer.layout, *record, max(buffer.creator_pid, 0), used)


def last_use_of(entry: native.Entry) -> float:
    """Return the Unix time by which a value was last used. A record has only the second."""
    return max(entry.used + 1, entry.version / 1e6)
