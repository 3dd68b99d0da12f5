"""The disk tier: one private swap file for each segment."""

import contextlib
import os
import secrets
from collections.abc import Container, Iterator
from pathlib import Path

from memlease.common.errors import explained
from memlease.drivers import swapfile
from memlease.drivers.transfer import Port
from memlease_server.backends.base import Backend


class DiskBackend(Backend[Path]):
    def __init__(self, directory: Path, prefix: str) -> None:
        """Daemons may share the directory. This one's files start with the prefix."""
        self._directory, self._prefix = directory, prefix

    def create(self, size: int, *, legacy: bool) -> Path:
        path = self._directory / f"{self._prefix}-{secrets.token_hex(8)}.swap"
        with explained(f"make a swap file in {str(self._directory)!r}"):
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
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

    def sweep(self, spared: Container[str]) -> None:
        """Removes the files that no record names, such as those that were half written."""
        for path in self._files():
            if path.name not in spared:
                with contextlib.suppress(OSError):
                    self.destroy(path)

    def sync(self) -> None:
        for path in self._files():
            with contextlib.suppress(OSError), path.open("rb") as file:
                os.fsync(file.fileno())

    def _files(self) -> list[Path]:
        return list(self._directory.glob(f"{self._prefix}-*.swap"))


def is_in_memory(directory: Path, mounts: Path = Path("/proc/self/mountinfo")) -> bool:
    """Whether swapping to it would free nothing."""
    device = directory.stat().st_dev
    for line in mounts.read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs")
    return False
