"""Whoever keeps descriptors through a restart, and hears how the daemon is: see sd_notify(3)."""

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
RESTART_STATUS = os.EX_TEMPFAIL  # The daemon has stopped in order to be started again.
_FIRST_FD = 3
_TIMEOUT = 2
_MOST_FOR_SYSTEMD = 9000  # It passes their names in one variable, of at most 128 KiB.


def send(sock: socket.socket, text: str, fds: Sequence[int] = (), *address: str) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    sock.sendmsg([text.encode()], rights, socket.MSG_NOSIGNAL, *address)


def receive(sock: socket.socket) -> tuple[dict[str, str], list[int]]:
    """Nothing at the socket's end."""
    text, ancillary, _, _ = sock.recvmsg(4096, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
    fds = [fd for _, _, data in ancillary for fd in array.array("i", data)]
    return dict(line.partition("=")[::2] for line in text.decode().splitlines()), fds


def systemd_store() -> int:
    """How many descriptors systemd would keep. Before its version 254, the unit has to say."""
    size = os.environ.get("FDSTORE", "")
    return int(size) if size.isdigit() and os.environ.get("NOTIFY_SOCKET") else 0


class DescriptorStore:
    """With neither systemd nor a supervisor above this process, it does nothing."""

    def __init__(self) -> None:
        self.kept: dict[str, int] = {}  # What an earlier daemon stored, by name.
        self._sock: socket.socket | None = None
        self._address: list[str] = []
        self._warned_at = -60.0
        self._storing = threading.Lock()
        self._room = min(systemd_store(), _MOST_FOR_SYSTEMD)
        env, us = os.environ, str(os.getpid())
        # Under systemd, a restart ends the supervisor too.
        self.outlasts_a_restart = (SUPERVISOR_FD in env) != bool(env.get("NOTIFY_SOCKET"))
        if SUPERVISOR_FD in env:
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._room = most - most // 8
            self._sock = socket.socket(fileno=int(env.pop(SUPERVISOR_FD)))
            said, fds = receive(self._sock)
            while "FDNAME" in said:
                if fds:  # Unless this process has no room for it.
                    self.kept[said["FDNAME"]] = fds[0]
                said, fds = receive(self._sock)
        elif address := env.get("NOTIFY_SOCKET"):
            self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._address = ["\0" + address[1:] if address[0] == "@" else address]
            if env.get("LISTEN_PID") == us and env.get("LISTEN_FDNAMES"):
                names = env["LISTEN_FDNAMES"].split(":")
                self.kept = {name: fd for fd, name in enumerate(names, _FIRST_FD)}
        self._stored = set(self.kept)
        if self._sock:
            patience = struct.pack("ll", _TIMEOUT, 0)
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
        period = env.get("WATCHDOG_USEC", "")
        watched = self._sock and period.isdigit() and env.get("WATCHDOG_PID", us) == us
        self.watchdog_seconds = int(period) / 1e6 if watched else 0.0

    def __bool__(self) -> bool:
        return self._sock is not None

    def tell(self, text: str, *fds: int) -> bool:
        """Says whether the message has gone."""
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
        """False if there is no room, where systemd would drop the descriptor and not say so."""
        with self._storing:
            # FDPOLL, or systemd would drop a descriptor that polls as an error, as a device's may.
            message = f"FDSTORE=1\nFDPOLL=0\nFDNAME={name}"
            if len(self._stored) < self._room and self.tell(message, fd):
                self._stored.add(name)
            return name in self._stored

    def remove(self, name: str) -> None:
        if self.tell(f"FDSTOREREMOVE=1\nFDNAME={name}"):
            self._stored.discard(name)

    def extend_timeout(self, seconds: float) -> None:
        self.tell(f"EXTEND_TIMEOUT_USEC={seconds * 1e6:.0f}")

    def catch_up(self) -> None:
        """Waits until it has done what it was told, so that removed memory is really free."""
        if self._sock is None:
            return
        reader, writer = os.pipe()
        self.tell("BARRIER=1", writer)
        os.close(writer)
        closed = select.poll()
        closed.register(reader)
        closed.poll(1000 * _TIMEOUT)
        os.close(reader)
