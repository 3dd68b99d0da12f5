"""Putting values into buffers.

A small host value goes into the tenant's table if there is one, and otherwise inside a CreateBuffer
call. For any other value, `put` creates a draft, maps it, copies the value in, and publishes it.
"""

import functools
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from memlease._internal.buffers import staging, values, views
from memlease._internal.buffers.buffer import Buffer, Draft, in_table
from memlease._internal.buffers.packing import Own, Packed, Part
from memlease._internal.buffers.pickling import Pickler
from memlease._internal.buffers.table import note_table
from memlease._internal.buffers.views import Access, View, open_view
from memlease._internal.connector import Connector
from memlease._internal.lease.session import Session
from memlease_common.deadline import within
from memlease_common.drivers.cuda import Gpu, device_id
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.units import MAX_SIZE, parse_seconds
from memlease_common.v1 import buffer_pb2
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import check_name

_MAX_INLINE_BYTES = 32 << 10  # Up to this size, sending the bytes costs less than a second call.
_IPC = {"fd": buffer_pb2.IPC_FD, "legacy": buffer_pb2.IPC_LEGACY}


@dataclass(slots=True)
class Options:
    """How to put a value. The first six are the arguments of `Client.put`."""

    device: object = None
    persistent: bool = True
    ttl: float | None = None
    replace: bool = False
    ipc: str = "fd"
    timeout: float = 0
    tag: str | None = None
    pickler: type[Pickler] = Pickler
    progress: Callable[[int], None] | None = None
    staged: bool = False  # Whether `put_made` frees the value before it creates the buffer.

    def __post_init__(self) -> None:
        if self.ttl is not None:
            self.ttl = parse_seconds(self.ttl, "ttl")
        if self.timeout != 0:
            self.timeout = parse_seconds(self.timeout)


def create(connector: Connector, name: str, size: int, device: object, ipc: str) -> Buffer:
    session = connector.session()
    request = _create_request(name, size, connector.place(device)[1], ipc)
    info = session.call("CreateBuffer", request, lambda response, _: response.buffer)
    buffer = Buffer(connector, info, writable=True)
    buffer._draft = Draft(session, info.id)
    return buffer


def put(connector: Connector, name: str, value: object, options: Options) -> Buffer:
    check_name(name)
    return within(options.timeout, lambda: _put(connector, name, value, options))


def put_made(
    connector: Connector, name: str, factory: Callable[[], object], options: Options, claim: int
) -> Buffer:
    """Put a factory's value under a claimed name. The handle keeps the buffer from being freed."""
    value = factory()
    packed = _pack(connector, value, options)
    if not options.staged:
        return _put_through_daemon(connector, name, packed, options, claim)
    reference = weakref.ref(value)
    del value
    with staging.staged(connector.session(), packed.parts, lambda: reference() is not None):
        return _put_through_daemon(connector, name, packed, options, claim)


def put_at_once(
    connector: Connector, name: str, value: Any, persistent: bool, replace: bool
) -> Buffer | None:
    """Put bytes or a contiguous NumPy array into the table, if all that it needs is mapped."""
    if not (table := connector.current_session().table):
        return None
    if type(value) is bytes:
        layout, size = b"", len(value)
    elif type(value) is numpy.ndarray and not (dtype := value.dtype).metadata:
        layout, size = values.layout_of_array(dtype, value.shape), value.nbytes
        if not layout:
            return None
    else:
        return None
    identity: tuple[int, int] | None = table.client.put(
        name, layout, value, bool(persistent), bool(replace)
    )
    return in_table(connector, name, (*identity, size, persistent)) if identity else None


def _pack(connector: Connector, value: Any, options: Options) -> Packed:
    target = Own.DEVICE if options.device is None else connector.place(options.device)[1]
    packed = values.pack(value, target, options.pickler, options.tag)
    for gpu in [part.gpu for part in packed.parts if part.gpu]:
        connector.place(gpu.uuid)  # This raises if the daemon does not serve the GPU.
    return packed


