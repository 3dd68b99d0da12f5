"""The handlers of MemoryService for regions."""

import os

from memlease_common.errors import InvalidArgumentError
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.region_pb2 import REGION_USE_IN_TURN, REGION_USE_PARKED
from memlease_common.wire import check_name
from memlease_server.core import regions
from memlease_server.core.model import Caller, PoolKind
from memlease_server.core.node import Node


class RegionHandlers:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def MarkRegion(
        self, caller: Caller, request: pb.MarkRegionRequest
    ) -> pb.MarkRegionResponse:
        if request.use not in (REGION_USE_PARKED, REGION_USE_IN_TURN):
            raise InvalidArgumentError("use is REGION_USE_PARKED or REGION_USE_IN_TURN")
        hold, give_way = regions.mark(
            self._node,
            caller,
            self._node.device(request.device),
            request.size_bytes,
            parked=request.use == REGION_USE_PARKED,
            replaces=request.replaces_hold_id,
        )
        return pb.MarkRegionResponse(hold_id=hold.id, give_way=give_way)

    async def StoreRegion(
        self, caller: Caller, request: pb.StoreRegionRequest
    ) -> pb.StoreRegionResponse:
        pool = self._node.device(request.device)
        size, name = request.size_bytes, check_name(request.name, "region's name", least=0)
        hold = await regions.store(self._node, caller, pool, size, request.extents, name)
        path = os.fsencode(hold.segment.handle) if pool.kind is PoolKind.HOST else b""
        return pb.StoreRegionResponse(hold_id=hold.id, swap_file_path=path)

    async def LoadRegion(
        self, caller: Caller, request: pb.LoadRegionRequest
    ) -> pb.LoadRegionResponse:
        await regions.load(self._node, caller, request.hold_id, request.extents)
        return pb.LoadRegionResponse()
