"""Coordinates a group through an mm_server, over one gRPC stream."""

import queue
import threading
from collections.abc import Iterator

from memlease_common.errors import DaemonUnavailableError
from memlease_common.groups import discovery
from memlease_common.transport.grpc_channel import TcpChannel
from memlease_common.v1.group_pb2 import MeetRequest, MeetResponse
from memlease_common.wire import BARRIER_GRACE


class MmServerClient:
    def __init__(self, coordinator: str, join: MeetRequest) -> None:
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._coordinator, self._group = coordinator, join.join.name
        self._channel: TcpChannel | None = None
        self.send(join)

    def send(self, request: MeetRequest) -> None:
        self._outbox.put(request.SerializeToString())

    def responses(self) -> Iterator[MeetResponse]:
        channel = TcpChannel(discovery.find(self._coordinator, self._group))
        channel.open("Meet", iter(self._outbox.get, None))
        self._channel = channel
        while (body := channel.read()) is not None:
            yield MeetResponse.FromString(body)
        raise DaemonUnavailableError("the coordinator has closed the stream")

    def close(self) -> None:
        self._outbox.put(None)
        if self._channel is None:
            return
        ended = threading.Event()
        if self._channel.stream.add_callback(ended.set):
            ended.wait(BARRIER_GRACE / 2)
        self._channel.raw.close()
