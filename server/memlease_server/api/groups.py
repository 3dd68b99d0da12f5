"""Serves BarrierService.Meet: one stream for each node of each group that is coordinated here."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from memlease_common.errors import InvalidArgumentError
from memlease_common.groups import protocol
from memlease_common.v1.group_pb2 import GroupStats, Join, MeetRequest, MeetResponse
from memlease_server.core.coordinator import Coordinator

MAX_GROUPS = 4096
MAX_PAYLOAD_BYTES = 1 << 30  # In all open rounds together.
IDLE_SECONDS = 60.0  # For a stream that has no rank in a group or a round.
_MAX_UNSENT = 1024  # Responses to one node. A round has up to 300.
_TICK = 0.1

Read = Callable[[float | None], Awaitable[bytes | None]]  # Returns None at the end or on a timeout.
Write = Callable[[bytes], Awaitable[None]]


@dataclass(eq=False)
class _Stream:
    outbox: "asyncio.Queue[bytes | None]" = field(default_factory=asyncio.Queue)
    group: "Coordinator[_Stream] | None" = None


class CoordinatedGroups:
    def __init__(self) -> None:
        self.open_streams = 0
        self._groups: dict[str, tuple[Coordinator[_Stream], set[_Stream]]] = {}
        self._loop = asyncio.get_running_loop()
        self._ticking = False

    def stats(self, now: float) -> Iterator[GroupStats]:
        return (group.stats(now) for group, _ in self._groups.values())

    async def serve(self, read: Read, write: Write) -> None:
        stream = _Stream()
        listening = asyncio.create_task(self._listen(stream, read))
        listening.add_done_callback(lambda _: stream.outbox.put_nowait(None))
        self.open_streams += 1
        try:
            while (body := await stream.outbox.get()) is not None:
                await write(body)
            if listening.done():
                listening.result()
        finally:
            self.open_streams -= 1
            listening.cancel()
            self._drop(stream)

    async def _listen(self, stream: _Stream, read: Read) -> None:
        try:
            while True:
                has_ranks = stream.group and stream in stream.group.nodes
                if (body := await read(None if has_ranks else IDLE_SECONDS)) is None:
                    return
                request = MeetRequest.FromString(body)
                self._check_limits(stream, request)
                stream.group = stream.group or self._find(stream, request.join)
                stream.group.receive(stream, request, self._loop.time())
        finally:
            self._drop(stream)

    def _check_limits(self, stream: _Stream, request: MeetRequest) -> None:
        if stream.outbox.qsize() > _MAX_UNSENT:
            raise InvalidArgumentError(f"this node has left {_MAX_UNSENT} responses unread")
        if stream.group and (given := request.arrival.payloads.by_rank):
            held = sum(group.payload_bytes for group, _ in self._groups.values())
            if held + sum(map(len, given.values())) > MAX_PAYLOAD_BYTES:
                why = f"the coordinator has reached its limit of {MAX_PAYLOAD_BYTES} payload bytes"
                stream.group.fail(protocol.failure(stream.group.name, why, given))

    def _find(self, stream: _Stream, join: Join) -> Coordinator[_Stream]:
        if join.name not in self._groups:
            if len(self._groups) >= MAX_GROUPS:
                raise InvalidArgumentError(
                    f"this coordinator has {MAX_GROUPS} groups, which is the limit: close some"
                )
            send = functools.partial(self._send, join.name)
            self._groups[join.name] = Coordinator(join, send), set()
            if not self._ticking:
                self._tick()
        group, streams = self._groups[join.name]
        streams.add(stream)
        return group

    def _drop(self, stream: _Stream) -> None:
        if (group := stream.group) is None:
            return
        stream.group = None
        group.lose(stream)
        if not group.broken:
            _, streams = self._groups[group.name]
            streams.remove(stream)
            if not streams:
                del self._groups[group.name]

    def _send(self, name: str, to: _Stream | None, response: MeetResponse) -> None:
        group, streams = self._groups[name]
        body = response.SerializeToString()
        if group.broken:
            del self._groups[name]
        for stream in [to] if to else streams if group.broken else group.nodes:
            stream.outbox.put_nowait(body)
            if group.broken:
                stream.outbox.put_nowait(None)

    def _tick(self) -> None:
        for group, _ in list(self._groups.values()):
            group.tick(self._loop.time())
        self._ticking = bool(self._groups)
        if self._ticking:
            self._loop.call_later(_TICK, self._tick)
