"""The daemon's connection to its descriptor store, which is systemd or the supervisor.

Memory exists for as long as some process has a descriptor of it. The store holds a copy of each
descriptor while the daemon restarts, and also receives the daemon's status. See sd_notify(3).
"""

import array
import logging
import os
import resource
import select
import socket
import struct
import threading
import time
from collections.abc import Sequence

log = logging.getLogger("memlease")

SUPERVISOR_FD = "MEMLEASE_SUPERVISOR_FD"
RESTART_STATUS = os.EX_TEMPFAIL  # The exit status with which the daemon requests a restart.
_FIRST_FD = 3  # The number of the first descriptor that systemd passes to a service.
_TIMEOUT_SECONDS = 2
# systemd passes all the descriptors' names in one variable, which holds at most 128 KiB.
_MAX_SYSTEMD_FDS = 9000


def send(sock: socket.socket, text: str, fds: Sequence[int] = (), *address: str) -> None:
    """Send one message of KEY=VALUE lines, with any descriptors attached."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sock.sendmsg([text.encode()], rights, socket.MSG_NOSIGNAL, *address)


def receive(sock: socket.socket) -> tuple[dict[str, str], list[int]]:
    """Return the fields and descriptors of one message. Both are empty once the peer has closed."""
    text, ancillary, _, _ = sock.recvmsg(4096, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, data in ancillary for fd in array.array("i", data)]
    return dict(line.partition("=")[::2] for line in text.decode().splitlines()), fds


def systemd_store_size() -> int:
    """Return how many descriptors systemd will store for this service, or 0.

    systemd sets FDSTORE from version 254 on. With an older version, the unit file must set it.
    """
    size = os.environ.get("FDSTORE", "")
    return int(size) if size.isdigit() and os.environ.get("NOTIFY_SOCKET") else 0


class DescriptorStore:
    """Stores descriptors with systemd or the supervisor, and reports the daemon's status.

    If this process runs under neither, the object is false and its methods do nothing.
    """

    def __init__(self) -> None:
        # The descriptors that an earlier daemon stored, by name.
        self.inherited: dict[str, int] = {}
        self._sock: socket.socket | None = None
        self._address: list[str] = []
        self._warned_at = -60.0
        self._store_lock = threading.Lock()
        self._capacity = min(systemd_store_size(), _MAX_SYSTEMD_FDS)
        env, own_pid = os.environ, str(os.getpid())
        # With both systemd and a supervisor, a requested restart also ends the supervisor, and the
        # descriptors that it holds are closed.
        self.survives_restart = (SUPERVISOR_FD in env) != bool(env.get("NOTIFY_SOCKET"))
        if SUPERVISOR_FD in env:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._capacity = limit - limit // 8
            self._sock = socket.socket(fileno=int(env.pop(SUPERVISOR_FD)))
            fields, fds = receive(self._sock)
            while "FDNAME" in fields:
                if fds:  # The descriptor is missing if this process is at its limit.
                    self.inherited[fields["FDNAME"]] = fds[0]
                fields, fds = receive(self._sock)
        elif address := env.get("NOTIFY_SOCKET"):
            self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._address = ["\0" + address[1:] if address[0] == "@" else address]
            if env.get("LISTEN_PID") == own_pid and env.get("LISTEN_FDNAMES"):
                names = env["LISTEN_FDNAMES"].split(":")
                self.inherited = {name: fd for fd, name in enumerate(names, _FIRST_FD)}
        self._stored = set(self.inherited)
        if self._sock:
            timeout = struct.pack("ll", _TIMEOUT_SECONDS, 0)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        period = env.get("WATCHDOG_USEC", "")
        watched = self._sock and period.isdigit() and env.get("WATCHDOG_PID", own_pid) == own_pid
        self.watchdog_seconds = int(period) / 1e6 if watched else 0.0

    def __bool__(self) -> bool:
        return self._sock is not None

    def notify(self, text: str, *fds: int) -> bool:
        """Send a message, and return whether it was sent."""
        if self._sock is None:
            return False
        try:
            send(self._sock, text, fds, *self._address)
        except OSError as error:
            if time.monotonic() > self._warned_at + 60:
                self._warned_at = time.monotonic()
                log.warning("cannot reach the supervisor or systemd: %s", error)
            return False
        return True

    def store(self, name: str, fd: int) -> bool:
        """Store a copy of `fd` under `name`, and return whether the store now has it.

        The count is checked here, because systemd silently drops a descriptor when it is full.
        """
        with self._store_lock:
            # Without FDPOLL=0, systemd drops a descriptor that polls as an error, as a GPU's may.
            message = f"FDSTORE=1\nFDPOLL=0\nFDNAME={name}"
            if len(self._stored) < self._capacity and self.notify(message, fd):
                self._stored.add(name)
            return name in self._stored

    def remove(self, name: str) -> None:
        if self.notify(f"FDSTOREREMOVE=1\nFDNAME={name}"):
            self._stored.discard(name)

    def extend_timeout(self, seconds: float) -> None:
        """Ask systemd for `seconds` more before it treats the daemon as stuck."""
        self.notify(f"EXTEND_TIMEOUT_USEC={seconds * 1e6:.0f}")

    def wait_until_processed(self) -> None:
        """Wait until the store has handled all earlier messages, so that removed memory is free."""
        if self._sock is None:
            return
        reader, writer = os.pipe()
        self.notify("BARRIER=1", writer)
        os.close(writer)
        closed = select.poll()
        closed.register(reader)
        closed.poll(1000 * _TIMEOUT_SECONDS)
        os.close(reader)
