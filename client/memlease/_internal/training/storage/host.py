"""Measuring the host memory of a step, and charging it to the lease."""

from memlease._internal import native
from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.hooks import serving
from memlease_common.errors import DaemonUnavailableError
from memlease_common.units import MAX_SIZE, round_up

_CHARGE_UNIT = 1 << 20


class HostMemory:
    """Accounts for the step heap (client/native/step_heap.cpp), which the daemon cannot see.

    To charge the lease, it allocates blocks of the same total size from `heap`. The blocks are
    never touched, so they take no memory. Tensors from the `cpu` heap are charged already.
    """

    def __init__(self, heap: Heap | None) -> None:
        self.heap = heap
        self._blocks: list[Block] = []
        self._charged = 0
        self.reset_baseline(0)

    def charge(self, size: int) -> int:
        """Charge at least `size` bytes in total, and return the total that is now charged."""
        if self.heap is None or not self.heap.session.usable:
            return MAX_SIZE
        from_cpu_heap = 0
        if "torch" in serving.hooked_on_host:
            from_cpu_heap = max(size - native.step_usage()[2], 0)
            size -= from_cpu_heap
        self.shrink(size + _CHARGE_UNIT)
        if size > self._charged:
            more = round_up(size - self._charged, _CHARGE_UNIT)
            try:
                self._blocks.append(self.heap.take(more) or self.heap.allocate(more, 0, None))
            except DaemonUnavailableError:  # Training continues without being charged.
                self.heap = None
                return MAX_SIZE
            self._charged += more
        return self._charged + from_cpu_heap

    def shrink(self, size: int) -> None:
        while self._blocks and self._charged - self._blocks[-1].size >= size:
            self._charged -= self._blocks.pop().size

    def reset_baseline(self, tracked: int) -> None:
        self._baseline = _resident() - tracked

    def overhead(self, tracked: int) -> int:
        """Return the heap's growth beyond `tracked`: fragmentation and untracked allocations."""
        return max(_resident() - self._baseline - tracked, 0)


def _resident() -> int:
    live, fragmented, _ = native.step_usage()
    return live + fragmented
