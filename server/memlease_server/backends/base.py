"""What every back end offers, and copying between any two of them."""

import abc
import contextlib
import errno
import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

from memlease._errors import Error, OutOfMemoryError
from memlease._pages import PAGE
from memlease._units import round_up

H = TypeVar("H")

# Chunks in flight. While one waits for the disk or the bus, another is checksummed or staged.
_LANES = 4


class Port(Protocol):
    """A segment that the processor cannot address, opened for a copy."""

    chunk_size: int

    def read(self, offset: int, into: memoryview) -> None: ...
    def write(self, offset: int, data: memoryview) -> None: ...


End = Port | memoryview


class Backend(abc.ABC, Generic[H]):
    # Work on up to this many bytes is over sooner than a thread could be handed it.
    quick_size = -1

    @abc.abstractmethod
    def create(self, size: int, *, legacy: bool) -> H:
        """Memory that is really there. Raises `OutOfMemoryError` if there is none."""

    @abc.abstractmethod
    def destroy(self, handle: H) -> None: ...

    @abc.abstractmethod
    def open(
        self, handle: H, size: int, *, writable: bool
    ) -> contextlib.AbstractContextManager[End]:
        """The first `size` bytes, which are whole pages."""

    def create_all(self, sizes: list[int], *, legacy: bool) -> list[H]:
        with contextlib.ExitStack() as undo:
            handles = []
            for size in sizes:
                handles.append(self.create(size, legacy=legacy))
                undo.callback(self.destroy, handles[-1])
            undo.pop_all()
        return handles

    def close(self) -> None:
        """The daemon is stopping."""


class DeviceBackend(Backend[H]):
    """Memory that workers map."""

    @abc.abstractmethod
    def export(self, handle: H, *, writable: bool) -> int | bytes:
        """A new descriptor, or a legacy IPC handle."""

    @abc.abstractmethod
    def clear(self, handle: H) -> None: ...

    @abc.abstractmethod
    def read(self, handle: H, offset: int, size: int) -> bytes: ...

    @abc.abstractmethod
    def write(self, handle: H, offset: int, data: bytes) -> None: ...


def copy(source: Backend[Any], old: Any, target: Backend[Any], new: Any, size: int) -> None:
    size = round_up(size, PAGE)
    if not size:
        return
    with (
        source.open(old, size, writable=False) as reader,
        target.open(new, size, writable=True) as writer,
    ):
        step = min(end.chunk_size for end in (reader, writer) if not isinstance(end, memoryview))
        lane = threading.local()

        def copy_chunk(start: int) -> None:
            end = min(start + step, size)
            if isinstance(reader, memoryview):
                chunk = reader[start:end]
            else:
                if isinstance(writer, memoryview):
                    chunk = writer[start:end]
                else:
                    lane.staging = getattr(lane, "staging", None) or mmap.mmap(-1, step)
                    chunk = memoryview(lane.staging)[: end - start]
                reader.read(start, chunk)
            if not isinstance(writer, memoryview):
                writer.write(start, chunk)

        with ThreadPoolExecutor(_LANES, "copy") as lanes:
            list(lanes.map(copy_chunk, range(0, size, step)))


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turns the system's errors into ours."""
    try:
        yield
    except OSError as error:
        message = f"the daemon cannot {doing}: {error.strerror}"
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise OutOfMemoryError(message, "descriptors") from error
        if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutOfMemoryError(message) from error
        raise Error(message) from error