def _put(connector: Connector, name: str, value: Any, options: Options) -> Buffer:
    packed = _pack(connector, value, options)
    table, (first, *others) = connector.current_session().table, packed.parts
    if table and options.ipc == "fd" and not (others or first.gpu):
        described = table.put(
            name,
            packed.layout.SerializeToString(),
            first.size,
            first.copy_to,
            persistent=bool(options.persistent),
            ttl=options.ttl,
            replace=bool(options.replace),
        )
        if described:
            return in_table(connector, name, described)
    return _put_through_daemon(connector, name, packed, options, claim=0)


def _put_through_daemon(
    connector: Connector, name: str, packed: Packed, options: Options, claim: int
) -> Buffer:
    first, *others = packed.parts
    request = _create_request(name, first.size, first.gpu, options.ipc)
    request.layout.CopyFrom(packed.layout)
    request.transient, request.replace = not options.persistent, options.replace
    request.claim_hold_id, request.timeout_seconds = claim, options.timeout
    request.uninitialized = True
    if options.ttl is not None:
        request.ttl_seconds = options.ttl
    session, deadline, references = connector.session(), time.monotonic() + options.timeout, []

    def fill_and_publish(response: pb.CreateBufferResponse, fds: list[int]) -> Any:
        draft, filled = response.buffer, [_view_of_draft(session, response, fds)]
        try:
            first.copy_to(filled[0].block().ptr, options.progress)
            for number, part in enumerate(others, 1):
                filled.append(_create_part(session, draft, number, part, deadline))
                part.copy_to(filled[-1].block().ptr, options.progress)
            if claim:
                references.append(views.take_reference(session, draft.id))
            publish = pb.PublishBufferRequest(name=name, id=draft.id)
            for view in filled:
                publish.release.add(id=view.hold_id, direct=view.was_forked)
            published = session.call("PublishBuffer", publish)
        except BaseException:
            for hold in filled + references:
                hold.release()  # The traceback would otherwise keep the holds alive.
            raise
        for view in filled:
            view.detach()
        return published

    if not (first.gpu or others or claim) and first.size <= _MAX_INLINE_BYTES:
        request.data, request.publish = first.as_bytes(), True
        response = session.call("CreateBuffer", request)
    else:
        request.open = True
        response = session.call("CreateBuffer", request, fill_and_publish)
    note_table(session, response.has_table)
    buffer = Buffer(connector, response.buffer, writable=False)
    buffer._reference = references.pop() if references else None
    return buffer


def _create_part(
    session: Session, whole: buffer_pb2.Buffer, number: int, part: Part, deadline: float
) -> View:
    request = _create_request(whole.name, part.size, part.gpu, "fd")
    request.part_of, request.part = whole.id, number
    request.uninitialized = request.open = True
    request.timeout_seconds = max(deadline - time.monotonic(), 0)
    view: View = session.call("CreateBuffer", request, functools.partial(_view_of_draft, session))
    return view


def _view_of_draft(session: Session, response: pb.CreateBufferResponse, fds: list[int]) -> View:
    view = views.view_from_grant(session, response.buffer, response.view, fds, Access.FILL)
    if view is None:
        session.release_soon(response.view.hold_id)
        request = pb.OpenBufferRequest(id=response.buffer.id, writable=True, need_descriptor=True)
        reopened: View = open_view(session, request, lambda _: Access.FILL)[1]
        return reopened
    return view


def _create_request(name: str, size: int, gpu: Gpu | None, ipc: str) -> pb.CreateBufferRequest:
    if ipc not in _IPC:
        raise InvalidArgumentError(f"ipc must be 'fd' or 'legacy', not {quote(ipc)}")
    return pb.CreateBufferRequest(
        name=check_name(name),
        size_bytes=min(size, MAX_SIZE),
        device=device_id(gpu),
        ipc=_IPC[ipc],
    )


def delete(connector: Connector, name: str) -> None:
    table = connector.current_session().table
    if not (table and table.delete(name)):
        session = connector.session()
        deleted = session.call("DeleteBuffer", pb.DeleteBufferRequest(name=check_name(name)))
        views.uncache_views(session, deleted.id)
        note_table(session, deleted.has_table)
