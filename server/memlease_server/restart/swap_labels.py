"""Keeps each buffer's record in its swap file too, and rebuilds a lost catalogue from those.

A label gets a record after the catalogue does, and loses it before. So a label that the catalogue
does not know shows that the catalogue is out of date.
"""

import base64
import logging
from typing import Any

from memlease_common.errors import quote
from memlease_server.backends.disk import DiskBackend
from memlease_server.core.records import Record, on_disk

log = logging.getLogger("memlease")

Changes = dict[int, Record | None]  # By a buffer's id, what its label should say.


def changes_in(written: list[Record], gone: list[int]) -> Changes:
    changes: Changes = dict.fromkeys(gone)
    return changes | {each.id: on_disk(each) for each in written if each.kind == "buffer"}


def file_of(record: Record) -> str:
    return str(record.fields["segment"][-1])


class SwapLabels:
    def __init__(self, files: DiskBackend) -> None:
        self._files, self._has_warned = files, False
        self._found = files.read_labels()
        labels = [each for each in self._found.values() if each and _has(each)]
        self._stored = [_decode(each["buffer"]) for each in labels]
        # Labels that name another owner, as after a move, are written again.
        self._written = {
            record.id: record
            for record, label in zip(self._stored, labels, strict=True)
            if label["owner"] == files.owner
        }

    def are_ahead_of(self, records: list[Record]) -> bool:
        known = {file_of(each) for each in changes_in(records, []).values() if each}
        return any(file_of(each) not in known for each in self._stored)

    def rebuild(self, stale: list[Record]) -> list[Record]:
        """The labelled buffers, and the other names that an out-of-date catalogue has."""
        labelled = {_name(each) for each in self._stored}
        return [
            *{each.id: each for each in self._stored}.values(),
            *(
                each
                for each in stale
                if each.kind == "buffer" and _name(each) not in labelled
                if each.fields["state"] in ("PUBLISHED", "LOST") and each.fields["persistent"]
            ),
        ]

    def may_be_in_use(self, file: str) -> bool:
        """False if it is gone, or its label says that it has been released."""
        return file in self._found and (not self._found[file] or _has(self._found[file]))

    def release(self, changes: Changes) -> None:
        """Before the commit."""
        for buffer_id in changes.keys() & self._written.keys():
            old, new = self._written[buffer_id], changes[buffer_id]
            if not new or file_of(new) != file_of(old):
                del self._written[buffer_id]
                self._write(old, None)

    def claim(self, changes: Changes) -> None:
        """After the commit."""
        for buffer_id, new in changes.items():
            if new and new != self._written.get(buffer_id):
                self._written[buffer_id] = new
                self._write(new, _encode(new))

    def _write(self, record: Record, buffer: dict[str, Any] | None) -> None:
        try:
            self._files.label(file_of(record), record.fields["segment"][2], buffer)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("cannot label %s: %s", quote(file_of(record)), error.strerror)


def _has(label: dict[str, Any] | None) -> bool:
    return bool(label and label.get("buffer"))


def _name(record: Record) -> tuple[Any, ...]:
    return *record.fields["tenant"], record.fields["name"]


def _encode(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "fields": record.fields,
        "data": base64.b64encode(record.data).decode(),
    }


def _decode(buffer: dict[str, Any]) -> Record:
    return Record(buffer["id"], "buffer", buffer["fields"], base64.b64decode(buffer["data"]))
