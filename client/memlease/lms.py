"""The large-model scheduler: saved tensors wait in the daemon's tiers, and return by a plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Self, TypeVar

from memlease._internal import default
from memlease._internal.buffers.arrays import import_cupy
from memlease._internal.training.arrays import managed as arrays
from memlease._internal.training.arrays.managed import Swappable
from memlease._internal.training.lms.swapper import Schedule, Swapper
from memlease._internal.training.scope import HOST, Scope, heap_of
from memlease._internal.training.storage.host import Footprint
from memlease._internal.training.storage.limits import free_memory, parse_budget
from memlease._internal.training.storage.tier import Tier, tier_for
from memlease._internal.training.storage.tracker import Report, Unlimited, automatic_limit
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.units import parse_size

__all__ = ["DummyScheduler", "Report", "Scheduler", "Swappable", "lms_scheduler", "schedule_scope"]
__dir__ = __all__.copy

_SMALLEST_SHARE = 1 << 12  # A tensor that is a smaller part of the budget is not worth a move.


class Scheduler:
    """What `lms_scheduler` gives. Each `with` is one step."""

    def start_scheduling(self) -> None:
        """Begins a step."""

    def end_scheduling(self) -> None:
        """Ends it, once every move has."""

    def function_pre_hook(self, function: object = None) -> None:
        """Marks a point in the step at which moves may start. PyTorch's operators are such."""

    def function_post_hook(self, function: object = None) -> None:
        """Does nothing: the next point follows soon enough."""

    def update_pre_hook(self) -> None:
        """As `function_pre_hook`, before an optimizer's update."""
        self.function_pre_hook()

    def update_post_hook(self) -> None:
        """As `function_post_hook`, after one."""
        self.function_post_hook()

    def put(self, array: Any) -> Swappable:
        """Copies a NumPy or CuPy array, which from now on is reached through `get`."""
        return arrays.swappable(Unlimited(), None, array)

    def report(self) -> Report:
        """Of the step that is running, or else of the last."""
        return Report()

    def __enter__(self) -> Self:
        self.start_scheduling()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_scheduling()


class DummyScheduler(Scheduler):
    """One that moves nothing, and needs no daemon."""


class _Scheduler(Scheduler):
    def __init__(self, device: object, size: int | None, window: int | None) -> None:
        gpu = default.connector().place(device)[1]
        self._device = managed = gpu.ordinal if gpu else HOST
        schedule = Schedule(window)

        def new_ledger(device: int) -> Swapper | None:
            if device != managed:
                return None
            heap = heap_of(default.connector(), device)
            limit = automatic_limit(free_memory(device)) if size is None else size
            schedule.window = window or (limit * 3 // 2 if gpu else None)
            ledger = Swapper(limit, max(limit // _SMALLEST_SHARE, Tier.least - 1), schedule)
            ledger.is_automatic = size is None
            ledger.free_memory = functools.partial(free_memory, device)
            ledger.footprint = None if gpu else Footprint(heap)
            ledger.tier = tier_for(heap, limit)
            return ledger

        self._scope = Scope(new_ledger, recomputes=False)

    def start_scheduling(self) -> None:
        self._scope.open()

    def end_scheduling(self) -> None:
        self._scope.close(completed=True)

    def function_pre_hook(self, function: object = None) -> None:
        if self._scope.watching and (ledger := self._scope.ledger(self._device)):
            with ledger.lock:
                ledger.boundary()

    def put(self, array: Any) -> Swappable:
        if self._device != HOST:
            import_cupy()
        ledger = self._scope.ledger(self._device)
        assert ledger
        return arrays.swappable(ledger, self._device, array)

    def report(self) -> Report:
        return dataclasses.replace(self._scope.report)

    def __exit__(self, kind: object = None, *_: object) -> None:
        self._scope.close(completed=kind is None)  # A step that was cut short is no plan.


def lms_scheduler(
    device: object = None,
    use_lms: bool = True,
    gpu_memory_size: int | str = "8GiB",
    window_length: int | str | None = None,
) -> Scheduler:
    """Holds each step's tensors on `device`, which may be the host, to `gpu_memory_size` bytes.

    With "auto", each step takes what the device or the quota has free.
    At most `window_length` bytes are fetched ahead of their use: by default 1.5 times the budget
    on a GPU, and on the host an eighth of it, or two of the largest tensors.
    """
    if not isinstance(use_lms, int):
        raise InvalidArgumentError(f"use_lms is True or False, not {quote(use_lms)}")
    size = parse_budget(gpu_memory_size)
    window = None if window_length is None else parse_size(window_length)
    return _Scheduler(device, size, window) if use_lms else DummyScheduler()


_S = TypeVar("_S", bound=Scheduler)


@contextlib.contextmanager
def schedule_scope(scheduler: _S) -> Iterator[_S]:
    """Marks a block, such as an optimizer's update. Outside a step, the block is a step itself."""
    in_step = isinstance(scheduler, _Scheduler) and scheduler._scope.is_open
    with contextlib.nullcontext() if in_step else scheduler:
        scheduler.update_pre_hook()
        try:
            yield scheduler
        finally:
            scheduler.update_post_hook()
