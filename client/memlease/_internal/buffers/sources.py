"""The memory of a NumPy, CuPy or PyTorch array that is being put, and copying it to a buffer."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from memlease._internal import streams
from memlease_common.drivers import cuda
from memlease_common.drivers.cuda import LEGACY_STREAM, Gpu
from memlease_common.layout import extent

Shape = tuple[int, ...]


class Source(NamedTuple):
    array: Any
    like: str
    gpu: Gpu | None
    address: int
    shape: Shape
    strides: Shape  # In bytes.
    item_size: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.item_size

    @property
    def bounds(self) -> tuple[int, int]:
        """The addresses at which its memory starts and ends."""
        low, high = extent(self.shape, self.strides, self.item_size)
        return self.address + low, self.address + high

    @property
    def is_dense(self) -> bool:
        """Whether it uses every byte within its bounds, in any order of dimensions."""
        steps = [(abs(stride), size) for size, stride in zip(self.shape, self.strides, strict=True)]
        covered = self.item_size
        for stride, size in sorted(steps):
            if size > 1 and stride > covered:
                return False
            covered += (size - 1) * stride
        return True

    def in_order(self, order: Sequence[int]) -> "Source":
        """Return a contiguous copy whose dimensions are in this order."""
        if self.like == "torch":
            return source_of(self.array.permute(tuple(order)).contiguous())
        if self.gpu:
            with self.array.device:
                return source_of(self.array.transpose(order).copy(order="C"))
        return source_of(self.array.transpose(order).copy(order="C"))


def strides_for(shape: Shape, item_size: int, order: Sequence[int] | None = None) -> Shape:
    """Return the strides of a contiguous array. `order` lists its dimensions, outermost first."""
    strides, step = [0] * len(shape), item_size
    for dimension in reversed(range(len(shape)) if order is None else order):
        strides[dimension], step = step, step * max(shape[dimension], 1)
    return tuple(strides)


def is_c_order(shape: Shape, strides: Shape, item_size: int) -> bool:
    usual = strides_for(shape, item_size)
    return 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, usual, strict=True)
    )


def is_array(value: object) -> bool:
    """Return whether a value is a NumPy or CuPy array that its dtype, shape and bytes describe."""
    if type(value) is numpy.ndarray or type(value) is numpy.memmap:
        return is_plain_dtype(value.dtype)
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_plain_dtype(dtype: "numpy.dtype[Any]") -> bool:
    is_known = dtype.isbuiltin != 2 or dtype.type.__module__ == "ml_dtypes"
    is_numpys = type(dtype).__module__.startswith(("numpy", "ml_dtypes"))
    return is_known and is_numpys and not (dtype.hasobject or dtype.metadata)


def is_dense_tensor(value: Any) -> bool:
    """Return whether a value is a tensor, of any class, with strided memory of its own."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)):
        return False
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
        return bool(dense and (value.is_cpu or value.is_cuda))


def source_of(array: Any) -> Source:
    """Describe an array, or a plain tensor whose values are those in its memory."""
    if isinstance(array, numpy.ndarray | numpy.generic):
        array = numpy.asarray(array)
        memory = array.ctypes.data, array.shape, array.strides, array.itemsize
        return Source(array, "numpy", None, *memory)
    if (cupy := sys.modules.get("cupy")) and isinstance(array, cupy.ndarray):
        memory = array.data.ptr, array.shape, array.strides, array.itemsize
        return Source(array, "cupy", cuda.find_gpu(array.device.id), *memory)
    torch, item_size = sys.modules["torch"], array.element_size()
    if array.numel() and not array.untyped_storage().nbytes():
        raise TypeError("this tensor's memory has been freed")
    if torch.cuda.is_initialized() and not array.is_cuda and array.is_pinned():
        torch.cuda.current_stream().synchronize()  # A copy from the GPU may still be filling it.
    gpu = cuda.find_gpu(array.device.index) if array.is_cuda else None
    strides = tuple(stride * item_size for stride in array.stride())
    return Source(array, "torch", gpu, array.data_ptr(), tuple(array.shape), strides, item_size)


def copy(target: int, gpu: Gpu | None, source: Source, start: int, size: int) -> None:
    """Copy bytes to or from a GPU, after the work that produces them. `start` is their address."""
    if source.gpu and gpu and source.gpu is not gpu:
        # Copy through the host, because the two GPUs may lack peer access.
        staging = source_of(numpy.empty(size, "u1"))
        copy(staging.address, None, source, start, size)
        source, start = staging, staging.address
    driver = source.gpu or gpu
    assert driver, "a copy within the host needs no driver"
    stream = streams.current(driver, source.like)[0] if source.gpu else LEGACY_STREAM
    try:
        driver.copy(target, start, size, stream)
    finally:
        driver.wait(stream)
