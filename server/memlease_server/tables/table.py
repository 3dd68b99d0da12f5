"""One tenant's table, and how its names move between the directory and the core.

The directory decides every name of the tenant, and leaves a name to the daemon only while the name
is guarded. Before a call uses a name, the daemon guards it and takes its value out of the directory
as an ordinary buffer, whose memory is still the slot. The core's rules then apply unchanged. When
the buffer is idle again, the daemon gives it back. If the daemon dies while a value is in both
places, the catalogue's buffer wins.

A frozen directory leaves every name to the daemon. It stays frozen while there is no room for a new
one, and new values are then ordinary buffers.
"""

import contextlib
import logging
import math
import secrets
from collections.abc import AsyncIterator, Callable, Iterable

from google.protobuf.message import DecodeError
from xxhash import xxh64_intdigest

from memlease_common import table as native
from memlease_common.devices import HOST
from memlease_common.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    OutOfMemoryError,
    explained,
)
from memlease_common.layout import check_layout
from memlease_common.v1.buffer_pb2 import Layout
from memlease_server.core import buffers, moves, names, segments
from memlease_server.core.model import (
    MISSING,
    PRIVATE,
    Backing,
    Buffer,
    BufferState,
    Caller,
    Lease,
    PoolKind,
    Role,
    Tenant,
)
from memlease_server.core.node import Node
from memlease_server.engine import Engine, epoch
from memlease_server.tables import slabs

log = logging.getLogger("memlease")

_FIRST_DIRECTORY = 64 << 10
_BUSY_DIRECTORY = 1 << 20  # A directory that keeps filling up grows to this, however few its names.
_MAX_DIRECTORY = 1 << 30
_BYTES_PER_GUARD = 400  # Enough for a record with the longest name.
_SECONDS_PER_VALUE = 2e-7  # The least time between two sweeps, which is ten times their cost.


def mark_of(lease: Lease) -> int:
    """Return the number that marks a lease's own values, or 0 if they cannot be in a table.

    They cannot if the lease has a quota, because a slab is charged to its tenant alone.
    """
    has_quota = lease.quota is not None or HOST in lease.device_quotas
    return xxh64_intdigest(lease.key) if lease.key and not has_quota else 0


def could_hold(buffer: Buffer) -> bool:
    """Return whether a buffer is of the kind that tables are for."""
    is_small = buffer.size <= native.MAX_VALUE and len(buffer.layout) <= native.MAX_LAYOUT
    is_plain = buffer.device.kind is PoolKind.HOST and buffer.readers == PRIVATE
    is_markable = not buffer.creator or bool(mark_of(buffer.creator))
    return is_small and is_plain and is_markable and not buffer.parts


