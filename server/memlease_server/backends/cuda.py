"""The backend for GPU memory. It launches no kernels.

Memory comes from CUDA's virtual memory management (VMM) calls, or from cuMemAlloc for legacy IPC.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from memlease_common.drivers.cuda import Gpu
from memlease_common.drivers.pages import address_of
from memlease_common.drivers.transfer import Runs
from memlease_common.errors import DataLossError, OutOfMemoryError, explained
from memlease_common.units import format_size
from memlease_server.backends.base import DeviceBackend


class Vmm(NamedTuple):
    """A VMM allocation, which is shared by descriptor."""

    handle: int
    size: int
    # Set for memory adopted from an earlier daemon. The driver exports only memory that this
    # process created, so this descriptor is duplicated instead.
    fd: int | None = None


class Legacy(NamedTuple):
    """A cuMemAlloc allocation, which is shared by legacy IPC handle."""

    address: int
    size: int
    ipc_handle: bytes


Parts = list[tuple[Vmm | Legacy, int, int]]  # Each part is a handle, an offset and a size.


class _Mapped:
    """Ranges of mapped GPU memory, which are read and written as one sequence of bytes."""

    chunk_size = 256 << 20

    def __init__(self, gpu: Gpu, runs: list[tuple[int, int]]) -> None:
        self._gpu, self._runs = gpu, Runs(runs)

    def read(self, offset: int, into: memoryview) -> None:
        host = address_of(into)
        with self._gpu.own_stream() as stream:
            for address, done, size in self._runs.cover(offset, len(into)):
                self._gpu.copy(host + done, address, size, stream)

    def write(self, offset: int, data: memoryview) -> None:
        host = address_of(data)
        with self._gpu.own_stream() as stream:
            for address, done, size in self._runs.cover(offset, len(data)):
                self._gpu.copy(address, host + done, size, stream)


class CudaBackend(DeviceBackend[Vmm | Legacy]):
    """The memory of one GPU. If the daemon is `shared`, new memory is filled with zeros."""

    def __init__(self, gpu: Gpu, *, shared: bool) -> None:
        self.gpu, self._shared = gpu, shared

    def create(self, size: int, *, legacy: bool) -> Vmm | Legacy:
        handle = self._create(size, legacy)
        try:
            if self._shared:  # The driver may return memory that still holds another user's data.
                self.clear(handle, 0)
        except BaseException:
            self.destroy(handle)
            raise
        return handle

    def _create(self, size: int, legacy: bool) -> Vmm | Legacy:
        if not legacy:
            return Vmm(self.gpu.create(size), size)
        address, ipc_handle = self.gpu.allocate_legacy(size)
        return Legacy(address, size, ipc_handle)

    def create_all(self, sizes: list[int], *, legacy: bool) -> list[Vmm | Legacy]:
        try:
            return super().create_all(sizes, legacy=legacy)
        except OutOfMemoryError:
            raise _driver_is_full(self.gpu.memory()[0]) from None

    def check_room(self, size: int) -> None:
        """Raise `OutOfMemoryError` unless the driver has `size` bytes free."""
        if (free := self.gpu.memory()[0]) < size:
            raise _driver_is_full(free)

    def destroy(self, handle: Vmm | Legacy) -> None:
        if isinstance(handle, Legacy):
            self.gpu.free_legacy(handle.address)
            return
        self.gpu.release(handle.handle)
        if handle.fd is not None:
            os.close(handle.fd)

    def describe(self, handle: Vmm | Legacy) -> str:
        return "vmm" if isinstance(handle, Vmm) else "legacy"

    def adopt(self, description: str, size: int, fd: int | None) -> Vmm:
        if description != "vmm" or fd is None:
            raise DataLossError("GPU memory can be recovered only from a descriptor")
        with contextlib.ExitStack() as undo:
            handle = self.gpu.import_fd(fd)
            undo.callback(self.gpu.release, handle)
            adopted = Vmm(handle, size, os.dup(fd))
            undo.pop_all()
        return adopted

    @contextlib.contextmanager
    def open(self, handle: Vmm | Legacy | Parts, size: int, *, writable: bool) -> Iterator[_Mapped]:
        parts = handle if isinstance(handle, list) else [(handle, 0, size)]
        with contextlib.ExitStack() as mappings:
            bases = {
                each: mappings.enter_context(self._mapped(each, writable=writable))
                for each in dict.fromkeys(each for each, _, _ in parts)
            }
            yield _Mapped(self.gpu, [(bases[each] + at, length) for each, at, length in parts])

    @contextlib.contextmanager
    def _mapped(self, handle: Vmm | Legacy, *, writable: bool) -> Iterator[int]:
        if isinstance(handle, Legacy):
            yield handle.address
            return
        address = self.gpu.reserve(handle.size)
        with contextlib.ExitStack() as undo:
            undo.callback(self.gpu.unreserve, address, handle.size)
            self.gpu.map(address, handle.size, handle.handle, writable=writable)
            undo.callback(self.gpu.unmap, address, handle.size)
            yield address

    def export(self, handle: Vmm | Legacy, *, writable: bool) -> int | bytes:
        # The driver has no read-only export: the importer sets its own access.
        if isinstance(handle, Legacy):
            return handle.ipc_handle
        if handle.fd is None:
            return self.gpu.export(handle.handle)
        with explained("share a segment"):
            return os.dup(handle.fd)

    def clear(self, handle: Vmm | Legacy, start: int) -> None:
        with self._mapped(handle, writable=True) as address, self.gpu.own_stream() as stream:
            self.gpu.clear(address + start, handle.size - start, stream)

    def read(self, handle: Vmm | Legacy, offset: int, size: int) -> bytes:
        data = bytearray(size)
        with self.open(handle, handle.size, writable=False) as mapped:
            mapped.read(offset, memoryview(data))
        return bytes(data)

    def write(self, handle: Vmm | Legacy, offset: int, data: bytes) -> None:
        with self.open(handle, handle.size, writable=True) as mapped:
            mapped.write(offset, memoryview(bytearray(data)))


def _driver_is_full(free: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"the driver refused with {format_size(free)} free (see nvidia-smi for what uses the rest)",
        free_bytes=free,
    )
