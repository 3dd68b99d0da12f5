"""Copying arrays to the daemon's tiers and back, on a helper thread."""

import abc
import contextlib
import copy
import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.tier_copy import GpuCopy, HostCopy
from memlease._internal.lease.jobs import JobQueue
from memlease._internal.training.storage.backend import Backend
from memlease_common.drivers import pages
from memlease_common.drivers.pages import PAGE
from memlease_common.errors import Error, InvalidArgumentError
from memlease_common.tasks import Task
from memlease_common.units import round_up
from memlease_common.v1.region_pb2 import Extent

_MAX_STAGING = 64 << 20
_STAGING_DIVISOR = 32  # The staging block is 1/32 of the limit.
_CALL_SECONDS = 0.001  # The fixed cost of a move.

_speeds: dict[str, list[float]] = {}  # Each device's recent moves, as [bytes, seconds].


class Move(Task[Any]):
    """Copies an array to or from a tier. Unlike a `Task`, it gives its result more than once."""

    def result(self) -> Any:
        self.wait()
        if isinstance(outcome := self._results[0], Error):
            raise copy.copy(outcome)  # A traceback on the original would keep its frames alive.
        return outcome


class Tier(abc.ABC):
    """Runs one tracker's moves in order, and measures their speed."""

    MIN_SIZE = 2 * PAGE  # An array of this size contains a whole page, wherever it begins.

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        # The first guess is optimistic, so that DTR tries swapping and measures it.
        self._speed = _speeds.setdefault(heap.device, [1e6, 1e6 / (20e9 if heap.gpu else 2e9)])
        self._jobs: JobQueue | None = None

    def seconds(self, size: int) -> float:
        """Estimate the time of one move of this size from the earlier moves."""
        return _CALL_SECONDS + size * self._speed[1] / self._speed[0]

    @abc.abstractmethod
    def store(self, backend: Backend, data: Any, size: int) -> Move:
        """Start a swap-out. Its result is a copy, whose `load(backend, data)` starts a swap-in."""

    def start(self, size: int, data: Any, work: Callable[[], Any]) -> Move:
        """Queue `work` on the helper thread, and keep `data` alive until the work has ended."""

        def timed(_: Any = data) -> Any:
            began = time.perf_counter()
            try:
                result = work()
            except Exception as error:
                return _without_traceback(error)
            took = max(time.perf_counter() - began - _CALL_SECONDS, 0)
            self._speed[:] = [0.9 * self._speed[0] + size, 0.9 * self._speed[1] + took]
            return result

        if self.heap.inherited:
            raise InvalidArgumentError("a forked child cannot swap its parent's arrays")
        if self._jobs is None:
            self._jobs = JobQueue()
            weakref.finalize(self, self._jobs.submit, self._jobs.stop)
        move = Move(timed)
        self._jobs.submit(move.run)
        return move


def _without_traceback(error: Exception) -> Error:
    """Return the error as a value. Its traceback would keep the array alive."""
    error.__context__ = error.__cause__ = error.__traceback__ = None
    return error if isinstance(error, Error) else Error(repr(error))


class DiskTier(Tier):
    def store(self, backend: Backend, data: Any, size: int) -> Move:
        return self.start(
            size, data, functools.partial(_DiskCopy, self, backend.address(data), size)
        )


class _DiskCopy:
    """Stores an array in a swap file. Direct I/O needs whole pages, so both ends stay in RAM."""

    def __init__(self, tier: DiskTier, address: int, size: int) -> None:
        self._tier, self._size = tier, size
        # This many whole pages lie within the array, at whatever address it is restored.
        self._length = (size - PAGE + 1) // PAGE * PAGE
        first = round_up(address, PAGE)
        last = first + self._length
        self._head = ctypes.string_at(address, first - address)
        self._tail = ctypes.string_at(last, address + size - last)
        source = pages.window(first, self._length)
        self._copy = HostCopy(tier.heap.session, source, self._length, spare_descriptors=True)

    def load(self, backend: Backend, data: Any) -> Move:
        address = backend.address(data)
        into, aligned = pages.window(address, self._size), round_up(address, PAGE)

        def read() -> Any:
            first, last = len(self._head), len(self._head) + self._length
            self._copy.load(pages.window(aligned, self._length))
            if aligned != address + first:
                ctypes.memmove(address + first, aligned, self._length)
            into[:first], into[last:] = self._head, self._tail
            return data

        return self._tier.start(self._size, data, read)


class GpuTier(Tier):
    """Swaps GPU arrays in pieces through a staging block, as the daemon can copy only heap memory.

    The block is allocated in advance, because the device will be full when the block is needed.
    """

    def __init__(self, heap: Heap, limit: int) -> None:
        assert heap.gpu
        self.gpu = heap.gpu
        size = round_up(max(min(limit // _STAGING_DIVISOR, _MAX_STAGING), 1), self.gpu.granule)
        self.staging: Block = heap.allocate(size, 0, None)
        self.gpu.wait_for_all()  # Kernels of the block's previous owner may still be running.
        super().__init__(heap)

    def store(self, backend: Backend, data: Any, size: int) -> Move:
        return self.after_compute(backend, data, size, functools.partial(_StagedCopy, self, size))

    def after_compute(
        self, backend: Backend, data: Any, size: int, work: Callable[[int, int], Any]
    ) -> Move:
        """Queue `work(address, stream)`, where the stream waits for the kernels queued so far."""
        address = backend.address(data)
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.gpu.own_stream())
            self.gpu.order(backend.stream_handle(), stream)
            cleanup = stack.pop_all()

        def run() -> Any:
            with cleanup:
                return work(address, stream)

        return self.start(size, data, run)

    def pieces(self, size: int) -> Iterator[tuple[int, int]]:
        for offset in range(0, size, self.staging.size):
            yield offset, min(self.staging.size, size - offset)

    def extents(self, size: int) -> Iterator[Extent]:
        address, end = self.staging.ptr, self.staging.ptr + round_up(size, PAGE)
        while address < end:
            segment = self.heap.segment_at(address)
            assert segment
            base, length, hold_id = segment
            part = min(end, base + length) - address
            yield Extent(hold_id=hold_id, offset_bytes=address - base, size_bytes=part)
            address += part


class _StagedCopy:
    """Stores a GPU array as a list of copies, each no larger than the staging block."""

    def __init__(self, tier: GpuTier, size: int, address: int, stream: int) -> None:
        self._tier, self._size = tier, size
        self._copies: list[GpuCopy] = []
        heap = tier.heap
        for offset, length in tier.pieces(size):
            tier.gpu.copy(tier.staging.ptr, address + offset, length, stream)
            tier.gpu.wait(stream)
            self._copies.append(GpuCopy(heap.session, heap.device_id, tier.extents(length)))

    def load(self, backend: Backend, data: Any) -> Move:
        tier = self._tier

        def read(address: int, stream: int) -> Any:
            for piece, (offset, length) in zip(self._copies, tier.pieces(self._size), strict=True):
                piece.load(tier.extents(length))
                tier.gpu.copy(address + offset, tier.staging.ptr, length, stream)
                tier.gpu.wait(stream)
            return data

        return tier.after_compute(backend, data, self._size, read)


def tier_for(heap: Heap, limit: int) -> Tier:
    return GpuTier(heap, limit) if heap.gpu else DiskTier(heap)
