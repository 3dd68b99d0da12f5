"""The transport over gRPC. Importing this module starts gRPC: see `may_use_grpc`."""

import contextlib
import contextvars
import os
import queue
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import Message

from memlease_common import finalisers, wire
from memlease_common.deadline import Wait
from memlease_common.errors import Error, NotFoundError
from memlease_common.signals import raise_if_from_handler
from memlease_common.tasks import POLL_SECONDS, spawn, under_gevent
from memlease_common.transport import Check
from memlease_common.transport.grpc_channel import GrpcChannel
from memlease_common.transport.local import LocalTransport
from memlease_common.v1.memory_pb2 import OpenLeaseRequest, OpenLeaseResponse

T = TypeVar("T")

_MAX_IDLE = 4
_STALL_SECONDS = 1.0  # If this process was paused for longer, the daemon's time starts again.


class GrpcTransport:
    """Makes every call over gRPC. Only descriptors and heartbeats come from the local socket.

    Each call has its own channel. A finaliser or a signal handler may make a call in the middle of
    another, while gRPC holds the locks of the first call's channel.

    A caller is blocked inside gRPC and cannot poll its own wait. A watchdog thread polls the wait
    instead, and ends it by closing the channel.
    """

    def __init__(self, directory: Path, local: LocalTransport) -> None:
        self._local = local
        self._path = wire.socket_path(directory, wire.GRPC_SOCKET)
        self._idle: list[GrpcChannel] = []
        # The thread that removes an entry owns its channel.
        self._busy: dict[Wait, GrpcChannel] = {}
        self._closed = False
        spawn(self._watch)

    def call(
        self,
        method: str,
        request: Message,
        fds: list[int],
        token: str = "",
        request_id: int = 0,
        check: Check = None,
    ) -> Any:
        if under_gevent():  # gevent has patched the process since this transport was made.
            return self._local.call(method, request, fds, token, request_id, check)
        metadata = [(wire.LEASE_KEY, token)]
        if request_id:
            metadata.append((wire.REQUEST_KEY, str(request_id)))
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self._connect()
        response = self.watched(
            channel, lambda: channel.call(method, request, metadata=metadata), check, self._recycle
        )
        if ticket := getattr(response, "descriptor_ticket", ""):
            self.fetch(ticket, fds)
        return response

    def watched(
        self,
        channel: GrpcChannel,
        work: Callable[[], T],
        check: Check = None,
        recycle: Callable[[GrpcChannel], object] = lambda _: None,
    ) -> T:
        """Run `work`, which blocks on the channel, and then recycle or close the channel."""
        wait = Wait(self._local.timeout, check)
        try:
            self._busy[wait] = channel
            try:
                if not self._closed:
                    result = work()
                    if self._busy.pop(wait, None):
                        recycle(channel)
                    return result
            except (Error, ValueError):  # gRPC raises the latter for a closed channel.
                raise_if_from_handler()
                if self._busy.pop(wait, None):
                    recycle(channel)
                    raise
        finally:
            self._end(wait)
        wait.next_slice()
        raise self._local.gone() if self._closed else self._local.silent(wait)

    def fetch(self, ticket: str, fds: list[int]) -> None:
        try:
            self._local.fetch(ticket, fds)
        except NotFoundError:  # The daemon that issued the ticket has been replaced.
            raise self._local.gone() from None

    def open_stream(self) -> "_GrpcStream":
        token = self._local.issue_token()
        return _GrpcStream(self._connect(), token, self, self._local)

    def close(self) -> None:
        self._closed = True
        for wait in self._busy.copy():
            self._end(wait)
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().raw.close()
        self._local.close()

    def _recycle(self, channel: GrpcChannel) -> None:
        if len(self._idle) < _MAX_IDLE and not self._closed:
            self._idle.append(channel)
        else:
            channel.raw.close()

    def _watch(self) -> None:
        now = time.monotonic()
        with contextlib.closing(self._local.pings()) as pings:
            while not self._closed:
                time.sleep(POLL_SECONDS)
                before, now = now, time.monotonic()
                self._poll_waits(pings, now, was_stalled=now - before > _STALL_SECONDS)

    def _poll_waits(self, pings: Iterator[bool], now: float, *, was_stalled: bool) -> None:
        # A wait refers to its task's result, so the watchdog must not keep one while it sleeps.
        waits = list(self._busy)
        is_alive = any(now - wait.since > POLL_SECONDS for wait in waits) and next(pings)
        for wait in waits:
            if is_alive or was_stalled:
                wait.since = time.monotonic()
            with contextlib.suppress(Error, InterruptedError):
                if wait.next_slice():
                    continue
            self._end(wait)

    def _end(self, wait: Wait) -> None:
        if channel := self._busy.pop(wait, None):
            channel.raw.close()

    def _connect(self) -> GrpcChannel:
        return GrpcChannel("unix:" + urllib.parse.quote(os.fsencode(self._path)), self._path, None)


class _GrpcStream:
    def __init__(
        self, channel: GrpcChannel, token: str, transport: GrpcTransport, local: LocalTransport
    ) -> None:
        self._channel, self._transport, self._local = channel, transport, local
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        path = f"/{wire.METHODS['OpenLease'].service}/OpenLease"
        stub: Any = channel.raw.stream_stream(path)
        metadata = [(wire.AUTHORIZATION_KEY, f"Bearer {token}")]
        # gRPC's two threads for the stream copy this context, and so are helpers like our own.
        context = contextvars.Context()
        context.run(finalisers.become_helper)
        channel.stream = context.run(stub, iter(self._outbox.get, None), metadata=metadata)

    def send(self, request: OpenLeaseRequest, *, wait: bool) -> bool:
        self._outbox.put(request.SerializeToString())
        return True

    def receive(self, fds: list[int], *, forever: bool) -> OpenLeaseResponse:
        read = self._channel.read
        body = read() if forever else self._transport.watched(self._channel, read)
        if body is None:
            raise self._local.gone()
        response = OpenLeaseResponse.FromString(body)
        if response.descriptor_ticket:
            self._transport.fetch(response.descriptor_ticket, fds)
        return response

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.raw.close()
