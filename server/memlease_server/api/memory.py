"""The handlers of MemoryService for heaps and buffers."""

import contextlib
import math
from collections.abc import AsyncIterator, Container
from typing import Any, TypeVar

from memlease_common.devices import HOST
from memlease_common.errors import InUseError, InvalidArgumentError
from memlease_common.layout import check_layout
from memlease_common.units import parse_seconds, parse_size
from memlease_common.v1 import buffer_pb2
from memlease_common.v1 import memory_pb2 as pb
from memlease_server.api.access import AccessRules
from memlease_server.api.listing import describe
from memlease_server.core import buffers, holds, leases, names, segments, transit
from memlease_server.core.model import (
    PRIVATE,
    Backing,
    Buffer,
    BufferState,
    Caller,
    ClaimHold,
    HeapHold,
    Name,
    Readers,
    Role,
    Tenant,
    ViewHold,
)
from memlease_server.core.node import Node
from memlease_server.engine import epoch
from memlease_server.restart import receivers
from memlease_server.tables import slabs
from memlease_server.tables.registry import Tables

R = TypeVar("R", bound=Any)

_WITH_PARTS = (Role.VALUE, Role.PART)
_MAPPABLE = (*_WITH_PARTS, Role.DIRECTORY, Role.SLAB)
_BACKINGS = {
    buffer_pb2.IPC_UNSPECIFIED: Backing.SHARED,
    buffer_pb2.IPC_FD: Backing.SHARED,
    buffer_pb2.IPC_LEGACY: Backing.LEGACY,
}


