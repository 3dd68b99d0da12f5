"""The client of `group_barrier`, which reuses one WaitAgain stream for successive barriers."""

import base64
import contextlib
import math
import socket
import ssl
import time
import urllib.parse
from collections import defaultdict

from google.protobuf.message import DecodeError
from google.rpc import status_pb2

from memlease_common import fork, network, runtime
from memlease_common.errors import DaemonUnavailableError, Error, quote
from memlease_common.registry import Registry
from memlease_common.tasks import POLL_SECONDS, Task, raise_if_cancelled
from memlease_common.transport.http2 import Ended, Http2Stream, Lost
from memlease_common.transport.status import error_in
from memlease_common.v1.barrier_pb2 import WaitAgainRequest
from memlease_common.wire import AUTHORIZATION_KEY, BARRIER_GRACE, METHODS

_CONNECT_SECONDS = 5.0  # The timeout of one attempt to connect.
_REUSE_SECONDS = 5.0
# A proxy counts all of a call's requests as one body, and nginx allows that 1 MiB by default.
_REUSE_BYTES = 32 << 10

# For each target, the idle streams and the times at which they were last used.
_idle: defaultdict[str, list[tuple[Http2Stream, float]]] = defaultdict(list)
_open: Registry[Http2Stream] = Registry()


def wait(target: str, size: int, rank: int, seconds: float) -> None:
    """Wait at the barrier. Raise `DaemonUnavailableError` if the server does not answer."""
    deadline, stream = time.monotonic() + seconds, None
    try:
        stream = _reuse(target) or _connect(target, deadline)
        request = WaitAgainRequest()
        request.wait.size, request.wait.rank = size, rank
        request.wait.timeout_seconds = max(deadline - time.monotonic(), 0)
        stream.ask(request.SerializeToString(), deadline + BARRIER_GRACE)
    except BaseException as error:
        if stream:
            stream.close()  # This tells the other ranks that this one has gone.
        if isinstance(error, Lost):
            raise _translate(error, target) from None
        raise
    _idle[target].append((stream, time.monotonic()))


def _reuse(target: str) -> Http2Stream | None:
    """Return an idle stream, unless the server may soon drop it for not answering pings."""
    idle, longest = _idle[target], min(runtime.daemon_timeout() / 2, _REUSE_SECONDS)
    try:
        while True:
            stream, since = idle.pop()
            fresh = time.monotonic() - since < longest and stream.sent_bytes < _REUSE_BYTES
            if fresh and stream.is_open():
                return stream
            stream.close()
    except IndexError:
        return None


def _connect(target: str, deadline: float) -> Http2Stream:
    """Open a stream, and retry until the deadline in case the server has not started yet."""
    security, latest = network.security(), deadline + BARRIER_GRACE
    headers = {
        ":scheme": "https" if security.client_uses_tls else "http",
        ":authority": target,
        ":path": f"/{METHODS['WaitAgain'].service}/WaitAgain",
        AUTHORIZATION_KEY: f"Bearer {security.token}".strip(),
    }
    while True:
        raise_if_cancelled()
        stream = None
        try:
            stream = _open_stream(target, security, latest)
            stream.start(headers, min(time.monotonic() + _CONNECT_SECONDS, latest))
            return stream
        except Lost as error:
            if stream:
                stream.close()
            # A rejected certificate raises ValueError, and retrying would not help.
            if isinstance(error.__cause__, ValueError) or time.monotonic() >= deadline:
                raise
        time.sleep(min(POLL_SECONDS, max(deadline - time.monotonic(), 0)))


def _open_stream(target: str, security: network.Security, deadline: float) -> Http2Stream:
    """Connect on a helper thread, because a name lookup cannot be timed out or cancelled."""

    def connect() -> Http2Stream:
        seconds = min(max(deadline - time.monotonic(), POLL_SECONDS), _CONNECT_SECONDS)
        try:
            stream = Http2Stream(_open_socket(target, security, seconds))
        except Exception as error:
            raise Lost(str(error)) from error
        _open[id(stream)] = stream
        return stream

    task = Task(connect)
    if not task.start():
        return connect()
    while not task.wait(POLL_SECONDS):
        raise_if_cancelled()
        if time.monotonic() >= deadline:
            raise Lost("timed out")
    return task.result()


def _open_socket(target: str, security: network.Security, seconds: float) -> socket.socket:
    ((host, port),) = network.endpoints(target)
    with socket.create_connection((host, port), seconds) as plain:
        # TCP keepalive detects a server whose machine has gone down.
        silence = math.ceil(min(runtime.daemon_timeout(), 30_000))
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {
            socket.TCP_NODELAY: 1,
            socket.TCP_KEEPIDLE: max(silence // 2, 1),
            socket.TCP_KEEPINTVL: 1,
            socket.TCP_USER_TIMEOUT: silence * 1000,
        }.items():
            plain.setsockopt(socket.IPPROTO_TCP, option, value)
        if security.client_uses_tls:
            context = ssl.create_default_context(cafile=security.authority)
            context.set_alpn_protocols(["h2"])
            return context.wrap_socket(plain, server_hostname=host)
        return plain.dup()


def _translate(error: Lost, target: str) -> Error:
    why = str(error)
    if isinstance(error, Ended):
        with contextlib.suppress(ValueError, DecodeError):
            details = base64.b64decode(error.trailers.get("grpc-status-details-bin", "") + "==")
            if reported := error_in(status_pb2.Status.FromString(details)):
                return reported
        message = urllib.parse.unquote(error.trailers.get("grpc-message", ""))
        why += f", saying {quote(message)}" * bool(message)
    return DaemonUnavailableError(
        f"no memlease server answers at {target} ({why}): see whether it is running, "
        "and whether both ends use TLS or neither"
    )


def _close_inherited_streams() -> None:
    """Close a forked child's copies of the sockets, which would hide its parent's death."""
    for stream in _open.alive():
        stream.close()
    _idle.clear()


fork.register(fork.InChild.CLOSE_BARRIER_STREAMS, _close_inherited_streams)
