"""The two ways to a daemon. Private.

`local` is the local socket. `rpc` is gRPC and `grpc_link` a lease over it, and `barrier_link` is
`group_barrier`'s own stream: only those who need them import them.
"""

import os
from collections.abc import Callable
from typing import Any, Protocol

from google.protobuf.message import Message

from memlease_common.tasks import under_gevent
from memlease_common.v1.memory_pb2 import OpenLeaseRequest, OpenLeaseResponse

Check = Callable[[], object] | None  # Called while a call waits. It may raise to end the call.

_grpc_users: list[int] = []


def claim_grpc() -> bool:
    """Call this before importing `rpc`. False where gRPC's library would hang.

    That is under gevent, and in a child forked after its parent had called this.
    """
    if under_gevent():
        return False
    if not _grpc_users:
        _grpc_users.append(os.getpid())
    return _grpc_users[0] == os.getpid()


class Stream(Protocol):
    """A lease's stream. Any thread may send, and so may a finaliser with `wait=False`."""

    def send(self, request: OpenLeaseRequest, *, wait: bool) -> bool:
        """False if it would have had to wait. To a stream that has ended, it sends nothing."""

    def receive(self, fds: list[int], *, forever: bool) -> OpenLeaseResponse:
        """Raises `DaemonUnavailableError` at the stream's end."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Safe from any thread and from signal handlers: no call waits for another."""

    def call(
        self,
        method: str,
        request: Message,
        fds: list[int],
        token: str = "",
        request_id: int = 0,
        check: Check = None,
    ) -> Any:
        """Gives the response, and adds its descriptors to `fds` for the caller to close."""

    def open_stream(self) -> Stream: ...

    def close(self) -> None: ...
