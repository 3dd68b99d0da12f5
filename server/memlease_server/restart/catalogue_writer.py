"""Keeps the catalogue in step with the books, and makes the books from it at the start.

Changes are committed before any answer and any action. So a client never hears of something that a
restart forgets, and no memory is destroyed or reused while the catalogue still gives it to another.
"""

import contextlib
import logging
import os
import sqlite3
import time
from collections.abc import Iterable
from typing import Any

from memlease_common.errors import Error, quote
from memlease_common.groups.page_files import boot_id
from memlease_common.units import format_size
from memlease_server.backends.disk import DiskBackend
from memlease_server.core import leases, quotas, records
from memlease_server.core.model import MISSING, Node, PoolKind, Segment, Thing
from memlease_server.core.records import Record
from memlease_server.core.recovery import Restorer, stretch_limits
from memlease_server.descriptor_store import DescriptorStore
from memlease_server.engine import Engine, epoch, stored_name
from memlease_server.restart.catalogue import Catalogue
from memlease_server.restart.swap_labels import SwapLabels, changes_in, file_of

log = logging.getLogger("memlease")

_NODE = 0  # The id of the record that describes the daemon itself.
_RETRY_SECONDS = 5.0


class SetAside(Error):
    """The catalogue's records do not agree, so the books must be begun again without it."""


class CatalogueWriter:
    def __init__(
        self, engine: Engine, node: Node, catalogue: Catalogue, store: DescriptorStore
    ) -> None:
        self._store = store
        self.error = ""
        self.key = b""  # That signs tokens.
        self.same_pids = False  # Whether the pids in the catalogue mean what they did.
        self._engine, self._node, self._catalogue = engine, node, catalogue
        self._files = next(b for b in engine.backends.values() if isinstance(b, DiskBackend))
        self._labels = SwapLabels(self._files)
        self._dormant: list[Record] = []
        self._missing: dict[Segment, str] = {}  # What each was known by.
        self._retry_at = 0.0
        self._place = {
            "boot": boot_id(),
            "devices": list(node.devices),
            "pids": os.stat("/proc/self/ns/pid").st_ino,
        }

    def restore(self, new_key: bytes) -> None:
        node, found = self._node, self._catalogue.records
        self._catalogue.records, self.key = [], new_key
        current = self._catalogue.is_current()
        before: dict[str, Any] = {}
        restorer = Restorer(node, epoch())
        try:
            if found and found[0].id == _NODE:
                _, _, before, self.key = found.pop(0)
                quotas.restore(node, before["quotas"])
            behind = self._labels.are_ahead_of(found) if current is None else not current
            found = self._labels.rebuild(found) if behind else found
            restorer.restore(found)
        except (LookupError, TypeError, ValueError) as error:
            self._catalogue.set_aside(f"its records do not agree: {error!r}")
            raise SetAside("the catalogue is damaged, and is set aside: start again") from None
        self._dormant = restorer.dormant
        if self._dormant:
            log.warning("%d swapped buffers wait for a GPU that is not here", len(self._dormant))
        if behind:
            log.warning(
                "the catalogue is missing or out of date, so it is rebuilt from the swap files. "
                "Leases end, and buffers that were only in memory are lost"
            )
        same = {key for key, value in self._place.items() if before.get(key) == value}
        self.same_pids = "pids" in same
        for lease in list(node.leases.values()):
            if not lease.key or not same >= {"boot", "devices"}:
                leases.end(node, lease)
        self._find_memory(restorer.descriptions, behind)
        for pool in stretch_limits(node):
            size = format_size(pool.capacity)
            log.warning("%s needs %s, which is its capacity for this run", pool.name, size)
        if not behind:
            self._labels.claim(changes_in(found, []))
        node.touch(None)
        try:
            self._write(everything=behind or "devices" not in same)
        except sqlite3.Error as error:
            raise self._catalogue.unusable(error) from None
        self._engine.commit = self.commit

    def adopt(self, segment: Segment, fd: int | None) -> bool:
        """Gives a segment its memory again, if that is what `fd` is. It leaves `fd` open."""
        if segment.handle is MISSING and segment in self._missing:
            with contextlib.suppress(Error, OSError):
                backend = self._engine.backends[segment.pool]
                segment.handle = backend.adopt(self._missing[segment], segment.size, fd)
                del self._missing[segment]
                return True
        return False

    def commit(self) -> None:
        if not self._node.changed and not self.error:
            return
        try:
            self._write(everything=bool(self.error))
        except sqlite3.Error as error:
            if not self.error:
                log.error("%s. Until then a restart loses memory", self._catalogue.unusable(error))
            self.error, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS

    def close(self, *, sync: bool) -> None:
        """The engine has stopped. If there is nothing to remember, nothing is left behind."""
        self._retry_at = 0.0
        self.commit()
        node = self._node
        if records.everything(node) or self._dormant or node.shared or quotas.are_changed(node):
            if sync:
                self._files.sync()
            self._catalogue.close(sync=sync)
        else:
            self._files.sweep(spared=set())
            self._catalogue.remove()

    def _find_memory(self, descriptions: dict[Segment, str], behind: bool) -> None:
        store = self._store
        self._missing = {s: known for s, known in descriptions.items() if s.handle is MISSING}
        for segment in list(self._missing):
            if not behind and (fd := store.kept.get(name := stored_name(segment.id))) is not None:
                if self.adopt(segment, fd):
                    os.close(store.kept.pop(name))
            elif segment.pool.kind is PoolKind.DISK and (
                not behind or self._labels.may_be_in_use(descriptions[segment])
            ):
                self.adopt(segment, None)
        while store.kept:
            name, fd = store.kept.popitem()
            store.remove(name)
            os.close(fd)
        adopted = {known for s, known in descriptions.items() if s not in self._missing}
        if unknown := self._files.sweep(spared=adopted | set(map(file_of, self._dormant))):
            log.warning(
                "%d swap files such as %s have no label, and the catalogue does not know them. "
                "They stay until you remove them",
                len(unknown),
                quote(str(unknown[0])),
            )

    def _write(self, *, everything: bool) -> None:
        node = self._node
        written, gone = self._records(node.changed)
        node.changed, labels = {}, changes_in(written, gone)
        self._labels.release(labels)
        try:
            if not everything:
                self._catalogue.write(written, gone)
            elif time.monotonic() >= self._retry_at:
                written, _ = self._records([None, *records.everything(node)])
                self._catalogue.write(self._dormant + written, None)
                self.error, labels = "", changes_in(written, [])
        finally:
            self._labels.claim(labels)

    def _records(self, things: Iterable[Thing | None]) -> tuple[list[Record], list[int]]:
        """Also gives the ids of the things that are off the books."""
        written, gone, offset = [], [], epoch()
        for thing in things:
            if thing is None:
                fields = self._place | {"quotas": quotas.record(self._node)}
                written.append(Record(_NODE, "node", fields, self.key))
            elif record := records.record(self._node, thing, self._describe, offset):
                written.append(record)
            else:
                gone.append(thing.id)
        return written, gone

    def _describe(self, segment: Segment) -> str:
        if segment.handle is MISSING or segment.handle is None:
            return self._missing.get(segment, "")
        description: str = self._engine.backends[segment.pool].describe(segment.handle)
        return description
