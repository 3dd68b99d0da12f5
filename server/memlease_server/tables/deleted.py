"""The small values that have been deleted or replaced, but that clients still view."""

from memlease_common import table as native
from memlease_server.core.model import Buffer
from memlease_server.tables import slabs


class DeletedValues:
    """Finds their old records, and keeps those that a new directory would leave behind."""

    def __init__(self, of_table: slabs.Slabs) -> None:
        self._slabs = of_table
        self._records: list[native.Entry] = []

    def find(self, directory: native.Directory) -> list[tuple[native.Entry, Buffer]]:
        """Return each value's record and slab."""
        viewed = {slab: slots for slab in self._slabs if (slots := _viewed_slots(slab))}
        bits = {slab.id: slabs.bits_of(slab, slots) for slab, slots in viewed.items()}
        entries = *self._records, *(directory.last_records(bits) if bits else ())
        latest = {(entry.slab, entry.slot): entry for entry in entries}
        found = [
            (entry, slab)
            for entry in latest.values()
            if (slab := self._slabs.holding(entry))
            and entry.slot in viewed.get(slab, ())
            and not _has_name(entry, directory)
        ]
        self._records = [entry for entry, _ in found]
        return found


def _viewed_slots(slab: Buffer) -> set[int]:
    """Leave out the slots of the buffers that the core lists."""
    listed = {slabs.slot_at(slab, each.offset) for each in slab.in_slots if each.name}
    return slabs.readers(slab).keys() - listed


def _has_name(entry: native.Entry, directory: native.Directory) -> bool:
    now = directory.find(entry.name.decode(errors="replace"))
    return now.is_live and (now.slab, now.slot) == (entry.slab, entry.slot)
