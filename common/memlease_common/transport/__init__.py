"""The call interface to a daemon, and its two transports.

local            the transport over the local socket, which is the default
grpc_transport   the transport over gRPC
grpc_channel     a gRPC channel that is safe in a process that forks
http2            a gRPC stream on a plain socket, for `group_barrier`
status           reads memlease's errors from a gRPC status
"""

import os
from collections.abc import Callable
from typing import Any, Protocol

from google.protobuf.message import Message

from memlease_common.tasks import under_gevent
from memlease_common.v1.memory_pb2 import OpenLeaseRequest, OpenLeaseResponse

Check = Callable[[], object] | None  # Called while a call waits. It may raise to end the call.

_grpc_users: list[int] = []


def may_use_grpc() -> bool:
    """Return whether gRPC's library may be used. Call this before importing `grpc_channel`.

    The library would hang under gevent, and in a child that was forked after its parent had used
    it.
    """
    if under_gevent():
        return False
    if not _grpc_users:
        _grpc_users.append(os.getpid())
    return _grpc_users[0] == os.getpid()


class Stream(Protocol):
    """A lease's stream. Any thread may send, and so may a finaliser with `wait=False`."""

    def send(self, request: OpenLeaseRequest, *, wait: bool) -> bool:
        """Send a message, or return False if that needs a wait. An ended stream ignores it."""

    def receive(self, fds: list[int], *, forever: bool) -> OpenLeaseResponse:
        """Return the next message. Raise `DaemonUnavailableError` at the stream's end."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Makes calls. No call waits for another, so any thread or signal handler may make one."""

    def call(
        self,
        method: str,
        request: Message,
        fds: list[int],
        token: str = "",
        request_id: int = 0,
        check: Check = None,
    ) -> Any:
        """Return the response, and add its descriptors to `fds` for the caller to close."""

    def open_stream(self) -> Stream: ...

    def close(self) -> None: ...
