"""A proxy in front of a shared daemon's gRPC socket, which limits each user's connections.

gRPC cannot identify a connection's user, so one user could take all of the connections. The proxy
gives each user a fair share, and forwards the bytes to a socket that only the daemon can reach.
"""

import asyncio
import contextlib
from collections import Counter

from memlease_server.api.access import AccessRules
from memlease_server.core.node import Node
from memlease_server.core.segments import tally

_CHUNK = 1 << 16


class GrpcProxy:
    def __init__(self, node: Node, access: AccessRules, inner_path: str, limit: int) -> None:
        self._node, self._access, self._inner_path, self._limit = node, access, inner_path, limit
        self._counts: Counter[int] = Counter()  # By uid.

    async def admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            uid = self._access.of_socket(writer.get_extra_info("socket"))[1].uid
            if self._node.room(self._limit, self._counts, uid) < 1:
                return
            tally(self._counts, uid, 1)
            try:
                answers, requests = await asyncio.open_unix_connection(self._inner_path)
                await asyncio.gather(_forward(reader, requests), _forward(answers, writer))
            finally:
                tally(self._counts, uid, -1)


async def _forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK):
            writer.write(data)
            await writer.drain()
