"""Large model support (LMS) swaps saved tensors out to the daemon's tiers, and back by a plan."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from memlease._internal import default
from memlease._internal.buffers.arrays import import_cupy
from memlease._internal.training.arrays.managed import Swappable, swappable
from memlease._internal.training.lms.swapper import Schedule, Swapper
from memlease._internal.training.scope import Scope
from memlease._internal.training.storage.backend import HOST
from memlease._internal.training.storage.host import HostMemory
from memlease._internal.training.storage.limits import automatic_limit, heap_of, parse_budget
from memlease._internal.training.storage.tier import Tier, tier_for
from memlease._internal.training.storage.tracker import Report, Tracker
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.units import parse_size

__all__ = ["DummyScheduler", "Report", "Scheduler", "Swappable", "lms_scheduler", "schedule_scope"]
__dir__ = __all__.copy

_MIN_SIZE_DIVISOR = 1 << 12  # A tensor below this fraction of the budget is not worth swapping.


class Scheduler:
    """Schedules swaps. Each `with` block is one step. `lms_scheduler` makes a scheduler."""

    def start_scheduling(self) -> None:
        """Begin a step."""

    def end_scheduling(self) -> None:
        """End the step, after waiting for its swaps to finish."""

    def function_pre_hook(self, function: object = None) -> None:
        """Mark a point in the step at which swaps may start. PyTorch's operators need no mark."""

    def function_post_hook(self, function: object = None) -> None:
        """Do nothing, because swaps can start at the next `function_pre_hook`."""

    def update_pre_hook(self) -> None:
        """Call `function_pre_hook`. Call it before an optimizer's update."""
        self.function_pre_hook()

    def update_post_hook(self) -> None:
        """Call `function_post_hook`. Call it after an optimizer's update."""
        self.function_post_hook()

    def put(self, array: Any) -> Swappable:
        """Copy a NumPy or CuPy array into a `Swappable`, whose `get` returns the copy."""
        return swappable(Tracker(None, 0), None, array)

    def report(self) -> Report:
        """Return a report on the current step, or on the last step if none is running."""
        return Report()

    def __enter__(self) -> Self:
        self.start_scheduling()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_scheduling()


class DummyScheduler(Scheduler):
    """Offers a scheduler's methods, but swaps nothing and needs no daemon."""


class _Scheduler(Scheduler):
    def __init__(self, device: object, size: int | None, window: int | None) -> None:
        gpu = default.connector().place(device)[1]
        self._device = managed = gpu.ordinal if gpu else HOST
        schedule = Schedule(window)

        def new_tracker(device: int) -> Swapper | None:
            if device != managed:
                return None
            heap = heap_of(default.connector(), device)
            limit = automatic_limit(device) if size is None else size
            schedule.window = window or (limit * 3 // 2 if gpu else None)
            min_size = max(limit // _MIN_SIZE_DIVISOR, Tier.MIN_SIZE - 1)
            tracker = Swapper(limit, min_size, device, schedule)
            tracker.is_automatic = size is None
            tracker.host = None if gpu else HostMemory(heap)
            tracker.tier = tier_for(heap, limit)
            return tracker

        self._scope = Scope(new_tracker, recomputes=False)

    def start_scheduling(self) -> None:
        self._scope.open()

    def end_scheduling(self) -> None:
        self._scope.close(completed=True)

    def function_pre_hook(self, function: object = None) -> None:
        if self._scope.active and (tracker := self._scope.tracker(self._device)):
            with tracker.lock:
                tracker.swap_point()

    def put(self, array: Any) -> Swappable:
        if self._device != HOST:
            import_cupy()
        tracker = self._scope.tracker(self._device)
        assert tracker
        return swappable(tracker, self._device, array)

    def report(self) -> Report:
        return dataclasses.replace(self._scope.report)

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._scope.close(completed=kind is None)  # No plan is made from a step that failed.


def lms_scheduler(
    device: object = None,
    use_lms: bool = True,
    gpu_memory_size: int | str = "8GiB",
    window_length: int | str | None = None,
) -> Scheduler:
    """Return a scheduler that limits each step's tensors on `device` to `gpu_memory_size`.

    The device may be the host. With "auto", the limit is what the device or the quota has free when
    the step begins. At most `window_length` bytes are prefetched ahead of their use. On a GPU, the
    default is 1.5 times the limit. On the host, it is an eighth of the limit or twice the largest
    swapped tensor, whichever is more.
    """
    if not isinstance(use_lms, int):
        raise InvalidArgumentError(f"use_lms is True or False, not {quote(use_lms)}")
    size = parse_budget(gpu_memory_size)
    window = None if window_length is None else parse_size(window_length)
    return _Scheduler(device, size, window) if use_lms else DummyScheduler()


_S = TypeVar("_S", bound=Scheduler)


@contextlib.contextmanager
def schedule_scope(scheduler: _S) -> Iterator[_S]:
    """Call the update hooks around a block. If no step is running, the block is a step itself."""
    in_step = isinstance(scheduler, _Scheduler) and scheduler._scope.is_open
    with contextlib.nullcontext() if in_step else scheduler:
        scheduler.update_pre_hook()
        try:
            yield scheduler
        finally:
            scheduler.update_post_hook()
