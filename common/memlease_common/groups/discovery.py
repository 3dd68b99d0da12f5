"""How a job's nodes learn the port of the mm_server that its rank 0 has started.

The system chooses the port, so it is never another job's. Rank 0 puts the port in the job's
TCPStore. In a job with no store, the server reports its port by UDP on MASTER_PORT, which leaves
the TCP port of that number free for PyTorch.
"""

import errno
import os
import select
import socket
import struct
import time
import warnings

from memlease_common import network, runtime
from memlease_common.errors import DaemonUnavailableError, Error, explained
from memlease_common.groups.protocol import WHICH_PORT
from memlease_common.signals import raise_if_from_handler, suppress
from memlease_common.tasks import raise_if_cancelled

_STARTUP_SECONDS = 60.0
_ANSWER_SECONDS = 0.5
_REBIND_SECONDS = 2.0
_REMEDY = "set MEMLEASE_COORDINATOR to an mm_server or to etcd"
# TCPStore's requests. Its own client would load PyTorch into every relay.
_VALIDATE, _SET, _ADD = struct.pack("=BI", 0, 0x3C85F7CE), b"\1", b"\4"

_served: dict[str, int] = {}


def start_mm_server(host: str, port: int, *udp_fds: int) -> int:
    """Start an mm_server and return its port, which it also reports on the UDP sockets."""
    import subprocess

    address = network.target(host, port, least_port=0)
    warning = network.exposure(address)
    arguments = [address, str(os.getpid()), *map(str, udp_fds)]
    server = runtime.start_server(
        "memlease_server.mm_server", arguments, stdout=subprocess.PIPE, pass_fds=udp_fds
    )
    poller = select.poll()
    with server.stdout or open(os.devnull, "rb") as output:
        poller.register(output, select.POLLIN)
        line = output.readline().decode().strip() if poller.poll(_STARTUP_SECONDS * 1000) else ""
    if line.isdigit():
        if warning:
            warnings.warn(warning, stacklevel=3)
        return int(line)
    server.kill()
    raise Error(line or "the barrier's server did not start: see its error output")


def serve(coordinator: str, group: str) -> None:
    """Start the job's mm_server and publish its port. Rank 0 calls this for each group."""
    if not network.is_indirect(coordinator):
        return
    ((host, port),) = network.endpoints(coordinator)
    with explained(f"start this job's coordinator at {network.target(host, port)}"):
        if coordinator.startswith(network.STORE):
            if coordinator not in _served:
                _served[coordinator] = start_mm_server(_listening_host(host), 0)
            _ask_store(host, port, group, publish=_served[coordinator])
        elif coordinator not in _served and (answering := _bind(host, port)):
            with answering:
                _served[coordinator] = start_mm_server(_listening_host(host), 0, answering.fileno())


def find(coordinator: str, group: str) -> str:
    """Return HOST:PORT. Ask again if nothing listens there, since the job may have restarted."""
    if not network.is_indirect(coordinator):
        return coordinator
    ((host, port),) = network.endpoints(coordinator)
    if coordinator.startswith(network.STORE):
        found, advice = _ask_store(host, port, group), ""
    else:
        found, advice = _ask_by_udp(host, port), f". If UDP cannot reach it, {_REMEDY}"
    if not 0 < found < 1 << 16:
        raise DaemonUnavailableError(f"rank 0 has not called Group.from_env() there{advice}")
    return network.target(host, found)


def _listening_host(host: str) -> str:
    """Return the address to listen on. Debian maps a machine's own name to loopback."""
    address = str(socket.getaddrinfo(host, None)[0][4][0])
    if network.is_loopback(address) and not network.is_loopback(host):
        return "::" if ":" in address else "0.0.0.0"
    return host


def _bind(host: str, port: int) -> socket.socket | None:
    """Bind the UDP port. Return None if the job's earlier mm_server still answers on it."""
    family, kind, _, _, address = socket.getaddrinfo(
        _listening_host(host), port, type=socket.SOCK_DGRAM
    )[0]
    deadline = time.monotonic() + _REBIND_SECONDS
    with socket.socket(family, kind) as sock:
        while time.monotonic() < deadline:
            raise_if_cancelled()
            try:
                sock.bind(address)
                return sock.dup()
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            time.sleep(0.05)
    if _ask_by_udp(host, port):
        return None
    raise Error(
        f"cannot listen on UDP port {port}, which another program has: "
        f"choose another MASTER_PORT, or {_REMEDY}"
    )


def _ask_by_udp(host: str, port: int) -> int:
    """Return the mm_server's port, or 0 if there is no answer."""
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM):
            # Not connected, since a server with several addresses may answer from another.
            with suppress(OSError), socket.socket(family, kind) as sock:
                sock.sendto(WHICH_PORT, address)
                poller = select.poll()
                poller.register(sock, select.POLLIN)
                if poller.poll(1000 * _ANSWER_SECONDS) and (answer := sock.recv(8)).isdigit():
                    return int(answer)
    return 0


def _ask_store(host: str, port: int, group: str, publish: int = 0) -> int:
    """Return the published port, or 0. Adding 0 to a key reads the key without waiting for it."""
    key = _sized(f"/memlease/{group}")
    request = _VALIDATE + (_SET + key + _sized(str(publish)) if publish else b"")
    seconds = runtime.daemon_timeout()
    try:
        with socket.create_connection((host, port), seconds) as sock, sock.makefile("rb") as file:
            sock.sendall(request + _ADD + key + struct.pack("=q", 0))
            return int(struct.unpack("=q", file.read(8))[0])
    except struct.error:
        why = "it has closed the connection"
    except OSError as error:
        raise_if_from_handler()
        why = str(error)
    raise DaemonUnavailableError(
        f"PyTorch's store at {network.target(host, port)} does not answer ({why}): "
        f"see whether the job still runs there, or {_REMEDY}"
    )


def _sized(text: str) -> bytes:
    data = text.encode()
    return struct.pack("=Q", len(data)) + data
