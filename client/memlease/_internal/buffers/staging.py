"""Moving a value's arrays to a temporary file, so that they are freed before its buffer is made.

A buffer gets all of its memory at once, so a direct copy needs room for the value twice. Only
references are dropped here. An array that the program still uses stays as it is.
"""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy

from memlease._internal.buffers import sources
from memlease._internal.buffers.packing import Part
from memlease._internal.lease.jobs import warn
from memlease._internal.lease.session import Session
from memlease_common.drivers.pages import window
from memlease_common.tasks import run_off_main_thread

_MIN_BYTES = 16 << 20  # A second copy of anything smaller does not matter.
_CHUNK = 4 << 20


@dataclass(kw_only=True)
class _StagedPart(Part):
    """A part whose bytes before `start` are in a file."""

    file: IO[bytes]

    def stage_next_range(self) -> None:
        offset, stored = self.ranges[0]
        one = Part(None, ranges=[(offset, stored)], start=offset)
        for source, target, address, size, _ in one.copies(0):
            self.file.seek(target)
            for done, count in _chunks(size):
                if source.gpu:
                    chunk = sources.source_of(numpy.empty(count, "u1"))
                    sources.copy(chunk.address, None, source, address + done, count)
                self._write(window(chunk.address if source.gpu else address + done, count))
        self.start = offset + stored.end - stored.start
        del self.ranges[0]

    def _write(self, data: memoryview) -> None:
        while data:
            data = data[self.file.write(data) :]

    def copy_to(self, address: int, progress: Callable[[int], None] | None = None) -> None:
        chunk = sources.source_of(numpy.empty(_CHUNK, "u1"))
        for done, count in _chunks(self.start):
            target = window(chunk.address if self.gpu else address + done, count)
            if os.preadv(self.file.fileno(), [target], done) != count:
                raise OSError("a temporary file was cut short")
            if self.gpu:
                sources.copy(address + done, self.gpu, chunk, chunk.address, count)
        super().copy_to(address, progress)


def _chunks(size: int) -> Iterator[tuple[int, int]]:
    return ((done, min(_CHUNK, size - done)) for done in range(0, size, _CHUNK))


@contextlib.contextmanager
def staged(session: Session, parts: list[Part], is_held: Callable[[], bool]) -> Iterator[None]:
    """Replace the large parts with ones that are in files, and free their arrays' memory.

    `is_held` says whether the program still has the value, in which case nothing could be freed.
    """
    import tempfile  # PyTorch has imported it already, and other programs need not.

    large = [number for number, part in enumerate(parts) if part.size >= _MIN_BYTES]
    if large:
        gc.collect()
    with contextlib.ExitStack() as files:
        if large and not is_held():
            folder = os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often in memory.
            try:
                for number in large:
                    file = files.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
                    parts[number] = part = _StagedPart(**vars(parts[number]), file=file)
                    while part.ranges:
                        part.stage_next_range()
            except OSError as error:  # The rest is copied directly.
                warn(
                    f"a model is in memory twice while it is stored, because {folder} cannot hold "
                    f"it ({error.strerror}): set TMPDIR to a folder on a disk with room"
                )
            _release_freed_memory(session)
        yield


def _release_freed_memory(session: Session) -> None:
    """Make each allocator return what it would keep for reuse."""
    sys.modules["torch"].cuda.empty_cache()
    run_off_main_thread(lambda: session.release_idle(None))
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
