"""Noticing that a process has ended, with a pidfd or, before Linux 5.3 and in gVisor, without."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from memlease_server import linux

_POLL_SECONDS = 0.05
_STATE, _THREADS, _START_TIME = 0, 17, 19  # In /proc/PID/stat, after the name.


def birth_of(pid: int) -> int:
    """When a process started, in ticks since boot. Zero if this process cannot tell."""
    return int(fields[_START_TIME]) if (fields := _stat(pid)) else 0


class ExitWatch:
    """Calls `on_exit` once, from the event loop. It takes `pidfd` over."""

    def __init__(self, pid: int, on_exit: Callable[[], object], pidfd: int | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._pid, self._on_exit, self._pidfd = pid, on_exit, pidfd
        self._timer: asyncio.Handle | None = None
        if pidfd is None:
            with contextlib.suppress(OSError):
                self._pidfd = linux.pidfd_open(pid)
        if self._pidfd is not None:
            self._loop.add_reader(self._pidfd, self._exited)
        elif pid:  # It is 0 for another namespace's.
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
    if fields := _stat(pid):
        # The first thread is a zombie as soon as it ends, while others may still run.
        ended = fields[_STATE] in (b"Z", b"X") and int(fields[_THREADS]) <= 1
        return ended or birth not in (0, int(fields[_START_TIME]))
    try:
        os.kill(pid, 0)  # /proc may hide another user's.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _stat(pid: int) -> list[bytes]:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []
