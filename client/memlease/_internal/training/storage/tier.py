"""Copies of arrays in the daemon's tiers, made and read back on a thread of their own."""

import abc
import contextlib
import copy
import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.tier_copy import GpuCopy, HostCopy
from memlease._internal.lease.jobs import JobQueue
from memlease_common.drivers import pages
from memlease_common.drivers.pages import PAGE
from memlease_common.errors import Error, InvalidArgumentError
from memlease_common.tasks import Task
from memlease_common.units import round_up
from memlease_common.v1.region_pb2 import Extent

_MAX_STAGING = 64 << 20
_STAGING_SHARE = 32
_CALL_SECONDS = 0.001  # What a move costs whatever its size.

_paces: dict[str, list[float]] = {}  # By device, for as long as the process lives.


class Frame(Protocol):
    """How a framework's arrays are reached and made, as plain bytes."""

    def address(self, data: Any) -> int: ...

    def stream(self) -> int:
        """On a GPU, the one that computes."""

    def empty(self, size: int) -> Any: ...


class Move(Task[Any]):
    """A copy to or from a tier. Unlike other tasks, it keeps its result for repeated use."""

    def result(self) -> Any:
        self.wait()
        if isinstance(outcome := self._results[0], Error):
            raise copy.copy(outcome)  # A traceback on the original would keep its frames alive.
        return outcome


class Tier(abc.ABC):
    least = 2 * PAGE  # So that it has a whole page in it, wherever it begins.

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        # Bytes and seconds so far. The first guess is hopeful, so that swapping gets measured.
        self._pace = _paces.setdefault(heap.device, [1e6, 1e6 / (20e9 if heap.gpu else 2e9)])
        self._jobs: JobQueue | None = None

    def seconds(self, size: int) -> float:
        """What one move of this size takes, going by those so far."""
        return _CALL_SECONDS + size * self._pace[1] / self._pace[0]

    @abc.abstractmethod
    def store(self, frame: Frame, data: Any, size: int) -> Move:
        """The move gives a copy, which has `load(frame, data)`."""

    def start(self, size: int, data: Any, work: Callable[[], Any]) -> Move:
        """`data` is kept alive until the work is over."""

        def timed(_: Any = data) -> Any:
            began = time.perf_counter()
            try:
                result = work()
            except Exception as error:
                return _without_traceback(error)
            took = max(time.perf_counter() - began - _CALL_SECONDS, 0)
            self._pace[:] = [0.9 * self._pace[0] + size, 0.9 * self._pace[1] + took]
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
    """Returns the error as a value. Its traceback would keep the array alive."""
    error.__context__ = error.__cause__ = error.__traceback__ = None
    return error if isinstance(error, Error) else Error(repr(error))


class DiskTier(Tier):
    def store(self, frame: Frame, data: Any, size: int) -> Move:
        return self.start(size, data, functools.partial(_OnDisk, self, frame.address(data), size))


class _OnDisk:
    """Direct I/O needs whole pages, so the ends stay here."""

    def __init__(self, tier: DiskTier, address: int, size: int) -> None:
        self._tier, self._size = tier, size
        # This many whole pages lie within the array, wherever it is when it comes back.
        self._length = (size - PAGE + 1) // PAGE * PAGE
        first = round_up(address, PAGE)
        last = first + self._length
        self._head = ctypes.string_at(address, first - address)
        self._tail = ctypes.string_at(last, address + size - last)
        source = pages.window(first, self._length)
        self._copy = HostCopy(tier.heap.session, source, self._length, spare_descriptors=True)

    def load(self, frame: Frame, data: Any) -> Move:
        address = frame.address(data)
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
    """The daemon can copy only a heap's memory, so arrays pass through one block of it in pieces.

    That block is taken now, since there will be no room for it when it is needed.
    """

    def __init__(self, heap: Heap, limit: int) -> None:
        assert heap.gpu
        self.gpu = heap.gpu
        size = round_up(max(min(limit // _STAGING_SHARE, _MAX_STAGING), 1), self.gpu.granule)
        self.staging: Block = heap.allocate(size, 0, None)
        self.gpu.wait_for_all()  # Whoever had these bytes before may not have finished.
        super().__init__(heap)

    def store(self, frame: Frame, data: Any, size: int) -> Move:
        return self.after_compute(frame, data, size, functools.partial(_InPieces, self, size))

    def after_compute(
        self, frame: Frame, data: Any, size: int, work: Callable[[int, int], Any]
    ) -> Move:
        """`work` gets the array's address, and a stream that follows what is queued so far."""
        address = frame.address(data)
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.gpu.own_stream())
            self.gpu.order(frame.stream(), stream)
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


class _InPieces:
    def __init__(self, tier: GpuTier, size: int, address: int, stream: int) -> None:
        self._tier, self._size = tier, size
        self._copies: list[GpuCopy] = []
        heap = tier.heap
        for offset, length in tier.pieces(size):
            tier.gpu.copy(tier.staging.ptr, address + offset, length, stream)
            tier.gpu.wait(stream)
            self._copies.append(GpuCopy(heap.session, heap.device_id, tier.extents(length)))

    def load(self, frame: Frame, data: Any) -> Move:
        tier = self._tier

        def read(address: int, stream: int) -> Any:
            for piece, (offset, length) in zip(self._copies, tier.pieces(self._size), strict=True):
                piece.load(tier.extents(length))
                tier.gpu.copy(address + offset, tier.staging.ptr, length, stream)
                tier.gpu.wait(stream)
            return data

        return tier.after_compute(frame, data, self._size, read)


def tier_for(heap: Heap, limit: int) -> Tier:
    return GpuTier(heap, limit) if heap.gpu else DiskTier(heap)
