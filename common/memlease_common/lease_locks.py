"""The locks in a lease's lock file that say which views a forked child has inherited.

Each is on the byte whose offset is the view's hold id. A kernel without OFD locks has none.
"""

import contextlib
import fcntl
import struct

_FLOCK = struct.Struct("hhqqi4x")


def set_inherited(fd: int, hold_id: int, inherited: bool) -> None:
    kind = fcntl.F_RDLCK if inherited else fcntl.F_UNLCK
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, hold_id, 1, 0))


def is_inherited(fd: int, hold_id: int) -> bool:
    with contextlib.suppress(OSError):
        answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, hold_id, 1, 0))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
    return False
