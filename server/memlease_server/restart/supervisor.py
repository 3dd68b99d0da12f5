"""The daemon's parent process, which stores the daemon's descriptors and restarts it if it dies.

The daemon sends systemd's notification messages to the supervisor, over an inherited socket. The
supervisor returns the descriptors over the same socket, because the environment has room for only a
limited number of names.

Imports take most of the start-up time, so the supervisor imports the daemon once and forks for each
start. Forking is safe because the supervisor never uses gRPC or CUDA.

If the supervisor itself runs under systemd, it forwards the daemon's status to systemd.
"""

import contextlib
import ctypes
import gc
import logging
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from memlease_server.descriptor_store import (
    RESTART_STATUS,
    SUPERVISOR_FD,
    DescriptorStore,
    receive,
    send,
)

log = logging.getLogger("memlease")

_WATCHDOG_USEC = "30000000"
_LONGEST_PAUSE = 5.0
_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_TRIES_TO_SAVE = 3
_NOT_FORWARDED = {"FDSTORE", "FDSTOREREMOVE", "BARRIER", "WATCHDOG"}
SIGNALS = (*_STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR2)


class Supervisor:
    """Runs the daemon in a child process, and acts as its descriptor store and watchdog."""

    def __init__(self, serve: Callable[[], object]) -> None:
        """`serve` is called in the child. It runs the daemon, and exits the process."""
        self._serve = serve
        self._systemd = DescriptorStore()
        self._period = int(os.environ.setdefault("WATCHDOG_USEC", _WATCHDOG_USEC)) / 1e6
        self._stored = self._systemd.inherited
        for name in self._stored:
            self._systemd.remove(name)
        self._pid = 0
        self._ready = self._stopping = False
        # Set after a requested restart, when the code on disk may be newer than the imported code.
        self._may_be_upgraded = False

    def run(self) -> int:
        """Run the daemon, restarting it as needed, until it stops. Return the exit status."""
        for number in SIGNALS:
            signal.signal(number, self._forward_signal)
        # The parent process may have left SIGCHLD ignored, which would break waitpid.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        has_served, pause, tries = len(self._stored) > 1, 0.0, 0
        while True:
            status = self._run_daemon()
            has_served |= self._ready
            tries += self._stopping
            if status == 0:
                return 0
            # A daemon that never served has no memory to keep. A setting or the driver is bad, so
            # another attempt would fail too.
            if not has_served:
                if status < 0:
                    log.error("the daemon ended with signal %d as it started", -status)
                return status if status > 0 else 1
            # If the daemon dies while stopping, restart it to save the memory that is stored here.
            # A single stored descriptor is only the lock file.
            if self._stopping and (len(self._stored) <= 1 or tries > _TRIES_TO_SAVE):
                return max(status, 0)
            if status == RESTART_STATUS:
                if self._systemd:
                    return status
                self._may_be_upgraded = True
            else:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                log.warning("the daemon ended with %s: starting it again", how)
            pause = 0.0 if self._ready else min(2 * pause + 0.01, _LONGEST_PAUSE)
            time.sleep(0 if self._stopping else pause)

    def _forward_signal(self, number: int, _: object) -> None:
        self._stopping |= number in _STOP_SIGNALS
        # A daemon that is still starting needs no reload or restart: it reads the settings anyway.
        if self._pid and (self._ready or self._stopping):
            os.kill(self._pid, signal.SIGTERM if self._stopping else number)

    def _run_daemon(self) -> int:
        """Run the daemon once, and return its exit status, or minus the signal that killed it."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ready = False
        # Block the signals until the parent and the child each have their own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if not (pid := os.fork()):
            gc.freeze()  # Otherwise a collection copies 10 MiB of pages that the two share.
            ours.close()
            self._become_daemon(theirs.detach())
        self._pid = pid
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        theirs.close()
        if self._stopping:
            os.kill(pid, signal.SIGTERM)
        with ours, contextlib.suppress(ConnectionError):
            for name, fd in self._stored.items():
                send(ours, f"FDNAME={name}", [fd])
            send(ours, "READY=1")
            self._listen(ours)
        self._pid = 0
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _become_daemon(self, sock: int) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
            for number in SIGNALS:  # They stay blocked until the daemon can handle them.
                signal.signal(number, signal.SIG_DFL)
            for fd in self._stored.values():
                os.close(fd)
            os.environ.pop("WATCHDOG_PID", None)
            os.environ[SUPERVISOR_FD] = str(sock)
            if self._may_be_upgraded:
                os.set_inheritable(sock, True)
                os.execv(
                    sys.executable, [sys.executable, "-P", "-m", "memlease_server", *sys.argv[1:]]
                )
            self._serve()
        except BaseException:
            log.exception("the daemon has failed")
        os._exit(1)

    def _listen(self, sock: socket.socket) -> None:
        """Handle the daemon's messages until it exits. Kill it if its watchdog deadline passes."""
        period, deadline = self._period or math.inf, math.inf
        readable = select.poll()
        readable.register(sock, select.POLLIN)
        while True:
            if feed_within := self._systemd.watchdog_seconds / 3:
                self._systemd.notify("WATCHDOG=1")
            wait = min(max(deadline - time.monotonic(), 0), feed_within or 3600)
            if not readable.poll(1000 * wait):
                if time.monotonic() >= deadline:
                    log.error("the daemon has hung for %g s", period)
                    os.kill(self._pid, signal.SIGKILL)
                    deadline = math.inf
                continue
            fields, fds = receive(sock)
            if not fields:
                return
            if not fields.keys() & _NOT_FORWARDED:
                self._systemd.notify("\n".join(map("=".join, fields.items())))
            self._ready |= "READY" in fields
            if "READY" in fields or "WATCHDOG" in fields:
                deadline = time.monotonic() + period
            elif "STOPPING" in fields:
                period = deadline = math.inf
                self._stopping |= fields.get("STATUS") == "Stopping"
            if (name := fields.get("FDNAME", "")) in self._stored:
                os.close(self._stored.pop(name))
            if "FDSTORE" in fields and fds:
                self._stored[name] = fds.pop()
            for fd in fds:
                os.close(fd)
