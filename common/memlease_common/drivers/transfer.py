"""Copying between memory, GPUs and swap files, in chunks that overlap."""

import bisect
import itertools
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from memlease_common.tasks import Task

# This many chunks are in flight. While one waits for the disk or the bus, another is checksummed.
_THREADS = 4


class Port(Protocol):
    """Bytes that must be read and written in chunks, such as a GPU's memory or a swap file."""

    chunk_size: int

    def read(self, offset: int, into: memoryview) -> None: ...
    def write(self, offset: int, data: memoryview) -> None: ...


End = Port | memoryview


class Runs:
    """Several address ranges, treated as one sequence of bytes."""

    def __init__(self, runs: Sequence[tuple[int, int]]) -> None:
        self._runs = runs
        self._starts = [0, *itertools.accumulate(size for _, size in runs)]

    def cover(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Split a request by range, and yield each part's address, position and size."""
        index, done = bisect.bisect_right(self._starts, offset) - 1, 0
        while done < size:
            address, length = self._runs[index]
            skipped = offset + done - self._starts[index]
            part = min(length - skipped, size - done)
            yield address + skipped, done, part
            index, done = index + 1, done + part


def transfer(
    source: End,
    target: End,
    size: int,
    progress: Callable[[int], None] = lambda _: None,
    prepare: Callable[[int, int], None] | None = None,
) -> None:
    """Copy `size` bytes. At most one end may be a memoryview.

    `prepare` receives each chunk's start and end before the chunk is copied. No chunk is still in
    flight when this returns or raises.
    """
    step = min(end.chunk_size for end in (source, target) if not isinstance(end, memoryview))
    this_thread = threading.local()

    def copy_chunk(start: int) -> int:
        end = min(start + step, size)
        if prepare:
            prepare(start, end)
        if isinstance(source, memoryview):
            chunk = source[start:end]
        else:
            if isinstance(target, memoryview):
                chunk = target[start:end]
            else:
                this_thread.staging = getattr(this_thread, "staging", None) or _staging(
                    min(step, size)
                )
                chunk = this_thread.staging[: end - start]
            source.read(start, chunk)
        if not isinstance(target, memoryview):
            target.write(start, chunk)
        return end - start

    starts, failures, lock = iter(range(0, size, step)), list[BaseException](), threading.Lock()

    def copy_chunks() -> None:
        try:
            while not failures and (start := next(starts, None)) is not None:
                copied = copy_chunk(start)
                with lock:
                    progress(copied)
        except BaseException as error:
            failures.append(error)

    # An executor would refuse this work once the main thread has returned.
    tasks = [Task(copy_chunks) for _ in range(min(_THREADS, -(-size // step)) - 1)]
    # If no thread can start, this thread copies every chunk.
    others = [task for task in tasks if task.start()]
    copy_chunks()
    for task in others:
        task.result()
    if failures:
        del failures[1:]
        raise failures.pop()


def _staging(size: int) -> memoryview:
    """Return a buffer that is aligned to a page, as direct I/O needs."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
