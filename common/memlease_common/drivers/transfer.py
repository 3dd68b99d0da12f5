"""Copying between memory, GPUs and swap files, in chunks that overlap."""

import bisect
import itertools
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from memlease_common.tasks import Task

# Chunks in flight. While one waits for the disk or the bus, another is checksummed or staged.
_LANES = 4


class Port(Protocol):
    """Bytes that are not one run of the processor's memory."""

    chunk_size: int

    def read(self, offset: int, into: memoryview) -> None: ...
    def write(self, offset: int, data: memoryview) -> None: ...


End = Port | memoryview


class Runs:
    """Runs of addresses, taken end to end."""

    def __init__(self, runs: Sequence[tuple[int, int]]) -> None:
        self._runs = runs
        self._starts = [0, *itertools.accumulate(size for _, size in runs)]

    def cover(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """For each part of these bytes: its address, how far into them it is, and its size."""
        index, done = bisect.bisect_right(self._starts, offset) - 1, 0
        while done < size:
            address, length = self._runs[index]
            skipped = offset + done - self._starts[index]
            part = min(length - skipped, size - done)
            yield address + skipped, done, part
            index, done = index + 1, done + part


def transfer(
    source: End, target: End, size: int, progress: Callable[[int], None] = lambda _: None
) -> None:
    """At least one end is a port. No chunk is in flight any more when this returns or raises."""
    step = min(end.chunk_size for end in (source, target) if not isinstance(end, memoryview))
    lane = threading.local()

    def copy_chunk(start: int) -> int:
        end = min(start + step, size)
        if isinstance(source, memoryview):
            chunk = source[start:end]
        else:
            if isinstance(target, memoryview):
                chunk = target[start:end]
            else:
                lane.staging = getattr(lane, "staging", None) or _staging(min(step, size))
                chunk = lane.staging[: end - start]
            source.read(start, chunk)
        if not isinstance(target, memoryview):
            target.write(start, chunk)
        return end - start

    starts, failures, lock = iter(range(0, size, step)), list[BaseException](), threading.Lock()

    def run_lane() -> None:
        try:
            while not failures and (start := next(starts, None)) is not None:
                copied = copy_chunk(start)
                with lock:
                    progress(copied)
        except BaseException as error:
            failures.append(error)

    # Not an executor, which refuses work once the main thread has returned.
    lanes = [Task(run_lane) for _ in range(min(_LANES, -(-size // step)) - 1)]
    others = [task for task in lanes if task.start()]  # With no more threads, this one will do.
    run_lane()
    for task in others:
        task.result()
    if failures:
        del failures[1:]
        raise failures.pop()


def _staging(size: int) -> memoryview:
    """Aligned to a page, as direct I/O needs."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