class Table:
    def __init__(
        self, engine: Engine, node: Node, tenant: Tenant, names_in_use: Callable[[], Iterable[str]]
    ) -> None:
        """`names_in_use` returns the names that the core or a call is using."""
        self._engine, self._node, self.tenant = engine, node, tenant
        self._names_in_use = names_in_use
        self.slabs = slabs.Slabs(node, tenant)
        self.buffer: Buffer | None = None  # The directory's buffer.
        self.directory: native.Directory | None = None  # None until `load`.
        self.frozen = True
        self.guarded: set[str] = set()
        self.values = self._needed_size = 0  # As of the last sweep.
        self._swept_at = self._changed_at = -math.inf
        self._appended = 0
        # While the directory's memory is missing, the names that have had a value in the core.
        self._overridden: set[str] | None = None
        self._locked = self._closed = False

    # The directory

    async def load(self) -> None:
        """Map a directory that an earlier daemon left, and make its guards match the core."""
        if self.directory or not self.buffer:
            return
        if self._is_missing():
            # A stopped client may yet hand it back. The tenant's other buffers must not wait.
            self._overridden = self._overridden or set()
            self.report_loss("a stopped process has their names, and has not handed them back")
            return
        async with self._lock():
            if self.directory or not (buffer := await self._directory_in_memory()):
                return
            directory = self.directory = _map(buffer)
            self.frozen = False
            if directory.is_frozen():
                self.freeze()
            if self._overridden is not None:
                names.forget_loss(self._node, (self.tenant, names.TABLE_NAME))
            for name in self._overridden or ():
                directory.erase(name)
            self._overridden = None
            for name in self._names_in_use():
                self.guard(name)
                if (key := (self.tenant, name)) in self._node.published or key in self._node.lost:
                    directory.erase(name)
            for name in {each.decode(errors="replace") for each in directory.guarded_names()}:
                if name not in self.guarded:
                    directory.unguard(name)
            self.sweep()

    def freeze(self) -> None:
        self.frozen = True
        if self.directory:
            self.directory.freeze()

    async def rebuild(self) -> None:
        """Replace the directory if it is frozen or far too large. A failure leaves it frozen."""
        async with self._lock():
            old, node = self.buffer, self._node
            if old and not self.directory:  # It has not been loaded.
                return
            is_open = self.directory and not (self.frozen or self.directory.is_frozen())
            if old and is_open and old.size <= 4 * max(self._needed_size, _BUSY_DIRECTORY):
                return
            self.freeze()
            self.sweep()
            guards = len(self.guarded if self.directory else set(self._names_in_use()))
            needed = self._needed_size + guards * _BYTES_PER_GUARD
            busy = min(slabs.host_limit(node, self.tenant) // 128, _BUSY_DIRECTORY)
            least = max(min(4 * old.size, busy) if old else 0, _FIRST_DIRECTORY)
            try:
                draft = await self._draft(max(needed * 3 // 2, least))
            except OutOfMemoryError:
                draft = await self._draft(max(needed * 9 // 8, _FIRST_DIRECTORY))
            try:
                self._fill(draft)
            except BaseException:
                names.unlink(node, draft)
                raise

    async def _draft(self, size: int) -> Buffer:
        # A directory is never swapped out, so it must leave most of the tenant's memory alone.
        if size > min(slabs.host_limit(self._node, self.tenant) // 3, _MAX_DIRECTORY):
            raise OutOfMemoryError("the table has as many names as it can hold")
        return await slabs.create_draft(self._node, self.tenant, Role.DIRECTORY, size, 0)

    def _fill(self, draft: Buffer) -> None:
        """Copy the frozen directory into a draft, and make the draft the directory."""
        directory = _map(draft)
        directory.seed_ids(secrets.randbits(62))
        guarded = self.guarded if self.directory else set(self._names_in_use())
        fits = not self.directory or directory.copy_from(self.directory)
        if self._engine.stopping or not (fits and all(map(directory.guard, guarded))):
            raise OutOfMemoryError("the table's directory cannot be replaced now")
        names.publish(self._node, draft)
        self._drop_directory()
        self.buffer, self.directory, self.guarded, self.frozen = draft, directory, guarded, False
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

    def _drop_directory(self) -> None:
        if self.buffer:
            names.unlink(self._node, self.buffer)
        self.buffer = self.directory = self._overridden = None

    def close_if_empty(self) -> bool:
        """Free the directory if it has had no value for a moment, and return whether it did."""
        is_idle = self._node.scheduler.now >= self._changed_at + slabs.IDLE_SECONDS
        # Without a slab, no client can publish anything.
        if self._locked or self.slabs or self._is_missing() or not is_idle:
            return False
        self.freeze()
        self._drop_directory()
        self._closed = True
        return True

    def sweep(self, *, urgent: bool = False) -> None:
        """Delete the values that have expired or whose lease has ended, and free what is unused."""
        if not (directory := self.directory):
            return
        census = self.slabs.sweep(directory, self._leases().keys() - {0}, urgent=urgent)
        self.values, self._needed_size = census.values, census.needed_size
        self._swept_at = self._node.scheduler.now
        if (appended := directory.appended()) != self._appended:
            self._appended, self._changed_at = appended, self._swept_at
        if census.damaged:
            self.report_loss(f"{census.damaged} of them are damaged, or their memory is gone")

    def sweep_if_due(self, *, urgent: bool = False) -> None:
        if self._node.scheduler.now >= self._swept_at + self.values * _SECONDS_PER_VALUE:
            self.sweep(urgent=urgent)

    async def slab_with_room(self, size: int, priority: int) -> Buffer:
        async with self._lock():
            self.sweep_if_due()
            return await self.slabs.with_room(size, priority)

    def report_loss(self, why: str) -> None:
        node = self._node
        if (self.tenant, names.TABLE_NAME) not in node.lost:
            log.warning("lost small values of tenant %s: %s", self.tenant, why)
            names.record_loss(node, Buffer(0, self.tenant, names.TABLE_NAME, 0, node.devices[HOST]))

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
        if not (buffer and _is_valid(buffer)):
            self.report_loss("one of them is damaged, or its memory is gone")
        elif key not in node.published and key not in node.reserved:
            buffer.creator = self._leases().get(entry.lease_mark) if entry.lease_mark else None
            if buffer.persistent or buffer.creator:
                buffers.check_limits(node, self.tenant.uid, len(buffer.layout))
                buffer.id = next(node.ids)
                names.forget_loss(node, key)
                names.install(node, buffer)
                self._engine.commit()
        self.directory.erase(name)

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
        )

    def give_back(self, name: str) -> Buffer | None:
        """Return a name that no call is using to the clients, if the core has no need of it.

        Returns the name's buffer if only the want of a free slot keeps it out of the table.
        """
        node, key = self._node, (self.tenant, name)
        self._note_if_overridden(name)
        if not self.directory or name not in self.guarded:
            return None
        buffer = node.published.get(key)
        if buffer and not self.frozen and could_hold(buffer) and _is_idle(buffer):
            slab = buffer.slab
            place = (slab, slabs.slot_at(slab, buffer.offset)) if slab else self.slabs.store(buffer)
            if not place:
                return buffer
            expires = math.inf if buffer.expires_at is None else buffer.expires_at + epoch()
            mark = mark_of(buffer.creator) if buffer.creator else 0
            record = place[0].id, place[1], buffer.size, expires, mark
            identity = buffer.alias or buffer.id, buffer.version
            if self.directory.publish(self.directory.find(name), buffer.layout, *record, *identity):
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
        if self._overridden is not None and (self.tenant, name) in self._node.published:
            self._overridden.add(name)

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


def _is_idle(buffer: Buffer) -> bool:
    has_memory = buffer.slab or (buffer.resident and buffer.memory.handle is not MISSING)
    return bool(has_memory) and not buffer.is_held


def _is_valid(buffer: Buffer) -> bool:
    try:
        check_layout(Layout.FromString(buffer.layout), buffer.size)
    except (DecodeError, InvalidArgumentError):
        return False
    return True


def _map(buffer: Buffer) -> native.Directory:
    with explained("map a directory"):
        return native.Directory(buffer.memory.handle.fd, buffer.size)
