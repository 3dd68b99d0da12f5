"""The protocol's limits and names, and the framing of messages on the local socket."""

import array
import operator
import os
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import message_factory
from google.protobuf.descriptor import FileDescriptor

from memlease_common.errors import InvalidArgumentError, OutOfMemoryError, quote
from memlease_common.v1 import barrier_pb2, buffer_pb2, memory_pb2, stats_pb2

LOCAL_SOCKET = "local.sock"
GRPC_SOCKET = "grpc.sock"

REVISION = 2  # The revision of the API.
MAX_MESSAGE = 8 << 20
MAX_DATA = 2 << 20  # In one read or write.
MAX_DESCRIPTORS = 64  # In one response.
MAX_EXTENTS = 262_144
MAX_NAME = 255
MAX_PAGE = 5000  # Buffers in one response of ListBuffers.
TABLE_NAME = "(small values)"  # In listings, for the memory of a table and for its lost values.
MAX_RECEIVERS = 64  # Channels, and pids, that one send names.
MAX_COMMAND = 1000  # Characters of a command line.
MAX_REGIONS = 256  # That the statistics show for one lease.
EXIT_NOTE_BYTES = 512  # At the end of a counter page.
MAX_RANKS = 65_536
BARRIER_SECONDS = 300.0
# A barrier fails this long before its caller's gRPC deadline, so that its error still arrives.
BARRIER_GRACE = 1.0
_MAX_PACKET = 64 << 10
_MAX_SOCKET_PATH = 107

FETCH_DESCRIPTORS = "FetchDescriptors"
RETURN_DESCRIPTORS = "ReturnDescriptors"
ISSUE_TOKEN = "IssueToken"
AUTHORIZATION_KEY = "authorization"
LEASE_KEY = "memlease-lease"
TENANT_KEY = "memlease-tenant"
REQUEST_KEY = "memlease-request-id"
ERROR_DOMAIN = "memlease"
COUNTER_PAGE_BYTES = 4096

BUFFER_STATES = {
    buffer_pb2.BUFFER_STATE_RESIDENT: "resident",
    buffer_pb2.BUFFER_STATE_PINNED_HOST: "pinned_host",
    buffer_pb2.BUFFER_STATE_DISK: "disk",
    buffer_pb2.BUFFER_STATE_LOST: "lost",
}

_TENANT = re.compile(r"([0-9]{1,10}/)?[A-Za-z0-9._-]{0,64}")
_ANCILLARY = socket.CMSG_SPACE(MAX_DESCRIPTORS * array.array("i").itemsize)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_TRUNC)
_DESCRIPTORS_LOST = int(socket.MSG_CTRUNC)


class Method(NamedTuple):
    name: str
    service: str
    request: Any
    response: Any


def _methods(file: FileDescriptor) -> Iterator[Method]:
    for service in file.services_by_name.values():
        for method in service.methods:
            request = message_factory.GetMessageClass(method.input_type)
            response = message_factory.GetMessageClass(method.output_type)
            yield Method(method.name, service.full_name, request, response)


METHODS = {
    method.name: method
    for module in (memory_pb2, barrier_pb2, stats_pb2)
    for method in _methods(module.DESCRIPTOR)
}


def list_all(call: Callable[[str, Any], Any], **which: Any) -> Iterator[buffer_pb2.Buffer]:
    """Yield the buffers on every page of ListBuffers. `which` are fields of its request."""
    for page in pages_of(call, **which):
        yield from page.buffers


def pages_of(call: Callable[[str, Any], Any], **which: Any) -> Iterator[Any]:
    request = memory_pb2.ListBuffersRequest(page_size=MAX_PAGE, **which)
    while True:
        yield (page := call("ListBuffers", request))
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def check_name(name: str, what: str = "buffer's name", least: int = 1) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a {what} is a string, not {type(name).__name__}")
    try:
        if least <= len(name.encode()) <= MAX_NAME:
            return name
    except UnicodeEncodeError:
        pass
    raise InvalidArgumentError(
        f"a {what} is {least} to {MAX_NAME} bytes of UTF-8, which {quote(name)} is not"
    )


def check_tenant(label: str) -> str:
    if not _TENANT.fullmatch(label):
        raise InvalidArgumentError(
            f"{quote(label)} cannot be a tenant: use up to 64 letters, digits, '.', '-' and '_'"
        )
    return label


def check_rank(size: int, rank: int) -> None:
    if not 0 <= operator.index(rank) < operator.index(size) <= MAX_RANKS:
        raise InvalidArgumentError(
            f"rank {rank} of {size} is impossible: a size is 1 to {MAX_RANKS}, "
            "and ranks count from 0"
        )


def socket_path(runtime_dir: Path, name: str = LOCAL_SOCKET) -> str:
    path = str(runtime_dir / name)
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise InvalidArgumentError(
            f"the socket path {quote(path)} is too long: Linux allows {_MAX_SOCKET_PATH} bytes. "
            "Choose a shorter runtime directory"
        )
    return path


def packets(message: bytes) -> list[bytes]:
    """Split a message into packets. The first byte of each says whether more packets follow."""
    if len(message) <= _MAX_PACKET:
        return [b"\0" + message]
    return [
        bytes([start + _MAX_PACKET < len(message)]) + message[start : start + _MAX_PACKET]
        for start in range(0, len(message), _MAX_PACKET)
    ]


def send_packet(
    sock: socket.socket, packet: bytes, fds: Sequence[int] = (), flags: int = 0
) -> None:
    if fds:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
        sock.sendmsg([packet], [rights], flags)
    else:
        sock.send(packet, flags)


class Receiver:
    """Reassembles the messages of one connection from their packets."""

    def __init__(self, sock: socket.socket, *, descriptors: bool) -> None:
        self._sock = sock
        self._room = _ANCILLARY if descriptors else 0  # With no room, the kernel closes them.
        self._partial = bytearray()

    def receive(self, fds: list[int]) -> bytes | None:
        """Read a packet, add its descriptors to `fds`, and return a message if it ends one."""
        packet, ancillary, flags, _ = self._sock.recvmsg(
            _MAX_PACKET + 1, self._room, _RECEIVE_FLAGS
        )
        for _, _, data in ancillary:
            fds.extend(array.array("i", data))
        if not packet:
            raise ConnectionResetError("the connection was closed")
        if flags & _DESCRIPTORS_LOST and self._room:
            raise out_of_descriptors()
        if flags & _TRUNCATED or packet[0] > 1:
            raise InvalidArgumentError(
                f"a packet is a flag of 0 or 1 and at most {_MAX_PACKET} bytes: see local.proto"
            )
        if not packet[0] and not self._partial:
            return packet[1:]
        self._partial += packet[1:]
        if len(self._partial) > MAX_MESSAGE:
            raise too_large()
        if packet[0]:
            return None
        message, self._partial = bytes(self._partial), bytearray()
        return message


def too_large() -> InvalidArgumentError:
    return InvalidArgumentError(f"a message is at most {MAX_MESSAGE} bytes: send it in parts")


def out_of_descriptors() -> OutOfMemoryError:
    return OutOfMemoryError(
        f"process {os.getpid()} has run out of file descriptors: raise its `ulimit -n`",
        "descriptors",
    )


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)