class MemoryHandlers:
    """Converts requests to calls of the core. `lease_stream` handles OpenLease."""

    def __init__(self, node: Node, access: AccessRules, tables: Tables) -> None:
        self._node, self._access, self._tables = node, access, tables

    async def CloseLease(self, caller: Caller, _: pb.CloseLeaseRequest) -> pb.CloseLeaseResponse:
        leases.close(self._node, caller.lease or caller.require_lease())
        return pb.CloseLeaseResponse()

    async def Allocate(self, caller: Caller, request: pb.AllocateRequest) -> pb.AllocateResponse:
        granted = await leases.allocate(
            self._node,
            caller,
            self._node.device(request.device),
            request.size_bytes,
            preferred=request.preferred_size_bytes,
            shown_size=request.block_size_bytes,
            budget=request.budget,
            only_if_free=request.only_if_free,
            will_retry=request.will_retry,
            timeout=parse_seconds(request.timeout_seconds),
            exactly=request.segment_sizes,
            turn_id=request.turn_hold_id,
            copy_id=request.copy_hold_id,
        )
        response = pb.AllocateResponse()
        for hold in granted:
            response.segments.add(id=hold.segment.id, size_bytes=hold.segment.size, hold_id=hold.id)
        return response

    async def Release(self, caller: Caller, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        lease = caller.lease or caller.require_lease()  # A closed lease may still release.
        direct = [lease.holds[e.id] for e in request.holds if e.direct and e.id in lease.holds]
        holds.release(self._node, lease, request.holds, request.if_held)
        holds.note_use(self._node, lease, request.used_hold_ids)
        leases.cancel(self._node, lease, request.abandoned_request_id, {*request.spared_hold_ids})
        await segments.wait_until_destroyed(
            self._node, [h.segment for h in direct if isinstance(h, HeapHold)]
        )
        return pb.ReleaseResponse()

    async def ExportSegments(
        self, caller: Caller, request: pb.ExportSegmentsRequest
    ) -> pb.ExportSegmentsResponse:
        await leases.export(self._node, caller, request.hold_ids)
        return pb.ExportSegmentsResponse()

    async def CreateBuffer(
        self, caller: Caller, request: pb.CreateBufferRequest
    ) -> pb.CreateBufferResponse:
        draft = self._draft(caller, request)
        async with self._tables.using(caller, draft.tenant, draft.name):
            draft.version = self._tables.least_version(draft.tenant)
            view = await buffers.create(
                self._node,
                caller,
                draft,
                claim_id=request.claim_hold_id,
                zero=not request.uninitialized,
                data=request.data,
                publish=request.publish,
                view=request.open,
                timeout=parse_seconds(request.timeout_seconds),
                part=request.part,
            )
        if request.publish:
            self._tables.note_put(caller, draft)
        response = pb.CreateBufferResponse(has_table=self._tables.is_open(caller.tenant))
        if view:
            _describe_view(view, response.view)
        return self._with_buffer(response, caller, draft)

    async def PublishBuffer(
        self, caller: Caller, request: pb.PublishBufferRequest
    ) -> pb.PublishBufferResponse:
        if request.release:
            holds.release(self._node, caller.require_lease(), request.release)
        async with self._found(caller, request) as buffer:
            if buffer.state is BufferState.DRAFT:
                buffer.version = self._tables.least_version(buffer.tenant)
            await buffers.publish(self._node, buffer)
        self._tables.note_put(caller, buffer)
        response = pb.PublishBufferResponse(has_table=self._tables.is_open(caller.tenant))
        return self._with_buffer(response, caller, buffer)

    async def GetBuffer(self, caller: Caller, request: pb.GetBufferRequest) -> pb.GetBufferResponse:
        async with self._found(caller, request, request.writable, _WITH_PARTS) as buffer:
            if request.only_published and buffer.state is not BufferState.PUBLISHED:
                raise names.missing_error(self._node, buffer.key)
            response = self._with_buffer(pb.GetBufferResponse(), caller, buffer)
            response.layout.MergeFromString(buffer.layout)
            if request.keep:
                response.hold_id = buffers.keep(self._node, caller, buffer).id
        return response

    async def OpenBuffer(
        self, caller: Caller, request: pb.OpenBufferRequest
    ) -> pb.OpenBufferResponse:
        node = self._node
        how = {"writable": request.writable, "need_descriptor": request.need_descriptor}
        view: buffers.View | ClaimHold
        deadline = node.scheduler.now + parse_seconds(request.timeout_seconds)
        if request.id:
            async with self._found(caller, request, request.writable, _MAPPABLE) as buffer:
                view = await buffers.open_buffer(node, caller, buffer, deadline, **how)
        else:
            key = self._owner(caller, request), request.name
            async with self._tables.using(caller, *key):
                view = await buffers.open_named(
                    node,
                    caller,
                    key,
                    deadline,
                    claim=request.claim,
                    seen=request.seen_version,
                    **how,
                )
        if isinstance(view, ClaimHold):
            return pb.OpenBufferResponse(claim_hold_id=view.id)
        response = pb.OpenBufferResponse(has_table=self._tables.is_open(caller.tenant))
        response.layout.MergeFromString(view.buffer.layout)
        _describe_view(view, response.view)
        return self._with_buffer(response, caller, view.buffer)

    async def ShareBuffer(
        self, caller: Caller, request: pb.ShareBufferRequest
    ) -> pb.ShareBufferResponse:
        given = request.readers
        readers = Readers(given.gid if given.HasField("gid") else None, given.everyone)
        async with self._found(caller, request) as buffer:
            if readers != PRIVATE:  # Another user must never map a slab.
                await self._tables.separate(caller, buffer, to_move=False)
            names.share(self._node, buffer, readers)
        return self._with_buffer(pb.ShareBufferResponse(), caller, buffer)

    async def ExpireBuffer(
        self, caller: Caller, request: pb.ExpireBufferRequest
    ) -> pb.ExpireBufferResponse:
        ttl = parse_seconds(request.ttl_seconds, "ttl") if request.HasField("ttl_seconds") else None
        async with self._found(caller, request) as buffer:
            if buffer.state is not BufferState.PUBLISHED:
                raise names.missing_error(self._node, buffer.key)
            names.expire_after(self._node, buffer, ttl)
            buffer.ttl = math.inf if ttl is None else ttl
            self._node.mark_changed(buffer)
        return self._with_buffer(pb.ExpireBufferResponse(), caller, buffer)

    async def DeleteBuffer(
        self, caller: Caller, request: pb.DeleteBufferRequest
    ) -> pb.DeleteBufferResponse:
        if not request.id and (
            lost := names.forget_loss(self._node, (caller.tenant, request.name))
        ):
            self._tables.on_loss_deleted(caller.tenant, request.name)
            return pb.DeleteBufferResponse(id=lost.original_id)
        async with self._found(caller, request) as buffer:
            is_conditional = request.HasField("unused_since_seconds")
            if is_conditional and buffer.last_use + epoch() > request.unused_since_seconds:
                raise InUseError(f"{buffer} has been used since that time, so it is kept")
            if buffer.state is BufferState.DRAFT and request.only_name:
                names.release_name(self._node, buffer)
            elif buffer.state is BufferState.DRAFT or not request.only_unpublished:
                names.delete(self._node, buffer)
        has_table = self._tables.is_open(caller.tenant)
        return pb.DeleteBufferResponse(id=buffer.alias or buffer.id, has_table=has_table)

    async def WriteBuffer(
        self, caller: Caller, request: pb.WriteBufferRequest
    ) -> pb.WriteBufferResponse:
        async with self._found(caller, request, roles=_WITH_PARTS) as buffer:
            await buffers.write(self._node, caller, buffer, request.offset_bytes, request.data)
        return pb.WriteBufferResponse()

    async def ReadBuffer(
        self, caller: Caller, request: pb.ReadBufferRequest
    ) -> pb.ReadBufferResponse:
        offset, size = request.offset_bytes, request.size_bytes
        async with self._found(caller, request, False, _WITH_PARTS) as buffer:
            data = await buffers.read(self._node, caller, buffer, offset, size)
        return pb.ReadBufferResponse(data=data)

    async def SwapOutBuffer(
        self, caller: Caller, request: pb.SwapOutBufferRequest
    ) -> pb.SwapOutBufferResponse:
        async with self._found(caller, request, roles=_WITH_PARTS) as buffer:
            if buffer.resident:
                await self._tables.separate(caller, buffer, to_move=True)
            for each in [] if buffer.slab else [buffer, *buffer.parts.values()]:
                await buffers.swap_out(self._node, each)
        return self._with_buffer(pb.SwapOutBufferResponse(), caller, buffer)

    async def SwapInBuffer(
        self, caller: Caller, request: pb.SwapInBufferRequest
    ) -> pb.SwapInBufferResponse:
        async with self._found(caller, request, writable=False) as buffer:
            for each in [buffer.slab or buffer, *buffer.parts.values()]:
                if request.background:
                    self._node.scheduler.spawn(buffers.prefetch(self._node, caller, each))
                else:
                    await buffers.swap_in(self._node, caller, each)
        return self._with_buffer(pb.SwapInBufferResponse(), caller, buffer)

    async def ExportIpcHandle(
        self, caller: Caller, request: pb.ExportIpcHandleRequest
    ) -> pb.ExportIpcHandleResponse:
        async with self._found(caller, request) as buffer:
            return pb.ExportIpcHandleResponse(
                handle=await buffers.ipc_handle(self._node, buffer),
                offset_bytes=buffer.offset,
                size_bytes=buffer.size,
                device_uuid=buffer.device.uuid,
            )

    async def LendBlock(self, caller: Caller, request: pb.LendBlockRequest) -> pb.LendBlockResponse:
        node, lease = self._node, holds.check_hold_limit(caller)
        whom = receivers.parse(request.receivers, lease.pid)
        if request.buffer_id:
            async with self._found(caller, pb.GetBufferRequest(id=request.buffer_id)) as buffer:
                transit.send(node, caller, buffer, whom)
            return pb.LendBlockResponse(buffer_id=request.buffer_id)
        held, place = holds.find(lease, request.hold_id), (request.offset_bytes, request.size_bytes)
        if isinstance(held, ViewHold) and held.buffer.role is Role.SLAB:
            transit.send(node, caller, lent := slabs.lend(node, held.buffer, *place), whom)
            return pb.LendBlockResponse(buffer_id=lent.id)
        buffer, loan = buffers.lend(node, caller, request.hold_id, *place, whom)
        return pb.LendBlockResponse(buffer_id=buffer.id, hold_id=loan.id if loan else 0)

    @contextlib.asynccontextmanager
    async def _found(
        self,
        caller: Caller,
        request: Any,
        writable: bool = True,
        roles: Container[Role] = (Role.VALUE,),
    ) -> AsyncIterator[Buffer]:
        """Find the buffer that a request names, and keep it out of its table during the block."""
        owner = self._owner(caller, request)
        key: Name | None = (owner, request.name)
        if request.id:
            key = await self._tables.name_of(caller, request.name, request.id)
        async with self._tables.using(caller, *key) if key else contextlib.nullcontext():
            yield names.find(
                self._node,
                caller,
                request.name,
                request.id,
                owner=owner,
                writable=writable,
                roles=roles,
            )

    def _owner(self, caller: Caller, request: Any) -> Tenant:
        text = getattr(request, "owner", "")
        return self._access.named(caller.peer, text) if text else caller.tenant

    def _draft(self, caller: Caller, request: pb.CreateBufferRequest) -> Buffer:
        size = parse_size(request.size_bytes)
        check_layout(request.layout, size)
        if request.ipc not in _BACKINGS:
            raise InvalidArgumentError(f"ipc is IPC_FD or IPC_LEGACY, not {request.ipc}")
        device, new_id = self._node.device(request.device or HOST), next(self._node.ids)
        if request.part_of:
            whole = names.find(self._node, caller, request.name, request.part_of)
            part = Buffer(new_id, whole.tenant, whole.name, size, device, role=Role.PART)
            part.whole, part.persistent, part.priority = whole, whole.persistent, whole.priority
            return part
        has_ttl = request.HasField("ttl_seconds")
        return Buffer(
            new_id,
            caller.tenant,
            request.name,
            size,
            device,
            request.layout.SerializeToString(),
            _BACKINGS[request.ipc],
            persistent=not request.transient,
            replace=request.replace,
            ttl=parse_seconds(request.ttl_seconds, "ttl") if has_ttl else None,
            priority=caller.lease.priority if caller.lease else 0,
        )

    def _with_buffer(self, response: R, caller: Caller, buffer: Buffer) -> R:
        describe(self._node, caller, buffer, response.buffer)
        return response


def _describe_view(view: buffers.View, into: pb.View) -> None:
    into.hold_id = view.hold.id
    into.offset_bytes = view.buffer.offset
    segment = into.segment
    segment.id = view.buffer.memory.id
    segment.size_bytes = view.buffer.memory.size
    if view.mapping:
        segment.hold_id = view.mapping.id
        segment.ipc_handle = view.ipc_handle
