"""A gRPC stream on its own HTTP/2 connection, with one request and one response at a time.

gRPC's library passes each message through three threads, and cannot be used in a forked child. This
module drives `h2` from the caller's thread, so it is quicker and works after a fork.
"""

import select
import socket
import ssl
import struct
import time

import h2.config
import h2.connection
import h2.events
import h2.exceptions

from memlease_common.signals import raise_if_from_handler
from memlease_common.tasks import POLL_SECONDS, raise_if_cancelled

_MESSAGE = struct.Struct(">BI")  # Not compressed, and the length.
_CALL = 1  # The id of the connection's only stream.
_FRAME_HEADER, _GOAWAY = 9, 7
_MAX_RESPONSE = 1 << 18
_NOT_READY = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError


class Lost(Exception):
    """The call has failed, and should be closed."""


class Ended(Lost):
    def __init__(self, trailers: dict[str, str]) -> None:
        super().__init__("it has ended the call")
        self.trailers = trailers


class Http2Stream:
    """One gRPC stream, which owns its socket. Every failure of the connection raises `Lost`."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._poller = sock, select.poll()
        sock.setblocking(False)
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="latin1"))
        self._unread = self._unsent = self._response = b""
        self._headers: dict[str, str] = {}
        self._failure: Lost | None = None
        self._has_settings = self._stopping = False
        self.sent_bytes = 0

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def start(self, headers: dict[str, str], deadline: float) -> None:
        """Open the stream once the server's settings have arrived. A failure is safe to retry."""
        self._h2.initiate_connection()
        while not self._has_settings:
            self._step(deadline)
        self._raise_failure()
        every = {":method": "POST", **headers, "content-type": "application/grpc", "te": "trailers"}
        self._h2.send_headers(_CALL, list(every.items()))

    def is_open(self) -> bool:
        """Return whether the stream is still open, as far as is known without sending anything."""
        self._poller.register(self._socket, select.POLLIN)
        if self._poller.poll(0):
            self._receive()
        return not (self._failure or self._stopping)

    def ask(self, request: bytes, deadline: float) -> bytes:
        """Send a request, which must fit in one frame of 16 KiB, and return the response."""
        message = _MESSAGE.pack(0, len(request)) + request
        while self._failure or self._h2.local_flow_control_window(_CALL) < len(message):
            self._step(deadline)
        self._h2.send_data(_CALL, message)
        self.sent_bytes += len(message)
        while len(self._response) < _MESSAGE.size + int.from_bytes(self._response[1:5]):
            self._step(deadline)
        response, self._response = self._response, b""
        return response[_MESSAGE.size :]

    def _step(self, deadline: float) -> None:
        """Send what it can, and read whatever arrives within `POLL_SECONDS`."""
        self._raise_failure()
        raise_if_cancelled()
        self._send()
        self._poller.register(self._socket, select.POLLIN | select.POLLOUT * bool(self._unsent))
        left = deadline - time.monotonic()
        if self._poller.poll(1000 * min(max(left, 0), POLL_SECONDS)):
            self._receive()
        if left <= 0:  # Noted after one last read, in case this process was the one that stalled.
            self._fail(Lost("timed out"))

    def _send(self) -> None:
        self._unsent += self._h2.data_to_send()
        try:
            if self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except _NOT_READY:
            pass
        except OSError:
            raise_if_from_handler()
            # The server may have answered before it closed, so the next read decides.
            self._unsent = b""

    def _receive(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except _NOT_READY:
            return
        except OSError as error:
            raise_if_from_handler()
            self._fail(Lost(str(error)))
            return
        if not data:
            self._fail(Lost("it has closed the connection"))
        self._unread += data
        while len(self._unread) >= _FRAME_HEADER and not self._failure:
            length = int.from_bytes(self._unread[:3])
            if length > self._h2.max_inbound_frame_size or len(self._response) > _MAX_RESPONSE:
                self._fail(Lost("what it sends is not gRPC"))
            if len(self._unread) < (end := _FRAME_HEADER + length):
                return
            frame, self._unread = self._unread[:end], self._unread[end:]
            self._take(frame)

    def _take(self, frame: bytes) -> None:
        # h2 refuses every frame after a GOAWAY, though a server that is stopping still answers the
        # calls that it has accepted. So h2 is not shown that frame.
        if frame[3] == _GOAWAY:
            self._stopping = True
            if int.from_bytes(frame[_FRAME_HEADER:][:4]) < _CALL:
                self._fail(Ended({}))
            return
        try:
            for event in self._h2.receive_data(frame):
                self._handle(event)
        except h2.exceptions.ProtocolError as error:
            self._fail(Lost(f"what it sends is not gRPC: {error}"))

    def _handle(self, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.DataReceived):
            self._response += event.data
            self._h2.acknowledge_received_data(event.flow_controlled_length, _CALL)
        elif isinstance(event, h2.events.RemoteSettingsChanged):
            self._has_settings = True
        elif isinstance(event, h2.events.ResponseReceived | h2.events.TrailersReceived):
            self._headers.update((str(name), str(value)) for name, value in event.headers)
            if (status := self._headers.get(":status")) != "200":  # The body is a proxy's page.
                self._fail(Lost(f"it answers with HTTP status {status}"))
        elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
            self._fail(Ended(self._headers))

    def _fail(self, failure: Lost) -> None:
        """Save the first failure for the next wait, so that an earlier response is not lost."""
        self._failure = self._failure or failure

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
