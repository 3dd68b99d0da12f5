"""Linux system calls that Python lacks if it was built against an old glibc, as conda's is."""

import ctypes
import os

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_SYS_PIDFD_OPEN = 434  # The number is the same on x86-64 and Arm.

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """Create a memfd that allows seals and is closed on exec."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(fd: int) -> int:
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd
