"""Mapping a buffer, and keeping it on its device for as long as an array uses it."""

import enum
import functools
import weakref
from collections.abc import Callable
from typing import Any

from memlease._internal import native
from memlease._internal.heap.block import Block
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import Session
from memlease_common.devices import HOST
from memlease_common.drivers import cuda, pages
from memlease_common.drivers.cuda import Gpu
from memlease_common.v1 import buffer_pb2, lease_pb2
from memlease_common.v1 import memory_pb2 as pb

_MAX_CHECKED = 1 << 30  # Beyond this size, a new mapping costs less than checking an old one.


class Access(enum.Enum):
    # On the host this is copy-on-write too, so that a library that ignores NumPy's read-only flag
    # neither crashes nor changes the buffer. The mapping is reused only while it is unchanged.
    READ = enum.auto()
    WRITE = enum.auto()
    FILL = enum.auto()  # Like WRITE, but every page is about to be written, so all are populated.
    PRIVATE = enum.auto()  # One value's own mapping: copy-on-write, or read-only on a GPU.

    def __init__(self, _: int) -> None:
        self.writes = self.name in ("WRITE", "FILL")


class Addresses:
    """A reserved range in which one segment after another can be mapped."""

    def __init__(self, gpu: Gpu | None, size: int) -> None:
        # A buffer's next segment may be rounded up further than its first.
        self.gpu, self.size = gpu, 2 * size
        self.start = gpu.reserve(self.size) if gpu else pages.reserve(self.size)
        release = gpu.unreserve if gpu else _unreserve_on_host
        weakref.finalize(self, release, self.start, self.size).atexit = False

    def map(self, fd: int, size: int, writable: bool) -> Callable[[], Any]:
        """Map a segment, and return the function that unmaps it."""
        if not self.gpu:
            pages.map_copy_on_write(fd, size := min(size, self.size), self.start)
            native.forget_faults(self.start)
            return lambda: pages.reserve(size, self.start)
        (gpu := self.gpu).map_fd(self.start, size, fd, writable=writable)
        return lambda: gpu.unmap(self.start, size)

    def explain_faults(self, message: str) -> None:
        """Make a fault on the host print `message`, until a segment is mapped again."""
        if not self.gpu:
            native.explain_faults(self.start, self.size, message.encode())


def _unreserve_on_host(start: int, size: int) -> None:
    native.forget_faults(start)
    pages.unmap(start, size)


class Mapping(Hold):
    """A mapping of a whole segment. It is cached, because the daemon may reuse the segment."""

    def __init__(
        self,
        session: Session,
        segment: lease_pb2.Segment,
        fds: list[int],
        gpu: Gpu | None,
        access: Access,
        addresses: Addresses | None = None,
    ) -> None:
        size = segment.size_bytes
        if access is Access.PRIVATE and not (addresses or segment.ipc_handle):
            addresses = Addresses(gpu, size)
        if addresses:
            address, undo = addresses.start, addresses.map(fds[0], size, access.writes)
        elif gpu is None:
            if access.writes:
                fill = access is Access.FILL
                address = pages.map_shared(fds[0], size, writable=True, populate=fill)
            else:
                address = pages.map_copy_on_write(fds[0], size)
            undo = functools.partial(pages.unmap, address, size)
        elif segment.ipc_handle:
            address = gpu.open_legacy(segment.ipc_handle)
            undo = functools.partial(gpu.close_legacy, address)
        else:
            address = _map_on_gpu(gpu, fds[0], size, access.writes)
            undo = functools.partial(_unmap_on_gpu, gpu, address, size)
        super().__init__(session, segment.hold_id, gpu, undo)
        self.address, self.addresses = address, addresses


def _map_on_gpu(gpu: Gpu, fd: int, size: int, writable: bool) -> int:
    address = gpu.reserve(size)
    try:
        gpu.map_fd(address, size, fd, writable=writable)
    except BaseException:
        gpu.unreserve(address, size)
        raise
    return address


def _unmap_on_gpu(gpu: Gpu, address: int, size: int) -> None:
    gpu.unmap(address, size)
    gpu.unreserve(address, size)


