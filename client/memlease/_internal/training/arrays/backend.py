"""Allocating, copying and viewing NumPy's and CuPy's arrays."""

import sys
import time
import types
from typing import Any

import numpy
from xxhash import xxh3_64_intdigest

from memlease._internal import native, streams
from memlease._internal.training.storage.backend import HOST
from memlease._internal.training.storage.handles import EvictionGuard
from memlease_common.drivers import pages
from memlease_common.drivers.cuda import find_gpu


class ArrayBackend:
    """Implements `Backend` for one array, which is a private copy in C order.

    The program gets only views of that copy.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        # The array's fingerprint when the program got a read-only view of it.
        self.viewed_fingerprint: int | None = None

    def has_users(self, data: Any) -> bool:
        return False

    def is_exposed(self, data: Any) -> bool:
        return self.viewed_fingerprint is not None and not self.matches(
            data, self.viewed_fingerprint
        )

    def watch(self, data: Any) -> None:
        self.viewed_fingerprint = None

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
                copy.reshape(-1).view(numpy.uint8).fill(0)  # Assignment does not copy padding.
            copy[...] = data
            return copy
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self._device):
            cupy.copyto(copy := cupy.empty(data.shape, data.dtype), data)
        return copy

    def address(self, data: Any) -> int:
        return int(data.ctypes.data if self._device == HOST else data.data.ptr)

    def stream_handle(self) -> int:
        return streams.current(find_gpu(self._device), "cupy")[0]

    def empty(self, size: int) -> Any:
        if self._device == HOST:
            large = size >= native.STEP_HEAP_LEAST
            return native.step_array(size) if large else numpy.empty(size, numpy.uint8)
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self._device):
            return cupy.empty(size, "uint8")


def clock(device: int) -> float:
    """Return the time, once the device has finished its queued kernels."""
    if device != HOST:
        sys.modules["cupy"].cuda.get_current_stream(device).synchronize()
    return time.perf_counter()


def is_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return type(value) is numpy.ndarray or bool(cupy and isinstance(value, cupy.ndarray))


def device_of(array: Any) -> int:
    if not (is_array(array) or isinstance(array, numpy.memmap)) or array.dtype.hasobject:
        raise TypeError(f"expected a NumPy or CuPy array of numbers, not {type(array).__name__}")
    return HOST if isinstance(array, numpy.ndarray) else int(array.device.id)


def view(
    data: Any, dtype: Any, shape: tuple[int, ...], guard: EvictionGuard | None, *, writable: bool
) -> Any:
    """Return a view that keeps `data` and `guard` alive. CuPy has no read-only views."""
    owner = types.SimpleNamespace(data=data, guard=guard)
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
