"""The process behind `create_mm_server`: barriers and their stats over TCP, and nothing else.

Its arguments are HOST:PORT and its caller's pid. It prints the port, or why it has none.
"""

import asyncio
import os
import sys

from memlease_server import no_blas  # noqa: F401

# isort: split
from memlease.common.errors import Error
from memlease.v1.stats_pb2 import GetStatsResponse
from memlease_server.api.barrier import BarrierHandlers
from memlease_server.api.grpc_door import BARRIER, STATS, GrpcDoor
from memlease_server.api.service import Service
from memlease_server.core.model import Caller
from memlease_server.engine import Engine
from memlease_server.machine import raise_descriptor_limit


class _Stats:
    def __init__(self, service: Service, barriers: BarrierHandlers) -> None:
        self._service, self._barriers = service, barriers

    async def GetStats(self, caller: Caller, _: object) -> GetStatsResponse:
        self._service.requests -= 1  # Asking does not count.
        return GetStatsResponse(
            daemon_pid=os.getpid(),
            request_count=self._service.requests,
            groups=self._barriers.stats(caller),
        )


async def serve(address: str, caller: int) -> None:
    raise_descriptor_limit()
    service = Service(Engine())
    barriers = BarrierHandlers(service)
    service.add(barriers, _Stats(service, barriers))
    try:
        door = GrpcDoor(service, [BARRIER, STATS], barriers)
        print(await door.start(address), flush=True)
    except Error as error:
        print(error, flush=True)
        return
    # The caller is usually rank 0, and may well exit before the others have heard.
    while os.getppid() == caller or barriers.busy:
        await asyncio.sleep(0.1)
    await door.close()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
