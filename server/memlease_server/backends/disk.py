"""The disk tier: one private file for each swapped segment, kept out of the page cache.

Format 1, little-endian:

    "MEMLEASE", the version (4 bytes), the chunk size (4), the size of the data (8)
    a CRC-32 of each chunk (4 each), which starts from the CRC-32 of the file's name
    zeros up to a multiple of 4,096 bytes
    the data

Starting from the name means that another buffer's file is not taken for this one's.
"""

import contextlib
import errno
import fcntl
import hashlib
import mmap
import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

from memlease._errors import DataLossError
from memlease._units import round_up
from memlease_server.backends.base import Backend, explained

BLOCK = 4096
_MAGIC = b"MEMLEASE"
_VERSION = 1
_CHUNK = 8 << 20
_PREAMBLE = struct.Struct("<8sIIQ")


def _header_size(size: int) -> int:
    return round_up(_PREAMBLE.size + 4 * round_up(size, _CHUNK) // _CHUNK, BLOCK)


class _SwapFile:
    chunk_size = _CHUNK

    def __init__(self, path: Path, fd: int, size: int) -> None:
        self._path, self._fd, self._size = path, fd, size
        self._start = _header_size(size)
        self._seed = zlib.crc32(os.fsencode(path.name))
        self._sums = [0] * (round_up(size, _CHUNK) // _CHUNK)

    def write(self, offset: int, data: memoryview) -> None:
        self._sums[offset // _CHUNK] = zlib.crc32(data, self._seed)
        self._write_at(self._start + offset, data)

    def read(self, offset: int, into: memoryview) -> None:
        self._read_at(self._start + offset, into)
        if zlib.crc32(into, self._seed) != self._sums[offset // _CHUNK]:
            raise lost(self._path, "has been altered")

    def write_header(self) -> None:
        header = mmap.mmap(-1, self._start)  # Direct I/O needs aligned memory.
        header.write(self._header())
        self._write_at(0, memoryview(header))

    def read_header(self) -> None:
        header = mmap.mmap(-1, self._start)
        self._read_at(0, memoryview(header))
        self._sums = list(struct.unpack_from(f"<{len(self._sums)}I", header, _PREAMBLE.size))
        if header[:] != self._header():
            raise lost(self._path, f"does not have the header of format {_VERSION}")

    def _header(self) -> bytes:
        sums = struct.pack(f"<{len(self._sums)}I", *self._sums)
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
    return DataLossError(f"the swap file {str(path)!r} {what}: delete the buffer and put it again")


class DiskBackend(Backend[Path]):
    def __init__(self, directory: Path, runtime_dir: Path) -> None:
        self._directory = directory
        # Daemons may share the directory. The runtime directory's lock covers this prefix.
        self._prefix = hashlib.sha256(os.fsencode(runtime_dir.resolve())).hexdigest()[:12]
        self.close()  # What a killed daemon left.

    def create(self, size: int, *, legacy: bool) -> Path:
        path = self._directory / f"{self._prefix}-{secrets.token_hex(8)}.swap"
        with explained(f"make a swap file in {str(self._directory)!r}"):
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.posix_fallocate(fd, 0, _header_size(size) + size)
            except BaseException:
                path.unlink()
                raise
            finally:
                os.close(fd)
        return path

    def destroy(self, handle: Path) -> None:
        handle.unlink(missing_ok=True)

    @contextlib.contextmanager
    def open(self, handle: Path, size: int, *, writable: bool) -> Iterator[_SwapFile]:
        with explained(f"{'write' if writable else 'read'} the swap file {str(handle)!r}"):
            try:
                fd = os.open(handle, (os.O_WRONLY if writable else os.O_RDONLY) | os.O_NOFOLLOW)
            except FileNotFoundError:
                raise lost(handle, "has been removed") from None
            try:
                direct = _go_direct(fd)
                file = _SwapFile(handle, fd, size)
                if not writable:
                    file.read_header()
                yield file
                if writable:
                    file.write_header()
                if not direct:
                    os.fdatasync(fd)
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            finally:
                os.close(fd)

    def close(self) -> None:
        for path in self._directory.glob(f"{self._prefix}-*.swap"):
            self.destroy(path)


def _go_direct(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Not every file system can.
            raise
        return False
    return True
