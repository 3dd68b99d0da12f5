"""Keeps on disk the names of the values that could outlast their table's directory.

The names of one slab are a buffer that is always on disk, and contains their directory records. Its
`layout` has a bit for each slot, which is cleared when the slot's value is deleted or replaced. The
bits therefore reach the catalogue in the same commit as the deletion, and the file never changes.
"""

import contextlib
from collections.abc import Iterable, Mapping

from memlease_server.core import moves, names, tiers
from memlease_server.core.actions import Write
from memlease_server.core.model import Buffer, BufferState, Role
from memlease_server.core.node import Node
from memlease_server.tables import slabs


def bits_of(slab: Buffer, slots: Iterable[int]) -> bytes:
    bits = bytearray(len(all_slots(slab)))
    for slot in slots:
        bits[slot // 8] |= 1 << slot % 8
    return bytes(bits)


def all_slots(slab: Buffer) -> bytes:
    return b"\xff" * ((slabs.slot_count(slab) + 7) // 8)


def has_slot(bits: bytes, slot: int) -> bool:
    return slot // 8 < len(bits) and bool(bits[slot // 8] >> slot % 8 & 1)


class SavedNames:
    def __init__(self, node: Node) -> None:
        self._node = node
        # By the slab's id, oldest first. A slab has several only while the newest is being written.
        self._buffers: dict[int, list[Buffer]] = {}

    def add(self, buffer: Buffer) -> None:
        self._buffers.setdefault(buffer.names_of, []).append(buffer)

    def slab_ids(self) -> list[int]:
        return list(self._buffers)

    def of(self, slab_id: int) -> list[Buffer]:
        named = BufferState.DRAFT, BufferState.PUBLISHED
        return [each for each in self._buffers.get(slab_id, ()) if each.state in named]

    def slots(self, slab_id: int, more: bytes = b"") -> bytes:
        """Return the bits of the slots whose names are saved, together with `more`."""
        for buffer in self.of(slab_id):
            both = int.from_bytes(more) | int.from_bytes(buffer.layout)
            more = both.to_bytes(len(buffer.layout))
        return more

    def forget(self, slab: Buffer, slot: int) -> None:
        """Record that a slot's value is gone."""
        for buffer in self.of(slab.id):
            if has_slot(buffer.layout, slot):
                bits = bytearray(buffer.layout)
                bits[slot // 8] ^= 1 << slot % 8
                buffer.layout = bytes(bits)
                self._node.mark_changed(buffer)

    def drop(self, slab_id: int) -> None:
        for buffer in self._buffers.pop(slab_id):
            names.unlink(self._node, buffer)

    async def write(self, contents: Mapping[Buffer, tuple[bytes, bytes]], overdraw: bool) -> None:
        """Replace the slabs' saved names. `contents` gives each slab's records and bits."""
        node, drafts = self._node, {}
        for slab, (records, bits) in contents.items():
            draft = Buffer(next(node.ids), slab.tenant, slab.name, len(records), slab.device, bits)
            draft.role, draft.names_of, draft.locked = Role.NAMES, slab.id, True
            moves.register(node, draft)
            self.add(draft)  # From now on, it hears of deletions.
            drafts[draft] = records
        try:
            for draft, records in drafts.items():
                await self._publish(draft, records, overdraw)
        finally:
            for draft in drafts:
                if draft.state is BufferState.DRAFT:
                    names.unlink(node, draft)
                moves.unlock(node, draft)
                with contextlib.suppress(KeyError):
                    self._buffers[draft.names_of][:] = self.of(draft.names_of)

    async def _publish(self, draft: Buffer, records: bytes, overdraw: bool) -> None:
        node = self._node
        file = await tiers.take(node, node.tiers[-1], draft.tenant, draft.size, overdraw=overdraw)
        moves.place(node, draft, file)
        await Write(file, 0, records)
        if draft.state is BufferState.DRAFT:
            names.publish(node, draft)
            for older in self.of(draft.names_of):
                if older.id < draft.id:
                    names.unlink(node, older)
