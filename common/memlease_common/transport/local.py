"""The transport over the local socket. Each call has its own connection, so it needs no lock."""

import contextlib
import errno
import os
import select
import socket
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from memlease_common import fork, wire
from memlease_common.deadline import Wait
from memlease_common.errors import (
    DaemonSilentError,
    DaemonUnavailableError,
    Error,
    PermissionDeniedError,
    from_wire,
    quote,
)
from memlease_common.registry import Registry
from memlease_common.runtime import daemon_timeout
from memlease_common.signals import raise_if_from_handler, suppress
from memlease_common.tasks import POLL_SECONDS
from memlease_common.transport import Check
from memlease_common.v1.local_pb2 import LocalRequest, LocalResponse
from memlease_common.v1.memory_pb2 import ExportSegmentsRequest, OpenLeaseRequest, OpenLeaseResponse

_MAX_IDLE = 4
_DONT_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_WAIT = int(socket.MSG_NOSIGNAL)

_sockets: Registry[socket.socket] = Registry()


def _close_inherited_sockets() -> None:
    for sock in _sockets.alive():
        sock.close()


fork.register(fork.InChild.CLOSE_LOCAL_SOCKETS, _close_inherited_sockets)


class _Connection:
    """One connection. Its socket does not block, so a wait can be cancelled and gevent works."""

    def __init__(self, sock: socket.socket, transport: "LocalTransport") -> None:
        self.sock = sock
        self._transport = transport
        self._receiver = wire.Receiver(sock, descriptors=True)

    def send(self, packet: bytes, fds: Sequence[int], wait: Wait) -> None:
        while True:
            try:
                return wire.send_packet(self.sock, packet, fds, _WAIT)
            except OSError as error:
                raise_if_from_handler()
                if not isinstance(error, BlockingIOError):
                    # The caller reads next, since the daemon may have said why it closed the
                    # connection.
                    return None
            self._until(select.POLLOUT, wait)

    def read(self, fds: list[int], wait: Wait | None) -> LocalResponse:
        """Return the next response, and skip heartbeats. With no `wait`, the socket blocks."""
        while True:
            if wait:
                self._until(select.POLLIN, wait)
            try:
                if message := self._receiver.receive(fds):
                    return LocalResponse.FromString(message)
            except OSError as error:
                raise_if_from_handler()
                if not isinstance(error, BlockingIOError):
                    raise self._transport.gone() from None

    def is_ready(self, event: int, seconds: float) -> bool:
        if self.sock.fileno() < 0:  # A signal handler has forked, and this is the child.
            raise self._transport.gone()
        poll = select.poll()
        poll.register(self.sock, event)
        return bool(poll.poll(seconds * 1000))

    def _until(self, event: int, wait: Wait) -> None:
        # It polls once more when time is up, since this process may itself have been stopped.
        while not self.is_ready(event, seconds := wait.next_slice()):
            if not seconds:
                raise self._transport.silent(wait)
        wait.since = time.monotonic()


def _body(response: LocalResponse) -> bytes:
    if response.HasField("error"):
        error = response.error
        raise from_wire(error.reason, error.message, error.metadata)
    return response.body


class LocalTransport:
    def __init__(self, directory: Path, tenant: str = "", seconds: float | None = None) -> None:
        self.timeout = daemon_timeout() if seconds is None else seconds
        self._directory, self._tenant = directory, tenant
        self.path = wire.socket_path(directory)
        self._idle: list[_Connection] = []
        self._closed = False

    def reach(self, seconds: float) -> None:
        """Wait for a daemon to listen."""
        wait = Wait(seconds)
        while True:
            try:
                self._idle.append(self._connect())
                return
            except DaemonUnavailableError:
                if not wait.pause(0.01):
                    raise

    def call(
        self,
        method: str,
        request: Message,
        fds: list[int],
        token: str = "",
        request_id: int = 0,
        check: Check = None,
    ) -> Any:
        envelope = LocalRequest(
            method=method,
            body=request.SerializeToString(),
            lease_token=token,
            tenant=self._tenant,
            request_id=request_id,
        )
        return wire.METHODS[method].response.FromString(self._exchange(envelope, fds, (), check))

    def fetch(self, ticket: str, fds: list[int]) -> None:
        self._exchange(LocalRequest(method=wire.FETCH_DESCRIPTORS, body=ticket.encode()), fds)

    def return_descriptors(self, token: str, fds: dict[int, int]) -> None:
        """Send a restarted daemon the descriptor of each hold."""
        body = ExportSegmentsRequest(hold_ids=fds).SerializeToString()
        envelope = LocalRequest(method=wire.RETURN_DESCRIPTORS, body=body, lease_token=token)
        self._exchange(envelope, [], list(fds.values()))

    def issue_token(self) -> str:
        return self._exchange(LocalRequest(method=wire.ISSUE_TOKEN), []).decode()

    def pings(self) -> Generator[bool, None, None]:
        """Ping the daemon. Each step waits briefly, and yields whether the daemon has answered."""
        ping = b"\0" + LocalRequest(method=wire.ISSUE_TOKEN).SerializeToString()
        while True:
            with contextlib.suppress(Error), (connection := self._connect()).sock:
                connection.send(ping, (), Wait(0))
                while not connection.is_ready(select.POLLIN, POLL_SECONDS):
                    yield False
            yield True  # A dead daemon counts too, since its calls fail by themselves.

    def open_stream(self) -> "_LocalStream":
        return _LocalStream(self._take_connection(), self)

    def peer_pid(self) -> int:
        """Return the daemon's pid, or 0 if it is in a namespace that this process cannot see."""
        with self._connect().sock as sock:
            # gVisor refuses to give only the first field.
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return memoryview(credentials).cast("i")[0]

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().sock.close()

    def gone(self) -> DaemonUnavailableError:
        return DaemonUnavailableError(
            f"the daemon at {quote(str(self._directory))} has gone: memory that is mapped stays "
            "valid. Start it again with `memlease serve`"
        )

    def silent(self, wait: Wait) -> DaemonSilentError:
        return DaemonSilentError(
            f"the daemon at {quote(str(self._directory))} has been silent for "
            f"{round(wait.seconds, 1):g} s: see whether it is stopped, or raise "
            + ("the call's timeout" if wait.seconds < self.timeout else "MEMLEASE_TIMEOUT")
        )

    def _exchange(
        self, envelope: LocalRequest, fds: list[int], given: Sequence[int] = (), check: Check = None
    ) -> bytes:
        message = envelope.SerializeToString()
        if len(message) > wire.MAX_MESSAGE:
            raise wire.too_large()
        connection, wait = self._take_connection(), Wait(self.timeout, check)
        try:
            for packet in wire.packets(message):
                connection.send(packet, given, wait)
            response = connection.read(fds, wait)
        except BaseException:
            connection.sock.close()  # Closing the connection cancels the call.
            raise
        # After some errors the daemon hangs up.
        if len(self._idle) < _MAX_IDLE and not (self._closed or response.HasField("error")):
            self._idle.append(connection)
        else:
            connection.sock.close()
        return _body(response)

    def _take_connection(self) -> _Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect()

    def _connect(self) -> _Connection:
        try:
            sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise wire.out_of_descriptors() from None
            raise
        _sockets[id(sock)] = sock
        sock.setblocking(False)
        if code := sock.connect_ex(self.path):
            sock.close()
            where = quote(str(self._directory))
            if code in (errno.EACCES, errno.EPERM):
                raise PermissionDeniedError(
                    f"the daemon at {where} is closed to this user: join its group, or use your own"
                )
            raise DaemonUnavailableError(
                f"no daemon answers at {where} ({os.strerror(code)}): "
                "start one with `memlease serve --runtime-dir DIR`, or correct the address"
            )
        return _Connection(sock, self)


class _LocalStream:
    def __init__(self, connection: _Connection, transport: LocalTransport) -> None:
        self._connection, self._sock, self._transport = connection, connection.sock, transport
        self._sock.setblocking(True)
        self._method = "OpenLease"

    def send(self, request: OpenLeaseRequest, *, wait: bool) -> bool:
        # The kernel sends a packet whole, so the messages of two threads cannot interleave.
        envelope = LocalRequest(method=self._method, body=request.SerializeToString())
        self._method = ""
        try:
            self._sock.send(b"\0" + envelope.SerializeToString(), _WAIT if wait else _DONT_WAIT)
        except OSError as error:
            raise_if_from_handler()
            return not isinstance(error, BlockingIOError)
        return True

    def receive(self, fds: list[int], *, forever: bool) -> OpenLeaseResponse:
        response = self._connection.read(fds, None if forever else Wait(self._transport.timeout))
        return OpenLeaseResponse.FromString(_body(response))

    def close(self) -> None:
        with contextlib.closing(self._sock), suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)  # It wakes a thread that is sending.
