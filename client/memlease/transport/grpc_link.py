"""A lease over gRPC. Importing this starts gRPC: see `claim_grpc`."""

import contextlib
import os
import queue
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from memlease.common import wire
from memlease.common.errors import DaemonUnavailableError, Error, NotFoundError
from memlease.transport.local import LocalLink
from memlease.transport.rpc import Channel
from memlease.v1.memory_pb2 import OpenLeaseRequest, OpenLeaseResponse

_MAX_IDLE = 4


class GrpcLink:
    """Every call goes over gRPC. Only descriptors are fetched from the local socket.

    Each call has a channel to itself. A finaliser or a signal handler may call in the middle of
    another call, while gRPC holds the locks of that one's channel.
    """

    def __init__(self, directory: Path, local: LocalLink) -> None:
        self._local = local
        self._path = wire.socket_path(directory, wire.GRPC_SOCKET)
        self._idle: list[Channel] = []
        self._channels: set[Channel] = set()
        self._closed = False

    def call(
        self, method: str, request: Message, fds: list[int], token: str = "", request_id: int = 0
    ) -> Any:
        metadata = [(wire.LEASE_KEY, token)]
        if request_id:
            metadata.append((wire.REQUEST_KEY, str(request_id)))
        try:
            with self._own_channel() as channel:
                response = channel.call(method, request, alone=True, metadata=metadata)
        except DaemonUnavailableError as error:
            if "ping timeout" in str(error) or "keepalive" in str(error):
                raise self._local.silent() from None
            raise
        except ValueError as error:
            if isinstance(error, Error):
                raise
            raise self._local.gone() from None  # Another thread closed the channel.
        if ticket := getattr(response, "descriptor_ticket", ""):
            _fetch(self._local, ticket, fds)
        return response

    def open_stream(self) -> "_GrpcStream":
        # A channel of its own, with no pings: a lease must outlast a daemon that is paused.
        return _GrpcStream(self._dial(None), self._local)

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.copy():
            channel.raw.close()
        self._local.close()

    @contextlib.contextmanager
    def _own_channel(self) -> Iterator[Channel]:
        try:
            channel = self._idle.pop()
        except IndexError:
            self._channels.add(channel := self._dial(self._local.patience))
        is_sound = True
        try:
            if self._closed:
                raise self._local.gone()
            yield channel
        except BaseException as error:
            is_sound = isinstance(error, Error)  # An interruption has closed it.
            raise
        finally:
            if is_sound and len(self._idle) < _MAX_IDLE and not self._closed:
                self._idle.append(channel)
            else:
                self._channels.discard(channel)
                channel.raw.close()

    def _dial(self, silence: float | None) -> Channel:
        return Channel("unix:" + urllib.parse.quote(os.fsencode(self._path)), self._path, silence)


def _fetch(local: LocalLink, ticket: str, fds: list[int]) -> None:
    try:
        local.fetch(ticket, fds)
    except NotFoundError:  # The daemon that gave it out has been replaced.
        raise local.gone() from None


class _GrpcStream:
    def __init__(self, channel: Channel, local: LocalLink) -> None:
        self._channel, self._local = channel, local
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        path = f"/{wire.METHODS['OpenLease'].service}/OpenLease"
        stub: Any = channel.raw.stream_stream(path)
        metadata = [(wire.AUTHORIZATION_KEY, f"Bearer {local.issue_token()}")]
        channel.stream = stub(iter(self._outbox.get, None), metadata=metadata)

    def send(self, request: OpenLeaseRequest, *, wait: bool) -> bool:
        self._outbox.put(request.SerializeToString())
        return True

    def receive(self, fds: list[int], *, patient: bool) -> OpenLeaseResponse:
        if patient:
            body = self._channel.read()
        else:
            seconds = min(self._local.patience, threading.TIMEOUT_MAX)
            timer = threading.Timer(seconds, self._channel.stream.cancel)
            timer.start()
            try:
                body = self._channel.read()
            finally:
                timer.cancel()
        if body is None:
            raise self._local.gone()
        response = OpenLeaseResponse.FromString(body)
        if response.descriptor_ticket:
            _fetch(self._local, response.descriptor_ticket, fds)
        return response

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.raw.close()
