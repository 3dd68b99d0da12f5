"""Getting values out of buffers, as arrays that use the buffers' memory."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from memlease._internal.buffers import arrays, values, writing
from memlease._internal.buffers.table import note_table, parse_layout
from memlease._internal.buffers.views import Access, View, can_reuse_mappings, open_view
from memlease._internal.connector import Connector
from memlease._internal.heap.block import Block
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import Session
from memlease_common.deadline import within
from memlease_common.devices import HOST
from memlease_common.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    quote,
)
from memlease_common.units import parse_seconds
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.buffer_pb2 import Layout
from memlease_common.wire import check_name

MODEL_TAG = "model:"  # A shared model's version follows it.


class Query(NamedTuple):
    """What to get, and how. The first six are the arguments of `Client.get`."""

    name: str
    timeout: float = 0
    writable: bool = False
    like: str | None = None
    owner: str = ""
    allow_pickle: bool = False
    seen_version: int = 0

    def checked(self) -> Self:
        check_name(self.name)
        arrays.check_like(self.like)
        return self._replace(timeout=parse_seconds(self.timeout)) if self.timeout != 0 else self


class Opened(NamedTuple):
    """A buffer whose parts are all mapped."""

    session: Session
    blocks: dict[int, Block]
    layout: Layout
    id: int
    version: int
    uid: int

    def value(self, query: Query, classes: values.Classes | None = None) -> Any:
        if values.is_pickled(self.layout) and not (query.allow_pickle or self._is_own()):
            raise PermissionDeniedError(
                f"buffer {quote(query.name)} holds a pickle from uid {self.uid}, and loading it "
                "would run that user's code: pass allow_pickle=True if you trust them"
            )
        return values.unpack(self.blocks, self.layout, query.like, query.writable, classes)

    def _is_own(self) -> bool:
        welcome = self.session.channel.welcome
        if welcome.HasField("uid"):
            return welcome.uid == self.uid
        # A single-user daemon tells nobody apart, so all of its buffers count as its own user's.
        return self.session.daemon_uid == os.geteuid()


def read(connector: Connector, query: Query) -> Any:
    query = query.checked()
    return open_named(connector, query).value(query)


def open_named(connector: Connector, query: Query) -> Opened:
    opened = within(query.timeout, lambda: _open(connector, query, claim=False))
    assert isinstance(opened, Opened)
    return opened


def open_or_create(
    connector: Connector,
    query: Query,
    factory: Callable[[], object],
    options: writing.Options,
    is_stale: Callable[[Layout], bool] = lambda layout: False,
) -> Opened:
    """Open a buffer, or else create it from `factory`. A stale buffer is deleted first."""
    while True:
        found = within(query.timeout, lambda: _open(connector, query, claim=True))
        if isinstance(found, Hold):
            break
        if not is_stale(found.layout):
            return found
        stale = pb.DeleteBufferRequest(name=query.name, id=found.id)
        del found  # Its memory may be needed for the new value.
        with contextlib.suppress(NotFoundError):
            connector.session().call("DeleteBuffer", stale)
    try:
        buffer = writing.put_made(connector, query.name, factory, options, found.hold_id)
    finally:
        found.release()  # A traceback would otherwise keep the claim alive.
    # It is opened by its id, because the name may have expired or been replaced already.
    with buffer:
        request = pb.OpenBufferRequest(name=query.name, id=buffer._info.id)
        opened = _open_through_daemon(connector.session(), request, query.like)
    assert isinstance(opened, Opened)
    return opened


def _open(connector: Connector, query: Query, *, claim: bool) -> Opened | Hold:
    session = connector.current_session()
    if session.table and not (query.writable or query.owner):
        is_private = functools.partial(_is_private, like=query.like)
        timeout = 0 if claim else query.timeout
        if found := session.table.get(query.name, is_private, timeout, query.seen_version):
            pin, block = found
            layout, uid = parse_layout(pin.layout), session.table.uid
            return Opened(session, {0: block}, layout, pin.id, pin.version, uid)
    request = pb.OpenBufferRequest(
        name=query.name,
        timeout_seconds=query.timeout,
        writable=query.writable,
        owner=query.owner,
        claim=claim,
        seen_version=query.seen_version,
    )
    return _open_through_daemon(connector.session(), request, query.like)


def _open_through_daemon(
    session: Session, request: pb.OpenBufferRequest, like: str | None
) -> Opened | Hold:
    def access_to(device: str, layout: Layout) -> Access:
        if request.writable:
            return Access.WRITE
        is_model = layout.tag.startswith(MODEL_TAG)  # It may be unmapped while it is idle.
        is_private = is_model or (device == HOST and values.needs_own_mapping(layout, like))
        return Access.PRIVATE if is_private else Access.READ

    request.need_descriptor = like == "torch" or not (request.writable or can_reuse_mappings())
    response, held = open_view(session, request, lambda r: access_to(r.buffer.device, r.layout))
    if response.claim_hold_id:
        claim: Hold = held
        return claim
    note_table(session, response.has_table)
    info, layout, blocks = response.buffer, response.layout, {0: held.block()}
    for number, part in info.parts.items():
        access = access_to(part.device, layout)
        of_part = pb.OpenBufferRequest(id=part.id, writable=request.writable)
        of_part.need_descriptor = access is Access.PRIVATE
        view: View = open_view(session, of_part, lambda _, access=access: access)[1]  # type: ignore[misc]
        blocks[number] = view.block()
    return Opened(session, blocks, layout, info.id, info.version, info.uid)


def _is_private(layout: bytes, like: str | None) -> bool:
    return values.needs_own_mapping(parse_layout(layout), like)


def get_on_host(connector: Connector, name: str) -> tuple[Any, str]:
    """Return a value as NumPy arrays, and its tag, without CuPy or pickle. It copies a GPU's."""
    opened = open_named(connector, Query(name, like="numpy").checked())
    if values.is_pickled(opened.layout):
        raise InvalidArgumentError(
            f"buffer {quote(name)} holds Python objects, and commands never unpickle: read it with "
            "memlease.get, or put plain containers of arrays, numbers and text"
        )
    blocks = {n: values.download(b) if b._owner.gpu else b for n, b in opened.blocks.items()}
    return values.unpack(blocks, opened.layout, "numpy", writable=False), opened.layout.tag
