"""Moving a heap's live blocks to a tier, and later restoring them at the same addresses.

Each move either completes or changes nothing. While the heap sleeps, any access to its addresses
faults, so a thread can never read wrong data.
"""

import ctypes
import itertools
from collections.abc import Iterator

from memlease._internal import streams
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.tier_copy import GpuCopy, HostCopy
from memlease._internal.lease.hold_table import HoldRelease
from memlease_common.drivers import pages
from memlease_common.drivers.transfer import Runs
from memlease_common.errors import quote
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.region_pb2 import Extent
from memlease_common.wire import MAX_DESCRIPTORS, MAX_EXTENTS

Segments = list[tuple[int, int, int]]  # (address, size, hold id)
Ranges = list[tuple[int, int]]  # (address, size), sorted by address
Parts = list[tuple[int, int, int]]  # (index of a segment, offset in it, size)


class SleepingHeap:
    """A suspended heap. The constructor copies its live blocks, and `free_device` unmaps them."""

    def __init__(self, heap: Heap, name: str, kept: Ranges, *, discard: bool) -> None:
        """`kept` lists the pages that are saved even if the contents are discarded."""
        self._heap, self._session, self._name, self._kept = heap, heap.session, name, kept
        for gpu in heap.backing.gpus_with_access():
            streams.synchronize(gpu)
        heap.release_idle()
        self.discarded = discard
        self.waits_for_memory = False
        self._copy: HostCopy | GpuCopy | None = None
        self._segments, live = heap.suspend(pages.PAGE)
        heap.update_backing()
        try:
            self._parts = _locate_in_segments(
                _merge_ranges(kept if discard else live), self._segments
            )
            self._copy_is_whole = not discard
            if self._parts:
                self._copy = self._store()
        except BaseException:
            heap.resume([hold for _, _, hold in self._segments])
            raise
        self._mapped, self._charged = self._segments.copy(), self._segments.copy()
        self.size = sum(size for _, size, _ in self._segments)
        heap.backing.explain_faults(
            f"memlease: region {quote(name)} was touched while it is asleep. Call its wake() "
            "first, or use `with region.awake():`. A parked region may sleep at any time, "
            "and a region cannot wake once its client is closed.\n"
        )

    def free_device(self) -> None:
        """Unmap and release the heap's segments. It is safe to repeat after an interruption."""
        while self._mapped:
            self._heap.backing.unmap(*self._mapped[-1][:2])
            self._mapped.pop()
        charged, self._charged, budget = self._charged, [], self._heap.backing.is_budget
        self._session.release(
            [HoldRelease(hold, budget * size, direct=True) for _, size, hold in charged]
        )

    def discard(self) -> None:
        self.discarded = True
        if not self._kept:
            self.drop_copy()

    def wake(self, timeout: float, turn_id: int) -> None:
        """Obtain new segments, fill them from the copy, and resume the heap."""
        self.free_device()
        holds = []
        if self._heap.live_bytes:
            gpu = self._heap.gpu
            request = pb.AllocateRequest(
                device=self._heap.device_id,
                size_bytes=self.size,
                segment_sizes=[size for _, size, _ in self._segments] if gpu else [],
                budget=not gpu,
                timeout_seconds=timeout,
                turn_hold_id=turn_id,
                copy_hold_id=self._copy.hold.hold_id if self._copy else 0,
            )
            restore = self._restore_on_gpu if gpu else self._restore_on_host

            def accept(response: pb.AllocateResponse, _: list[int]) -> list[int]:
                self.waits_for_memory = False
                return restore(response)

            self.waits_for_memory = timeout > 0
            try:
                holds = self._session.call("Allocate", request, accept)
            finally:
                self.waits_for_memory = False
        self._heap.backing.forget_faults()
        self._heap.resume(holds)

    def drop_copy(self) -> None:
        copy, self._copy = self._copy, None
        if copy:
            copy.hold.release()

    def _store(self) -> HostCopy | GpuCopy:
        if self._heap.gpu:
            extents = self._extents([hold for _, _, hold in self._segments])
            return GpuCopy(self._session, self._heap.device_id, extents, self._name)
        scattered = _ScatteredPages(self._runs([address for address, _, _ in self._segments]))
        return HostCopy(
            self._session, scattered, sum(size for _, _, size in self._parts), self._name
        )

    def _restore_on_host(self, response: pb.AllocateResponse) -> list[int]:
        # The pages are filled elsewhere and then moved, so that no thread can read them early.
        sizes = [size for _, size, _ in self._segments]
        staging = pages.reserve(self.size)
        *bases, end = itertools.accumulate(sizes, initial=staging)
        unmoved = staging
        try:
            pages.map_private(staging, self.size)
            if isinstance(self._copy, HostCopy):
                self._copy.load(_ScatteredPages(self._runs(bases)))
                for index, offset, size in self._discarded_parts() if self._copy_is_whole else ():
                    ctypes.memset(bases[index] + offset, 0, size)
            for segment in self._segments:
                address, size, _hold = segment
                self._mapped.append(segment)
                unmoved += size
                pages.move(unmoved - size, size, address)
        except BaseException:
            self.free_device()
            raise
        finally:
            pages.unmap(unmoved, end - unmoved)
        return [response.segments[0].hold_id] * len(sizes)

    def _restore_on_gpu(self, response: pb.AllocateResponse) -> list[int]:
        holds = [segment.hold_id for segment in response.segments]
        if isinstance(self._copy, GpuCopy):
            self._copy.load(self._extents(holds))

        def map_next(_: object, fds: list[int]) -> None:
            for fd in fds:
                segment = self._segments[len(self._mapped)]
                self._heap.backing.map(segment[0], segment[1], fd)
                self._mapped.append(segment)

        try:
            for start in range(0, len(holds), MAX_DESCRIPTORS):
                batch = pb.ExportSegmentsRequest(hold_ids=holds[start : start + MAX_DESCRIPTORS])
                self._session.call("ExportSegments", batch, map_next)
            if self.discarded and (gpu := self._heap.gpu):
                with gpu.own_stream() as stream:
                    for index, offset, size in self._discarded_parts():
                        gpu.clear(self._segments[index][0] + offset, size, stream)
        except BaseException:
            self.free_device()
            raise
        return holds

    def _discarded_parts(self) -> Parts:
        """Return what must be zeros after waking, which is everything between the kept pages."""
        starts = [0, *(start + size for start, size in self._kept)]
        ends = [*(start for start, _ in self._kept), 1 << 64]
        gaps = [
            (start, end - start) for start, end in zip(starts, ends, strict=True) if start < end
        ]
        return _locate_in_segments(gaps, self._segments) if self.discarded else []

    def _extents(self, holds: list[int]) -> Iterator[Extent]:
        for index, offset, size in self._parts:
            yield Extent(hold_id=holds[index], offset_bytes=offset, size_bytes=size)

    def _runs(self, bases: list[int]) -> Runs:
        return Runs([(bases[index] + offset, size) for index, offset, size in self._parts])


