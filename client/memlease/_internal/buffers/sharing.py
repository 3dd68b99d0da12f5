"""Putting values into buffers, and getting them out."""

from collections.abc import Callable
from typing import Any

from memlease._internal.buffers import arrays, values, views
from memlease._internal.buffers.buffer import Buffer
from memlease._internal.buffers.draft import Draft
from memlease._internal.buffers.views import Access, View, open_view
from memlease._internal.connector import Connector
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import Session
from memlease_common.deadline import within
from memlease_common.devices import HOST
from memlease_common.drivers.cuda import Gpu, device_id
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.units import MAX_SIZE, parse_seconds
from memlease_common.v1 import buffer_pb2
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import check_name

_INLINE = 32 << 10  # Up to this size, sending the bytes costs less than a second call.
_IPC = {"fd": buffer_pb2.IPC_FD, "legacy": buffer_pb2.IPC_LEGACY}


def create(connector: Connector, name: str, size: int, device: object, ipc: str) -> Buffer:
    session = connector.session()
    request = _request(name, size, connector.place(device)[1], ipc)
    info = session.call("CreateBuffer", request, lambda response, _: response.buffer)
    buffer = Buffer(connector, info, writable=True)
    buffer._draft = Draft(session, info.id)
    return buffer


def put(
    connector: Connector,
    name: str,
    value: object,
    *,
    device: object = None,
    persistent: bool = True,
    ttl: float | None = None,
    replace: bool = False,
    ipc: str = "fd",
    claim: int = 0,
    progress: Callable[[int], None] | None = None,
) -> Buffer:
    packed = values.Packed(value)
    if device is None and (home := packed.home):
        device = home.uuid
    gpu = None if device is None else connector.place(device)[1]
    if gpu and packed.has_foreign_order:  # Kernels would misread it.
        packed = values.Packed(value, native_order=True)
    request = _request(name, packed.size, gpu, ipc)
    request.layout.CopyFrom(packed.layout)
    request.transient, request.replace, request.claim_hold_id = not persistent, replace, claim
    request.uninitialized = True
    if ttl is not None:
        request.ttl_seconds = parse_seconds(ttl, "ttl")
    session = connector.session()

    def fill(response: pb.CreateBufferResponse, fds: list[int]) -> buffer_pb2.Buffer:
        view = _view_of_draft(session, response, fds)
        try:
            packed.copy_to(view.block().ptr, gpu, progress)
            done = pb.PublishBufferRequest(name=name, id=response.buffer.id)
            done.release.add(id=view.hold_id, direct=view.was_forked)
            published: buffer_pb2.Buffer = session.call("PublishBuffer", done).buffer
        except BaseException:
            view.release()  # Now, and not when a traceback lets go of this frame.
            raise
        view.detach()
        return published

    if gpu is None and packed.size <= _INLINE:
        request.data, request.publish = packed.as_bytes(), True
        info = session.call("CreateBuffer", request).buffer
    else:
        request.open = True
        info = session.call("CreateBuffer", request, fill)
    return Buffer(connector, info, writable=False)


def _view_of_draft(session: Session, response: pb.CreateBufferResponse, fds: list[int]) -> View:
    view = views.accept(session, response.buffer, response.view, fds, Access.FILL)
    if view is None:
        session.release_soon(response.view.hold_id)
        request = pb.OpenBufferRequest(id=response.buffer.id, writable=True, need_descriptor=True)
        reopened: View = open_view(session, request, lambda _: Access.FILL)[1]
        return reopened
    return view


def get(
    connector: Connector, name: str, timeout: float, writable: bool, like: str | None, owner: str
) -> Any:
    request = _open_request(name, timeout, like)
    request.writable, request.owner = writable, owner
    return _value(connector, request, like)


def get_or_create(
    connector: Connector,
    name: str,
    factory: Callable[[], object],
    timeout: float,
    like: str | None,
    **options: Any,
) -> Any:
    request = _open_request(name, timeout, like)
    request.claim = True
    while isinstance(found := _value(connector, request, like), Hold):
        try:
            put(connector, name, factory(), claim=found.hold_id, **options)
        finally:
            found.release()  # Now, and not when a traceback lets go of this frame.
    return found


def _open_request(name: str, timeout: float, like: str | None) -> pb.OpenBufferRequest:
    arrays.check_like(like)
    return pb.OpenBufferRequest(
        name=check_name(name),
        timeout_seconds=parse_seconds(timeout),
        need_descriptor=like == "torch",
    )


def _value(connector: Connector, request: pb.OpenBufferRequest, like: str | None) -> Any:
    """The value, or a claim on its name."""

    def choose(response: pb.OpenBufferResponse) -> Access:
        if request.writable:
            return Access.WRITE
        # PyTorch has no read-only tensors, and would crash on a write to a read-only mapping.
        on_host = response.buffer.device == HOST
        return (
            Access.PRIVATE if on_host and values.wants_torch(response.layout, like) else Access.READ
        )

    response, held = within(
        request.timeout_seconds, lambda: open_view(connector.session(), request, choose)
    )
    if response.claim_hold_id:
        return held
    return values.unpack(held.block(), response.layout, like, request.writable)


def _request(name: str, size: int, gpu: Gpu | None, ipc: str) -> pb.CreateBufferRequest:
    if ipc not in _IPC:
        raise InvalidArgumentError(f"ipc is 'fd' or 'legacy', not {quote(ipc)}")
    return pb.CreateBufferRequest(
        name=check_name(name),
        size_bytes=min(size, MAX_SIZE),
        device=device_id(gpu),
        ipc=_IPC[ipc],
    )


def get_on_host(connector: Connector, name: str) -> Any:
    """The value as NumPy arrays, copied if it is on a GPU. It needs no CuPy."""
    request = _open_request(name, 0, None)
    response, view = open_view(connector.session(), request, lambda _: Access.READ)
    block = values.download(view.block()) if view.gpu else view.block()
    return values.unpack(block, response.layout, "numpy", writable=False)