class View(Hold):
    """A hold that stops the daemon from moving or freeing a buffer."""

    def __init__(
        self,
        session: Session,
        buffer: buffer_pb2.Buffer,
        granted: pb.View,
        mapping: Mapping,
        access: Access,
    ) -> None:
        super().__init__(session, granted.hold_id, mapping.gpu)
        self.mapping, self.access, self.buffer_id = mapping, access, buffer.id
        self.companion: object = None  # Something that must live for as long as the view does.
        self.is_borrowed = not buffer.name and access.writes  # It is a block of another's heap.
        # Whether the daemon could let another value have this memory while it is still mapped.
        self.is_reusable = not buffer.name or bool(granted.offset_bytes)
        self.device = mapping.gpu.name if mapping.gpu else "cpu_shared"
        self._address, self._size = mapping.address + granted.offset_bytes, buffer.size_bytes
        self._block: weakref.ref[Block] | None = None

    def is_at(self, mapping: Mapping, offset: int) -> bool:
        return mapping is self.mapping and self._address == mapping.address + offset

    def unmap(self) -> None:
        """Release a private view now, but keep its addresses. No GPU may still be using them."""
        self.session.on_reclaim.pop(self.mapping.hold_id, None)
        self.mapping.release()
        self.release()

    def remap(self, session: Session, buffer_id: int, access: Access, timeout: float = 0) -> None:
        """Map a buffer at this private view's addresses, in place of whatever is there."""

        def on_response(response: pb.OpenBufferResponse, fds: list[int]) -> None:
            self.unmap()
            granted, addresses = response.view, self.mapping.addresses
            self.mapping = Mapping(session, granted.segment, fds, self.gpu, access, addresses)
            self.session.views.pop(self.hold_id, None)
            Hold.__init__(self, session, granted.hold_id, self.gpu)
            self.access, self.buffer_id, session.views[self.hold_id] = access, buffer_id, self

        request = pb.OpenBufferRequest(
            id=buffer_id, writable=access.writes, need_descriptor=True, timeout_seconds=timeout
        )
        session.call("OpenBuffer", request, on_response)

    def may_differ(self) -> bool:
        """Return whether this process is known to have its own copy of some of the pages."""
        is_private = self.access is Access.READ and not self.gpu
        return is_private and _has_private_pages(self._address, self._size) is True

    def live_block(self) -> Block | None:
        return self._block() if self._block else None

    def block(self) -> Block:
        """Return the block that arrays refer to, which keeps this view alive."""
        block = self.live_block()
        if block is None or block._freed:
            readonly = self.access is Access.READ
            block = Block._over(self, self._address, self._size, not self.gpu, readonly)
            self._block = weakref.ref(block)
        return block


def _has_private_pages(address: int, size: int) -> bool | None:
    return native.has_private_pages(address, size) if size <= _MAX_CHECKED else None


@functools.cache
def can_reuse_mappings() -> bool:
    """Return whether the kernel tells if a read-only mapping is unchanged. gVisor does not."""
    return native.has_private_pages(id(None), 1) is not None


def view_from_grant(
    session: Session,
    buffer: buffer_pb2.Buffer,
    granted: pb.View,
    fds: list[int],
    access: Access,
    cache: bool = False,
) -> View | None:
    """Map a granted view. Return None if that needs a descriptor that the daemon did not send.

    With `cache`, the view outlives its arrays until the daemon reclaims it.
    """
    segment, shared = granted.segment, access is not Access.PRIVATE
    mapping = session.mappings.get((segment.id, access.writes)) if shared else None
    if mapping and access is Access.READ and not mapping.gpu:
        start = mapping.address + granted.offset_bytes
        if _has_private_pages(start, buffer.size_bytes) is not False:
            session.mappings.pop((segment.id, False), None)
            session.cached.pop(mapping.hold_id, None)
            mapping = None
    if mapping is None:
        if not segment.hold_id:
            return None
        gpu = None if buffer.device == HOST else cuda.find_gpu(buffer.device)
        mapping = Mapping(session, segment, fds, gpu, access)
        if shared:
            session.mappings[segment.id, access.writes] = mapping
            session.cache(mapping.hold_id, mapping)
    elif segment.hold_id:
        session.release_soon(segment.hold_id)

    # A view for filling is released on publication, so no other call may come to rely on it.
    reusable = access in (Access.READ, Access.WRITE)
    key = (buffer.id, access.writes) if reusable else granted.hold_id
    view: View | None = session.views.get(key)
    if view and not view.is_at(mapping, granted.offset_bytes):
        session.views[view.hold_id], view = view, None  # A fork must still find it.
    if view is None:
        view = session.views[key] = View(session, buffer, granted, mapping, access)
    else:
        session.release_soon(granted.hold_id)
    # Releasing a GPU view has to wait for the GPU, so it is put off until the daemon asks.
    if reusable and (cache or view.gpu):
        session.cache(view.hold_id, view)
    return view


def open_view(
    session: Session,
    request: pb.OpenBufferRequest,
    choose_access: Callable[[pb.OpenBufferResponse], Access],
    *,
    cache: bool = False,
) -> tuple[pb.OpenBufferResponse, Any]:
    """Call OpenBuffer, and return the response with a view or, for a claim, a plain hold."""

    def on_response(response: pb.OpenBufferResponse, fds: list[int]) -> tuple[Any, Hold | None]:
        if response.claim_hold_id:
            return response, Hold(session, response.claim_hold_id)
        view = view_from_grant(
            session, response.buffer, response.view, fds, choose_access(response), cache
        )
        return response, view

    response, held = session.call("OpenBuffer", request, on_response)
    if held is not None:
        return response, held
    request.need_descriptor = True
    try:
        return open_view(session, request, choose_access, cache=cache)
    finally:
        session.release_soon(response.view.hold_id)


def take_reference(session: Session, buffer_id: int) -> Hold:
    """Return a hold that keeps a buffer from being freed, but lets it be swapped out."""
    request = pb.GetBufferRequest(id=buffer_id, keep=True)
    hold: Hold = session.call("GetBuffer", request, lambda got, _: Hold(session, got.hold_id))
    return hold


def uncache_views(session: Session, buffer_id: int) -> None:
    """Drop a buffer's cached views, so that each is released once no array uses it."""
    for writable in False, True:
        view: View | None = session.views.get((buffer_id, writable))
        if view:
            session.cached.pop(view.hold_id, None)
