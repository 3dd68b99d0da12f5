"""A lease's lock file, which tells any daemon whether the process, or a forked child, lives.

Hello.wants_lock_file in lease.proto describes the two locks.
"""

import contextlib
import fcntl
import os

from memlease_common.drivers import pages
from memlease_common.errors import Error


class LockFile:
    def __init__(self, fd: int | None) -> None:
        """It takes `fd` over: closing any descriptor of the file would end the POSIX lock."""
        self._fd, self._address, self._pid = fd, 0, os.getpid()
        if fd is not None:
            with contextlib.suppress(OSError):  # Then the daemon cannot test the lock either.
                fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def lock_for_children(self) -> None:
        """Before a fork. A mapping holds the BSD lock, since a child may close every descriptor."""
        if self._fd is not None and not self._address:
            with contextlib.suppress(OSError, Error):
                fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._address = pages.map_shared(self._fd, pages.PAGE, writable=False)

    def close(self) -> None:
        """A forked child keeps the mapping."""
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)
            if self._address and os.getpid() == self._pid:
                pages.unmap(self._address, pages.PAGE)
