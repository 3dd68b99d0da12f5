"""Runs a command as if the kernel lacked what gVisor may lack: `python old_kernel.py COMMAND...`.

A seccomp filter gives the errors that such a kernel gives, here and in every descendant.
"""

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys

_FCNTL, _MADVISE, _GETSOCKOPT = {"x86_64": (72, 28, 55), "aarch64": (25, 233, 209)}[
    platform.machine()
]
# An error, a system call, and what some of its arguments must be.
MISSING = [
    (errno.ENOSYS, 434, {}),  # pidfd_open
    (errno.ENOPROTOOPT, _GETSOCKOPT, {2: 77}),  # SO_PEERPIDFD
    (errno.EINVAL, _FCNTL, {1: fcntl.F_OFD_GETLK}),
    (errno.EINVAL, _FCNTL, {1: fcntl.F_OFD_SETLK}),
    (errno.EINVAL, _FCNTL, {1: fcntl.F_SETFL, 2: os.O_DIRECT}),
    (errno.EINVAL, _MADVISE, {2: 14}),  # MADV_HUGEPAGE
    (errno.EINVAL, _MADVISE, {2: 23}),  # MADV_POPULATE_WRITE
    (errno.EINVAL, _MADVISE, {2: 25}),  # MADV_COLLAPSE
]

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000
_NO_NEW_PRIVS, _SET_SECCOMP, _FILTER = 38, 22, 2


def instructions():
    for error, number, arguments in MISSING:
        words = {0: number} | {16 + 8 * index: value for index, value in arguments.items()}
        for left, (offset, value) in zip(reversed(range(len(words))), words.items(), strict=True):
            yield _LOAD, 0, 0, offset
            yield _JUMP_IF_EQUAL, 0, 2 * left + 1, value  # Or on to the next rule.
        yield _RETURN, 0, 0, _ERRNO | error
    yield _RETURN, 0, 0, _ALLOW


def main():
    code = b"".join(struct.pack("HBBI", *each) for each in instructions())
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.prctl(_SET_SECCOMP, _FILTER, program, 0, 0):
        sys.exit(f"cannot install the filter: {os.strerror(ctypes.get_errno())}")
    os.execvp(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()
