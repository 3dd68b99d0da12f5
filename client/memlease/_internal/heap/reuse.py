"""When a heap waits for the GPUs, so that it can reuse what their queued work may still touch."""

from memlease._internal import native, streams
from memlease._internal.heap.backings import Pinned
from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.lease.session import Session
from memlease_common.devices import HOST
from memlease_common.drivers.cuda import Gpu
from memlease_common.errors import OutOfMemoryError


class WaitingHeap(Heap):
    """A freed block goes to another stream only after a wait for the whole device.

    That its own stream is idle proves nothing: a program may order that stream after the block's
    other users at any time before it allocates there again.

    A wait stalls the caller, so the heap grows in its place: up to `least_limit` bytes, or to
    `peak_factor` times its peak of live bytes if that is more, or until the device is full.
    """

    least_limit: int
    peak_factor: int
    _peak = 0

    def _take_or_wait(self, size: int, stream: int) -> Block | None:
        block = self.take(size, stream)
        if block is None and self._should_wait(size):
            block = self._wait_and_take(size, stream)
        return block

    def _should_wait(self, size: int) -> bool:
        self._peak = max(self._peak, self.live_bytes + self.footprint(size))
        grown = self.backed_bytes - self._reservation
        return grown >= max(self.least_limit, self.peak_factor * self._peak)

    def _grow_ahead(self, size: int, stream: int) -> Block | None:
        try:
            return super()._grow_ahead(size, stream)
        except OutOfMemoryError:
            return self._wait_and_take(size, stream)

    def _wait_and_take(self, size: int, stream: int) -> Block | None:
        clock = self.clock()
        may_help = any(free and tag != stream for tag, free in self.streams().items())
        may_fit = self.backed_bytes - self.live_bytes >= size
        if may_help and may_fit and streams.wait_for(self.backing.users()):
            self.mark_idle(None, clock)
        return self.take(size, stream)


class PinnedHeap(WaitingHeap):
    """Any stream of any GPU may be copying a block whose address has been read."""

    least_limit = 16 << 20
    peak_factor = 4

    def __init__(self, session: Session, gpu: Gpu) -> None:
        super().__init__(session, HOST, Pinned(gpu))
        native.expect_copies(self)
        streams.watch_captures()
