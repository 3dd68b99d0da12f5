"""The adapter for NumPy and CuPy, whose arrays are handed over one by one."""

import sys
import time
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy
from xxhash import xxh3_64_intdigest

from memlease._internal import native, streams
from memlease._internal.training.dtr.recipes import Recipe
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.scope import HOST, Scope
from memlease._internal.training.storage.tracker import Keep, Ledger, Pin
from memlease_common.drivers import pages
from memlease_common.drivers.cuda import find_gpu
from memlease_common.errors import InvalidArgumentError

_last_sizes: weakref.WeakKeyDictionary[Ledger, int] = weakref.WeakKeyDictionary()  # Of results.


class _Arrays:
    """The data of an array is our own copy, in C order. A program gets only views of that."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.lent_as: int | None = None  # The fingerprint of a swappable array, when it was lent.

    def has_users(self, data: Any) -> bool:
        return False

    def is_exposed(self, data: Any) -> bool:
        return self.lent_as is not None and not self.matches(data, self.lent_as)

    def watch(self, data: Any) -> None:
        self.lent_as = None

    def fingerprint(self, data: Any) -> int:
        array = data if self._device == HOST else data.get()
        return xxh3_64_intdigest(pages.window(array.ctypes.data, array.nbytes))

    def matches(self, data: Any, fingerprint: int) -> bool:
        return self.fingerprint(data) == fingerprint

    def size(self, data: Any) -> int:
        return int(data.nbytes)

    def clone(self, data: Any) -> Any:
        if self._device == HOST:
            copy = numpy.ndarray(data.shape, data.dtype, self.empty(data.nbytes))
            if data.dtype.names:
                copy.reshape(-1).view(numpy.uint8).fill(0)  # Its padding is not copied.
            copy[...] = data
            return copy
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self._device):
            cupy.copyto(copy := cupy.empty(data.shape, data.dtype), data)
        return copy

    def address(self, data: Any) -> int:
        return int(data.ctypes.data if self._device == HOST else data.data.ptr)

    def stream(self) -> int:
        return streams.current(find_gpu(self._device), "cupy")[0]

    def empty(self, size: int) -> Any:
        if self._device == HOST:
            large = size >= native.STEP_HEAP_LEAST
            return native.step_array(size) if large else numpy.empty(size, numpy.uint8)
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self._device):
            return cupy.empty(size, "uint8")


class Array:
    """An array that may be away from its device. `get` brings it back."""

    def __init__(self, ledger: Ledger, keep: Keep, device: int) -> None:
        self._ledger, self._keep, self._device = ledger, keep, device
        self.shape: tuple[int, ...] = keep.data.shape
        self.dtype: numpy.dtype[Any] = keep.data.dtype

    @property
    def resident(self) -> bool:
        return self._keep.data is not None

    def __repr__(self) -> str:
        where = "resident" if self.resident else "away"
        return f"<memlease {type(self).__name__} of {self.dtype} {self.shape}, {where}>"


class Recomputable(Array):
    """What `memlease.dtr.array` gives."""

    def __init__(self, ledger: Rematerialiser, keep: Keep, device: int) -> None:
        super().__init__(ledger, keep, device)
        self._interest = ledger.interest()

    def get(self) -> Any:
        """The array, to read. It stays on the device while it or a view of it is referred to."""
        with self._ledger.lock:
            data = self._ledger.fetch(self._keep)
            return _view(data, self.dtype, self.shape, self._keep.pin(), writable=False)


class Swappable(Array):
    """What a scheduler's `put` gives."""

    def get(self, *, writable: bool = False) -> Any:
        """The array. It stays on the device while it or a view of it is referred to."""
        with self._ledger.lock:
            data, kind = self._ledger.fetch(self._keep), self._keep.kind
            assert isinstance(kind, _Arrays)
            if self._keep.copy and (writable or self._device != HOST):
                self._keep.copy.wait()
                self._keep.copy = None
            elif self._keep.copy and kind.lent_as is None:
                kind.lent_as = kind.fingerprint(data)  # Some libraries ignore the read-only flag.
            return _view(data, self.dtype, self.shape, self._keep.pin(), writable=writable)