class _ScatteredPages:
    """Presents separate ranges of host memory to `transfer` as one sequence of bytes."""

    chunk_size = 1 << 30

    def __init__(self, runs: Runs) -> None:
        self._runs = runs

    def read(self, offset: int, into: memoryview) -> None:
        for address, done, size in self._runs.cover(offset, len(into)):
            ctypes.memmove(pages.address_of(into) + done, address, size)

    def write(self, offset: int, data: memoryview) -> None:
        for address, done, size in self._runs.cover(offset, len(data)):
            ctypes.memmove(address, pages.address_of(data) + done, size)


def _merge_ranges(live: Ranges) -> Ranges:
    """Merge adjacent ranges, with the gaps between them, until they fit into one message."""
    while len(live) > MAX_EXTENTS // 2:
        pairs = zip(live[::2], live[1::2], strict=False)
        joined = [(first, last + size - first) for (first, _), (last, size) in pairs]
        live = joined + live[2 * len(joined) :]
    return live


def _locate_in_segments(live: Ranges, segments: Segments) -> Parts:
    """Return where each live range lies in the segments. Both lists are sorted by address."""
    parts, first = [], 0
    for start, length in live:
        while first < len(segments) and sum(segments[first][:2]) <= start:
            first += 1
        for index in range(first, len(segments)):
            base, size, _ = segments[index]
            if base >= start + length:
                break
            low, high = max(start, base), min(start + length, base + size)
            parts.append((index, low - base, high - low))
    return parts
