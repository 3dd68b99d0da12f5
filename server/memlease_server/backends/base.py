"""The interface that every backend implements, and copying between any two backends."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from memlease_common.drivers.pages import PAGE
from memlease_common.drivers.transfer import End, transfer
from memlease_common.units import round_up

H = TypeVar("H")


class Backend(abc.ABC, Generic[H]):
    """Manages the memory of one pool. `H` is the type of the backend's handle for a segment."""

    # The engine runs work on up to this many bytes on the event loop, because that is quicker than
    # passing the work to a thread.
    max_inline_size = -1

    @abc.abstractmethod
    def create(self, size: int, *, legacy: bool) -> H:
        """Allocate physical memory or disk space now, or raise `OutOfMemoryError`."""

    @abc.abstractmethod
    def destroy(self, handle: H) -> None:
        """Free the memory."""

    @abc.abstractmethod
    def open(
        self, handle: H, size: int, *, writable: bool
    ) -> contextlib.AbstractContextManager[End]:
        """Open the first `size` bytes for a copy. `size` is a whole number of pages."""

    @abc.abstractmethod
    def export(self, handle: H, *, writable: bool) -> int | bytes:
        """Return a new descriptor of the memory, or its legacy CUDA IPC handle."""

    @abc.abstractmethod
    def describe(self, handle: H) -> str:
        """Return the text that the catalogue stores, from which `adopt` recognises this memory."""

    @abc.abstractmethod
    def adopt(self, description: str, size: int, fd: int | None) -> H:
        """Return a handle for memory that an earlier daemon created.

        Raises if `fd` is not the memory that was described. The caller still owns `fd`.
        """

    def create_all(self, sizes: list[int], *, legacy: bool) -> list[H]:
        """Allocate a segment of each size. If one allocation fails, free the others."""
        with contextlib.ExitStack() as undo:
            handles = []
            for size in sizes:
                handles.append(self.create(size, legacy=legacy))
                undo.callback(self.destroy, handles[-1])
            undo.pop_all()
        return handles

    def verify(self, handle: H, size: int) -> None:
        """Raise if `size` bytes that were copied here can no longer be opened."""
        with self.open(handle, round_up(size, PAGE), writable=False):
            pass

    def close(self) -> None:
        """Stop any background work, because the daemon is stopping."""


class DeviceBackend(Backend[H]):
    """The backend of a device, whose memory workers can map."""

    @abc.abstractmethod
    def clear(self, handle: H, start: int) -> None:
        """Fill the memory with zeros from offset `start` to its end."""

    @abc.abstractmethod
    def read(self, handle: H, offset: int, size: int) -> bytes: ...

    @abc.abstractmethod
    def write(self, handle: H, offset: int, data: bytes) -> None: ...


def copy(
    source: Backend[Any],
    source_handle: Any,
    target: Backend[Any],
    target_handle: Any,
    size: int,
    progress: Callable[[int], None],
    prepare: Callable[[int, int], None] | None = None,
) -> None:
    """Copy `size` bytes, rounded up to whole pages, and report each chunk's size to `progress`."""
    if size := round_up(size, PAGE):
        with (
            source.open(source_handle, size, writable=False) as reader,
            target.open(target_handle, size, writable=True) as writer,
        ):
            transfer(reader, writer, size, progress, prepare)
