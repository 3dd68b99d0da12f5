"""The slabs of one table. common/native/slab.hpp describes a slab's contents."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set

from memlease_common import table as native
from memlease_common.devices import HOST
from memlease_common.errors import InvalidArgumentError, OutOfMemoryError, explained
from memlease_common.wire import TABLE_NAME
from memlease_server.core import buffers, moves, names, reclaim, snapshots
from memlease_server.core.model import (
    MISSING,
    Buffer,
    BufferState,
    Caller,
    Lease,
    Pool,
    Role,
    Tenant,
)
from memlease_server.core.node import Node

_MIN_SLAB = 64 << 10
_MAX_SLAB = 64 << 20
_QUOTA_SHARES = 16  # The slots of one slab take at most a sixteenth of a lease's quota.
IDLE_SECONDS = 0.5  # How long an empty slab or table is kept for the next value.

_Kind = tuple[int, int, Lease | None]  # A slab's slot size, its priority, and the lease that pays.


def host_limit(node: Node, tenant: Tenant) -> int:
    """Return the most host memory that a tenant may have."""
    host = node.devices[HOST]
    return min(host.capacity, *(host.quotas.get(each, host.capacity) for each in tenant.lineage()))


def payer(lease: Lease | None, host: Pool) -> Lease | None:
    """Return the lease if the values that end with it need slabs that are charged to it."""
    return lease if lease and lease.quota_on(host) is not None else None


def max_transient_size(lease: Lease | None, host: Pool) -> int:
    """Return the size of the largest value that may be in a slot and end with this lease."""
    quota = lease.quota_on(host) if lease else None
    return native.MAX_VALUE if quota is None else min(quota // _QUOTA_SHARES, native.MAX_VALUE)


async def create_draft(
    node: Node, tenant: Tenant, role: Role, size: int, priority: int, lease: Lease | None = None
) -> Buffer:
    """Create an unpublished directory or slab of at least `size` bytes, filled with zeros.

    With a `lease`, it is charged to that lease and ends with it.
    """
    host = node.devices[HOST]
    size = host.exact(size) if lease else host.rounded(size)
    draft = Buffer(next(node.ids), tenant, TABLE_NAME, size, host, priority=priority)
    draft.role, draft.persistent = role, not lease
    await buffers.create(node, Caller(tenant, lease), draft)
    if not draft.memory.stored:  # Its values would not survive a crash.
        names.unlink(node, draft)
        raise OutOfMemoryError("the descriptor store is full", "descriptors")
    return draft


def slot_count(slab: Buffer) -> int:
    return native.slots_in(slab.size, slab.slot_size)


def offset_of(slab: Buffer, slot: int) -> int:
    return native.slab_size_for(0, slot_count(slab)) + slot * slab.slot_size


def slot_at(slab: Buffer, offset: int) -> int:
    return (offset - offset_of(slab, 0)) // slab.slot_size


def lend(node: Node, slab: Buffer, offset: int, size: int) -> Buffer:
    """Return an unnamed buffer that keeps a slot, which the caller has pinned."""
    slot = slot_at(slab, offset)
    is_slot = 0 <= slot < slot_count(slab) and offset == offset_of(slab, slot)
    if not (is_slot and 0 <= size <= slab.slot_size and _is_in_memory(slab)):
        raise InvalidArgumentError(f"{size} bytes at offset {offset} are not a slot of this slab")
    buffers.check_limits(node, slab.tenant.uid, 0)
    _map(slab).keep(slot)
    lent = Buffer(next(node.ids), slab.tenant, "", size, slab.device, persistent=False)
    lent.state, lent.slab, lent.offset = BufferState.UNLINKED, slab, offset
    moves.register(node, lent)
    node.mark_changed(lent)
    return lent


async def ask_viewers(node: Node, buffer: Buffer) -> list[str]:
    """Ask for the views of a buffer's slot, and return who keeps one, in words."""
    slab = buffer.slab
    assert slab, "the buffer is in no slot"
    slot = slot_at(slab, buffer.offset)
    reclaim.request_holds(node, buffer.views)
    # Any request makes a client drop the pins that it kept for children that have exited.
    pids = readers(node, slab).get(slot, ())
    pinning = [view.lease for view in slab.views if view.lease.pid in pids]
    for lease in pinning:
        reclaim.request_heap(node, lease, slab.device, 0)
    await reclaim.await_answers(node, [*pinning, *(view.lease for view in buffer.views)])
    return sorted(_viewers_by_slot(node, slab)[slot]) if buffer in slab.in_slots else []