def swappable(ledger: Ledger, place: int | None, array: Any) -> Swappable:
    """With no `place`, the copy is on the array's own device."""
    own = _device_of(array)
    device = own if place is None else place
    kind = _Arrays(device)

    def copy() -> Any:
        if device == HOST:
            return array.get(order="C") if hasattr(array, "get") else kind.clone(array)
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            return cupy.array(array, order="C")

    with ledger.lock:
        ledger.make_room(array.nbytes)
        data = ledger.attempt(array.nbytes, copy)
        return Swappable(ledger, ledger.keep(ledger.track(data, data.nbytes), kind), device)


def recomputable(
    scope: Scope[Rematerialiser], function: Callable[..., Any], inputs: Sequence[Any]
) -> Recomputable:
    handles = [each for each in inputs if isinstance(each, Recomputable)]
    plain = [each for each in inputs if _is_array(each)]
    devices = [each._device for each in handles] or list(map(_device_of, plain))
    device = max(devices or scope.ledgers, default=HOST)
    ledger = scope.ledger(device)
    assert ledger
    if any(each._ledger is not ledger for each in handles):
        raise InvalidArgumentError("an input is another budget's or device's: pass its get()")
    call, keeps = _Call(function, inputs), [each._keep for each in handles]
    with ledger.lock:
        data = ledger.fetch_all(keeps)
        # Its size is known only afterwards, so room is made for this much and its copy.
        guess = max((keep.size for keep in keeps), default=_last_sizes.get(ledger, 0))
        ledger.make_room(0, 2 * guess)
        began = _clock(device)
        (result,) = ledger.attempt(guess, lambda: call(data))
        cost = _clock(device) - began
    if _device_of(result) != device:
        if handles:
            raise InvalidArgumentError("the result is not on its inputs' device: copy it later")
        ledger = scope.ledger(device := _device_of(result))
        assert ledger
    with ledger.lock:
        kind, _interest = _Arrays(device), ledger.interest()
        cell = ledger.track(result, result.nbytes)
        roots = [keep for keep in keeps if keep.value.recipe is None]
        recipe = Recipe(call, kind, [keep.value for keep in keeps], roots, spare=cell.size)
        ledger.record(recipe, [cell], cost, cell.size)
        _last_sizes[ledger] = result.nbytes
        ledger.recheck()
        return Recomputable(ledger, ledger.keep(cell, kind), device)


class _Call:
    """It refers to no `Recomputable`, which would keep that from ever being dropped."""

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
            arguments[at] = _view(each, *layout, None, writable=False)
        result = self._function(*arguments)
        result = numpy.asarray(result) if isinstance(result, numpy.generic) else result
        # The function may have kept its result, and may write to it again.
        return [_Arrays(_device_of(result)).clone(result)]


def _clock(device: int) -> float:
    if device != HOST:
        sys.modules["cupy"].cuda.get_current_stream(device).synchronize()
    return time.perf_counter()


def _is_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return type(value) is numpy.ndarray or bool(cupy and isinstance(value, cupy.ndarray))


def _device_of(array: Any) -> int:
    if not (_is_array(array) or isinstance(array, numpy.memmap)) or array.dtype.hasobject:
        raise TypeError(f"this needs a NumPy or CuPy array of numbers, not {type(array).__name__}")
    return HOST if isinstance(array, numpy.ndarray) else int(array.device.id)


def _view(data: Any, dtype: Any, shape: tuple[int, ...], pin: Pin | None, *, writable: bool) -> Any:
    """It holds the data and the pin, and so does every view of it. CuPy's are never read-only."""
    owner = types.SimpleNamespace(data=data, pin=pin)
    if isinstance(data, numpy.ndarray):
        owner.__array_interface__ = {
            "version": 3,
            "data": (data.ctypes.data, not writable),
            "shape": (data.nbytes,),
            "typestr": "|u1",
        }
        return numpy.ndarray(shape, dtype, numpy.asarray(owner))
    cupy = sys.modules["cupy"]
    memory = cupy.cuda.UnownedMemory(data.data.ptr, data.nbytes, owner, data.device.id)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
