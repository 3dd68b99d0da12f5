"""Copies of arrays in the daemon's tiers, made and read back on a thread of their own."""

import _thread
import abc
import contextlib
import copy
import ctypes
import functools
import os
import queue
import resource
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.lease.hold import Hold
from memlease_common.drivers import pages, swapfile
from memlease_common.drivers.pages import PAGE
from memlease_common.drivers.transfer import transfer
from memlease_common.errors import Error, InvalidArgumentError, explained
from memlease_common.tasks import spawn
from memlease_common.units import round_up
from memlease_common.v1 import memory_pb2 as pb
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


class Move:
    """Work for the tier's thread. Unlike a `Future`, Ctrl-C cannot leave it locked."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.done = False
        self._work: Callable[[], Any] | None = work
        self._result: Any = None
        self._failure: Error | None = None
        self._finished = _thread.allocate_lock()
        self._finished.acquire()

    def run(self) -> None:
        try:
            self._result = self._work and self._work()
        except Exception as error:
            # Without its traceback, which refers to the array.
            error.__context__ = error.__cause__ = error.__traceback__ = None
            self._failure = error if isinstance(error, Error) else Error(repr(error))
        self._work, self.done = None, True
        self._finished.release()

    def wait(self) -> None:
        while not self.done:
            self._finished.acquire(timeout=0.05)

    def result(self) -> Any:
        self.wait()
        if self._failure:
            raise copy.copy(self._failure)  # A traceback on the original would keep its frames.
        return self._result


class Tier(abc.ABC):
    least = 2 * PAGE  # So that it has a whole page in it, wherever it begins.

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        # Bytes and seconds so far. The first guess is hopeful, so that swapping gets measured.
        self._pace = _paces.setdefault(heap.device, [1e6, 1e6 / (20e9 if heap.gpu else 2e9)])
        self._moves: queue.SimpleQueue[Move | None] = queue.SimpleQueue()
        weakref.finalize(self, self._moves.put, None)
        self._is_served = False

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
            result = work()
            took = max(time.perf_counter() - began - _CALL_SECONDS, 0)
            self._pace[:] = [0.9 * self._pace[0] + size, 0.9 * self._pace[1] + took]
            return result

        if self.heap.inherited:
            raise InvalidArgumentError("a forked child cannot swap its parent's arrays")
        if not self._is_served:
            spawn(functools.partial(_serve, self._moves))
            self._is_served = True
        move = Move(timed)
        self._moves.put(move)
        return move


def _serve(moves: "queue.SimpleQueue[Move | None]") -> None:
    while move := moves.get():
        move.run()
        del move  # Or it would keep its result.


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
        self._fd: int | None = None
        session = tier.heap.session

        def accept(response: pb.StoreRegionResponse, fds: list[int]) -> Hold:
            self._path = Path(os.fsdecode(response.swap_file_path))
            with swapfile.opened(self._path, fds[0], self._length, writable=True) as file:
                transfer(pages.window(first, self._length), file, self._length)
            # A descriptor keeps the file if the daemon dies, but the program needs some too.
            scarce = fds[0] > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
            if scarce and os.access(self._path, os.R_OK):
                return Hold(session, response.hold_id)
            self._fd = fds.pop()
            return Hold(session, response.hold_id, undo=functools.partial(os.close, self._fd))

        request = pb.StoreRegionRequest(device=tier.heap.device_id, size_bytes=self._length)
        self._hold = session.obtain("StoreRegion", request, accept)

    def load(self, frame: Frame, data: Any) -> Move:
        address = frame.address(data)
        into, aligned = pages.window(address, self._size), round_up(address, PAGE)

        def read() -> Any:
            first, last = len(self._head), len(self._head) + self._length
            with explained(f"open the swap file {str(self._path)!r}"):
                fd = os.open(self._path, os.O_RDONLY) if self._fd is None else os.dup(self._fd)
            try:
                with swapfile.opened(self._path, fd, self._length, writable=False) as file:
                    transfer(file, pages.window(aligned, self._length), self._length)
            finally:
                os.close(fd)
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
        self._holds: list[Hold] = []
        session = tier.heap.session
        for offset, length in tier.pieces(size):
            tier.gpu.copy(tier.staging.ptr, address + offset, length, stream)
            tier.gpu.wait(stream)
            request = pb.StoreRegionRequest(
                device=tier.heap.device_id,
                size_bytes=round_up(length, PAGE),
                extents=tier.extents(length),
            )
            self._holds.append(
                session.obtain("StoreRegion", request, lambda got, _: Hold(session, got.hold_id))
            )

    def load(self, frame: Frame, data: Any) -> Move:
        tier = self._tier

        def read(address: int, stream: int) -> Any:
            for hold, (offset, length) in zip(self._holds, tier.pieces(self._size), strict=True):
                request = pb.LoadRegionRequest(hold_id=hold.hold_id, extents=tier.extents(length))
                tier.heap.session.call("LoadRegion", request)
                tier.gpu.copy(address + offset, tier.staging.ptr, length, stream)
                tier.gpu.wait(stream)
            return data

        return tier.after_compute(frame, data, self._size, read)


def tier_for(heap: Heap, limit: int) -> Tier:
    return GpuTier(heap, limit) if heap.gpu else DiskTier(heap)