def _viewers_by_slot(node: Node, slab: Buffer) -> defaultdict[int, set[str]]:
    found = defaultdict[int, set[str]](set)
    children = {pid for pids in _children_of_ended(node, slab).values() for pid in pids}
    note = " (a child that keeps its ended parent's views until it exits)"
    for slot, pids in readers(node, slab).items():
        found[slot].update(f"pid {pid}" + note * (pid in children) for pid in pids)
    for each in slab.in_slots:
        who = found[slot_at(slab, each.offset)]
        who.update(f"pid {view.lease.pid}" for view in each.views)
        if each.inherited_by:
            who.add("a forked child of an ended process")
        if each.orphaned_messages and not each.name:
            who.add("an unread message")
    return found


def release_left_slots(node: Node, slab: Buffer) -> None:
    """Let go of the slots that values were copied out of, once nobody views them."""
    left = [each for each in slab.in_slots if each.copied_to]
    viewed = _viewers_by_slot(node, slab) if left else dict[int, set[str]]()
    for old in left:
        if not viewed[slot_at(slab, old.offset)]:
            moves.release_left_slot(node, old)


def readers(node: Node, slab: Buffer) -> dict[int, list[int]]:
    """Return the pids that view each slot. A forked child's pins are its living parent's."""
    if not _is_in_memory(slab):
        return {}
    slots = _map(slab)
    slots.drop_stale_pins(slab.memory.handle.fd)
    found = slots.readers()
    if children := _children_of_ended(node, slab):
        found = {slot: _replace_ended(pids, children) for slot, pids in found.items()}
    for lent in slab.in_slots:
        if not lent.name and (holders := node.reader_pids(lent)):
            found.setdefault(slot_at(slab, lent.offset), []).extend(holders)
    return found


def _children_of_ended(node: Node, slab: Buffer) -> dict[int, list[int]]:
    """Return the forked children that keep an ended process's pins, by that process's pid."""
    found: dict[int, list[int]] = {}
    for parent, pids in (node.forks[name] for name in slab.inherited_by if name in node.forks):
        if parent not in slab.holder_pids:
            found.setdefault(parent, []).extend(pids)
    return found


def _replace_ended(pids: list[int], children: Mapping[int, list[int]]) -> list[int]:
    """Replace each ended process with its children. It stays if none of them is visible."""
    return [each for pid in pids for each in children.get(pid) or [pid]]


def pinning_pids(node: Node, piece: Buffer) -> list[int]:
    """Return the pids that view a value in a piece of a table. To map the piece pins nothing."""
    if piece.role is not Role.SLAB or not _is_in_memory(piece):
        return []
    pinners = _replace_ended(_map(piece).reader_pids(), _children_of_ended(node, piece))
    return pinners + [pid for each in piece.in_slots for pid in node.reader_pids(each)]


def held_slots(slab: Buffer) -> list[int]:
    return _map(slab).held_slots() if _is_in_memory(slab) else []


def viewed_slots(slab: Buffer, ignored: Set[Lease]) -> list[int]:
    """Return the slots that are in use, unless only the `ignored` leases could be using them."""
    unnamed = [each for each in slab.in_slots if each.state is not BufferState.PUBLISHED]
    viewers = {view.lease for each in (slab, *unnamed) for view in each.views}
    return held_slots(slab) if viewers - ignored else []


