"""One tenant's table, and how its names move between the directory and the core.

The directory decides every name of the tenant, and leaves a name to the daemon only while the name
is guarded. Before a call uses a name, the daemon guards it and takes its value out of the directory
as an ordinary buffer, whose memory is still the slot. The core's rules then apply unchanged. When
the buffer is idle again, the daemon gives it back. If the daemon dies while a value is in both
places, the catalogue's buffer wins.

A frozen directory leaves every name to the daemon. It stays frozen while there is no room for a new
one, and new values are then ordinary buffers.

The directory is only in memory, and survives wherever a client has it mapped. Names are saved to
disk if their values could survive without it: those in a slab that is on disk, and those in view of
a client that does not have the directory. If the directory is lost, or is missing because only a
stopped client has it, the daemon builds a frozen substitute from the saved names.
"""

import contextlib
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterable

from google.protobuf.message import DecodeError

from memlease_common import table as native
from memlease_common.devices import HOST
from memlease_common.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    explained,
)
from memlease_common.layout import check_layout
from memlease_common.v1.buffer_pb2 import Layout
from memlease_common.wire import TABLE_NAME
from memlease_server.core import buffers, moves, names, segments
from memlease_server.core.model import (
    MISSING,
    Backing,
    Buffer,
    BufferState,
    Caller,
    Lease,
    Role,
    Tenant,
)
from memlease_server.core.node import Node
from memlease_server.engine import Engine, epoch
from memlease_server.tables import slabs
from memlease_server.tables.deleted import DeletedValues
from memlease_server.tables.entries import could_hold, entry_of, last_use_of, mark_of
from memlease_server.tables.saved_names import SavedNames

log = logging.getLogger("memlease")

_FIRST_DIRECTORY = 64 << 10
_BUSY_DIRECTORY = 1 << 20  # A directory that keeps filling up grows to this, however few its names.
_MAX_DIRECTORY = 1 << 30
_MAX_OVERRIDDEN = 1000  # How many names the record of a missing directory can correct.
_BYTES_PER_GUARD = 400  # Enough for a record with the longest name.
_SECONDS_PER_VALUE = 2e-7  # The least time between two sweeps, which is ten times their cost.


