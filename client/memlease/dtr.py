"""Dynamic tensor rematerialisation: saved tensors are dropped, and computed again when needed.

`eviction_threshold`, `evictee_minimum_size` and `enable_sqrt_sampling` are settings of this module.
"""

import contextlib
import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, Self

from memlease._internal import default
from memlease._internal.training.arrays import managed as arrays
from memlease._internal.training.arrays.managed import Recomputable
from memlease._internal.training.dtr.rematerialiser import RecomputeError, Rematerialiser
from memlease._internal.training.scope import HOST, Scope, heap_of, this_thread
from memlease._internal.training.storage.host import Footprint
from memlease._internal.training.storage.limits import free_memory, parse_budget, running_connector
from memlease._internal.training.storage.tier import tier_for
from memlease._internal.training.storage.tracker import Ledger, Report, automatic_limit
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

# Sizes, which may be set as text and are read as ints.
eviction_threshold: Any = 0
evictee_minimum_size: Any = 1 << 20
enable_sqrt_sampling: bool = False

_SMALLEST_SHARE = 1 << 18  # A budget may evict whatever is larger than this part of it.


class Budget:
    """A limit on the tensors that are made inside `with`, on each device. See `budget`."""

    def __init__(self, size: int | str, *, swap: bool | None = None) -> None:
        if swap not in (None, True, False):
            raise InvalidArgumentError(f"swap is True, False or None, not {quote(swap)}")
        limit = parse_budget(size)
        self._scope = Scope(lambda device: _budgeted(limit, swap, device))

    def __enter__(self) -> Self:
        self._scope.open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._scope.close(completed=kind is None)

    def report(self) -> Report:
        """Of the step that is running, or else of the last."""
        return dataclasses.replace(self._scope.report)


def budget(size: int | str, *, swap: bool | None = None) -> Budget:
    """Holds a step to `size`, or raises `OutOfMemoryError` with a size that would do.

    It can be reused. With "auto", each step takes what the device or the quota has free.
    If a daemon is running, a tensor is swapped where that is quicker than recomputing it. Otherwise
    one is started only if the budget cannot be met without it. `swap=False` never swaps, and
    `swap=True` starts a daemon at once.
    """
    return Budget(size, swap=swap)


def enable() -> None:
    """Evicts on this thread from now on: above the threshold, and when memory runs out."""
    if not any(scope is _enabled for scope in this_thread.scopes):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module("torch")  # It may be imported only later, and go unwatched.
        _enabled.open()
        _apply_settings()


def disable() -> None:
    """Stops evicting, and keeps the settings. What has been evicted still comes back."""
    _enabled.close(completed=True)
    _apply_settings()


def array(function: Callable[..., Any], *inputs: Any) -> Recomputable:
    """Calls `function(*inputs)` now, and again whenever its NumPy or CuPy result was evicted.

    Inputs that are themselves `Recomputable` are passed as arrays. The others must not change.
    """
    scope: Any = this_thread.scopes[-1] if this_thread.scopes else None
    if scope is None or not scope.recomputes:
        raise InvalidArgumentError("call this inside `with memlease.dtr.budget(...)`, or enable()")
    return arrays.recomputable(scope, function, inputs)


def _budgeted(size: int | None, swap: bool | None, device: int) -> Rematerialiser:
    limit = automatic_limit(free_memory(device)) if size is None else size
    ledger = Rematerialiser(limit, min(evictee_minimum_size, limit // _SMALLEST_SHARE))
    ledger.sqrt_sampling, ledger.is_automatic = enable_sqrt_sampling, size is None
    ledger.free_memory = functools.partial(free_memory, device)
    ledger.footprint = Footprint(None) if device == HOST else None
    with contextlib.suppress(*[] if swap else [Error]):
        if connector := default.connector() if swap else running_connector():
            heap = heap_of(connector, device) if device == HOST or swap is not False else None
            ledger.footprint = Footprint(heap) if device == HOST else None
            if heap and swap is not False:
                ledger.tier = tier_for(heap, limit)
        elif swap is None and not runtime.given_address(None):
            ledger.last_resort = functools.partial(_start_daemon, device)
    return ledger


def _start_daemon(device: int, ledger: Ledger) -> None:
    with contextlib.suppress(Error):
        heap = heap_of(default.connector(), device)
        if ledger.footprint:
            ledger.footprint.heap = heap
            ledger.footprint.charge(ledger.used)
        ledger.tier = tier_for(heap, ledger.limit)


def _thresholded(device: int) -> Rematerialiser:
    ledger = Rematerialiser(None, 0, strict=False)
    _configure(ledger)
    if device == HOST:  # With no threshold, only the daemon can say that the host is full.
        connector = running_connector() if eviction_threshold else default.connector()
        ledger.footprint = Footprint(heap_of(connector, HOST) if connector else None)
    return ledger


def _configure(ledger: Rematerialiser) -> None:
    ledger.set_limit(eviction_threshold if eviction_threshold and _enabled.is_open else None)
    ledger.minimum, ledger.sqrt_sampling = evictee_minimum_size, enable_sqrt_sampling


def _apply_settings() -> None:
    for ledger in list(_enabled.ledgers.values()):
        _configure(ledger)


class _Module(types.ModuleType):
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
        return importlib.import_module, (self.__name__,)  # For functions that cloudpickle sends.


_enabled = Scope(_thresholded)
sys.modules[__name__].__class__ = _Module
