"""The daemon's parent process: it keeps the daemon's descriptors, and starts it again.

It speaks systemd's protocol, on a socket that the daemon inherits. The descriptors go back over
that too, since the environment has room for few names.

Most of a start is imports, so it has done those, and forks. It has used neither gRPC nor CUDA.

If it is itself a service of systemd's, it passes on how the daemon is.
"""

import contextlib
import ctypes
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
_STOPS = (signal.SIGTERM, signal.SIGINT)
_TRIES_TO_SAVE = 3
_NOT_PASSED_ON = {"FDSTORE", "FDSTOREREMOVE", "BARRIER", "WATCHDOG"}
SIGNALS = (*_STOPS, signal.SIGHUP, signal.SIGUSR2)


class Supervisor:
    def __init__(self, serve: Callable[[], object]) -> None:
        """`serve` runs the daemon, and exits."""
        self._serve = serve
        self._systemd = DescriptorStore()
        self._period = int(os.environ.setdefault("WATCHDOG_USEC", _WATCHDOG_USEC)) / 1e6
        self._kept = self._systemd.kept
        for name in self._kept:
            self._systemd.remove(name)
        self._pid = 0
        self._ready = self._stopping = False
        self._upgraded = False  # Perhaps: then what this process has imported is out of date.

    def run(self) -> int:
        for number in SIGNALS:
            signal.signal(number, self._pass_on)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Its starter may have ignored children.
        has_served, pause, tries = len(self._kept) > 1, 0.0, 0
        while True:
            status = self._run_daemon()
            has_served |= self._ready
            tries += self._stopping
            if status == 0:
                return 0
            if not has_served:  # Then there is nothing to keep, and a setting or the driver is bad.
                if status < 0:
                    log.error("the daemon ended with signal %d as it started", -status)
                return status if status > 0 else 1
            # One that dies in a stop has yet to save what is kept here, besides the lock.
            if self._stopping and (len(self._kept) <= 1 or tries > _TRIES_TO_SAVE):
                return max(status, 0)
            if status == RESTART_STATUS:
                if self._systemd:
                    return status
                self._upgraded = True
            else:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                log.warning("the daemon ended with %s: starting it again", how)
            pause = 0.0 if self._ready else min(2 * pause + 0.01, _LONGEST_PAUSE)
            time.sleep(0 if self._stopping else pause)

    def _pass_on(self, number: int, _: object) -> None:
        self._stopping |= number in _STOPS
        # One that is still starting reads the settings anyway.
        if self._pid and (self._ready or self._stopping):
            os.kill(self._pid, signal.SIGTERM if self._stopping else number)

    def _run_daemon(self) -> int:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ready = False
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # Until each side has its own handlers.
        if not (pid := os.fork()):
            ours.close()
            self._become_daemon(theirs.detach())
        self._pid = pid
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        theirs.close()
        if self._stopping:
            os.kill(pid, signal.SIGTERM)
        with ours, contextlib.suppress(ConnectionError):
            for name, fd in self._kept.items():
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
            for fd in self._kept.values():
                os.close(fd)
            os.environ.pop("WATCHDOG_PID", None)
            os.environ[SUPERVISOR_FD] = str(sock)
            if self._upgraded:
                os.set_inheritable(sock, True)
                os.execv(
                    sys.executable, [sys.executable, "-P", "-m", "memlease_server", *sys.argv[1:]]
                )
            self._serve()
        except BaseException:
            log.exception("the daemon has failed")
        os._exit(1)

    def _listen(self, sock: socket.socket) -> None:
        period, deadline = self._period or math.inf, math.inf
        readable = select.poll()
        readable.register(sock, select.POLLIN)
        while True:
            if feed_within := self._systemd.watchdog_seconds / 3:
                self._systemd.tell("WATCHDOG=1")
            wait = min(max(deadline - time.monotonic(), 0), feed_within or 3600)
            if not readable.poll(1000 * wait):
                if time.monotonic() >= deadline:
                    log.error("the daemon has hung for %g s", period)
                    os.kill(self._pid, signal.SIGKILL)
                    deadline = math.inf
                continue
            said, fds = receive(sock)
            if not said:
                return
            if not said.keys() & _NOT_PASSED_ON:
                self._systemd.tell("\n".join(map("=".join, said.items())))
            self._ready |= "READY" in said
            if "READY" in said or "WATCHDOG" in said:
                deadline = time.monotonic() + period
            elif "STOPPING" in said:
                period = deadline = math.inf
                self._stopping |= said.get("STATUS") == "Stopping"
            if (name := said.get("FDNAME", "")) in self._kept:
                os.close(self._kept.pop(name))
            if "FDSTORE" in said and fds:
                self._kept[name] = fds.pop()
            for fd in fds:
                os.close(fd)
