"""The handlers of BarrierService."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from memlease_common.groups import page_files
from memlease_common.units import parse_seconds
from memlease_common.v1 import barrier_pb2
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.wire import BARRIER_GRACE, BARRIER_SECONDS
from memlease_server.api.groups import IDLE_SECONDS, CoordinatedGroups, Read, Write
from memlease_server.api.service import Service
from memlease_server.core.barriers import Barriers
from memlease_server.core.events import Kind
from memlease_server.core.model import Caller, Tenant

_MAX_STATS = 2 << 20  # Bytes.


class BarrierHandlers:
    """Serves barriers and groups. The statistics also list the groups in `directory`."""

    def __init__(self, service: Service, directory: Path | None = None) -> None:
        self._service, self._directory = service, directory
        self._barriers, self._groups = Barriers(service.engine.scheduler), CoordinatedGroups()
        if node := service.node:
            self._barriers.on_failure = lambda name, message: node.events.note(
                Kind.BARRIER_BROKEN, Tenant(service.access.owner.uid), name=name, message=message
            )
        self.streams = {"WaitAgain": self._wait_again, "Meet": self._groups.serve}

    @property
    def busy(self) -> bool:
        return bool(self._barriers.rounds or self._groups.open_streams)

    def stats(self, caller: Caller) -> Iterator[GroupStats]:
        now, room = asyncio.get_running_loop().time(), _MAX_STATS
        coordinated = itertools.chain(self._groups.stats(now), self._barriers.stats(now))
        for stats in itertools.chain(coordinated, self._on_this_node(caller)):
            if (room := room - stats.ByteSize()) < 0:
                return
            yield stats

    async def Wait(self, _: Caller, request: barrier_pb2.WaitRequest) -> barrier_pb2.WaitResponse:
        name, timeout = request.name, _timeout(request)
        generation = await self._barriers.wait(name, request.size, request.rank, timeout)
        return barrier_pb2.WaitResponse(generation=generation)

    async def _wait_again(self, read: Read, write: Write) -> None:
        while (body := await read(IDLE_SECONDS)) is not None:
            wait = barrier_pb2.WaitAgainRequest.FromString(body).wait
            generation = await self._service.engine.outcome(
                self._barriers.wait(wait.name, wait.size, wait.rank, _timeout(wait))
            )
            await write(barrier_pb2.WaitAgainResponse(generation=generation).SerializeToString())

    def _on_this_node(self, caller: Caller) -> Iterable[GroupStats]:
        peer = caller.peer
        for stats in page_files.show(self._directory) if self._directory else ():
            if self._service.access.shared and not peer.admin and peer.uid != stats.uid:
                stats.name, stats.failure = "", stats.failure and "it is broken"
            yield stats


def within_deadline(body: bytes, remaining: float | None) -> bytes:
    """Shorten a request's timeout by the time that its caller waited for this server to start."""
    with contextlib.suppress(DecodeError):
        request = barrier_pb2.WaitRequest.FromString(body)
        if remaining is not None:
            request.timeout_seconds = min(_timeout(request), max(remaining - BARRIER_GRACE, 0))
            return request.SerializeToString()
    return body


def _timeout(request: barrier_pb2.WaitRequest) -> float:
    given = request.HasField("timeout_seconds")
    return parse_seconds(request.timeout_seconds) if given else BARRIER_SECONDS
