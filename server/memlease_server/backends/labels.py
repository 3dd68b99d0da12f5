"""The label at the end of a swap file, which says whose the file is. See docs/formats.md."""

import errno
import json
import os
import struct
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_intdigest

from memlease_common.drivers import swapfile

_ROOM = 4096  # Set aside when the file is made, so that most labels fit even on a full disk.
_MAGIC = b"MLLABEL1"
_FOOTER = struct.Struct("<QQ8s")
_LONGEST = 64 << 20


def write(path: Path, fd: int, size: int, label: dict[str, Any]) -> None:
    """In one call, after data of `size` bytes. It replaces an earlier label."""
    text, start = json.dumps(label).encode(), swapfile.header_size(size) + size
    ending = text + _FOOTER.pack(len(text), _checksum(path, text), _MAGIC)
    ending = ending.rjust(max(os.fstat(fd).st_size - start, _ROOM), b"\0")
    if os.pwrite(fd, ending, start) < len(ending):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def read(path: Path) -> dict[str, Any] | None:
    """None if the file has no label or a damaged one, or is another user's."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            end = file.seek(-_FOOTER.size, os.SEEK_END)
            length, checksum, magic = _FOOTER.unpack(file.read())
            is_own = os.fstat(file.fileno()).st_uid == os.geteuid()
            if magic != _MAGIC or length > _LONGEST or not is_own:
                return None
            text = os.pread(file.fileno(), length, end - length)
    except (OSError, struct.error):
        return None
    return dict(json.loads(text)) if checksum == _checksum(path, text) else None


def _checksum(path: Path, text: bytes) -> int:
    """Seeded with the random name, so that an unlabelled file's data cannot pass for a label."""
    return xxh3_64_intdigest(text, xxh3_64_intdigest(os.fsencode(path.name)))
