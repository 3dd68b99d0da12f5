"""Putting, getting and deleting small values in the tenant's table, without calling the daemon.

Each method returns None if the table cannot settle the matter. The caller then asks the daemon,
which also raises every error. An interruption at any point can only leave a slot unused, and the
daemon's next sweep frees it. common/native/directory.hpp and slab.hpp describe the shared memory.
"""

import contextlib
import functools
import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from memlease._internal import native as client_native
from memlease._internal.buffers.views import Access
from memlease._internal.heap.block import Block
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import Session
from memlease_common import table as native
from memlease_common.drivers import pages
from memlease_common.errors import DaemonUnavailableError, Error, NotFoundError
from memlease_common.registry import Registry
from memlease_common.signals import raise_if_from_handler
from memlease_common.v1 import memory_pb2 as pb

T = TypeVar("T")

_ATTEMPTS = 16  # How often to retry when other processes keep changing a name.
_CALLS_AFTER_A_REFUSAL = 32  # The calls that go to the daemon before the table is tried again.
_RECENT_SLABS = 8  # Of each slot size, in which to look for room before asking the daemon.
# A reader waits in the table for this long, and then in the daemon. While it waits there, the
# name's writers must go through the daemon too.
_WAIT_SECONDS = 0.005


class _Attached(Hold):
    """A view of one of the table's buffers, with the hold on its mapping."""

    def __init__(self, session: Session, response: pb.OpenBufferResponse) -> None:
        super().__init__(session, response.view.hold_id)
        self.mapping = Hold(session, response.view.segment.hold_id)
        self.id, self.size = response.buffer.id, response.buffer.size_bytes
        self.connection = session.channel.latest


class _Directory(_Attached):
    def __init__(self, session: Session, response: pb.OpenBufferResponse, fd: int) -> None:
        self.names = native.Directory(fd, response.buffer.size_bytes)
        super().__init__(session, response)


class _CopyOnWrite:
    """A private mapping of a range of a slab. `base` is where the slab's start would be."""

    def __init__(self, session: Session, fd: int, start: int, end: int) -> None:
        start -= start % pages.PAGE
        size = max(end - start, 1)
        address = pages.map_copy_on_write(fd, size, start)
        self.base, steps = address - start, [functools.partial(pages.unmap, address, size)]

        def unmap() -> None:
            with contextlib.suppress(IndexError):
                steps.pop()()  # A finaliser may run twice.

        session.jobs.on_collect(unmap, self, unmap)


class _Slab(_Attached):
    def __init__(
        self, session: Session, response: pb.OpenBufferResponse, fd: int, slot_size: int, fill: bool
    ) -> None:
        size = response.buffer.size_bytes
        self.slot_size, self.slot_count = slot_size, native.slots_in(size, slot_size)
        self.slots = native.Slab(fd, size, slot_size, fill)
        if not self.slots.attach(fd):
            raise Error("this slab has as many clients as it can tell apart")
        self.readable = _CopyOnWrite(session, fd, 0, size)
        super().__init__(session, response)

    def pin(self, entry: native.Entry) -> native.Pin | None:
        fits = entry.slot < self.slot_count and entry.size <= self.slot_size
        return self.slots.pin(entry.slot, self) if fits else None

    def map_privately(self, start: int, end: int) -> _CopyOnWrite | None:
        if (fd := self.session.channel.holds.descriptor(self.mapping.hold_id)) is None:
            return None
        try:
            return _CopyOnWrite(self.session, fd, start, end)
        finally:
            os.close(fd)


class SlotView:
    """Keeps a small value in its slot for as long as an array uses it."""

    __slots__ = ("__weakref__", "access", "mapping", "pin", "session", "slab")
    gpu = None
    device = "cpu_shared"
    is_borrowed = is_reusable = False

    def __init__(self, slab: _Slab, pin: native.Pin, mapping: _CopyOnWrite, access: Access) -> None:
        self.slab, self.pin, self.mapping, self.access = slab, pin, mapping, access
        self.session = slab.session
        slab.session.views[id(self)] = self

    def live_block(self) -> bool:
        return True  # Only its block refers to it.


