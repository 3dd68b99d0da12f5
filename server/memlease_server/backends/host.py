"""Host memory: memfd segments, and the pinned tier that is made of them."""

import contextlib
import ctypes
import fcntl
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from memlease_common.drivers import pages
from memlease_common.drivers.cuda import Gpu
from memlease_common.errors import DataLossError, Error, explained
from memlease_server import linux
from memlease_server.backends.base import Backend, DeviceBackend

# Only the size is sealed: a seal on writing is for ever, and would forbid reuse.
_SEALS = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_SEAL

# From here on, huge pages make a segment several times quicker to fill and to free.
_LARGE = 16 * pages.HUGE_PAGE

# What one call pins. A CUDA copy must lie within one registration, so this is a multiple of the
# size of a GPU's chunks.
_PIECE = 256 << 20


class Memfd(NamedTuple):
    fd: int
    size: int
    inode: int

    def export(self, *, writable: bool) -> int:
        with explained("share a segment"):
            return os.dup(self.fd) if writable else _reopen(self.fd, os.O_RDONLY)


def _reopen(fd: int, mode: int) -> int:
    return os.open(f"/proc/self/fd/{fd}", mode)


def check_memfd(fd: int | None, size: int, inode: str | None = None) -> int:
    """That it is one of this user's making, which cannot shrink under a mapping."""
    # Seals first: on a file that is not memory, even fstat could block.
    if fd is not None and fcntl.fcntl(fd, linux.F_GET_SEALS) & _SEALS == _SEALS:
        found = os.fstat(fd)
        right = (found.st_uid, found.st_size) == (os.geteuid(), size)
        if right and inode in (None, str(found.st_ino)):
            return fd
    raise DataLossError("this descriptor is not of the memory that was granted")


def _adopt(inode: str, size: int, fd: int | None) -> Memfd:
    return Memfd(_reopen(check_memfd(fd, size, inode), os.O_RDWR), size, int(inode))


def create_memfd(size: int, name: str = "memlease") -> Memfd:
    """Its pages are allocated now, so that nobody meets a SIGBUS later."""
    with explained("make shared memory"):
        fd = linux.memfd_create(name)
        try:
            if size >= _LARGE:
                os.ftruncate(fd, size)
                pages.back_with_huge_pages(fd, size)
            os.posix_fallocate(fd, 0, size)
            os.fchmod(fd, 0o600)  # Or another uid could reopen a read-only descriptor to write.
            fcntl.fcntl(fd, linux.F_ADD_SEALS, _SEALS)
        except BaseException:
            os.close(fd)
            raise
    return Memfd(fd, size, os.fstat(fd).st_ino)


class HostBackend(DeviceBackend[Memfd]):
    quick_size = 1 << 20

    def create(self, size: int, *, legacy: bool) -> Memfd:
        return create_memfd(size)

    def destroy(self, handle: Memfd) -> None:
        os.close(handle.fd)

    @contextlib.contextmanager
    def open(self, handle: Memfd, size: int, *, writable: bool) -> Iterator[memoryview]:
        address = pages.map_shared(handle.fd, size, writable=writable)
        try:
            yield pages.window(address, size)
        finally:
            pages.unmap(address, size)

    def export(self, handle: Memfd, *, writable: bool) -> int:
        return handle.export(writable=writable)

    def describe(self, handle: Memfd) -> str:
        return str(handle.inode)

    def adopt(self, description: str, size: int, fd: int | None) -> Memfd:
        return _adopt(description, size, fd)

    def clear(self, handle: Memfd, start: int) -> None:
        address = pages.map_shared(handle.fd, handle.size, writable=True, populate=not start)
        ctypes.memset(address + start, 0, handle.size - start)
        pages.unmap(address, handle.size)

    def read(self, handle: Memfd, offset: int, size: int) -> bytes:
        return os.pread(handle.fd, size, offset)

    def write(self, handle: Memfd, offset: int, data: bytes) -> None:
        os.pwrite(handle.fd, data, offset)


@dataclass
class Pinned:
    memfd: Memfd
    address: int
    registered: int = 0  # Bytes, from the start.
    settled: bool = False  # It is all pinned, or pinning has failed, or the memory is gone.
    copies: list[None] = field(default_factory=list)  # One for each that has the lock or wants it.
    lock: threading.Lock = field(default_factory=threading.Lock)


class PinnedBackend(Backend[Pinned]):
    """Pinning is many times slower than a copy, so no request waits for it.

    A new segment takes its first copy as pageable memory, and is pinned afterwards, piece by piece.
    A copy that comes meanwhile waits for one piece, and the pinning goes on after it.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu  # Any will do: the memory is pinned for all of them.
        self._pinner = ThreadPoolExecutor(1, "pin")

    def create(self, size: int, *, legacy: bool) -> Pinned:
        return self._map(create_memfd(size, "memlease-pinned"), populate=True)

    def export(self, handle: Pinned, *, writable: bool) -> int:
        return handle.memfd.export(writable=writable)

    def describe(self, handle: Pinned) -> str:
        return str(handle.memfd.inode)

    def adopt(self, description: str, size: int, fd: int | None) -> Pinned:
        return self._map(_adopt(description, size, fd), populate=False)

    def _map(self, memfd: Memfd, *, populate: bool) -> Pinned:
        try:
            address = pages.map_shared(memfd.fd, memfd.size, writable=True, populate=populate)
            return Pinned(memfd, address)
        except BaseException:
            os.close(memfd.fd)
            raise

    def pin(self, handle: Pinned) -> None:
        while not (handle.settled or handle.copies):
            with handle.lock:
                if not handle.settled:
                    self._pin_piece(handle)

    def _pin_piece(self, handle: Pinned) -> None:
        size = min(_PIECE, handle.memfd.size - handle.registered)
        try:
            self._gpu.pin(handle.address + handle.registered, size)
        except Error as error:
            handle.settled = True
            logging.getLogger("memlease").warning("a tier's memory stays pageable: %s", error)
        else:
            handle.registered += size
            if handle.registered == handle.memfd.size:
                handle.settled = True

    def destroy(self, handle: Pinned) -> None:
        handle.settled = True  # Before the lock, so that no further piece is begun.
        with handle.lock:
            for offset in range(0, handle.registered, _PIECE):
                self._gpu.unpin(handle.address + offset)
            pages.unmap(handle.address, handle.memfd.size)
            os.close(handle.memfd.fd)

    @contextlib.contextmanager
    def open(self, handle: Pinned, size: int, *, writable: bool) -> Iterator[memoryview]:
        handle.copies.append(None)
        try:
            with handle.lock:
                yield pages.window(handle.address, size)
        finally:
            handle.copies.pop()
        if not handle.settled:
            self._pinner.submit(self.pin, handle)

    def close(self) -> None:
        self._pinner.shutdown(wait=False, cancel_futures=True)
