"""What every back end offers, and copying between any two of them."""

import abc
import contextlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from memlease_common.drivers.pages import PAGE
from memlease_common.drivers.transfer import End, transfer
from memlease_common.units import round_up

H = TypeVar("H")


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

    @abc.abstractmethod
    def export(self, handle: H, *, writable: bool) -> int | bytes:
        """A new descriptor, or a legacy IPC handle."""

    @abc.abstractmethod
    def describe(self, handle: H) -> str:
        """What a later daemon is to know this memory by."""

    @abc.abstractmethod
    def adopt(self, description: str, size: int, fd: int | None) -> H:
        """An earlier daemon's memory. It raises if `fd`, which stays the caller's, is not that."""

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
    def clear(self, handle: H, start: int) -> None: ...

    @abc.abstractmethod
    def read(self, handle: H, offset: int, size: int) -> bytes: ...

    @abc.abstractmethod
    def write(self, handle: H, offset: int, data: bytes) -> None: ...


def copy(
    source: Backend[Any],
    old: Any,
    target: Backend[Any],
    new: Any,
    size: int,
    progress: Callable[[int], None],
) -> None:
    if size := round_up(size, PAGE):
        with (
            source.open(old, size, writable=False) as reader,
            target.open(new, size, writable=True) as writer,
        ):
            transfer(reader, writer, size, progress)