class Table:
    """A session's access to its tenant's table."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._exists, self._calls_to_skip = False, 0
        self.terms = pb.OpenTableResponse()
        self._max_size = self._lease_mark = 0
        self._connection = session.channel.latest
        # The session's cache keeps these alive, until the daemon reclaims them.
        self._directory: Callable[[], _Directory | None] = lambda: None
        self._slabs: Registry[_Slab] = Registry()
        self._with_room: dict[int, list[int]] = {}  # The ids of slabs, by slot size.

    def note(self, exists: bool) -> None:
        if self._calls_to_skip:
            self._calls_to_skip -= 1
        else:
            self._exists = exists

    def find(self, name: str) -> native.Entry | None:
        directory = self._open()
        entry = directory and directory.names.find(name)
        return entry if entry and entry.is_open and entry.is_live else None

    def get(
        self, name: str, is_private: Callable[[bytes], bool], timeout: float = 0, seen: int = 0
    ) -> tuple[native.Entry, Block] | None:
        """Return a value's entry and its bytes, unless its version is `seen`.

        `is_private` says whether a layout's arrays need a mapping of their own.
        """
        deadline = time.monotonic() + min(timeout, _WAIT_SECONDS) if timeout else 0
        for _ in range(_ATTEMPTS):
            directory = self._open()
            if not directory or not (entry := directory.names.find(name)).is_open:
                return None
            if not entry.is_live or entry.version == seen:
                if not timeout or (left := deadline - time.monotonic()) <= 0:
                    return None
                directory.names.wait(entry, left)
                continue
            slab = self._slab(entry.slab, native.slot_size_for(entry.size), fill=False)
            if not slab or not (pin := slab.pin(entry)):
                return None
            if directory.names.is_current(entry) and slab.connection is directory.connection:
                block = _block_of(slab, pin, entry.size, is_private(entry.layout))
                return None if block is None else (entry, block)
        return None

    def put(
        self,
        name: str,
        layout: bytes,
        size: int,
        data: Any,
        persistent: bool,
        ttl: float | None,
        replace: bool,
    ) -> native.Entry | None:
        """Publish a value. `data` is its bytes, or a function that copies them to an address."""
        directory = self._open()
        if not directory or size > self._max_size or len(layout) > native.MAX_LAYOUT:
            return None
        entry, mark = directory.names.find(name), 0 if persistent else self._lease_mark
        if not (entry.is_open and (replace or not entry.is_live) and (persistent or mark)):
            return None
        if not (allocated := self._allocate(size)):
            return None
        slab, pin = allocated
        data(pin.address) if callable(data) else pin.write(data)
        pin.set_live(True)
        expires = math.inf if ttl is None else time.time() + ttl
        for _ in range(_ATTEMPTS):
            # After a restart, the slab may be a copy that the daemon no longer reads.
            if slab.connection is not directory.connection:
                break
            names, old = directory.names, self._pin_if_mapped(entry)
            if names.publish(entry, layout, slab.id, pin.slot, size, expires, mark, 0, 0):
                if old:
                    old.set_live(False)
                return entry
            if names.is_current(entry):  # It is full, and the daemon replaces a frozen one.
                names.freeze()
            if not (directory := self._open()):
                break
            entry = directory.names.find(name)
            if not (entry.is_open and (replace or not entry.is_live)):
                break
        pin.set_live(False)
        return None

    def delete(self, name: str) -> native.Entry | None:
        for _ in range(_ATTEMPTS):
            directory = self._open()
            if not directory or not (
                (entry := directory.names.find(name)).is_open and entry.is_live
            ):
                return None
            old = self._pin_if_mapped(entry)
            if directory.names.remove(entry):
                if old:
                    old.set_live(False)
                return entry
        return None

    def _pin_if_mapped(self, entry: native.Entry) -> native.Pin | None:
        """Pin the slot of a value that is about to go, so that it can be freed without a sweep."""
        slab = self._slabs.get(entry.slab) if entry.is_live else None
        return slab.pin(entry) if slab else None

    def _allocate(self, size: int) -> tuple[_Slab, native.Pin] | None:
        slot_size = native.slot_size_for(size)
        recent = self._with_room.get(slot_size, [])
        for slab_id in recent:
            if (slab := self._slabs.get(slab_id)) and (pin := slab.slots.allocate(slab)):
                if slab_id != recent[0]:
                    self._prefer(slab)
                return slab, pin
        offered = self._ask(pb.OpenTableRequest(size_bytes=size)).slab_id
        if not (slab := self._slab(offered, slot_size, fill=True) if offered else None):
            self._stand_back()
            return None
        self._prefer(slab)
        return (slab, pin) if (pin := slab.slots.allocate(slab)) else None

    def _prefer(self, slab: _Slab) -> None:
        others = [each for each in self._with_room.get(slab.slot_size, []) if each != slab.id]
        self._with_room[slab.slot_size] = [slab.id, *others][:_RECENT_SLABS]

    def _open(self) -> _Directory | None:
        """Return the current directory. While the daemon is away, no call may use the table."""
        connection = self._session.channel.ready
        if not (self._exists and connection):
            return None
        directory = self._directory()
        if directory and directory.connection is connection and not directory.names.is_frozen():
            return directory
        if connection is not self._connection:
            old, self._slabs, self._connection = self._slabs, Registry(), connection
            for slab in old.alive():
                self._session.cached.pop(slab.hold_id, None)
        if directory:
            self._session.cached.pop(directory.hold_id, None)
        wanted = self._ask(pb.OpenTableRequest()).directory_id
        if directory := self._attach(wanted, _Directory) if wanted else None:
            self._directory = weakref.ref(directory)
        else:
            self._exists = False
        return directory

    def _ask(self, request: pb.OpenTableRequest) -> pb.OpenTableResponse:
        terms: pb.OpenTableResponse = self._session.call("OpenTable", request)
        self.terms, self._max_size, self._lease_mark = terms, terms.max_size_bytes, terms.lease_mark
        return terms

    def _slab(self, slab_id: int, slot_size: int, *, fill: bool) -> _Slab | None:
        if (slab := self._slabs.get(slab_id)) is None:
            slab = self._attach(slab_id, functools.partial(_Slab, slot_size=slot_size, fill=fill))
            if slab:
                self._slabs[slab_id] = slab
        return slab

    def _attach(self, buffer_id: int, make: Callable[..., T]) -> T | None:
        session = self._session

        def accept(response: pb.OpenBufferResponse, fds: list[int]) -> T:
            attached = make(session, response, fds[0])
            session.cache(response.view.hold_id, attached)
            return attached

        request = pb.OpenBufferRequest(id=buffer_id, writable=True, need_descriptor=True)
        try:
            attached: T = session.call("OpenBuffer", request, accept)
        except DaemonUnavailableError:
            raise
        except NotFoundError:  # It has just been replaced or freed.
            return None
        except (Error, OSError, ValueError):
            raise_if_from_handler()
            self._stand_back()
            return None
        return attached

    def _stand_back(self) -> None:
        self._exists, self._calls_to_skip = False, _CALLS_AFTER_A_REFUSAL


def _block_of(slab: _Slab, pin: native.Pin, size: int, is_private: bool) -> Block | None:
    offset = pin.offset
    mapping: _CopyOnWrite | None = slab.readable
    written = is_private or client_native.has_private_pages(slab.readable.base + offset, size)
    if written is not False:
        # If a library has ignored the read-only flag, this process has its own copy of those pages.
        whole = written and not is_private
        mapping = slab.map_privately(*((0, slab.size) if whole else (offset, offset + size)))
        if whole and mapping:
            slab.readable = mapping
    if mapping is None:
        return None
    view = SlotView(slab, pin, mapping, Access.PRIVATE if is_private else Access.READ)
    return Block._over(view, mapping.base + offset, size, True, not is_private)


def note_table(session: Session, exists: bool) -> None:
    """Record what the daemon has just said about the tenant's table."""
    if exists and not session.table:
        session.table = Table(session)
    if session.table:
        session.table.note(exists)
