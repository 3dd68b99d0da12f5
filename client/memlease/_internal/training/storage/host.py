"""A step's arrays on the host, as the daemon and the kernel see them."""

from memlease._internal import native
from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.hooks import serving
from memlease_common.errors import DaemonUnavailableError
from memlease_common.units import MAX_SIZE, round_up

_STEP = 1 << 20


class Footprint:
    """The arrays come from a heap that needs no daemon: see client/native/step_heap.cpp.

    Blocks that are never touched take no memory, and stand for them in the daemon's accounts and
    against the quota. Tensors that the `cpu` heap serves are in those accounts already.
    """

    def __init__(self, heap: Heap | None) -> None:
        self.heap = heap
        self._blocks: list[Block] = []
        self._charged = 0
        self.restart(0)

    def charge(self, size: int) -> int:
        """Gives how much is charged now, which is at least `size`."""
        if self.heap is None or not self.heap.session.usable:
            return MAX_SIZE
        served = 0
        if "torch" in serving.hooked_on_host:
            served = max(size - native.step_usage()[2], 0)
            size -= served
        self.shrink(size + _STEP)
        if size > self._charged:
            more = round_up(size - self._charged, _STEP)
            try:
                self._blocks.append(self.heap.take(more) or self.heap.allocate(more, 0, None))
            except DaemonUnavailableError:  # Training goes on, with nobody to keep the books.
                self.heap = None
                return MAX_SIZE
            self._charged += more
        return self._charged + served

    def shrink(self, size: int) -> None:
        while self._blocks and self._charged - self._blocks[-1].size >= size:
            self._charged -= self._blocks.pop().size

    def restart(self, tracked: int) -> None:
        self._baseline = _resident() - tracked

    def excess(self, tracked: int) -> int:
        """How much more than `tracked` the heap has grown by in this step.

        That is the gaps between arrays, and what kernels and compiled code have allocated.
        """
        return max(_resident() - self._baseline - tracked, 0)


def _resident() -> int:
    live, fragmented, _ = native.step_usage()
    return live + fragmented
