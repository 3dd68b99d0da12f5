"""A lease's lock file, which tells any daemon whether the process or a forked child is alive.

Hello.wants_lock_file in lease.proto describes the locks.
"""

import contextlib
import fcntl
import os

from memlease_common import lease_locks
from memlease_common.drivers import pages
from memlease_common.errors import Error


class LockFile:
    def __init__(self, fd: int | None) -> None:
        """Take ownership of `fd`. Closing any descriptor of the file would end the POSIX lock."""
        self._fd, self._address, self._pid = fd, 0, os.getpid()
        self._inherited: set[int] = set()
        if fd is not None:
            # If locks fail here, the daemon cannot test them either.
            with contextlib.suppress(OSError):
                fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1)

    def lock_for_children(self, inherited: set[int], held: set[int]) -> None:
        """Take the locks through a mapping, which a child keeps if it closes every file.

        The arguments are the hold ids of the views that the new child gets, and of all views.
        """
        if self._fd is None:
            return
        before, self._inherited = self._inherited, (self._inherited & held) | inherited
        for hold_id in before ^ self._inherited:
            lease_locks.set_inherited(self._fd, hold_id, hold_id not in before)
        if not self._address:
            with contextlib.suppress(OSError, Error):
                fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._address = pages.map_shared(self._fd, pages.PAGE, writable=False)

    def close(self) -> None:
        """Release this process's locks. A forked child keeps those of its mapping."""
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)
            if self._address and os.getpid() == self._pid:
                pages.unmap(self._address, pages.PAGE)
