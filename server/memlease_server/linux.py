"""Calls that a Python built for an old glibc lacks, as conda's does, whatever it then runs on."""

import ctypes
import os

F_ADD_SEALS, F_GET_SEALS = 1033, 1034
F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1, 2, 4

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_SYS_PIDFD_OPEN = 434  # On x86-64 and on Arm alike.

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """One that can be sealed."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(fd: int) -> int:
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd
