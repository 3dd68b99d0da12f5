"""The server for the local socket. local.proto describes its messages."""

import asyncio
import contextlib
import os
import socket
from collections import Counter, deque
from collections.abc import Callable

from google.protobuf.message import DecodeError, Message

from memlease_common import wire
from memlease_common.errors import (
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    PermissionDeniedError,
)
from memlease_common.v1.local_pb2 import LocalRequest, LocalResponse
from memlease_common.v1.memory_pb2 import ExportSegmentsRequest
from memlease_server.api.lease_stream import LeaseStream, StreamContext
from memlease_server.api.service import as_error
from memlease_server.api.tickets import Tickets
from memlease_server.core.scheduler import Task
from memlease_server.core.segments import tally

_HEARTBEAT = 0.2
_BURST = 64  # Packets from one connection, or new connections, before others get a turn.
_MIN_CONNECTIONS = 8  # Any caller may have this many, unless none is left.
_SO_PEERPIDFD = 77


class LocalServer:
    def __init__(
        self,
        streams: StreamContext,
        tickets: Tickets,
        path: str,
        spare_connections: int,
        set_access: Callable[[str], None],
    ) -> None:
        """Accept two connections for each lease, and `spare_connections` more."""
        self.streams, self.tickets = streams, tickets
        self.service, self.node = streams.service, streams.node
        self.connections: set[_Connection] = set()
        self.counts: Counter[int] = Counter()  # Connections, by owner.
        self.waiting: set[_Connection] = set()
        self.loop = asyncio.get_running_loop()
        self._path, self._spare = path, spare_connections
        self._heartbeat: asyncio.TimerHandle | None = None

        # Bind under a temporary name, so that no client connects before the permissions are set.
        draft = path.removesuffix("sock") + "new"
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)  # We hold the directory's lock, so its creator is dead.
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.setblocking(False)
        self._listener.bind(draft)
        self._listener.listen(4096)
        set_access(draft)
        os.rename(draft, path)
        self._listen()

    def close(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
        self.loop.remove_reader(self._listener)
        self._listener.close()
        for connection in list(self.connections):
            connection.close()

    def start_heartbeats(self, connection: "_Connection") -> None:
        self.waiting.add(connection)
        self._heartbeat = self._heartbeat or self.loop.call_later(_HEARTBEAT, self._send_heartbeats)

    def _send_heartbeats(self) -> None:
        self._heartbeat = None
        for connection in list(self.waiting):
            self.start_heartbeats(connection)
            connection.send_heartbeat()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self.loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_BURST):
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                return
            except OSError:  # Out of descriptors. New clients wait in the backlog.
                self.loop.remove_reader(self._listener)
                self.loop.call_later(0.1, self._listen)
                return
            connection = _Connection(self, sock)
            limit, owner = 2 * len(self.node.leases) + self._spare, connection.owner
            own = self.counts[owner] - 2 * self.node.lease_counts[owner] * self.node.shared
            # No owner may have more than are left, so that a flood shuts out only its source.
            left = limit - len(self.connections)
            if left < 0 or (owner and own > left and own > _MIN_CONNECTIONS):
                message = f"too many of {limit} connections are in use: raise the daemon's ulimit"
                connection.fail(OutOfMemoryError(message, "descriptors"))


class _Connection:
    def __init__(self, server: LocalServer, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._server, self._sock = server, sock
        self._receiver = wire.Receiver(sock, descriptors=bool(server.streams.recovered))
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._stalled = self._closed = self._in_call = False
        self._task: Task | None = None
        self._stream: LeaseStream | None = None
        self._pid, self._peer = server.service.access.of_socket(sock)
        self._peer_known = self._pid != os.getpid()  # An older gVisor reports our own pid.
        self.owner = self._peer.uid if server.node.shared else self._pid * self._peer_known
        server.connections.add(self)
        tally(server.counts, self.owner, 1)
        server.loop.add_reader(sock, self._read)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        server = self._server
        server.connections.discard(self)
        tally(server.counts, self.owner, -1)
        server.waiting.discard(self)
        server.loop.remove_reader(self._sock)
        server.loop.remove_writer(self._sock)
        self._sock.close()
        for _, descriptors in self._outbox:
            wire.close_all(descriptors)
        self._outbox.clear()
        if self._in_call and self._task:
            server.service.engine.cancel(self._task)
        if self._stream:
            self._stream.end()

    def fail(self, error: Error) -> None:
        self._send(error, [])
        self.close()

    def send_heartbeat(self) -> None:
        if not self._outbox:
            self._queue(b"", [])

    def _read(self) -> None:
        # A stream is drained, so that a release is seen before a call that was made after it.
        for _ in range(_BURST if self._stream else 1):
            fds: list[int] = []
            try:
                message = self._receiver.receive(fds)
                if message is not None:
                    self._handle(LocalRequest.FromString(message), fds)
            except BlockingIOError:
                return
            except OSError:
                self.close()
            except (Error, DecodeError) as error:
                self.fail(as_error(error))
            finally:
                wire.close_all(fds)
            if self._closed or self._stalled:
                return

    def _handle(self, request: LocalRequest, fds: list[int]) -> None:
        server, method = self._server, request.method
        if server.node.shared and not self._peer_known:
            raise PermissionDeniedError(
                "this kernel does not say which user is calling: run a daemon for each user, "
                "and not `memlease serve --group`"
            )
        if self._in_call:
            raise InvalidArgumentError("a connection carries one call at a time: open another")
        if self._stream:
            self._stream.receive(request.body)
        elif method == "OpenLease":
            self._stream = LeaseStream(
                server.streams, self._peer, self._send, lambda _: self.close()
            )
            self._identify(self._stream)
            self._stream.receive(request.body)
        elif method == wire.FETCH_DESCRIPTORS:
            stream, descriptors = server.tickets.redeem(request.body.decode(errors="replace"))
            self._identify(stream)
            self._queue(LocalResponse(body=b"").SerializeToString(), descriptors)
        elif method == wire.RETURN_DESCRIPTORS:
            hold_ids = ExportSegmentsRequest.FromString(request.body).hold_ids
            server.streams.restore_descriptors(request.lease_token, hold_ids, fds)
            self._queue(LocalResponse(body=b"").SerializeToString(), [])
        elif method == wire.ISSUE_TOKEN:
            token = server.service.access.issue_token(self._peer)
            self._queue(LocalResponse(body=token.encode()).SerializeToString(), [])
        else:
            self._in_call = True
            self._task = server.service.call(
                method,
                request.body,
                self._peer,
                request.lease_token,
                request.tenant,
                request.request_id,
                self._answer,
            )
            if self._in_call and not self._closed:
                server.start_heartbeats(self)

    def _identify(self, stream: LeaseStream) -> None:
        if self._peer_known and not stream.identified:
            pidfd = None
            with contextlib.suppress(OSError):  # Linux 6.5 and later.
                pidfd = self._sock.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
            stream.identify(self._pid, pidfd)

    def _answer(self, outcome: Message | Error, descriptors: list[int]) -> None:
        self._in_call = False
        self._server.waiting.discard(self)
        self._send(outcome, descriptors)

    def _send(self, outcome: Message | Error, descriptors: list[int]) -> None:
        response = LocalResponse()
        if isinstance(outcome, Error):
            response.error.reason, response.error.message = outcome._reason, str(outcome)
            response.error.metadata.update(outcome._metadata())
        else:
            response.body = outcome.SerializeToString()
        self._queue(response.SerializeToString(), descriptors)

    def _queue(self, message: bytes, descriptors: list[int]) -> None:
        if self._closed:
            wire.close_all(descriptors)
            return
        *first, last = wire.packets(message)
        for packet in first:
            self._outbox.append((packet, []))
        self._outbox.append((last, descriptors))
        if not self._stalled:
            self._flush()

    def _flush(self) -> None:
        loop, outbox = self._server.loop, self._outbox
        try:
            while outbox:
                wire.send_packet(self._sock, *outbox[0])
                wire.close_all(outbox.popleft()[1])
        except BlockingIOError:
            # Stop reading from a client that does not read, so that the outbox stays small.
            if not self._stalled:
                self._stalled = True
                loop.remove_reader(self._sock)
                loop.add_writer(self._sock, self._flush)
        except OSError:
            self.close()
        else:
            if self._stalled:
                self._stalled = False
                loop.remove_writer(self._sock)
                loop.add_reader(self._sock, self._read)
