"""Keeps on disk the names of the values that could outlast their table's directory.

Those are the values in a slab that is on disk, and those in view of a client that does not have the
directory. The names of one slab are a buffer that is always on disk, and contains their directory
records. Its `layout` has a bit for each slot, which is cleared when the slot's value is deleted or
replaced. A deletion is thus one commit to the catalogue, and the file's data never changes.
"""

from collections.abc import Callable, Iterable, Mapping, Set

from memlease_common import table as native
from memlease_common.devices import HOST
from memlease_common.errors import DataLossError, explained
from memlease_server import linux
from memlease_server.core import moves, names, tiers
from memlease_server.core.actions import Read, Write
from memlease_server.core.model import Buffer, BufferState, Lease, Role
from memlease_server.core.node import Node
from memlease_server.engine import Engine
from memlease_server.tables import slabs
from memlease_server.tables.entries import entry_of


class SavedNames:
    """The saved names of one table. The object is true while there are any."""

    def __init__(self, engine: Engine, node: Node, all_slabs: slabs.Slabs) -> None:
        self._engine, self._node, self._slabs = engine, node, all_slabs
        # By the slab's id. A slab has several only while the newest is being written.
        self._buffers: dict[int, list[Buffer]] = {}

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def add(self, buffer: Buffer) -> None:
        self._buffers[buffer.names_of] = [*self._of(buffer.names_of), buffer]

    def slots(self, slab_id: int, more: bytes = b"") -> bytes:
        """Return the bits of the slots whose names are saved, together with `more`."""
        for buffer in self._of(slab_id):
            both = int.from_bytes(more) | int.from_bytes(buffer.layout)
            more = both.to_bytes(len(buffer.layout))
        return more

    def has(self, slab: Buffer, slot: int) -> bool:
        bits = self.slots(slab.id)
        return bool(bits and bits[slot // 8] >> slot % 8 & 1)

    def forget(self, slab: Buffer, slot: int) -> None:
        """Record that a slot's value is gone."""
        for buffer in self._of(slab.id):
            bits = bytearray(buffer.layout)
            bits[slot // 8] &= ~(1 << slot % 8)
            if bits != buffer.layout:
                buffer.layout = bytes(bits)
                self._node.mark_changed(buffer)

    def drop_unneeded(self, keepers: Set[Lease] | None) -> None:
        """Drop the names that cannot outlast the directory, which the `keepers` have mapped.

        If `keepers` is None, there is no directory, and only the names of freed slabs are dropped.
        """
        by_id = {slab.id: slab for slab in self._slabs}
        for slab_id in list(self._buffers):
            if (slab := by_id.get(slab_id)) and (
                keepers is None or not slabs.is_usable(slab) or slabs.viewed_slots(slab, keepers)
            ):
                continue
            for buffer in self._buffers.pop(slab_id):
                names.unlink(self._node, buffer)
            self._engine.commit()  # This must come before a sweep lets clients delete the values.

    async def save_whole(
        self, directory: native.Directory, whole: Iterable[Buffer], overdraw: bool
    ) -> None:
        await self._save(directory, {slab: _all_slots(slab) for slab in whole}, overdraw)

    async def save_needed(
        self, directory: native.Directory, census: native.Census, keepers: Set[Lease]
    ) -> None:
        """Save what could outlast the directory, of what a sweep has just found unsaved."""
        wanted = {}
        for slab in self._slabs:
            referenced, viewed = census.referenced(slab.id), slabs.viewed_slots(slab, keepers)
            if not slab.resident and native.UNSAVED in referenced:
                wanted[slab] = _all_slots(slab)
            elif any(referenced[slot] == native.UNSAVED for slot in viewed):
                wanted[slab] = self.slots(slab.id, _bits_of(slab, viewed))
        if tiers.have_room(self._node, self._node.devices[HOST], [1]):
            await self._save(directory, wanted, overdraw=False)

    async def read(self, report_loss: Callable[[str], None]) -> native.Directory:
        """Return a frozen directory that has the saved names, and that only the daemon maps."""
        files = [each for slab in self._slabs for each in self._of(slab.id)]
        size = self._node.devices[HOST].exact(2 * sum(each.size for each in files))
        with explained("make a directory"), open(linux.memfd_create("memlease"), "r+b") as memory:
            memory.truncate(size)
            directory = native.Directory(memory.fileno(), size)
        for file in files:
            try:
                async with moves.Lock(self._node, file):
                    records = await Read(file.segment, 0, file.size) if file.segment else b""
                if not directory.restore(records, file.layout):
                    report_loss("some of their saved names are damaged")
            except DataLossError as error:
                report_loss(str(error))
        directory.freeze()
        return directory

    def _of(self, slab_id: int) -> list[Buffer]:
        named = BufferState.DRAFT, BufferState.PUBLISHED
        return [each for each in self._buffers.get(slab_id, ()) if each.state in named]

    async def _save(
        self, directory: native.Directory, wanted: Mapping[Buffer, bytes], overdraw: bool
    ) -> None:
        """Replace each slab's saved names with those of the slots whose bits are given."""
        if not wanted:
            return
        node, drafts = self._node, {}
        found = directory.save({slab.id: bits for slab, bits in wanted.items()})
        # Every draft exists before the first await, so that it misses no deletion.
        for slab, bits in wanted.items():
            if records := found.pop(slab.id, b"") + _records_in_core(slab):
                draft = Buffer(next(node.ids), slab.tenant, slab.name, len(records), slab.device)
                draft.role, draft.names_of, draft.layout = Role.NAMES, slab.id, bits
                draft.locked, drafts[draft] = True, records
                moves.register(node, draft)
                self.add(draft)
        try:
            for draft, records in drafts.items():
                await self._write(draft, records, overdraw)
        finally:
            for draft in drafts:
                if draft.state is BufferState.DRAFT:
                    names.unlink(node, draft)
                moves.unlock(node, draft)
        self._engine.commit()

    async def _write(self, draft: Buffer, records: bytes, overdraw: bool) -> None:
        node = self._node
        file = await tiers.take(node, node.tiers[-1], draft.tenant, draft.size, overdraw=overdraw)
        moves.place(node, draft, file)
        await Write(file, 0, records)
        if draft.state is BufferState.DRAFT:
            names.publish(node, draft)
            for older in self._of(draft.names_of):
                if older.id < draft.id:
                    names.unlink(node, older)


def _records_in_core(slab: Buffer) -> bytes:
    """Return the records of a slab's values that a call has taken out of the directory."""
    taken = [each for each in slab.in_slots if each.state is BufferState.PUBLISHED]
    entries = [entry_of(each, slab, slabs.slot_at(slab, each.offset)) for each in taken]
    return b"".join(each.serialise() for each in entries)


def _bits_of(slab: Buffer, slots: Iterable[int]) -> bytes:
    bits = bytearray(len(_all_slots(slab)))
    for slot in slots:
        bits[slot // 8] |= 1 << slot % 8
    return bytes(bits)


def _all_slots(slab: Buffer) -> bytes:
    return b"\xff" * ((slabs.slot_count(slab) + 7) // 8)
