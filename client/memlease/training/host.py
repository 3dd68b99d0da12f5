"""A framework's arrays on the host, as the daemon and the kernel see them."""

import ctypes

from memlease._block import Block
from memlease._errors import DaemonUnavailableError
from memlease._pages import PAGE
from memlease._units import MAX_SIZE, round_up
from memlease.heap.growth import Heap

_STEP = 1 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)  # Only glibc has it.


class Footprint:
    """The arrays come from `malloc`. Blocks that are never touched take no memory, and stand for
    them in the daemon's books and against the quota.
    """

    def __init__(self, heap: Heap | None) -> None:
        self._heap = heap
        self._blocks: list[Block] = []
        self._charged = 0
        self._stubborn = 0  # The excess that trimming has been found to leave.
        self._baseline = _resident()

    def charge(self, size: int) -> int:
        """Gives how much is charged now, which is at least `size`."""
        if self._heap is None or not self._heap.session.usable:
            return MAX_SIZE
        self.shrink(size + _STEP)
        if size > self._charged:
            more = round_up(size - self._charged, _STEP)
            try:
                self._blocks.append(self._heap.take(more) or self._heap.allocate(more, 0, None))
            except DaemonUnavailableError:  # Training goes on, with nobody to keep the books.
                self._heap = None
                return MAX_SIZE
            self._charged += more
        return self._charged

    def shrink(self, size: int) -> None:
        while self._blocks and self._charged - self._blocks[-1].size >= size:
            self._charged -= self._blocks.pop().size

    def restart(self) -> None:
        self._baseline, self._stubborn = _resident(), 0

    def excess(self, tracked: int, tolerated: int) -> int:
        """How much more than `tracked` the resident size has risen by, in this step.

        Beyond what is `tolerated`, `malloc` is told to give back what it has kept.
        """
        excess = _resident() - self._baseline - tracked
        if excess > max(tolerated, self._stubborn + _STEP):
            _malloc_trim(0)
            untracked = _resident() - tracked
            self._baseline = min(self._baseline, untracked)
            excess = self._stubborn = untracked - self._baseline
        self._stubborn = min(self._stubborn, max(excess, 0))
        return max(excess, 0)


def _resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) * PAGE
