"""Dynamic tensor rematerialisation (DTR) frees saved tensors, and recomputes them when needed.

`eviction_threshold`, `evictee_minimum_size` and `enable_sqrt_sampling` are settings of this module.
"""

import contextlib
import dataclasses
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, Self

from memlease._internal import default
from memlease._internal.training.arrays.managed import Recomputable, recomputable
from memlease._internal.training.dtr.rematerialiser import RecomputeError, Rematerialiser
from memlease._internal.training.scope import Scope, this_thread
from memlease._internal.training.storage.backend import HOST
from memlease._internal.training.storage.host import HostMemory
from memlease._internal.training.storage.limits import (
    automatic_limit,
    heap_of,
    parse_budget,
    running_connector,
)
from memlease._internal.training.storage.tier import tier_for
from memlease._internal.training.storage.tracker import Report, Tracker
from memlease_common import runtime
from memlease_common.errors import Error, InvalidArgumentError, quote
from memlease_common.units import parse_size

__all__ = [
    "Budget",
    "Recomputable",
    "RecomputeError",
    "Report",
    "array",
    "budget",
    "disable",
    "enable",
    "enable_sqrt_sampling",
    "evictee_minimum_size",
    "eviction_threshold",
]
__dir__ = __all__.copy

# These sizes may be set as text, such as "1GiB", and are read back as integers.
eviction_threshold: Any = 0
evictee_minimum_size: Any = 1 << 20
enable_sqrt_sampling: bool = False

_MIN_SIZE_DIVISOR = 1 << 18  # A budget may evict any tensor larger than this fraction of it.


class Budget:
    """Limits the memory of the tensors that a `with` block makes on each device. See `budget`."""

    def __init__(self, size: int | str, *, swap: bool | None = None) -> None:
        if swap not in (None, True, False):
            raise InvalidArgumentError(f"swap is True, False or None, not {quote(swap)}")
        limit = parse_budget(size)
        self._scope = Scope(lambda device: _budget_tracker(limit, swap, device))

    def __enter__(self) -> Self:
        self._scope.open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._scope.close(completed=kind is None)

    def report(self) -> Report:
        """Return a report on the current step, or on the last step if none is running."""
        return dataclasses.replace(self._scope.report)


def budget(size: int | str, *, swap: bool | None = None) -> Budget:
    """Return a reusable context manager that limits each step's tensors to `size`.

    A step that cannot fit raises `OutOfMemoryError`, which suggests a size that is enough. With
    "auto", the limit is what the device or the quota has free when the step begins. If a daemon is
    running, a tensor is swapped when that is faster than recomputing it. Otherwise a daemon is
    started only if the budget cannot be met without swapping. `swap=False` never swaps, and
    `swap=True` starts a daemon at once.
    """
    return Budget(size, swap=swap)


def enable() -> None:
    """Start evicting this thread's tensors, above `eviction_threshold` or when memory runs out."""
    if not any(scope is _enabled for scope in this_thread.scopes):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(
                "torch"
            )  # A step tracks PyTorch only if it is already imported.
        _enabled.open()
        _apply_settings()


def disable() -> None:
    """Stop evicting, and keep the settings. Evicted tensors are still restored when needed."""
    _enabled.close(completed=True)
    _apply_settings()


def array(function: Callable[..., Any], *inputs: Any) -> Recomputable:
    """Call `function(*inputs)` now, and again if its NumPy or CuPy result is evicted and needed.

    An input that is a `Recomputable` is passed as an array. The other inputs must not change.
    """
    scope: Any = this_thread.scopes[-1] if this_thread.scopes else None
    if scope is None or not scope.recomputes:
        raise InvalidArgumentError(
            "call this inside `with memlease.dtr.budget(...)`, or after `memlease.dtr.enable()`"
        )
    return recomputable(scope, function, inputs)


def _budget_tracker(size: int | None, swap: bool | None, device: int) -> Rematerialiser:
    limit = automatic_limit(device) if size is None else size
    tracker = Rematerialiser(limit, min(evictee_minimum_size, limit // _MIN_SIZE_DIVISOR), device)
    tracker.sqrt_sampling, tracker.is_automatic = enable_sqrt_sampling, size is None
    tracker.host = HostMemory(None) if device == HOST else None
    with contextlib.suppress(*[] if swap else [Error]):  # Only `swap=True` requires a daemon.
        if connector := default.connector() if swap else running_connector():
            if tracker.host:
                tracker.host = HostMemory(heap_of(connector, device))
            if swap is not False:
                tracker.tier = tier_for(heap_of(connector, device), limit)
        elif swap is None and not runtime.given_address(None):
            tracker.start_tier = _start_daemon
    return tracker


def _start_daemon(tracker: Tracker) -> None:
    """Start a daemon, if possible, so that the tracker can swap what it cannot recompute."""
    with contextlib.suppress(Error):
        heap = heap_of(default.connector(), tracker.device)
        if tracker.host:
            tracker.host.heap = heap
            tracker.host.charge(tracker.used)
        tracker.tier = tier_for(heap, tracker.limit)


def _threshold_tracker(device: int) -> Rematerialiser:
    tracker = Rematerialiser(None, 0, device)
    tracker.strict = False
    _configure(tracker)
    if device == HOST:  # With no threshold, only the daemon can say that the host is full.
        connector = running_connector() if eviction_threshold else default.connector()
        tracker.host = HostMemory(heap_of(connector, HOST) if connector else None)
    return tracker


def _configure(tracker: Rematerialiser) -> None:
    tracker.set_limit(eviction_threshold if eviction_threshold and _enabled.is_open else None)
    tracker.min_size, tracker.sqrt_sampling = evictee_minimum_size, enable_sqrt_sampling


def _apply_settings() -> None:
    for tracker in list(_enabled.trackers.values()):
        _configure(tracker)


class _Module(types.ModuleType):
    """Validates each setting as it is assigned, and applies it at once."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("eviction_threshold", "evictee_minimum_size"):
            value = parse_size(value)
        elif name == "enable_sqrt_sampling" and not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} is True or False, not {quote(value)}")
        elif name not in vars(self) and not name.startswith("_"):
            raise AttributeError(f"{quote(name)} is not one of the settings of {self.__name__}")
        super().__setattr__(name, value)
        _apply_settings()

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)  # cloudpickle needs this for a subclass.


_enabled = Scope(_threshold_tracker)
sys.modules[__name__].__class__ = _Module
