"""Detects that a process has exited.

This uses a pidfd where it can. Before Linux 5.3, and in gVisor, it polls /proc instead.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from memlease_server import linux

_POLL_SECONDS = 0.05
_STATE, _THREADS, _START_TIME = 0, 17, 19  # Indexes of fields in /proc/PID/stat, after the name.


def birth_of(pid: int) -> int:
    """Return a process's start time in ticks since boot, or 0 if it cannot be read.

    The start time tells a process from a later process that has the same pid.
    """
    return int(fields[_START_TIME]) if (fields := _stat(pid)) else 0


class ExitWatch:
    """Calls `on_exit` once, from the event loop, when a process exits. It owns `pidfd` if given."""

    def __init__(self, pid: int, on_exit: Callable[[], object], pidfd: int | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._pid, self._on_exit, self._pidfd = pid, on_exit, pidfd
        self._timer: asyncio.Handle | None = None
        if pidfd is None:
            with contextlib.suppress(OSError):
                self._pidfd = linux.pidfd_open(pid)
        if self._pidfd is not None:
            self._loop.add_reader(self._pidfd, self._exited)
        elif pid:  # The pid is 0 for a process in another PID namespace.
            self._timer = self._loop.call_soon(self._poll, birth_of(pid))

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None

    def _poll(self, birth: int) -> None:
        if has_exited(self._pid, birth):
            self._exited()
        else:
            self._timer = self._loop.call_later(_POLL_SECONDS, self._poll, birth)

    def _exited(self) -> None:
        self.cancel()
        self._on_exit()


def has_exited(pid: int, birth: int) -> bool:
    """Return whether the process has exited. `birth` is its start time, or 0 if unknown."""
    if fields := _stat(pid):
        # The main thread shows as a zombie as soon as it ends, even if other threads still run.
        ended = fields[_STATE] in (b"Z", b"X") and int(fields[_THREADS]) <= 1
        return ended or birth not in (0, int(fields[_START_TIME]))
    try:
        os.kill(pid, 0)  # /proc may hide the processes of other users.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _stat(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
