"""The backends for host memory and for the pinned tier. Both keep each segment in a memfd."""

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

# Only the size is sealed. A write seal cannot be removed, so it would prevent reuse.
_SEALS = linux.F_SEAL_SHRINK | linux.F_SEAL_GROW | linux.F_SEAL_SEAL

# How many bytes one call to the driver pins. A CUDA copy must lie within one pinned range, so this
# is a multiple of the chunk size of GPU copies.
_PIECE = 256 << 20


class Memfd(NamedTuple):
    """An open memfd. Its inode number identifies it after a restart."""

    fd: int
    size: int
    inode: int

    def export(self, *, writable: bool) -> int:
        with explained("share a segment"):
            # A duplicate would share its locks, by which a slab tells its clients apart.
            return _reopen(self.fd, os.O_RDWR if writable else os.O_RDONLY)

    def populate(self, start: int, end: int) -> None:
        """Allocate the pages of a range that has no data, so that no access raises SIGBUS."""
        with explained("make shared memory"):
            if self.size >= pages.MIN_SIZE_FOR_HUGE_PAGES:
                pages.back_with_huge_pages(self.fd, start, end)
            if start < end:
                os.posix_fallocate(self.fd, start, end - start)


def _reopen(fd: int, mode: int) -> int:
    return os.open(f"/proc/self/fd/{fd}", mode)


def check_memfd(fd: int | None, size: int, inode: str | None = None) -> int:
    """Return `fd` if it is a sealed memfd of this user with the given size and inode, or raise.

    The seals guarantee that the file cannot shrink while it is mapped.
    """
    # Check the seals first, because even fstat could block on a file that is not a memfd.
    if fd is not None and fcntl.fcntl(fd, linux.F_GET_SEALS) & _SEALS == _SEALS:
        found = os.fstat(fd)
        right = (found.st_uid, found.st_size) == (os.geteuid(), size)
        if right and inode in (None, str(found.st_ino)):
            return fd
    raise DataLossError("this descriptor does not refer to the memory that was granted")


def _adopt(inode: str, size: int, fd: int | None) -> Memfd:
    return Memfd(_reopen(check_memfd(fd, size, inode), os.O_RDWR), size, int(inode))


def create_memfd(size: int, name: str = "memlease", *, sparse: bool = False) -> Memfd:
    """Create a sealed memfd. A sparse one must be populated before anything else uses it."""
    with explained("make shared memory"):
        fd = linux.memfd_create(name)
        try:
            os.ftruncate(fd, size)
            memfd = Memfd(fd, size, os.fstat(fd).st_ino)
            if not sparse:
                memfd.populate(0, size)
            # Without this mode, another user could reopen a read-only descriptor for writing.
            os.fchmod(fd, 0o600)
            fcntl.fcntl(fd, linux.F_ADD_SEALS, _SEALS)
        except BaseException:
            os.close(fd)
            raise
    return memfd


class HostBackend(DeviceBackend[Memfd]):
    """The memory of the host device."""

    max_inline_size = 1 << 20

    def create(self, size: int, *, legacy: bool) -> Memfd:
        return create_memfd(size)

    def create_sparse(self, size: int) -> Memfd:
        return create_memfd(size, sparse=True)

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
    """A segment of the pinned tier, which is pinned piece by piece from its start."""

    memfd: Memfd
    address: int
    registered: int = 0  # How many bytes have been pinned.
    pinning_done: bool = False  # All of it is pinned, pinning failed, or it was freed.
    # One item for each copy that holds or awaits the lock. A list serves as a thread-safe counter.
    copies: list[None] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class PinnedBackend(Backend[Pinned]):
    """The tier of pinned host memory, for data that is swapped out of a GPU.

    Pinning is many times slower than copying, so no request waits for a whole segment to be pinned.
    The first copy into a new segment uses pageable memory, and the segment is then pinned piece by
    piece. A copy that arrives meanwhile waits for the current piece, and pinning continues after
    the copy.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu  # Any GPU will do, because the memory is pinned for all of them.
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
        """Pin the rest of the segment, but return early if a copy needs the segment."""
        while not (handle.pinning_done or handle.copies):
            with handle.lock:
                if not handle.pinning_done:
                    self._pin_piece(handle)

    def _pin_piece(self, handle: Pinned) -> None:
        size = min(_PIECE, handle.memfd.size - handle.registered)
        try:
            self._gpu.pin(handle.address + handle.registered, size)
        except Error as error:
            handle.pinning_done = True
            logging.getLogger("memlease").warning("a tier's memory stays pageable: %s", error)
        else:
            handle.registered += size
            if handle.registered == handle.memfd.size:
                handle.pinning_done = True

    def destroy(self, handle: Pinned) -> None:
        # Set before taking the lock, so that no further piece is pinned.
        handle.pinning_done = True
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
        if not handle.pinning_done:
            self._pinner.submit(self.pin, handle)

    def close(self) -> None:
        self._pinner.shutdown(wait=False, cancel_futures=True)
