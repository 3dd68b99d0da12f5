"""Copies each buffer's record into its swap file's footer, to rebuild a catalogue that is lost.

A record is added to a footer after it is committed to the catalogue, and is removed from the footer
before it is deleted from the catalogue. A footer that the catalogue lacks therefore proves
that the catalogue is out of date.

Only the saved names of a slab ever change their record's data, and only by clearing bits. Of two
copies of a record, the one with the lesser data is therefore the newer.
"""

import base64
import logging
from typing import Any

from memlease_common.errors import quote
from memlease_server.backends.disk import DiskBackend
from memlease_server.core.records import Record, on_disk

log = logging.getLogger("memlease")

Changes = dict[int, Record | None]  # Each buffer's record for its footer, or None, by id.


def footer_changes(written: list[Record], deleted: list[int]) -> Changes:
    """Return the changes to footers that follow from a commit to the catalogue."""
    changes: Changes = dict.fromkeys(deleted)
    return changes | {each.id: on_disk(each) for each in written if each.kind == "buffer"}


def file_of(record: Record) -> str:
    """Return the name of the swap file in a buffer's record."""
    return str(record.fields["segment"][-1])


class SwapFooters:
    """Keeps the swap files' footers in step with the catalogue."""

    def __init__(self, files: DiskBackend) -> None:
        self._files, self._has_warned = files, False
        self._found = files.read_footers()
        footers = [each for each in self._found.values() if each and _has_buffer(each)]
        self._stored = [_decode(each["buffer"]) for each in footers]
        # A footer that names another owner, as after the files were moved, is omitted so that it is
        # written again.
        self._written = {
            record.id: record
            for record, footer in zip(self._stored, footers, strict=True)
            if footer["owner"] == files.owner
        }

    def are_ahead_of(self, records: list[Record]) -> bool:
        """Return whether a footer describes a buffer or a deletion that is not in `records`."""
        known = {file_of(each): each for each in footer_changes(records, []).values() if each}
        return any(
            file_of(each) not in known or each.data < known[file_of(each)].data
            for each in self._stored
        )

    def rebuild(self, stale: list[Record]) -> list[Record]:
        """Return the footers' records, plus the other persistent buffers in the `stale` records."""
        in_footers = {_name(each) for each in self._stored}
        data = {each.id: each.data for each in stale if "names_of" in each.fields}
        return [
            *{
                each.id: each._replace(data=min(each.data, data.get(each.id, each.data)))
                for each in self._stored
            }.values(),
            *(
                each
                for each in stale
                if each.kind == "buffer" and _name(each) not in in_footers
                if each.fields["state"] in ("PUBLISHED", "LOST") and each.fields["persistent"]
                if "slab" not in each.fields  # Its slot may hold another value by now.
            ),
        ]

    def may_be_in_use(self, file: str) -> bool:
        """Return False if the file is missing, or if its footer shows that it holds no buffer."""
        return file in self._found and (not self._found[file] or _has_buffer(self._found[file]))

    def clear(self, changes: Changes) -> None:
        """Clear the footers of files that no longer hold their buffer, before the commit."""
        for buffer_id in changes.keys() & self._written.keys():
            old, new = self._written[buffer_id], changes[buffer_id]
            if not new or file_of(new) != file_of(old):
                del self._written[buffer_id]
                self._write(old, None)

    def write(self, changes: Changes) -> None:
        """Write the new and changed records to their footers, after the commit."""
        for buffer_id, new in changes.items():
            if new and new != self._written.get(buffer_id):
                self._written[buffer_id] = new
                self._write(new, _encode(new))

    def _write(self, record: Record, buffer: dict[str, Any] | None) -> None:
        try:
            self._files.write_footer(file_of(record), record.fields["segment"][2], buffer)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "cannot write the footer of %s: %s", quote(file_of(record)), error.strerror
                )


def _has_buffer(footer: dict[str, Any] | None) -> bool:
    return bool(footer and footer.get("buffer"))


def _name(record: Record) -> tuple[Any, ...]:
    fields = record.fields
    return *fields["tenant"], record.id if "role" in fields else fields["name"]


def _encode(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "fields": record.fields,
        "data": base64.b64encode(record.data).decode(),
    }


def _decode(buffer: dict[str, Any]) -> Record:
    return Record(buffer["id"], "buffer", buffer["fields"], base64.b64decode(buffer["data"]))
