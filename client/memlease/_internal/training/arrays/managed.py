"""The objects that stand for a program's NumPy and CuPy arrays, which may be evicted."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from memlease._internal.training.arrays.backend import (
    ArrayBackend,
    clock,
    device_of,
    is_array,
    view,
)
from memlease._internal.training.dtr.recipes import Recipe
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.storage.backend import HOST
from memlease._internal.training.storage.handles import Handle
from memlease._internal.training.storage.tracker import Tracker, TrackerScope
from memlease_common.errors import InvalidArgumentError

# The size of each tracker's latest result, which is the guess for the next one.
_last_sizes: weakref.WeakKeyDictionary[Tracker, int] = weakref.WeakKeyDictionary()


class Array:
    """Stands for an array that may be evicted from its device. `get` restores it."""

    def __init__(self, tracker: Tracker, handle: Handle, device: int) -> None:
        self._tracker, self._handle, self._device = tracker, handle, device
        self.shape: tuple[int, ...] = handle.data.shape
        self.dtype: numpy.dtype[Any] = handle.data.dtype

    @property
    def resident(self) -> bool:
        return self._handle.data is not None

    def __repr__(self) -> str:
        where = "resident" if self.resident else "evicted"
        return f"<memlease {type(self).__name__} of {self.dtype} {self.shape}, {where}>"

    def _view(self, data: Any, *, writable: bool) -> Any:
        guard = self._handle.prevent_eviction()
        return view(data, self.dtype, self.shape, guard, writable=writable)


class Recomputable(Array):
    """Stands for an array that is recomputed if it was evicted. `memlease.dtr.array` makes one."""

    def __init__(self, tracker: Rematerialiser, handle: Handle, device: int) -> None:
        super().__init__(tracker, handle, device)
        self._history = tracker.keep_history()

    def get(self) -> Any:
        """Return a read-only view. The array stays on its device while any view of it is alive."""
        with self._tracker.lock:
            data = self._tracker.fetch(self._handle)
            return self._view(data, writable=False)


class Swappable(Array):
    """Stands for an array that may be swapped out. A scheduler's `put` makes one."""

    def get(self, *, writable: bool = False) -> Any:
        """Return a view. The array stays on its device while any view of it is alive."""
        with self._tracker.lock:
            data, backend = self._tracker.fetch(self._handle), self._handle.backend
            assert isinstance(backend, ArrayBackend)
            if self._handle.swap_out and (writable or self._device != HOST):
                self._handle.swap_out.wait()
                self._handle.swap_out = None
            elif self._handle.swap_out and backend.viewed_fingerprint is None:
                # Some libraries write to an array even though it is read-only.
                backend.viewed_fingerprint = backend.fingerprint(data)
            return self._view(data, writable=writable)


def swappable(tracker: Tracker, target: int | None, array: Any) -> Swappable:
    """Copy the array to the `target` device, or within its own device if that is None."""
    own = device_of(array)
    device = own if target is None else target
    backend = ArrayBackend(device)

    def copy() -> Any:
        if device == HOST:
            return array.get(order="C") if hasattr(array, "get") else backend.clone(array)
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            return cupy.array(array, order="C")

    with tracker.lock:
        tracker.make_room(array.nbytes)
        data = tracker.retry_on_oom(array.nbytes, copy)
        entry = tracker.track(data, data.nbytes)
        return Swappable(tracker, tracker.handle_for(entry, backend), device)


def recomputable(
    scope: TrackerScope[Rematerialiser], function: Callable[..., Any], inputs: Sequence[Any]
) -> Recomputable:
    """Call the function, and record the call as the recipe for its result."""
    managed = [each for each in inputs if isinstance(each, Recomputable)]
    plain = [each for each in inputs if is_array(each)]
    devices = [each._device for each in managed] or list(map(device_of, plain))
    device = max(devices or scope.trackers, default=HOST)
    tracker = scope.tracker(device)
    assert tracker
    if any(each._tracker is not tracker for each in managed):
        raise InvalidArgumentError(
            "an input belongs to another budget or device: pass the result of its get() instead"
        )
    call, handles = _Call(function, inputs), [each._handle for each in managed]
    with tracker.lock:
        data = tracker.fetch_all(handles)
        # The result's size is not known yet, so this makes room for a guess and for its copy.
        guess = max((handle.size for handle in handles), default=_last_sizes.get(tracker, 0))
        tracker.make_room(0, 2 * guess)
        began = clock(device)
        (result,) = tracker.retry_on_oom(guess, lambda: call(data))
        cost = clock(device) - began
    if device_of(result) != device:
        if managed:
            raise InvalidArgumentError(
                "the function must return an array on the same device as its inputs"
            )
        tracker = scope.tracker(device := device_of(result))
        assert tracker
    with tracker.lock:
        backend, _history = ArrayBackend(device), tracker.keep_history()
        entry = tracker.track(result, result.nbytes)
        roots = [handle for handle in handles if handle.value.recipe is None]
        values = [handle.value for handle in handles]
        recipe = Recipe(call, backend, values, roots, workspace=entry.size)
        tracker.record(recipe, [entry], cost, entry.size)
        _last_sizes[tracker] = result.nbytes
        tracker.enforce_limit()
        return Recomputable(tracker, tracker.handle_for(entry, backend), device)


class _Call:
    """Calls a function on its inputs' arrays. It is a recipe's `run`.

    It has no reference to a `Recomputable`, which would keep that array from ever being freed.
    """

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._function = function
        self._layouts = {
            at: (each.dtype, each.shape)
            for at, each in enumerate(inputs)
            if isinstance(each, Recomputable)
        }
        self._constants = [None if at in self._layouts else each for at, each in enumerate(inputs)]

    def __str__(self) -> str:
        return f"the function {getattr(self._function, '__name__', self._function)}"

    def __call__(self, data: list[Any]) -> list[Any]:
        arguments = self._constants.copy()
        for (at, layout), each in zip(self._layouts.items(), data, strict=True):
            arguments[at] = view(each, *layout, None, writable=False)
        result = self._function(*arguments)
        result = numpy.asarray(result) if isinstance(result, numpy.generic) else result
        # The function may have kept its result, and may write to it again.
        return [ArrayBackend(device_of(result)).clone(result)]
