"""Reads and writes the footer at the end of a swap file. See docs/formats.md.

A footer names the daemon that owns the file, and may hold the record of the buffer in the file.
"""

import errno
import json
import os
import struct
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from memlease_common.drivers import swapfile

# Space for the footer is reserved when the file is created, so that most footers can be written
# even when the disk is full.
_RESERVED_BYTES = 4096
_MAGIC = b"MLLABEL1"
_FOOTER = struct.Struct("<QQ8s")
_MAX_LENGTH = 64 << 20


def write(path: Path, fd: int, size: int, footer: dict[str, Any]) -> None:
    """Write or replace the footer that follows `size` bytes of data, in a single system call."""
    text, start = json.dumps(footer).encode(), swapfile.header_size(size) + size
    ending = text + _FOOTER.pack(len(text), _checksum(path, text), _MAGIC)
    ending = ending.rjust(max(os.fstat(fd).st_size - start, _RESERVED_BYTES), b"\0")
    if os.pwrite(fd, ending, start) < len(ending):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read(path: Path) -> dict[str, Any] | None:
    """Return the file's footer, or None if it is missing, damaged or in another user's file."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, checksum, magic = _FOOTER.unpack(file.read())
            is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
            if magic != _MAGIC or length > _MAX_LENGTH or not is_own:
                return None
            text = os.pread(file.fileno(), length, end - length)
    except (OSError, struct.error):
        return None
    return dict(json.loads(text)) if checksum == _checksum(path, text) else None


def _checksum(path: Path, text: bytes) -> int:
    """Hash a footer, seeded with the file's random name so that data cannot pass for a footer."""
    return xxh3_64_intdigest(text, xxh3_64_intdigest(os.fsencode(path.name)))
