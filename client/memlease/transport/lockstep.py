"""A gRPC call on its own HTTP/2 connection (RFC 9113), a request and a response at a time.

gRPC's library passes a message through three threads, which makes a barrier slower than Gloo's, and
no child of a process that has used it can use it again. This has no thread, and forks freely. With
one small message in flight at most, the server's flow-control window never fills.
"""

import contextlib
import select
import socket
import struct
import time

import hpack

from memlease.common.shield import check_interruption

SLICE = 0.1  # Between two looks for an interruption.

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # 24 bits of length and 8 of kind, flags, and the stream.
_MESSAGE = struct.Struct(">BI")  # Not compressed, and the length.
_DATA, _HEADERS, _, _RESET, _SETTINGS, _, _PING, _GO_AWAY, _WINDOW, _CONTINUATION = range(10)
_ACK = _END_STREAM = 0x1
_END_HEADERS, _PADDED, _PRIORITY = 0x4, 0x8, 0x20
_NO_PUSH = struct.pack(">HI", 2, 0)
_CONNECTION, _CALL = 0, 1
_MAX_FRAME = 1 << 14
_MAX_HELD = 1 << 18  # Of headers, or of a response.


class Ended(ConnectionError):
    def __init__(self, trailers: dict[str, str]) -> None:
        super().__init__("it has ended the call")
        self.trailers = trailers


class Lockstep:
    """It owns the socket. Every failure is an `OSError`, after which it should be closed."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket, self._poller = sock, select.poll()
        sock.settimeout(SLICE)
        self._poller.register(sock, select.POLLIN)
        self._decoder = hpack.Decoder(_MAX_HELD)
        self._unread = self._headers = self._response = b""
        self._greeted = self._ending = self._stopping = False
        self._consumed = 0

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()

    def start(self, headers: dict[str, str], deadline: float) -> None:
        """Waits for the server's greeting, so that a failure here can be tried again."""
        self._socket.sendall(_PREFACE)
        self._send(_SETTINGS, 0, _CONNECTION, _NO_PUSH)
        while not self._greeted:
            self._next_frame(deadline)
        every = {":method": "POST", **headers, "content-type": "application/grpc", "te": "trailers"}
        self._send(_HEADERS, _END_HEADERS, _CALL, hpack.Encoder().encode(every.items()))

    def is_open(self) -> bool:
        """As far as can be known without asking."""
        try:
            while self._unread or self._poller.poll(0):
                self._next_frame(0)
        except InterruptedError:
            raise
        except OSError:
            return False
        return not self._stopping

    def ask(self, request: bytes, deadline: float) -> bytes:
        self._send(_DATA, 0, _CALL, _MESSAGE.pack(0, len(request)) + request)
        while len(self._response) < _MESSAGE.size + int.from_bytes(self._response[1:5]):
            self._next_frame(deadline)
        response, self._response = self._response, b""
        return response[_MESSAGE.size :]

    def _next_frame(self, deadline: float) -> None:
        self._fill(_FRAME.size, deadline)
        first, flags, _ = _FRAME.unpack_from(self._unread)
        length, kind = divmod(first, 256)
        if length > _MAX_FRAME or len(self._headers) + len(self._response) > _MAX_HELD:
            raise ConnectionError("what it sends is not gRPC")
        self._fill(end := _FRAME.size + length, deadline)
        body, self._unread = self._unread[_FRAME.size : end], self._unread[end:]
        if kind in (_DATA, _HEADERS) and flags & _PADDED:
            body = body[1 : length - int.from_bytes(body[:1])]

        if kind == _DATA:
            self._response += body
            self._reopen_window(length)
        elif kind == _HEADERS:
            self._ending = bool(flags & _END_STREAM)
            self._add_headers(body[5:] if flags & _PRIORITY else body, flags)
        elif kind == _CONTINUATION:
            self._add_headers(body, flags)
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._greeted = True
            self._reply(kind, _ACK, _CONNECTION, body if kind == _PING else b"")
        elif kind == _RESET or (kind == _GO_AWAY and int.from_bytes(body[:4]) < _CALL):
            raise Ended({})
        elif kind == _GO_AWAY:
            self._stopping = True  # It may still answer what it has been asked.

    def _add_headers(self, part: bytes, flags: int) -> None:
        self._headers += part
        if flags & _END_HEADERS:
            try:
                headers = self._decoder.decode(self._headers, raw=True)
            except hpack.HPACKError as error:
                raise ConnectionError(f"what it sends is not gRPC: {error}") from None
            self._headers = b""
            if self._ending:
                raise Ended({str(key, "latin1"): str(value, "latin1") for key, value in headers})

    def _reopen_window(self, length: int) -> None:
        self._consumed += length
        if self._consumed > _MAX_FRAME:
            for stream in _CONNECTION, _CALL:
                self._reply(_WINDOW, 0, stream, self._consumed.to_bytes(4))
            self._consumed = 0

    def _fill(self, size: int, deadline: float) -> None:
        while len(self._unread) < size:
            try:
                if not (data := self._socket.recv(_MAX_FRAME)):
                    raise ConnectionError("it has closed the connection")
                self._unread += data
            except TimeoutError as error:
                check_interruption()
                if error.errno or time.monotonic() >= deadline:  # With a number, the kernel's.
                    raise

    def _reply(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        """A server may have answered and gone. Reading on tells which."""
        with contextlib.suppress(OSError):
            self._send(kind, flags, stream, body)

    def _send(self, kind: int, flags: int, stream: int, body: bytes) -> None:
        self._socket.sendall(_FRAME.pack(len(body) << 8 | kind, flags, stream) + body)
