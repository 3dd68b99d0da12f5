"""The disk tier: one private swap file for each segment."""

import contextlib
import mmap
import os
import secrets
import shutil
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from memlease_common.drivers import swapfile
from memlease_common.drivers.pages import PAGE
from memlease_common.drivers.transfer import Port
from memlease_common.errors import explained
from memlease_common.units import round_up
from memlease_server.backends import footers
from memlease_server.backends.base import Backend

_SYNC_THREADS = 16  # Files are synced in parallel, so that the disk can flush them together.


class DiskBackend(Backend[Path]):
    """Creates and removes swap files. A segment's handle is the path of its file."""

    def __init__(self, directory: Path, prefix: str, owner: str) -> None:
        """Manage the files whose names start with `prefix`. Other daemons may share `directory`.

        `owner` identifies this daemon in the files' footers.
        """
        self.owner = owner
        self._directory, self._prefix = directory, prefix

    def create(self, size: int, *, legacy: bool) -> Path:
        path = self._directory / f"{self._prefix}-{secrets.token_hex(8)}.swap"
        with explained(f"make a swap file in {str(self._directory)!r}"):
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                footers.write(path, fd, size, {"owner": self.owner})
                os.posix_fallocate(fd, 0, swapfile.header_size(size) + size)
            except BaseException:
                path.unlink()
                raise
            finally:
                os.close(fd)
        return path

    def destroy(self, handle: Path) -> None:
        handle.unlink(missing_ok=True)

    @contextlib.contextmanager
    def open(self, handle: Path, size: int, *, writable: bool) -> Iterator[Port]:
        fd = self.export(handle, writable=writable)
        try:
            with swapfile.opened(handle, fd, size, writable=writable) as file:
                yield file
        finally:
            os.close(fd)

    def write(self, handle: Path, offset: int, data: bytes) -> None:
        """Write all of a file's data. Its checksums rule out any other `offset` than 0."""
        aligned = mmap.mmap(-1, size := round_up(len(data), PAGE))  # For direct I/O.
        aligned.write(data)
        with self.open(handle, size, writable=True) as file:
            for start in range(0, size, file.chunk_size):
                file.write(start, memoryview(aligned)[start : start + file.chunk_size])

    def read(self, handle: Path, offset: int, size: int) -> bytes:
        """Return what `write` was given."""
        aligned = mmap.mmap(-1, round_up(size, PAGE))
        with self.open(handle, len(aligned), writable=False) as file:
            for start in range(0, size, file.chunk_size):
                file.read(start, memoryview(aligned)[start : start + file.chunk_size])
        return aligned[:size]

    def export(self, handle: Path, *, writable: bool) -> int:
        with explained(f"open the swap file {str(handle)!r}"):
            try:
                return os.open(handle, (os.O_RDWR if writable else os.O_RDONLY) | os.O_NOFOLLOW)
            except FileNotFoundError:
                raise swapfile.lost(handle, "has been removed") from None

    def describe(self, handle: Path) -> str:
        return handle.name

    def adopt(self, description: str, size: int, fd: int | None) -> Path:
        return self._directory / description

    def write_footer(self, name: str, size: int, buffer: dict[str, Any] | None) -> None:
        """Write a buffer's record into a file's footer. None means that it holds no buffer."""
        fd = os.open(path := self._directory / name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            footers.write(path, fd, size, {"owner": self.owner, "buffer": buffer})
        finally:
            os.close(fd)

    def read_footers(self) -> dict[str, dict[str, Any] | None]:
        """Return the footer of each of this daemon's files, by file name."""
        return {path.name: footers.read(path) for path in self._files()}

    def sweep(self, spared: Container[str]) -> list[Path]:
        """Remove this daemon's files, except those named in `spared`.

        A file that has data but no valid footer is not removed. Returns the paths of such files.
        """
        unknown = []
        for path in self._files():
            if path.name not in spared:
                with contextlib.suppress(OSError):
                    if footers.read(path) or not path.stat().st_size:
                        self.destroy(path)
                    else:
                        unknown.append(path)
        return unknown

    def available_bytes(self) -> int:
        """Return the disk's free space plus the space that this daemon's files already take."""
        return shutil.disk_usage(self._directory).free + sum(
            p.stat().st_size for p in self._files()
        )

    def sync(self) -> None:
        """Flush this daemon's files, and their directory, to disk."""
        with ThreadPoolExecutor(_SYNC_THREADS) as threads:
            threads.map(_sync, [*self._files(), self._directory])

    def _files(self) -> list[Path]:
        return list(self._directory.glob(f"{self._prefix}-*.swap"))


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def prefix_of(owner: str, directory: Path) -> str | None:
    """Return the name prefix of the swap files whose footers name `owner`, if there are any."""
    found = (p for p in directory.glob("*-*.swap") if (footers.read(p) or {}).get("owner") == owner)
    return next((path.name.partition("-")[0] for path in found), None)


def is_in_memory(directory: Path, mounts: Path = Path("/proc/self/mountinfo")) -> bool:
    """Return whether `directory` is on tmpfs or ramfs, where swapping would free no memory."""
    device = directory.stat().st_dev
    for line in mounts.read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs")
    return False
