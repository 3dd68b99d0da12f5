"""Serves lease streams over gRPC, and replaces the descriptors in responses with tickets."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message

from memlease_common.errors import DaemonUnavailableError, Error
from memlease_common.wire import close_all
from memlease_server.api.lease_stream import LeaseStream, StreamContext
from memlease_server.api.tickets import Tickets
from memlease_server.core.model import Peer


class GrpcLeases:
    def __init__(self, context: StreamContext, tickets: Tickets) -> None:
        self._context, self._tickets = context, tickets
        self._streams: dict[str, LeaseStream] = {}

    def close(self) -> None:
        for stream in list(self._streams.values()):
            stream.end()

    def pack(self, outcome: Any, descriptors: list[int], token: str) -> bytes | Error:
        if isinstance(outcome, Error):
            return outcome
        if descriptors:
            if token not in self._streams:
                close_all(descriptors)
                return DaemonUnavailableError("this lease has no open stream over gRPC")
            try:
                outcome.descriptor_ticket = self._tickets.issue(self._streams[token], descriptors)
            except Error as error:
                return error
        packed: bytes = outcome.SerializeToString()
        return packed

    async def serve(
        self, peer: Peer, requests: AsyncIterator[bytes], write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        # The core sends a lease nothing more until it has answered, which bounds this queue.
        outbox: asyncio.Queue[bytes | Error | None] = asyncio.Queue()

        def send(outcome: Message | Error, descriptors: list[int]) -> None:
            outbox.put_nowait(self.pack(outcome, descriptors, stream.token))

        def ended(_: LeaseStream) -> None:
            del self._streams[stream.token]
            self._tickets.discard_all(stream)
            outbox.put_nowait(None)

        stream = LeaseStream(self._context, peer, send, ended)
        self._streams[stream.token] = stream
        reader = asyncio.create_task(_feed(requests, stream))
        try:
            while (outcome := await outbox.get()) is not None:
                if isinstance(outcome, Error):
                    raise outcome
                await write(outcome)
        finally:
            reader.cancel()
            stream.end()


async def _feed(requests: AsyncIterator[bytes], stream: LeaseStream) -> None:
    with contextlib.suppress(grpc.aio.BaseError):
        async for body in requests:
            stream.receive(body)
    stream.end()