class Table:
    def __init__(
        self, engine: Engine, node: Node, tenant: Tenant, names_in_use: Callable[[], Iterable[str]]
    ) -> None:
        """`names_in_use` returns the names that the core or a call is using."""
        self._engine, self._node, self.tenant = engine, node, tenant
        self._names_in_use = names_in_use
        self.slabs = slabs.Slabs(node, tenant)
        self.saved = SavedNames(engine, node, self.slabs)
        self.deleted = DeletedValues(self.slabs)
        self.buffer: Buffer | None = None  # The directory's buffer.
        self.directory: native.Directory | None = None  # None until `load`.
        self.frozen = True
        self.guarded: set[str] = set()
        self.guards_left = 0  # How many names were still guarded after the last tidying.
        self.values = self._needed_size = 0  # As of the last sweep.
        self._swept_at = self._changed_at = -math.inf
        self._appended = 0
        # While the directory's memory is missing, the names that have had a value in the core.
        self._overridden: set[str] = set()
        self._is_waiting = False  # True while a substitute stands for a directory that may return.
        self._locked = self._closed = False

    # The directory

    def adopt(self, buffer: Buffer) -> None:
        """Take over a buffer that an earlier daemon left."""
        if buffer.role is Role.SLAB:
            self.slabs.add(buffer)
        elif buffer.role is Role.NAMES:
            self.saved.add(buffer)
        elif len(buffer.overridden) > _MAX_OVERRIDDEN:  # It may have values that were deleted.
            names.unlink(self._node, buffer)
        else:
            self.buffer, self._overridden = buffer, set(buffer.overridden)

    async def load(self) -> None:
        """Map the directory or a substitute, and make its guards match the core."""
        if self._is_loaded():
            return
        async with self._lock():
            if self._is_loaded():
                return
            is_waiting = self._is_missing()
            buffer = None if is_waiting else await self._directory_in_memory()
            directory = _map(buffer) if buffer else await self._substitute()
            if buffer and (self._is_waiting or self._overridden):
                names.forget_loss(self._node, (self.tenant, TABLE_NAME))
            self.directory, self._is_waiting, self.guarded = directory, is_waiting, set()
            self.frozen = False
            if directory.is_frozen() or self._engine.stopping:
                self.freeze()
            if buffer and self._overridden:
                for name in self._overridden:
                    self._erase(directory, name)
                self._overridden, buffer.overridden = set(), ()
                self._node.mark_changed(buffer)
            for name in self._names_in_use():
                self.guard(name)
                if (key := (self.tenant, name)) in self._node.published or key in self._node.lost:
                    self._erase(directory, name)
            for name in {each.decode(errors="replace") for each in directory.guarded_names()}:
                if name not in self.guarded:
                    directory.unguard(name)
            self.sweep()

    def _is_loaded(self) -> bool:
        has_waited = self._is_waiting and not self._is_missing()
        return self._closed or bool(self.directory and not has_waited)

    async def _substitute(self) -> native.Directory:
        if self._is_missing():
            self.report_loss("a stopped process has their names, and has not handed them back")
        elif any(slab.resident or not self.saved.slots(slab.id) for slab in self.slabs):
            self.report_loss("their names were only in memory")
        return await self.saved.read(self.report_loss)

    def freeze(self) -> None:
        self.frozen = True
        if self.directory:
            self.directory.freeze()

    async def rebuild(self) -> None:
        """Replace the directory if it is frozen or far too large. A failure leaves it frozen."""
        async with self._lock():
            old, node = self.buffer, self._node
            if not (directory := self.directory) or self._is_waiting:
                return
            is_open = not (self.frozen or directory.is_frozen())
            if old and is_open and old.size <= 4 * max(self._needed_size, _BUSY_DIRECTORY):
                return
            self.freeze()
            await self.sweep_and_save()
            needed = self._needed_size + len(self.guarded) * _BYTES_PER_GUARD
            busy = min(slabs.host_limit(node, self.tenant) // 128, _BUSY_DIRECTORY)
            least = max(min(4 * old.size, busy) if old else 0, _FIRST_DIRECTORY)
            try:
                draft = await self._draft(max(needed * 3 // 2, least))
            except OutOfMemoryError:
                draft = await self._draft(max(needed * 9 // 8, _FIRST_DIRECTORY))
            try:
                self._fill(draft, directory)
            except BaseException:
                names.unlink(node, draft)
                raise

    async def _draft(self, size: int) -> Buffer:
        # A directory is never swapped out, so it must leave most of the tenant's memory alone.
        if size > min(slabs.host_limit(self._node, self.tenant) // 3, _MAX_DIRECTORY):
            raise OutOfMemoryError("the table has as many names as it can hold")
        return await slabs.create_draft(self._node, self.tenant, Role.DIRECTORY, size, 0)

    def _fill(self, draft: Buffer, old: native.Directory) -> None:
        """Copy the frozen directory into a draft, and make the draft the directory."""
        self.deleted.find(old)
        directory = _map(draft)
        directory.seed_ids(secrets.randbits(62))
        fits = directory.copy_from(old) and all(map(directory.guard, self.guarded))
        if self._engine.stopping or not fits:
            raise OutOfMemoryError("the table's directory cannot be replaced now")
        names.publish(self._node, draft)
        self._drop_directory()
        self.buffer, self.directory, self.frozen = draft, directory, False
        self._changed_at = self._node.scheduler.now
        self._engine.commit()

    def _is_missing(self) -> bool:
        if not (buffer := self.buffer) or buffer.state is not BufferState.PUBLISHED:
            return False
        return buffer.memory.handle is MISSING

    async def _directory_in_memory(self) -> Buffer | None:
        """Swap the directory in, or return None if it has been lost."""
        node, buffer = self._node, self.buffer
        if buffer and buffer.state is BufferState.PUBLISHED:
            try:
                async with moves.Lock(node, buffer):
                    await _swap_in(node, buffer)
                return buffer
            except DataLossError as error:
                self.report_loss(str(error))
        self._drop_directory()
        return None

    def stop_waiting(self) -> None:
        """Give up a directory that only a stopped client has, so that its values never return."""
        if self._is_missing():
            self._drop_directory()
            self._is_waiting = False

    def _drop_directory(self) -> None:
        if self.buffer:
            names.unlink(self._node, self.buffer)
        self.buffer, self._overridden = None, set()

    def close_if_empty(self) -> bool:
        """Free the directory if it has had no value for a moment, and return whether it did."""
        is_idle = self._node.scheduler.now >= self._changed_at + slabs.IDLE_SECONDS
        # Without a slab, no client can publish anything.
        if self._locked or self.slabs or self.saved or self._is_missing() or not is_idle:
            return False
        self.freeze()
        self._drop_directory()
        self.directory, self._closed = None, True
        return True

    def sweep(self, *, urgent: bool = False) -> native.Census | None:
        """Delete the values that have expired or whose lease has ended, and free what is unused."""
        if not (directory := self.directory):
            return None
        if not self._engine.stopping:
            is_substitute = self._is_waiting or not self.buffer
            self.saved.drop_unneeded(None if is_substitute else self._keepers())
        marks = self._leases().keys() - {0}
        saved = {slab.id: self.saved.slots(slab.id) for slab in self.slabs}
        if self._is_waiting:  # Only the missing directory knows which slots are unused.
            directory.sweep(self.slabs.shapes(), marks, saved, {})
            return None
        census = self.slabs.sweep(directory, marks, saved, urgent=urgent)
        self.values, self._needed_size = census.values, census.needed_size
        self._swept_at = self._node.scheduler.now
        if (appended := directory.appended()) != self._appended:
            self._appended, self._changed_at = appended, self._swept_at
        if census.damaged:
            self.report_loss(f"{census.damaged} of them are damaged, or their memory is gone")
        return census

    def sweep_if_due(self, *, urgent: bool = False) -> None:
        if self._node.scheduler.now >= self._swept_at + self.values * _SECONDS_PER_VALUE:
            self.sweep(urgent=urgent)

    async def slab_with_room(self, size: int, priority: int, creator: Lease | None) -> Buffer:
        async with self._lock():
            self.sweep_if_due()
            return await self.slabs.with_room(size, priority, creator)

    def report_loss(self, why: str) -> None:
        node = self._node
        if (self.tenant, TABLE_NAME) not in node.lost:
            log.warning("lost small values of tenant %s: %s", self.tenant, why)
            names.record_loss(node, Buffer(0, self.tenant, TABLE_NAME, 0, node.devices[HOST]), why)

    # Saved names

    async def save_names(self, leaving: Iterable[Buffer], overdraw: bool) -> None:
        """Save the names in slabs that are going to disk, and that no client can add to."""
        if self.directory and not self._is_waiting:  # Otherwise `sweep_and_save` catches up.
            await self.saved.save_whole(self.directory, leaving, overdraw)

    async def sweep_and_save(self) -> None:
        """Sweep, and then save the names that could outlast the directory, if the disk has room."""
        if (census := self.sweep()) and self.directory and not self._engine.stopping:
            with contextlib.suppress(Error):
                await self.saved.save_needed(self.directory, census, self._keepers())

    def _keepers(self) -> set[Lease]:
        """Return the leases that could hand the directory to the next daemon."""
        views = self.buffer.views if self.buffer and not self.frozen else ()
        return {view.lease for view in views}

    def _erase(self, directory: native.Directory, name: str) -> None:
        """Delete a name's record. Its saved name stays only if the core has the same slot."""
        entry, buffer = directory.find(name), self._node.published.get((self.tenant, name))
        if entry.is_live and (slab := self.slabs.holding(entry)):
            place = slab, slabs.offset_of(slab, entry.slot)
            if not buffer or (buffer.slab, buffer.offset) != place:
                self.saved.forget(slab, entry.slot)
                self._engine.commit()
        directory.erase(name)

    # Names

    def has(self, name: str) -> bool:
        return self.directory is not None and self.directory.find(name).is_live

    def guard(self, name: str) -> None:
        self._note_if_overridden(name)
        if self.directory and name not in self.guarded:
            self.guarded.add(name)
            if not self.frozen and not self.directory.guard(name):
                self.freeze()

    def take(self, name: str) -> None:
        """Guard a name, and make its value a buffer of the core's."""
        self.guard(name)
        node, key = self._node, (self.tenant, name)
        if not self.directory or not (entry := self.directory.find(name)).is_live:
            return
        buffer = self.describe(entry, name)
        creator = self._leases().get(entry.lease_mark) if entry.lease_mark else None
        if entry.lease_mark and not creator:
            pass  # It has ended with its lease.
        elif not (buffer and _is_valid(buffer)):
            self.report_loss("one of them is damaged, or its memory is gone")
        elif key not in node.published and key not in node.reserved:
            buffers.check_limits(node, self.tenant.uid, len(buffer.layout))
            buffer.id, buffer.creator = next(node.ids), creator
            names.forget_loss(node, key)
            names.install(node, buffer)
            self._note_if_overridden(name)
            self._engine.commit()
        self._erase(self.directory, name)

    def describe(self, entry: native.Entry, name: str) -> Buffer | None:
        """Return an unregistered buffer for a live entry, or None if the entry has no memory."""
        if not (slab := self.slabs.holding(entry)):
            return None
        return Buffer(
            0,
            self.tenant,
            name,
            entry.size,
            slab.device,
            entry.layout,
            persistent=not entry.lease_mark,
            priority=slab.priority,
            version=entry.version or 1,
            alias=entry.id or 1,
            state=BufferState.PUBLISHED,
            segment=slab.segment,
            offset=slabs.offset_of(slab, entry.slot),
            expires_at=None if entry.expires == math.inf else entry.expires - epoch(),
            slab=slab,
            creator_pid=entry.creator_pid,
            last_use=min(last_use_of(entry) - epoch(), self._node.scheduler.now),
        )

    def give_back(self, name: str) -> Buffer | None:
        """Return a name that no call is using to the clients, if the core has no need of it.

        Returns the name's buffer if only the want of a free slot keeps it out of the table.
        """
        node, key = self._node, (self.tenant, name)
        self._note_if_overridden(name)
        if not self.directory or name not in self.guarded:
            return None
        if buffer := node.published.get(key):
            self._erase(self.directory, name)  # The directory may have returned during the call.
        if buffer and not self.frozen and could_hold(buffer) and _is_idle(node, buffer):
            slab = buffer.slab
            place = (slab, slabs.slot_at(slab, buffer.offset)) if slab else self.slabs.store(buffer)
            if not place:
                return buffer
            is_saved = slab is not None and self.saved.has(slab, place[1])
            if is_saved and buffer.ttl is not None:  # The saved record has another expiry.
                return None
            if self.directory.publish(entry_of(buffer, *place), is_saved):
                self.directory.next_version(buffer.version)
                names.unlink(node, buffer, None)
            else:
                self.freeze()
        if not (key in node.published or key in node.reserved or key in node.lost):
            self._engine.commit()
            self.directory.next_version(node.last_version)
            self.directory.unguard(name)
            self.guarded.remove(name)
        return None

    def _note_if_overridden(self, name: str) -> None:
        is_new = self._is_waiting and name not in self._overridden
        if is_new and self.buffer and (self.tenant, name) in self._node.published:
            self._overridden.add(name)
            if len(self.buffer.overridden) <= _MAX_OVERRIDDEN:
                self.buffer.overridden += (name,)
                self._node.mark_changed(self.buffer)
                self._engine.commit()

    def _leases(self) -> dict[int, Lease]:
        leases = self._node.leases.values()
        return {mark_of(each): each for each in leases if each.open and each.tenant == self.tenant}

    @contextlib.asynccontextmanager
    async def _lock(self) -> AsyncIterator[None]:
        """Let one operation at a time add memory to the table."""
        scheduler = self._node.scheduler
        while self._locked:
            await scheduler.wait(self)
        if self._closed:
            raise NotFoundError("the table has been closed")
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
            scheduler.notify(self)


async def _swap_in(node: Node, directory: Buffer) -> None:
    """Swap a directory in, over the limits if need be, since even a delete needs it."""
    try:
        await buffers.make_resident(node, Caller(directory.tenant), directory, will_retry=True)
    except OutOfMemoryError:
        host, tenant = directory.device, directory.tenant
        host.overdrawn = True
        (room,) = await segments.take(node, host, [directory.size], Backing.SHARED, tenant, None)
        await moves.move(node, directory, room)


def _is_idle(node: Node, buffer: Buffer) -> bool:
    has_memory = buffer.slab or (buffer.resident and buffer.memory.handle is not MISSING)
    return bool(has_memory) and not buffer.is_held and buffer.id not in node.left_slots


def _is_valid(buffer: Buffer) -> bool:
    try:
        check_layout(Layout.FromString(buffer.layout), buffer.size)
    except (DecodeError, InvalidArgumentError):
        return False
    return True


def _map(buffer: Buffer) -> native.Directory:
    with explained("map a directory"):
        return native.Directory(buffer.memory.handle.fd, buffer.size)
