"""Putting values into buffers, and getting them out.

`put` lays the value out, and sends a small host value inside its CreateBuffer call. For any other
value it creates a draft, maps it, copies the value in, and publishes it. `get` opens a view, and
rebuilds the value as arrays that use the view's memory.
"""

from collections.abc import Callable
from typing import Any

from memlease._internal.buffers import arrays, values, views
from memlease._internal.buffers.buffer import Buffer, Draft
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

_MAX_INLINE_BYTES = 32 << 10  # Up to this size, sending the bytes costs less than a second call.
_IPC = {"fd": buffer_pb2.IPC_FD, "legacy": buffer_pb2.IPC_LEGACY}


def create(connector: Connector, name: str, size: int, device: object, ipc: str) -> Buffer:
    session = connector.session()
    request = _create_request(name, size, connector.place(device)[1], ipc)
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
    if device is None and (source_gpu := packed.source_gpu):
        device = source_gpu.uuid
    gpu = None if device is None else connector.place(device)[1]
    if gpu and packed.has_swapped_bytes:  # A GPU's kernels read only the native byte order.
        packed = values.Packed(value, native_order=True)
    request = _create_request(name, packed.size, gpu, ipc)
    request.layout.CopyFrom(packed.layout)
    request.transient, request.replace, request.claim_hold_id = not persistent, replace, claim
    request.uninitialized = True
    if ttl is not None:
        request.ttl_seconds = parse_seconds(ttl, "ttl")
    session = connector.session()

    def fill_and_publish(response: pb.CreateBufferResponse, fds: list[int]) -> buffer_pb2.Buffer:
        view = _view_of_draft(session, response, fds)
        try:
            packed.copy_to(view.block().ptr, gpu, progress)
            publish = pb.PublishBufferRequest(name=name, id=response.buffer.id)
            publish.release.add(id=view.hold_id, direct=view.was_forked)
            published: buffer_pb2.Buffer = session.call("PublishBuffer", publish).buffer
        except BaseException:
            view.release()  # The traceback would otherwise keep the view alive.
            raise
        view.detach()
        return published

    if gpu is None and packed.size <= _MAX_INLINE_BYTES:
        request.data, request.publish = packed.as_bytes(), True
        info = session.call("CreateBuffer", request).buffer
    else:
        request.open = True
        info = session.call("CreateBuffer", request, fill_and_publish)
    return Buffer(connector, info, writable=False)


def _view_of_draft(session: Session, response: pb.CreateBufferResponse, fds: list[int]) -> View:
    view = views.view_from_grant(session, response.buffer, response.view, fds, Access.FILL)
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
    return _value_or_claim(connector, request, like)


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
    while isinstance(found := _value_or_claim(connector, request, like), Hold):
        try:
            put(connector, name, factory(), claim=found.hold_id, **options)
        finally:
            found.release()  # A traceback would otherwise keep the claim alive.
    return found


def _open_request(name: str, timeout: float, like: str | None) -> pb.OpenBufferRequest:
    arrays.check_like(like)
    return pb.OpenBufferRequest(
        name=check_name(name),
        timeout_seconds=parse_seconds(timeout),
        need_descriptor=like == "torch",
    )


def _value_or_claim(connector: Connector, request: pb.OpenBufferRequest, like: str | None) -> Any:
    """Return the buffer's value or, if the caller is to create it, a claim on the name."""

    def choose_access(response: pb.OpenBufferResponse) -> Access:
        if request.writable:
            return Access.WRITE
        # PyTorch has no read-only tensors, and would crash on a write to a read-only mapping.
        private = response.buffer.device == HOST and values.wants_torch(response.layout, like)
        return Access.PRIVATE if private else Access.READ

    response, held = within(
        request.timeout_seconds, lambda: open_view(connector.session(), request, choose_access)
    )
    if response.claim_hold_id:
        return held
    return values.unpack(held.block(), response.layout, like, request.writable)


def _create_request(name: str, size: int, gpu: Gpu | None, ipc: str) -> pb.CreateBufferRequest:
    if ipc not in _IPC:
        raise InvalidArgumentError(f"ipc must be 'fd' or 'legacy', not {quote(ipc)}")
    return pb.CreateBufferRequest(
        name=check_name(name),
        size_bytes=min(size, MAX_SIZE),
        device=device_id(gpu),
        ipc=_IPC[ipc],
    )


def get_on_host(connector: Connector, name: str) -> Any:
    """Return the value as NumPy arrays, without using CuPy. A value on a GPU is copied."""
    request = _open_request(name, 0, None)
    response, view = open_view(connector.session(), request, lambda _: Access.READ)
    block = values.download(view.block()) if view.gpu else view.block()
    return values.unpack(block, response.layout, "numpy", writable=False)
