"""The small values that have been deleted or replaced, but that clients still view."""

import math

from memlease_common import table as native
from memlease_server.core.model import Buffer
from memlease_server.tables import slabs

_UNKNOWN = "(a small value)"


class DeletedValues:
    """Finds their old records, and keeps those that a new directory would leave behind."""

    def __init__(self, of_table: slabs.Slabs) -> None:
        self._slabs = of_table
        self._records: dict[tuple[int, int], native.Entry] = {}  # By slab and slot.

    def find(self, directory: native.Directory) -> list[tuple[native.Entry, Buffer]]:
        """Return each value's record and slab."""
        by_id = {slab.id: slab for slab in self._slabs}
        held = {slab.id: slots for slab in self._slabs if (slots := slabs.held_slots(slab))}
        in_core = {
            (slab.id, slabs.slot_at(slab, each.offset))
            for slab in self._slabs
            for each in slab.in_slots
            if each.name
        }
        old, self._records = self._records, {}
        for entry in directory.deleted_in(held) if held else ():
            if (key := (entry.slab, entry.slot)) not in in_core:
                known = entry if entry.name else old.get(key)
                self._records[key] = known or _without_a_record(by_id[entry.slab], entry.slot)
        return [(entry, by_id[entry.slab]) for entry in self._records.values()]


def _without_a_record(slab: Buffer, slot: int) -> native.Entry:
    """Stand for a value whose record only an earlier daemon had."""
    place = slab.id, slot, slab.slot_size
    return native.Entry(_UNKNOWN, b"", *place, math.inf, 0, slab.id + slot, slab.version, 0, 0)
