"""A lease's lock file, which tells any daemon whether the process or a forked child is alive.

Hello.wants_lock_file in lease.proto describes the two locks.
"""

import contextlib
import fcntl
import os

from memlease_common.drivers import pages
from memlease_common.errors import Error


class LockFile:
    def __init__(self, fd: int | None) -> None:
        """Take ownership of `fd`. Closing any descriptor of the file would end the POSIX lock."""
        self._fd, self._address, self._pid = fd, 0, os.getpid()
        if fd is not None:
            # If locks fail here, the daemon cannot test them either.
            with contextlib.suppress(OSError):
                fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def lock_for_children(self) -> None:
        """Take the BSD lock through a mapping, which a child keeps if it closes every file."""
        if self._fd is not None and not self._address:
            with contextlib.suppress(OSError, Error):
                fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                self._address = pages.map_shared(self._fd, pages.PAGE, writable=False)

    def close(self) -> None:
        """Release this process's locks. A forked child keeps its mapping, and so the BSD lock."""
        fd, self._fd = self._fd, None
        if fd is not None:
            with contextlib.suppress(OSError):
                os.close(fd)
            if self._address and os.getpid() == self._pid:
                pages.unmap(self._address, pages.PAGE)
