"""`Buffer`, the public handle on a buffer, and how that handle is pickled."""

import contextlib
import copyreg
import functools
import weakref
from collections.abc import Callable
from typing import Any, Self

from memlease._internal import default, streams
from memlease._internal.buffers import arrays, receivers, values, views
from memlease._internal.buffers.views import Access, open_view, uncache_views
from memlease._internal.connector import Connector
from memlease._internal.heap.block import Block
from memlease._internal.lease import inheritance
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.jobs import RetryLater
from memlease._internal.lease.session import Session
from memlease_common import users
from memlease_common.devices import HOST
from memlease_common.drivers import cuda
from memlease_common.errors import (
    DaemonUnavailableError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)
from memlease_common.v1 import buffer_pb2
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import BUFFER_STATES


class Buffer:
    """A handle on a named piece of shared memory. `put`, `create` and `open` return one.

    The daemon may swap the buffer out while a handle exists, but not while a view exists. Pickling
    a handle sends a reference to the buffer, and not its contents.
    """

    _last: Callable[[], object] = staticmethod(lambda: None)  # The view or block that `view` used.

    _in_table: tuple[int, int, int, bool]
    _closed = False
    _draft: "Draft | None" = None
    _reference: Hold | None = None

    def __init__(self, connector: Connector, info: buffer_pb2.Buffer, writable: bool) -> None:
        self._connector, self._info, self._writable = connector, info, writable
        self._name = info.name

    @functools.cached_property
    def _info(self) -> buffer_pb2.Buffer:
        """Describe a value in a table. Most handles are never used, so this is put off."""
        buffer_id, version, size, persistent = self._in_table
        info = buffer_pb2.Buffer(id=buffer_id, name=self._name, size_bytes=size, device=HOST)
        info.published, info.persistent, info.version = True, persistent, version
        return info

    @property
    def name(self) -> str:
        """The buffer's name, which is unique within its tenant."""
        return self._name

    @property
    def size(self) -> int:
        """The buffer's size in bytes."""
        return self._info.size_bytes

    @property
    def version(self) -> int:
        """A number that is greater than that of every earlier buffer of this name.

        It is 0 until the buffer is published.
        """
        return self._info.version

    @property
    def device(self) -> str:
        """The buffer's device: "cpu", "gpuN", or the GPU's UUID if this process cannot see it."""
        if self._info.device == HOST:
            return "cpu"
        names = [gpu.name for gpu in cuda.gpus() if gpu.uuid == self._info.device]
        return names[0] if names else self._info.device

    @property
    def state(self) -> str:
        """Where the contents are now: "resident" (on its device), "pinned_host" or "disk"."""
        return BUFFER_STATES[self._call("GetBuffer", pb.GetBufferRequest).buffer.state]

    def view(self, *, like: str | None = None) -> Any:
        """Return a flat uint8 array that uses the buffer's memory.

        The array is writable if the handle came from `create`, or from `open` with `writable`. The
        buffer is swapped in if necessary, and stays on its device while the array is alive.
        """
        arrays.check_like(like)
        self._check_open()
        private = like == "torch" and not self._writable and self._info.device == HOST
        access = Access.PRIVATE if private else Access.WRITE if self._writable else Access.READ
        session = self._connector.current_session()
        reusable = not private and not session.inherited
        view = session.views.get((self._info.id, self._writable)) if reusable else None
        if (
            view is not None
            and view is not self._last()
            and (view.is_reusable or view.may_differ())
        ):
            view = None  # Only the daemon knows whether a value is still in that slot.
        if view is None and session.table and not self._writable:
            last = self._last()
            if reusable and isinstance(last, Block):
                return values.flat(last, like)
            found = session.table.get(self.name, lambda _: private)
            if found and found[0].id == self._info.id:
                self._last = self._last if private else weakref.ref(found[1])
                return values.flat(found[1], like)
        if view is None:
            request = pb.OpenBufferRequest(
                name=self.name, id=self._info.id, writable=self._writable
            )
            view = open_view(self._connector.session(), request, lambda _: access, cache=True)[1]
        self._last = weakref.ref(view)
        return values.flat(view.block(), like)

    def publish(self) -> None:
        """Let other processes find the buffer by name.

        It first waits for the work that this process has queued on the buffer's GPU.
        """
        if self._info.device != HOST:
            streams.synchronize(cuda.find_gpu(self._info.device))
        self._info = self._call("PublishBuffer", pb.PublishBufferRequest).buffer
        self._draft = None

    def share(self, group: int | str | None = None, everyone: bool = False) -> None:
        """Let the members of a Unix group, or every user of the daemon, read the buffer.

        Those users pass `owner=` to `get` or `open`. Each call replaces the previous one, so a call
        with no arguments makes the buffer private again. Existing views stay valid.
        """
        gid = None if group is None else users.gid_of(group)
        readers = buffer_pb2.Readers(gid=gid, everyone=bool(everyone))
        self._call("ShareBuffer", pb.ShareBufferRequest, readers=readers)
        self._last = lambda: None  # A small value has now left its slot.

    def swap_out(self) -> None:
        """Move the buffer to the first tier that has room.

        It raises `InUseError` if any process has a live view of the buffer.
        """
        self._call("SwapOutBuffer", pb.SwapOutBufferRequest)

    def swap_in(self) -> None:
        """Move the buffer back to its device. It may be swapped out again while it has no view."""
        self._call("SwapInBuffer", pb.SwapInBufferRequest)

    def prefetch(self) -> None:
        """Start to swap the buffer in, without waiting. If that fails, its next use retries."""
        self._call("SwapInBuffer", pb.SwapInBufferRequest, background=True)

    def export_ipc_handle(self) -> bytes:
        """Return the 64 bytes for `cudaIpcOpenMemHandle`. The buffer needs `ipc="legacy"`."""
        handle: bytes = self._call("ExportIpcHandle", pb.ExportIpcHandleRequest).handle
        return handle

    def close(self) -> None:
        """Close this handle, and delete the buffer if it was never published or sent.

        Existing views stay valid.
        """
        if self._closed:
            return
        session = self._connector.current_session()
        try:
            if self._draft:
                self._draft.discard()
        finally:
            self._closed, self._draft, self._reference = True, None, None
            uncache_views(session, self._info.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memlease.Buffer {self.name!r} of {self.size} bytes on {self._info.device}>"

    def _check_open(self) -> None:
        if self._closed or self._connector.closed:
            raise InvalidArgumentError(f"{self!r} or its client is closed: open the buffer again")

    def _call(self, method: str, request_type: Any, **fields: Any) -> Any:
        self._check_open()
        request = request_type(name=self._info.name, id=self._info.id, **fields)
        return self._connector.session().call(method, request)


def in_table(
    connector: Connector, name: str, described: tuple[int, int, int, bool], writable: bool = False
) -> Buffer:
    """Return a handle on a value in a table, from its id, version, size and persistence."""
    buffer = Buffer.__new__(Buffer)
    buffer._connector, buffer._name = connector, name
    buffer._in_table, buffer._writable = described, writable
    return buffer


class Draft:
    """Deletes an unpublished buffer when its creator closes it, unless a forked child has it.

    The handle from `create` has a draft until the buffer is published, sent or closed.
    """

    def __init__(self, session: Session, buffer_id: int) -> None:
        self._session, self._id = session, buffer_id
        session.handles[id(self)] = self

    def discard(self) -> None:
        """Free the name at once. A child that has the handle may still publish the buffer."""
        session = self._session
        if not session.usable:  # This is a child, or the buffer has ended with the lease.
            return
        inherited = inheritance.is_kept(self)
        if inherited:
            job = functools.partial(_delete_draft, session, self._id, False)
            weakref.finalize(self, session.jobs.submit, job).atexit = False
        with contextlib.suppress(DaemonUnavailableError, RetryLater):
            if session.channel.has_daemon():
                _delete_draft(session, self._id, inherited)
                return
        session.jobs.submit(functools.partial(_delete_draft, session, self._id, inherited))


def _delete_draft(session: Session, buffer_id: int, only_name: bool) -> None:
    request = pb.DeleteBufferRequest(id=buffer_id, only_unpublished=True, only_name=only_name)
    with contextlib.suppress(NotFoundError):
        if session.usable and not session.channel.try_call("DeleteBuffer", request):
            raise RetryLater


def _send_buffer(buffer: Buffer) -> tuple[Any, ...]:
    buffer._check_open()
    info = buffer._info
    # Only a message to another process keeps the buffer alive. Any other pickle may be loaded many
    # times, or never.
    if not (info.persistent and info.published) and receivers.sending_connection():
        request = pb.LendBlockRequest(buffer_id=info.id, receivers=receivers.find())
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            buffer._connector.session().call("LendBlock", request)
    buffer._draft = None
    raw = info.SerializeToString()
    return _receive_buffer, (str(buffer._connector.address), raw, buffer._writable)


def _receive_buffer(address: str, raw: bytes, writable: bool) -> Buffer:
    connector, info = default.connector_at(address), buffer_pb2.Buffer.FromString(raw)
    buffer = Buffer(connector, info, writable)
    if not (info.persistent and info.published):
        # Without a reference, the buffer would be freed when its sender exits. If that has
        # happened, the first use raises: an error here would stop the thread that receives a pool's
        # results.
        try:
            buffer._reference = hold = views.take_reference(connector.session(), info.id)
        except NotFoundError:
            return buffer
        hold.session.handles[id(hold)] = hold
    return buffer


copyreg.pickle(Buffer, _send_buffer)