class Slabs:
    def __init__(self, node: Node, tenant: Tenant) -> None:
        self._node, self._tenant = node, tenant
        self._by_id: dict[int, Buffer] = {}
        self._latest: dict[_Kind, Buffer] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[Buffer]:
        return iter([each for each in self._by_id.values() if each.state is BufferState.PUBLISHED])

    def add(self, slab: Buffer) -> None:
        self._by_id[slab.id] = slab

    def holding(self, entry: native.Entry) -> Buffer | None:
        """Return the slab that an entry refers to, or None if it has no such slot."""
        slab = self._by_id.get(entry.slab)
        if not slab or slab.state is not BufferState.PUBLISHED:
            return None
        fits = entry.slot < slot_count(slab) and native.slot_size_for(entry.size) == slab.slot_size
        return slab if fits else None

    def store(self, buffer: Buffer) -> tuple[Buffer, int] | None:
        """Copy a buffer into a free slot, and return the slab and the slot."""
        slab = self._latest.get(self._kind(buffer.size, buffer.priority, buffer.creator))
        if not (slab and _takes_values(slab)):
            return None
        slot = _map(slab).store(os.pread(buffer.memory.handle.fd, buffer.size, 0))
        snapshots.invalidate(self._node, slab)
        return None if slot is None else (slab, slot)

    async def with_room(self, size: int, priority: int, creator: Lease | None) -> Buffer:
        """Return a slab with free slots for values of this size, which end with `creator` if any.

        `store` then uses it too.
        """
        key = slot_size, _, lease = self._kind(size, priority, creator)
        similar = [each for each in self if (each.slot_size, each.priority, each.creator) == key]
        for slab in reversed(similar):
            if _takes_values(slab) and 8 * _map(slab).free_slots() >= slot_count(slab):
                break
        else:
            wanted = self._next_size(sum(each.size for each in similar), lease)
            count = min(max(wanted // slot_size, 1), native.MAX_SLOTS)
            wanted = native.slab_size_for(slot_size, count)
            slab = await create_draft(self._node, self._tenant, Role.SLAB, wanted, priority, lease)
            slab.slot_size = slot_size
            names.publish(self._node, slab)
            self.add(slab)
        moves.mark_used(self._node, slab)
        self._latest[key] = slab
        return slab

    def _kind(self, size: int, priority: int, creator: Lease | None) -> _Kind:
        return native.slot_size_for(size), priority, payer(creator, self._node.devices[HOST])

    def _next_size(self, so_far: int, lease: Lease | None) -> int:
        """Return the bytes of slots for a new slab, when those of its kind have `so_far` bytes."""
        # A slab is swapped as a whole, so it stays a small share of the tenant's memory.
        largest = min(host_limit(self._node, self._tenant) // 64, _MAX_SLAB)
        size, host = max(min(so_far // 4, largest), _MIN_SLAB), self._node.devices[HOST]
        if lease and (quota := lease.quota_on(host)) is not None:
            # Empty slots count against the quota, so a lease's slabs start and end small.
            spare = (quota - lease.charged[host]) // 2
            small = quota // _QUOTA_SHARES // 16
            size = min(
                size, quota // _QUOTA_SHARES, max(min(so_far // 4, spare), small, host.granule)
            )
        return size

    def shapes(self) -> dict[int, tuple[int, int]]:
        return {slab.id: (slab.slot_size, slot_count(slab)) for slab in self}

    def sweep(
        self,
        directory: native.Directory,
        lease_marks: Set[int],
        saved: Mapping[int, bytes],
        *,
        urgent: bool,
    ) -> native.Census:
        """Sweep the directory, and free the slots and the slabs that nothing refers to.

        Unless memory is `urgent`, an empty slab is kept for a moment.
        """
        node = self._node
        slabs = list(self)
        self._by_id = {slab.id: slab for slab in slabs}
        self._latest = {kind: slab for kind, slab in self._latest.items() if slab.id in self._by_id}
        mapped = {slab: _map(slab) for slab in slabs if is_usable(slab)}
        for slab, slots in mapped.items():
            slots.drop_stale_pins(slab.memory.handle.fd)
        pinned = {slab.id: bits for slab in mapped if (bits := mapped[slab].mark()).strip(b"\0")}
        census = directory.sweep(self.shapes(), lease_marks, saved, pinned)
        for slab in slabs:
            release_left_slots(node, slab)
            referenced = census.referenced(slab.id)
            is_empty = not referenced.lstrip(b"\0") and not (slab.in_slots or slab.locked)
            if slab in mapped:
                slots = mapped.pop(slab)
                slots.collect(referenced, [slot_at(slab, each.offset) for each in slab.in_slots])
                if slots.reset_used():
                    moves.mark_used(node, slab)
                is_idle = urgent or node.scheduler.now >= slab.used_at + IDLE_SECONDS
                is_empty = is_empty and is_idle and slots.close()
            if is_empty and slab.memory.handle is not MISSING:
                del self._by_id[slab.id]
                names.unlink(node, slab)
        return census


def _is_in_memory(slab: Buffer) -> bool:
    return slab.resident and slab.memory.handle is not MISSING


def is_usable(slab: Buffer) -> bool:
    """Return whether the daemon may change a slab now. A locked slab may be on its way to disk."""
    return slab.state is BufferState.PUBLISHED and not slab.locked and _is_in_memory(slab)


def _takes_values(slab: Buffer) -> bool:
    """A slab that the descriptor store lacks survives through its snapshot, so it cannot grow."""
    return is_usable(slab) and slab.memory.stored


def _map(slab: Buffer) -> native.Slab:
    """Map a slab. Drop the result before the next await, so that the slab can be freed."""
    with explained("map a slab"):
        return native.Slab(slab.memory.handle.fd, slab.size, slab.slot_size, False)
