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
from pathlib import Path
from typing import NamedTuple

from memlease import _pages
from memlease._cuda import Gpu
from memlease._errors import Error, explained
from memlease_server.backends.base import Backend, DeviceBackend

# Only the size is sealed: a seal on writing is for ever, and would forbid reuse.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL

# From here on, huge pages make a segment several times quicker to fill and to free.
_LARGE = 16 * _pages.HUGE_PAGE


class Memfd(NamedTuple):
    fd: int
    size: int


def create_memfd(size: int, name: str = "memlease") -> Memfd:
    """Its pages are allocated now, so that nobody meets a SIGBUS later."""
    with explained("make shared memory"):
        fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            if size >= _LARGE:
                os.ftruncate(fd, size)
                _pages.back_with_huge_pages(fd, size)
            os.posix_fallocate(fd, 0, size)
            os.fchmod(fd, 0o600)  # Or another uid could reopen a read-only descriptor to write.
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
        except BaseException:
            os.close(fd)
            raise
    return Memfd(fd, size)


class HostBackend(DeviceBackend[Memfd]):
    quick_size = 1 << 20

    def create(self, size: int, *, legacy: bool) -> Memfd:
        return create_memfd(size)

    def destroy(self, handle: Memfd) -> None:
        os.close(handle.fd)

    @contextlib.contextmanager
    def open(self, handle: Memfd, size: int, *, writable: bool) -> Iterator[memoryview]:
        address = _pages.map_shared(handle.fd, size, writable=writable)
        try:
            yield _pages.window(address, size)
        finally:
            _pages.unmap(address, size)

    def export(self, handle: Memfd, *, writable: bool) -> int:
        with explained("share a segment"):
            if writable:
                return os.dup(handle.fd)
            return os.open(f"/proc/self/fd/{handle.fd}", os.O_RDONLY)

    def clear(self, handle: Memfd, start: int) -> None:
        address = _pages.map_shared(handle.fd, handle.size, writable=True, populate=not start)
        ctypes.memset(address + start, 0, handle.size - start)
        _pages.unmap(address, handle.size)

    def read(self, handle: Memfd, offset: int, size: int) -> bytes:
        return os.pread(handle.fd, size, offset)

    def write(self, handle: Memfd, offset: int, data: bytes) -> None:
        os.pwrite(handle.fd, data, offset)


@dataclass
class Pinned:
    memfd: Memfd
    address: int
    registered: bool = False
    settled: bool = False  # Pinning has been tried, or the memory is gone.
    lock: threading.Lock = field(default_factory=threading.Lock)


class PinnedBackend(Backend[Pinned]):
    """Pinning is many times slower than a copy, so no request waits for it.

    A new segment takes its first copy as pageable memory, and is pinned afterwards.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu  # Any will do: the memory is pinned for all of them.
        self._pinner = ThreadPoolExecutor(1, "pin")

    def create(self, size: int, *, legacy: bool) -> Pinned:
        memfd = create_memfd(size, "memlease-pinned")
        try:
            return Pinned(memfd, _pages.map_shared(memfd.fd, size, writable=True, populate=True))
        except BaseException:
            os.close(memfd.fd)
            raise

    def pin(self, handle: Pinned) -> None:
        with handle.lock:
            if handle.settled:
                return
            handle.settled = True
            try:
                self._gpu.pin(handle.address, handle.memfd.size)
            except Error as error:
                logging.getLogger("memlease").warning("a tier's memory stays pageable: %s", error)
            else:
                handle.registered = True

    def destroy(self, handle: Pinned) -> None:
        with handle.lock:
            handle.settled = True
            if handle.registered:
                self._gpu.unpin(handle.address)
            _pages.unmap(handle.address, handle.memfd.size)
            os.close(handle.memfd.fd)

    @contextlib.contextmanager
    def open(self, handle: Pinned, size: int, *, writable: bool) -> Iterator[memoryview]:
        with handle.lock:
            yield _pages.window(handle.address, size)
        if not handle.settled:
            self._pinner.submit(self.pin, handle)

    def close(self) -> None:
        self._pinner.shutdown(wait=False, cancel_futures=True)


def host_memory(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """The machine's RAM, or the least limit on this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * _pages.PAGE]
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2.
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):
                    file = root / controllers / group.relative_to("/") / name
                    limits.append(int(file.read_text()))
    return min(limits)
