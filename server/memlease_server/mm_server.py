"""The process behind `create_mm_server`: barriers over TCP, and nothing else.

Its arguments are HOST:PORT and its caller's pid. It prints the port, or why it has none.
"""

import asyncio
import os
import sys

from memlease._errors import Error
from memlease_server.api.barrier import BarrierHandlers
from memlease_server.api.grpc_door import BARRIER, GrpcDoor
from memlease_server.api.service import Service
from memlease_server.core.barriers import Barriers
from memlease_server.engine import Engine


async def serve(address: str, caller: int) -> None:
    service = Service(Engine())
    barriers = Barriers(service.engine.scheduler)
    service.add(BarrierHandlers(barriers))
    door = GrpcDoor(service, [BARRIER])
    try:
        print(await door.start(address), flush=True)
    except Error as error:
        print(error, flush=True)
        return
    # The caller is usually rank 0, and may well exit before the others have heard.
    while os.getppid() == caller or barriers.rounds:
        await asyncio.sleep(0.1)
    await door.close()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
