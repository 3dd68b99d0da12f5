"""A handle on a buffer, and the calls that lead to views of it."""

import contextlib
import copyreg
import functools
from typing import Any, Self

from memlease._internal import default, streams
from memlease._internal.buffers import arrays, receivers, values, views
from memlease._internal.buffers.draft import Draft
from memlease._internal.buffers.views import Access, forget_views, open_view
from memlease._internal.connector import Connector
from memlease._internal.lease.hold import Hold
from memlease_common import users
from memlease_common.devices import HOST
from memlease_common.drivers import cuda
from memlease_common.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from memlease_common.v1 import buffer_pb2
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import BUFFER_STATES


class Buffer:
    """Memory that the daemon knows as one object. Get one from `put`, `create` or `open`.

    The handle holds nothing in place: views do. It pickles by reference.
    """

    def __init__(self, connector: Connector, info: buffer_pb2.Buffer, writable: bool) -> None:
        self._connector, self._info, self._writable = connector, info, writable
        self._closed = False
        self._draft: Draft | None = None
        self._reference: Hold | None = None

    @property
    def name(self) -> str:
        """Unique within its tenant."""
        return self._info.name

    @property
    def size(self) -> int:
        """In bytes."""
        return self._info.size_bytes

    @property
    def device(self) -> str:
        """Either "cpu" or its GPU: by this process's ordinal if it sees that, or else by UUID."""
        if self._info.device == HOST:
            return "cpu"
        names = [gpu.name for gpu in cuda.gpus() if gpu.uuid == self._info.device]
        return names[0] if names else self._info.device

    @property
    def state(self) -> str:
        """Where its bytes are now: "resident", "pinned_host" or "disk"."""
        return BUFFER_STATES[self._call("GetBuffer", pb.GetBufferRequest).buffer.state]

    def view(self, *, like: str | None = None) -> Any:
        """A flat uint8 array over it, which is writable if the buffer was created or opened so.

        The buffer is swapped in if need be, and stays in place while the array lives.
        """
        arrays.check_like(like)
        self._check_open()
        private = like == "torch" and not self._writable and self._info.device == HOST
        access = Access.PRIVATE if private else Access.WRITE if self._writable else Access.READ
        session = self._connector.current_session()
        view = (
            None
            if private or session.inherited
            else session.views.get((self._info.id, self._writable))
        )
        if view is None:
            request = pb.OpenBufferRequest(
                name=self.name, id=self._info.id, writable=self._writable
            )
            view = open_view(self._connector.session(), request, lambda _: access, keep=True)[1]
        return values.flat(view.block(), like)

    def publish(self) -> None:
        """Lets others find it by name. Work that this process has queued on its GPU ends first."""
        if self._info.device != HOST:
            streams.synchronize(cuda.find_gpu(self._info.device))
        self._info = self._call("PublishBuffer", pb.PublishBufferRequest).buffer
        self._draft = None

    def share(self, group: int | str | None = None, everyone: bool = False) -> None:
        """Lets a group's members, or all of a shared daemon's users, read it. They give `owner=`.

        It replaces the last call, so with no argument it is private again. Views stay valid.
        """
        gid = None if group is None else users.gid_of(group)
        readers = buffer_pb2.Readers(gid=gid, everyone=bool(everyone))
        self._call("ShareBuffer", functools.partial(pb.ShareBufferRequest, readers=readers))

    def swap_out(self) -> None:
        """Moves it to the first tier with room. Raises `InUseError` if a view lives anywhere."""
        self._call("SwapOutBuffer", pb.SwapOutBufferRequest)

    def swap_in(self) -> None:
        """Brings it back to its device, where it may be moved out again while it has no view."""
        self._call("SwapInBuffer", pb.SwapInBufferRequest)

    def prefetch(self) -> None:
        """Starts to swap it in, and returns. If that fails, its next use tries again."""
        self._call("SwapInBuffer", functools.partial(pb.SwapInBufferRequest, background=True))

    def export_ipc_handle(self) -> bytes:
        """The 64 bytes for `cudaIpcOpenMemHandle`. It needs `ipc="legacy"`."""
        handle: bytes = self._call("ExportIpcHandle", pb.ExportIpcHandleRequest).handle
        return handle

    def close(self) -> None:
        """Ends this handle. Views stay valid. If it was never published or sent, it is deleted."""
        if self._closed:
            return
        session = self._connector.current_session()
        try:
            if self._draft:
                self._draft.discard()
        finally:
            self._closed, self._draft, self._reference = True, None, None
            forget_views(session, self._info.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<memlease.Buffer {self.name!r} of {self.size} bytes on {self._info.device}>"

    def _check_open(self) -> None:
        if self._closed or self._connector.closed:
            raise InvalidArgumentError(f"{self!r}, or its client, is closed: open it again")

    def _call(self, method: str, request: Any) -> Any:
        self._check_open()
        return self._connector.session().call(method, request(name=self.name, id=self._info.id))


def _send_buffer(buffer: Buffer) -> tuple[Any, ...]:
    buffer._check_open()
    info = buffer._info
    # Any other pickle may be loaded many times, or never, so it keeps nothing.
    if not (info.persistent and info.published) and receivers.connection():
        request = pb.LendBlockRequest(buffer_id=info.id, receivers=receivers.of_message())
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            buffer._connector.session().call("LendBlock", request)
    buffer._draft = None
    raw = info.SerializeToString()
    return _receive_buffer, (str(buffer._connector.address), raw, buffer._writable)


def _receive_buffer(address: str, raw: bytes, writable: bool) -> Buffer:
    connector, info = default.connector_at(address), buffer_pb2.Buffer.FromString(raw)
    buffer = Buffer(connector, info, writable)
    if not (info.persistent and info.published):
        # It would end with its sender. If it has, using it says so: an error here would stop
        # the thread that receives all of a pool's results.
        try:
            buffer._reference = hold = views.take_reference(connector.session(), info.id)
        except NotFoundError:
            return buffer
        hold.session.handles[id(hold)] = hold
    return buffer


copyreg.pickle(Buffer, _send_buffer)
