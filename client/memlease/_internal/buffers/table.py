"""Mapping the tenant's table of small values, in which most calls need no daemon.

client/native/table.cpp does the work in shared memory, and this maps what it finds missing. Each
method returns None if the table cannot settle the matter. The caller then asks the daemon, which
also raises every error. An interruption at any point can only leave a slot unused, and the daemon's
next sweep frees it.
"""

import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy
from google.protobuf.message import DecodeError

from memlease._internal import native
from memlease._internal.buffers import dtypes, sending
from memlease._internal.heap.block import Block
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import Session
from memlease_common import signals
from memlease_common.errors import DaemonUnavailableError, DataLossError, Error, NotFoundError
from memlease_common.layout import ITEM_SIZES
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.buffer_pb2 import Layout

_ATTEMPTS = 8
_CALLS_AFTER_A_REFUSAL = 32  # The calls that go to the daemon before the table is tried again.
# A reader waits in the table for this long, and then in the daemon. While it waits there, the
# name's writers must go through the daemon too.
_WAIT_SECONDS = 0.005


class Described(NamedTuple):
    """A value in the table, as far as a handle needs to know it."""

    id: int
    version: int
    size: int
    persistent: bool


class _Holds(Hold):
    """The view of one of the table's buffers, with the hold on its mapping."""

    def __init__(self, session: Session, view: pb.View) -> None:
        super().__init__(session, view.hold_id)
        self.mapping = Hold(session, view.segment.hold_id)


