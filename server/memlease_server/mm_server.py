"""The coordinator process that `create_mm_server` starts.

It serves only barriers and their statistics, over TCP. Its arguments are HOST:PORT, the pid of the
process that started it, and the descriptors of any UDP sockets on which ranks ask for its port. It
prints the port, or the reason why it cannot listen.
"""

import asyncio
import contextlib
import os
import socket
import sys

from memlease_common.errors import Error
from memlease_common.groups.protocol import WHICH_PORT
from memlease_common.v1.stats_pb2 import GetStatsResponse
from memlease_server.api.barrier import BarrierHandlers
from memlease_server.api.grpc_server import GrpcServer
from memlease_server.api.service import BARRIER, STATS, Service
from memlease_server.core.model import Caller
from memlease_server.engine import Engine
from memlease_server.machine import raise_descriptor_limit


class _Stats:
    def __init__(self, service: Service, barriers: BarrierHandlers) -> None:
        self._service, self._barriers = service, barriers

    async def GetStats(self, caller: Caller, _: object) -> GetStatsResponse:
        self._service.requests -= 1  # A request for statistics is not counted.
        return GetStatsResponse(
            daemon_pid=os.getpid(),
            request_count=self._service.requests,
            groups=self._barriers.stats(caller),
        )


def _answer_port_query(sock: socket.socket, port: int) -> None:
    with contextlib.suppress(OSError):  # A rank that receives no answer asks again.
        question, sender = sock.recvfrom(len(WHICH_PORT), socket.MSG_DONTWAIT)
        if question == WHICH_PORT:
            sock.sendto(b"%d" % port, socket.MSG_DONTWAIT, sender)


async def serve(address: str, caller: int, *udp_fds: int) -> None:
    """Serve barriers until the process `caller` has exited and no barrier is in use."""
    raise_descriptor_limit()
    service = Service(Engine())
    barriers = BarrierHandlers(service)
    service.add(barriers, _Stats(service, barriers))
    try:
        server = GrpcServer(service, [BARRIER, STATS], barriers)
        port = await server.start(address)
    except Error as error:
        print(error, flush=True)
        return
    for fd in udp_fds:
        asyncio.get_running_loop().add_reader(
            fd, _answer_port_query, socket.socket(fileno=fd), port
        )
    print(port, flush=True)
    # The caller is usually rank 0, which may exit before the other ranks have their replies.
    while os.getppid() == caller or barriers.busy:
        await asyncio.sleep(0.1)
    await server.close()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], *map(int, sys.argv[2:])))
