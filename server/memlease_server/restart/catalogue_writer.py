"""Writes the daemon's state to the catalogue, and restores the state from it at start-up.

Changes are committed before any response is sent and before any action is performed. A client
therefore never learns of a change that a restart would forget, and no memory is freed or reused
while the catalogue still assigns it to its previous owner.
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
from memlease_server.core.model import MISSING, PoolKind, Recordable, Segment
from memlease_server.core.node import Node
from memlease_server.core.records import Record
from memlease_server.core.recovery import Restorer, raise_limits
from memlease_server.descriptor_store import DescriptorStore
from memlease_server.engine import Engine, epoch, stored_name
from memlease_server.restart.catalogue import Catalogue
from memlease_server.restart.swap_footers import SwapFooters, file_of, footer_changes

log = logging.getLogger("memlease")

_NODE = 0  # The id of the record that describes the daemon itself.
_RETRY_SECONDS = 5.0


class DamagedCatalogueError(Error):
    """The catalogue's records contradict each other. It has been renamed, so start without it."""


class CatalogueWriter:
    """Keeps the catalogue and the swap files' footers in step with the node's state."""

    def __init__(
        self, engine: Engine, node: Node, catalogue: Catalogue, store: DescriptorStore
    ) -> None:
        self._store = store
        self.error = ""  # Why the catalogue cannot be written, or "" if it can.
        self.key = b""  # The key that signs tokens.
        self.same_pids = False  # Whether the catalogue's pids are from this PID namespace.
        self._engine, self._node, self._catalogue = engine, node, catalogue
        self._files = next(b for b in engine.backends.values() if isinstance(b, DiskBackend))
        self._footers = SwapFooters(self._files)
        self._dormant: list[Record] = []  # Swapped buffers whose GPU is not present.
        # The stored description of each segment whose memory has not been recovered.
        self._missing: dict[Segment, str] = {}
        self._retry_at = 0.0
        self._environment = {
            "boot": boot_id(),
            "devices": list(node.devices),
            "pids": os.stat("/proc/self/ns/pid").st_ino,
        }

    def restore(self, new_key: bytes) -> None:
        """Restore the node's state from the catalogue, and start recording changes.

        `new_key` becomes the key that signs tokens, unless the catalogue has a key already.
        """
        node, found = self._node, self._catalogue.records
        self._catalogue.records, self.key = [], new_key
        current = self._catalogue.is_current()
        before: dict[str, Any] = {}
        restorer = Restorer(node, epoch())
        try:
            if found and found[0].id == _NODE:
                _, _, before, self.key = found.pop(0)
                quotas.restore(node, before["quotas"])
            stale = self._footers.are_ahead_of(found) if current is None else not current
            found = self._footers.rebuild(found) if stale else found
            restorer.restore(found)
        except (LookupError, TypeError, ValueError) as error:
            self._catalogue.set_aside(f"its records do not agree: {error!r}")
            raise DamagedCatalogueError(
                "the catalogue is damaged, and is set aside: start again"
            ) from None
        self._dormant = restorer.dormant
        if self._dormant:
            log.warning("%d swapped buffers wait for a GPU that is not present", len(self._dormant))
        if stale:
            log.warning(
                "the catalogue is missing or out of date, so it is rebuilt from the swap files. "
                "Leases end, and buffers that were only in memory are lost"
            )
        unchanged = {key for key, value in self._environment.items() if before.get(key) == value}
        self.same_pids = "pids" in unchanged
        for lease in list(node.leases.values()):
            if not lease.key or not unchanged >= {"boot", "devices"}:
                leases.end(node, lease)
        self._recover_memory(restorer.descriptions, stale)
        for pool in raise_limits(node):
            size = format_size(pool.capacity)
            log.warning(
                "%s needs %s for the memory in use, so that is its capacity until the next restart",
                pool.name,
                size,
            )
        if not stale:
            self._footers.write(footer_changes(found, []))
        node.mark_changed(None)
        try:
            self._write(everything=stale or "devices" not in unchanged)
        except sqlite3.Error as error:
            raise self._catalogue.unusable(error) from None
        self._engine.commit = self.commit

    def adopt(self, segment: Segment, fd: int | None) -> bool:
        """Recover a segment's missing memory from `fd`, and return whether that succeeded.

        The caller still owns `fd`.
        """
        if segment.handle is MISSING and segment in self._missing:
            with contextlib.suppress(Error, OSError):
                backend = self._engine.backends[segment.pool]
                segment.handle = backend.adopt(self._missing[segment], segment.size, fd)
                del self._missing[segment]
                return True
        return False

    def commit(self) -> None:
        """Write the pending changes. After a failure, later commits rewrite every record."""
        if not self._node.changed and not self.error:
            return
        try:
            self._write(everything=bool(self.error))
        except sqlite3.Error as error:
            if not self.error:
                log.error(
                    "%s. Until it can be written, a restart loses memory",
                    self._catalogue.unusable(error),
                )
            self.error, self._retry_at = str(error), time.monotonic() + _RETRY_SECONDS

    def close(self, *, sync: bool) -> None:
        """Commit and close, after the engine has stopped. Delete the files if nothing is kept."""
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

    def _recover_memory(self, descriptions: dict[Segment, str], stale: bool) -> None:
        """Match restored segments with stored descriptors and swap files, and free the rest."""
        store = self._store
        self._missing = {
            s: description for s, description in descriptions.items() if s.handle is MISSING
        }
        for segment in list(self._missing):
            if (
                not stale
                and (fd := store.inherited.get(name := stored_name(segment.id))) is not None
            ):
                if self.adopt(segment, fd):
                    os.close(store.inherited.pop(name))
            elif segment.pool.kind is PoolKind.DISK and (
                not stale or self._footers.may_be_in_use(descriptions[segment])
            ):
                self.adopt(segment, None)
        while store.inherited:
            name, fd = store.inherited.popitem()
            store.remove(name)
            os.close(fd)
        adopted = {description for s, description in descriptions.items() if s not in self._missing}
        if unknown := self._files.sweep(spared=adopted | set(map(file_of, self._dormant))):
            log.warning(
                "%d swap files such as %s have no footer, and the catalogue does not know them. "
                "They stay until you remove them",
                len(unknown),
                quote(str(unknown[0])),
            )

    def _write(self, *, everything: bool) -> None:
        node = self._node
        written, deleted = self._records(node.changed)
        node.changed, footers = {}, footer_changes(written, deleted)
        self._footers.clear(footers)
        try:
            if not everything:
                self._catalogue.write(written, deleted)
            elif time.monotonic() >= self._retry_at:
                written, _ = self._records([None, *records.everything(node)])
                self._catalogue.write(self._dormant + written, None)
                self.error, footers = "", footer_changes(written, [])
        finally:
            self._footers.write(footers)

    def _records(self, things: Iterable[Recordable | None]) -> tuple[list[Record], list[int]]:
        """Return the records to write and the ids to delete. None means the daemon's record."""
        written, deleted, offset = [], [], epoch()
        for thing in things:
            if thing is None:
                fields = self._environment | {"quotas": quotas.record(self._node)}
                written.append(Record(_NODE, "node", fields, self.key))
            elif record := records.record(self._node, thing, self._describe, offset):
                written.append(record)
            else:
                deleted.append(thing.id)
        return written, deleted

    def _describe(self, segment: Segment) -> str:
        if segment.handle is MISSING or segment.handle is None:
            return self._missing.get(segment, "")
        description: str = self._engine.backends[segment.pool].describe(segment.handle)
        return description