class Table:
    """A session's access to its tenant's table. The session's cache keeps the table mapped."""

    def __init__(self, session: Session) -> None:
        sending.enable()
        self._session = session
        self._exists, self._calls_to_skip = False, 0
        self._directory_hold = 0
        self._slab_holds: list[int] = []
        self.uid = 0
        self.client = self._new_client()

    def note(self, exists: bool) -> None:
        if self._calls_to_skip:
            self._calls_to_skip -= 1
        else:
            self._exists = exists

    def find(self, name: str) -> Described | None:
        found = self.client.find(name) if self._open() else None
        return Described(*found) if found else None

    def get(
        self, name: str, is_private: Callable[[bytes], bool], timeout: float = 0, seen: int = 0
    ) -> tuple[native.Pin, Block] | None:
        """Return a value's pin and its bytes, unless its version is `seen`.

        `is_private` says whether a layout's arrays need a mapping of their own.
        """
        deadline = time.monotonic() + min(timeout, _WAIT_SECONDS)
        for _ in range(_ATTEMPTS):
            if not self._open():
                break
            match self.client.pin(name, seen):
                case native.Pin() as pin:
                    pin.is_private = is_private(pin.layout)
                    return (pin, self.client.block_of(pin)) if self._map(pin) else None
                case native.Miss.ABSENT, _, _ if (left := deadline - time.monotonic()) > 0:
                    self.client.wait(name, seen, left)
                case native.Miss.NO_SLAB, slab_id, slot_size if not self._calls_to_skip:
                    if not self._map_slab(slab_id, slot_size, fill=False):
                        break
                case miss, _, _ if miss is not native.Miss.NO_DIRECTORY:
                    break
        return None

    def put(
        self,
        name: str,
        layout: bytes,
        size: int,
        fill: Callable[[int], None],
        *,
        persistent: bool,
        ttl: float | None,
        replace: bool,
    ) -> Described | None:
        """Publish a value. `fill` copies its bytes to an address."""
        if size > native.MAX_SMALL_VALUE or len(layout) > native.MAX_SMALL_LAYOUT:
            return None
        if not (self._open() and self.client.accepts(name, size, persistent, replace)):
            return None
        pin = self.client.allocate(size, persistent) or self._allocate_in_new_slab(size, persistent)
        if not pin:
            return None
        fill(pin.address)
        expires = math.inf if ttl is None else time.time() + ttl
        for _ in range(2):  # The directory may be full, and is then replaced.
            if identity := self.client.publish(
                pin, name, layout, size, expires, persistent, replace
            ):
                return Described(*identity, size, persistent)
            if not self._open():
                break
        return None

    def delete(self, name: str) -> bool:
        return self.client.remove(name) or (self._open() and self.client.remove(name))

    def _map(self, pin: native.Pin) -> bool:
        """Make sure that a pin's mapping shows the shared bytes, and return whether it does."""
        # If a library has ignored the read-only flag, this process has its own copy of some pages.
        is_unchanged = None if pin.is_private else pin.is_unchanged()
        if is_unchanged:
            return True
        if (fd := self._session.channel.holds.descriptor(pin.holds.mapping.hold_id)) is None:
            return False
        try:
            with signals.suppress(OSError):
                pin.remap(fd, is_unchanged is False)
                return True
        finally:
            os.close(fd)
        return False

    def _allocate_in_new_slab(self, size: int, persistent: bool) -> native.Pin | None:
        if self._calls_to_skip:
            return None
        request = pb.OpenTableRequest(size_bytes=size, transient=not persistent)
        if not (slab_id := self._ask(request).slab_id):
            self._stand_back()
            return None
        if not self.client.prefer(slab_id, persistent):
            self._map_slab(slab_id, native.slot_size_for(size), fill=True)
            self.client.prefer(slab_id, persistent)
        return self.client.allocate(size, persistent)

    def _open(self) -> bool:
        """Map the current directory. While the daemon is away, no call may use the table."""
        if self.client.is_open():
            return True
        session = self._session
        if not (self._exists and session.channel.ready):
            return False
        session.cached.pop(self._directory_hold, None)
        if session.channel.ready is not self.client.connection:
            self.client = self._new_client()
            while self._slab_holds:
                session.cached.pop(self._slab_holds.pop(), None)
        client = self.client

        def map_directory(fd: int, size: int, holds: _Holds) -> object:
            directory = client.map_directory(fd, size)
            directory.holds, self._directory_hold = holds, holds.hold_id
            return directory

        if directory_id := self._ask(pb.OpenTableRequest()).directory_id:
            self._attach(directory_id, map_directory)
        else:
            self._exists = False
        return client.is_open()

    def _new_client(self) -> native.TableClient:
        channel = self._session.channel
        return native.TableClient(channel, channel.latest, Block, _maker_of)

    def _ask(self, request: pb.OpenTableRequest) -> pb.OpenTableResponse:
        terms: pb.OpenTableResponse = self._session.call("OpenTable", request)
        client = self.client
        client.has_own_slabs, client.pid = terms.has_own_slabs, terms.pid
        client.max_size, client.lease_mark = terms.max_size_bytes, terms.lease_mark
        client.max_transient_size = terms.max_transient_size_bytes
        self.uid = terms.uid
        return terms

    def _map_slab(self, slab_id: int, slot_size: int, *, fill: bool) -> bool:
        client = self.client

        def map_slab(fd: int, size: int, holds: _Holds) -> object:
            cached = self._session.cached
            self._slab_holds = [holds.hold_id, *filter(cached.__contains__, self._slab_holds)]
            return client.map_slab(slab_id, fd, size, slot_size, fill, holds)

        return self._attach(slab_id, map_slab)

    def _attach(self, buffer_id: int, map_it: Callable[[int, int, _Holds], object]) -> bool:
        session = self._session

        def accept(response: pb.OpenBufferResponse, fds: list[int]) -> None:
            holds = _Holds(session, response.view)
            session.cache(holds.hold_id, map_it(fds[0], response.buffer.size_bytes, holds))

        request = pb.OpenBufferRequest(id=buffer_id, writable=True, need_descriptor=True)
        try:
            session.call("OpenBuffer", request, accept)
        except DaemonUnavailableError:
            raise
        except NotFoundError:  # It has just been replaced or freed.
            return False
        except (Error, OSError, ValueError):  # There is no room for it, or it has too many clients.
            signals.raise_if_from_handler()
            self._stand_back()
            return False
        return True

    def _stand_back(self) -> None:
        self._exists, self._calls_to_skip = False, _CALLS_AFTER_A_REFUSAL


def note_table(session: Session, exists: bool) -> None:
    """Record what the daemon has just said about the tenant's table."""
    if exists and not session.table:
        session.table = Table(session)
    if session.table:
        session.table.note(exists)


@functools.lru_cache(256)
def parse_layout(layout: bytes) -> Layout:
    try:
        return Layout.FromString(layout)
    except DecodeError:
        raise DataLossError("this value's layout has been overwritten: put it again") from None


def _maker_of(serialised: bytes) -> Callable[[Block], Any] | None:
    """Return what makes a value from its block, if the value is bytes or one NumPy array."""
    if not serialised:
        return memoryview
    layout = parse_layout(serialised)
    if layout.keyed or len(layout.arrays) != 1:
        return None
    (array,) = layout.arrays
    if array.torch or array.strides_bytes or array.offset_bytes or array.dtype not in ITEM_SIZES:
        return None
    make: Callable[..., Any] = numpy.ndarray
    return functools.partial(make, tuple(array.shape), dtypes.to_numpy(array.dtype))
