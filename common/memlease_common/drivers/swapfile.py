"""Swap files, which are checksummed and kept out of the page cache.

Format 1, little-endian:

    "MEMLEASE", the version (4 bytes), the chunk size (4), the size of the data (8)
    a 64-bit XXH3 of each chunk (8 each), whose seed is the XXH3 of the file's name
    zeros up to a multiple of 4,096 bytes
    the data

Because of that seed, one buffer's file is never mistaken for another's.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_intdigest as checksum

from memlease_common.errors import DataLossError, explained
from memlease_common.units import round_up

_BLOCK = 4096
_MAGIC = b"MEMLEASE"
_VERSION = 1
_CHUNK = 8 << 20
_PREAMBLE = struct.Struct("<8sIIQ")


def header_size(size: int) -> int:
    return round_up(_PREAMBLE.size + 8 * round_up(size, _CHUNK) // _CHUNK, _BLOCK)


class _SwapFile:
    chunk_size = _CHUNK

    def __init__(self, path: Path, fd: int, size: int) -> None:
        self._path, self._fd, self._size = path, fd, size
        self._start = header_size(size)
        self._seed = checksum(os.fsencode(path.name))
        self._sums = [0] * (round_up(size, _CHUNK) // _CHUNK)

    def write(self, offset: int, data: memoryview) -> None:
        self._sums[offset // _CHUNK] = checksum(data, self._seed)
        self._write_at(self._start + offset, data)

    def read(self, offset: int, into: memoryview) -> None:
        self._read_at(self._start + offset, into)
        if checksum(into, self._seed) != self._sums[offset // _CHUNK]:
            raise lost(self._path, "has been altered")

    def write_header(self) -> None:
        header = mmap.mmap(-1, self._start)  # Direct I/O needs aligned memory.
        header.write(self._header())
        self._write_at(0, memoryview(header))

    def read_header(self) -> None:
        header = mmap.mmap(-1, self._start)
        self._read_at(0, memoryview(header))
        self._sums = list(struct.unpack_from(f"<{len(self._sums)}Q", header, _PREAMBLE.size))
        if header[:] != self._header():
            raise lost(self._path, f"does not have the header of format {_VERSION}")

    def _header(self) -> bytes:
        sums = struct.pack(f"<{len(self._sums)}Q", *self._sums)
        preamble = _PREAMBLE.pack(_MAGIC, _VERSION, _CHUNK, self._size)
        return (preamble + sums).ljust(self._start, b"\0")

    def _write_at(self, position: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self._fd, data, position)
            data, position = data[written:], position + written

    def _read_at(self, position: int, into: memoryview) -> None:
        if os.preadv(self._fd, [into], position) < len(into):
            raise lost(self._path, "has been cut short")


def lost(path: Path, what: str) -> DataLossError:
    return DataLossError(
        f"the swap file {str(path)!r} {what}: delete the buffer, or discard the region"
    )


@contextlib.contextmanager
def opened(path: Path, fd: int, size: int, *, writable: bool) -> Iterator[_SwapFile]:
    """Open a swap file of `size` bytes, in whole pages. A writer must write them all."""
    with explained(f"{'write' if writable else 'read'} the swap file {str(path)!r}"):
        direct = _enable_direct_io(fd)
        file = _SwapFile(path, fd, size)
        if not writable:
            file.read_header()
        yield file
        if writable:
            file.write_header()
        if not direct:
            os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _enable_direct_io(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems have no direct I/O.
            raise
        return False
    return True
