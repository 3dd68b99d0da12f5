"""A gRPC channel to a daemon or a coordinator that is safe in a process that forks.

None of gRPC's own settings survives a fork while a call is in flight, so the child must never touch
gRPC. Its fork handlers are switched off, and the child never finalises its objects. The child also
drops its copies of the sockets, which would hide the parent's death.
"""

import contextlib
import ctypes
import os
import socket
import stat
import sys
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from memlease_common import fork, network, runtime, wire
from memlease_common.errors import DaemonUnavailableError, Error
from memlease_common.registry import Registry
from memlease_common.transport.status import error_in

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"


@contextlib.contextmanager
def _without_fork_handlers() -> Iterator[None]:
    """Switch gRPC's fork handlers off while it starts, unless the user has set the variable."""
    ours = _FORK_SUPPORT not in os.environ
    if ours:
        os.environ[_FORK_SUPPORT] = "0"
    try:
        yield
    finally:
        if ours:
            os.environ.pop(_FORK_SUPPORT, None)


with contextlib.nullcontext() if "grpc" in sys.modules else _without_fork_handlers():
    import grpc
    from grpc_status import rpc_status

    # Making a channel starts gRPC's core. This channel never connects.
    _started = grpc.insecure_channel("unix:/dev/null")

_channels: "Registry[GrpcChannel]" = Registry()


class GrpcChannel:
    def __init__(self, target: str, peer: str | int, silence: float | None) -> None:
        """`peer` is the socket's path or port. Calls fail if it is silent for `silence` seconds."""
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", 2 * wire.MAX_MESSAGE),
            ("grpc.max_metadata_size", 1 << 17),
            ("grpc.absolute_max_metadata_size", 1 << 18),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
        ]
        if silence is None:  # Despite its name, this is how long a handshake may take.
            options.append(("grpc.min_reconnect_backoff_ms", 2**31 - 1))
        else:
            milliseconds = int(min(silence, 1e6) * 1000)
            options += [
                ("grpc.keepalive_time_ms", max(milliseconds // 10, 100)),
                ("grpc.keepalive_timeout_ms", milliseconds),
                ("grpc.http2.ping_timeout_ms", milliseconds),
                ("grpc.http2.max_pings_without_data", 0),
            ]
        self.peer = peer
        self.raw = self._connect(target, options)
        self.stream: Any = None
        self._target = target
        self._stubs: dict[str, Any] = {}
        _channels[id(self)] = self

    def call(self, name: str, request: Message, **how: Any) -> Any:
        method = wire.METHODS[name]
        if name not in self._stubs:
            self._stubs[name] = self.raw.unary_unary(f"/{method.service}/{name}")
        body = request.SerializeToString()
        if len(body) > wire.MAX_MESSAGE:
            raise wire.too_large()
        try:
            return method.response.FromString(self._stubs[name](body, **how))
        except grpc.RpcError as failure:
            raise self.translate(failure) from None

    def read(self) -> bytes | None:
        """Return the next message of `stream`, or None at its end."""
        try:
            message: bytes | None = next(self.stream, None)
        except grpc.RpcError as failure:
            raise self.translate(failure) from None
        return message

    def translate(self, failure: Any) -> Error:
        # gRPC raises the call itself, a cycle that would keep our callers' blocks alive.
        failure.__traceback__ = None
        return error_in(rpc_status.from_call(failure)) or DaemonUnavailableError(
            f"no memlease server answers at {self._target} "
            f"({failure.code().name}: {failure.details()}): see whether it is running"
        )

    def _connect(self, target: str, options: list[tuple[str, Any]]) -> grpc.Channel:
        return grpc.insecure_channel(target, options)


class TcpChannel(GrpcChannel):
    """A channel to HOST:PORT, with the token and TLS files that the environment names."""

    def __init__(self, target: str) -> None:
        self._security = network.security()
        token = self._security.token
        self._metadata = [(wire.AUTHORIZATION_KEY, f"Bearer {token}")] if token else []
        super().__init__(target, int(target.rpartition(":")[2]), runtime.daemon_timeout())

    def call(self, name: str, request: Message, **how: Any) -> Any:
        return super().call(name, request, metadata=self._metadata, **how)

    def open(self, name: str, requests: Iterator[bytes]) -> None:
        """Start `stream`, a call that streams both ways."""
        stub: Any = self.raw.stream_stream(f"/{wire.METHODS[name].service}/{name}")
        self.stream = stub(requests, metadata=self._metadata)

    def _connect(self, target: str, options: list[tuple[str, Any]]) -> grpc.Channel:
        if not self._security.client_uses_tls:
            return super()._connect(target, options)
        authority = self._security.authority
        credentials = grpc.ssl_channel_credentials(authority.read_bytes() if authority else None)
        return grpc.secure_channel(target, credentials, options)


def _disable_grpc() -> None:
    channels = _channels.alive()
    for thing in _started, *channels, *(vars(channel).copy() for channel in channels):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    peers = {channel.peer for channel in channels}
    if not peers:
        return
    with open(os.devnull) as null:
        for fd in map(int, os.listdir("/proc/self/fd")):
            if _peer_of(fd) in peers:
                os.dup2(null.fileno(), fd, inheritable=False)


def _peer_of(fd: int) -> str | int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            # Built this way, the object leaves the blocking mode, which the parent shares, alone.
            sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=fd)
            try:
                peer: str | tuple[str, int] = sock.getpeername()
            finally:
                sock.detach()
            return peer[1] if isinstance(peer, tuple) else peer
    return None


fork.register(fork.InChild.DISABLE_GRPC, _disable_grpc)
