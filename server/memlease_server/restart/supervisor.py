"""The parent process of --supervise: it keeps the daemon's descriptors, and starts it again.

Its arguments are the log's format and the daemon's command. It speaks systemd's protocol, on a
socket that the daemon inherits. The descriptors go back over that too, since the environment has
room for few names.
"""

import contextlib
import ctypes
import logging
import math
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time

from memlease_server import logs
from memlease_server.restart.keeper import RESTART_STATUS, SUPERVISOR_FD, receive, send

log = logging.getLogger("memlease")

_WATCHDOG_USEC = "30000000"
_LONGEST_PAUSE = 5.0
_PR_SET_PDEATHSIG = 1
_STOPS = (signal.SIGTERM, signal.SIGINT)


class Supervisor:
    def __init__(self, command: list[str]) -> None:
        self._command = command
        self._env = {"WATCHDOG_USEC": _WATCHDOG_USEC, **os.environ}
        self._env.pop("WATCHDOG_PID", None)
        self._kept: dict[str, int] = {}
        self._daemon: subprocess.Popen[bytes] | None = None
        self._ready = self._stopping = False

    def run(self) -> int:
        for number in *_STOPS, signal.SIGHUP, signal.SIGUSR2:
            signal.signal(number, self._pass_on)
        has_served, pause = False, 0.0
        while True:
            status = self._run_daemon()
            has_served |= self._ready
            # One that fails from the first has a wrong setting, and has said so.
            if self._stopping or status == 0 or (status > 0 and not has_served):
                return max(status, 0)
            if status != RESTART_STATUS:
                how = f"signal {-status}" if status < 0 else f"status {status}"
                log.warning("the daemon ended with %s: starting it again", how)
            pause = 0.0 if self._ready else min(2 * pause + 0.01, _LONGEST_PAUSE)
            time.sleep(pause)
            if self._stopping:
                return 0

    def _pass_on(self, number: int, _: object) -> None:
        self._stopping |= number in _STOPS
        # One that is still starting would die of the others, and reads the settings anyway.
        if self._daemon and (self._ready or self._stopping):
            self._daemon.send_signal(signal.SIGTERM if self._stopping else number)

    def _run_daemon(self) -> int:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._ready = False
        with ours:
            with theirs:
                self._daemon = daemon = subprocess.Popen(
                    self._command,
                    env=self._env | {SUPERVISOR_FD: str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                    preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
                )
            if self._stopping:
                daemon.terminate()
            with contextlib.suppress(ConnectionError):
                for name, fd in self._kept.items():
                    send(ours, f"FDNAME={name}", [fd])
                send(ours, "READY=1")
                self._listen(ours, daemon)
        return daemon.wait()

    def _listen(self, sock: socket.socket, daemon: "subprocess.Popen[bytes]") -> None:
        period, deadline = int(self._env["WATCHDOG_USEC"]) / 1e6 or math.inf, math.inf
        readable = select.poll()
        readable.register(sock, select.POLLIN)
        while True:
            if not readable.poll(1000 * min(max(deadline - time.monotonic(), 0), 3600)):
                if time.monotonic() >= deadline:
                    log.error("the daemon has hung for %g s", period)
                    daemon.kill()
                    deadline = math.inf
                continue
            said, fds = receive(sock)
            if not said:
                return
            self._ready |= "READY" in said
            if "READY" in said or "WATCHDOG" in said:
                deadline = time.monotonic() + period
            elif "STOPPING" in said:
                period = deadline = math.inf
            if (name := said.get("FDNAME", "")) in self._kept:
                os.close(self._kept.pop(name))
            if "FDSTORE" in said and fds:
                self._kept[name] = fds.pop()
            for fd in fds:
                os.close(fd)


if __name__ == "__main__":
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))
    logs.start(sys.argv[1])
    sys.exit(Supervisor(sys.argv[2:]).run())
