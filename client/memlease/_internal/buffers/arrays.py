"""Arrays of NumPy, CuPy and PyTorch over a block, with no copy. Each keeps the block alive."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy

from memlease._internal import native, streams
from memlease._internal.buffers import dtypes, lending
from memlease._internal.heap.block import Block
from memlease_common.drivers.cuda import INSTALL_ADVICE, Gpu
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.layout import MAX_DIMENSIONS

Shape = tuple[int, ...]


def check_like(like: str | None) -> None:
    if like not in (None, "numpy", "cupy", "torch"):
        raise InvalidArgumentError(f"like is 'numpy', 'cupy' or 'torch', not {quote(like)}")


def framework(like: str | None, gpu: Gpu | None) -> str:
    check_like(like)
    natural = "cupy" if gpu else "numpy"
    if like not in (None, "torch", natural):
        raise InvalidArgumentError(
            f"{like} cannot address memory on {gpu.name if gpu else 'the host'}: "
            f"use like='{natural}' or like='torch', and copy from that"
        )
    return like or natural


def parse_shape(shape: int | Iterable[int]) -> Shape:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if len(sizes) > MAX_DIMENSIONS or min(sizes, default=0) < 0:
        raise InvalidArgumentError(
            f"{quote(shape)} is not a shape: give up to {MAX_DIMENSIONS} sizes from 0 up"
        )
    return sizes


def native_dtype(text: str, like: str) -> Any:
    return dtypes.to_torch(text) if like == "torch" else dtypes.to_numpy(text)


def over(block: Block, like: str, dtype: Any, shape: Shape, offset: int = 0) -> Any:
    """`dtype` is the framework's own."""
    size = math.prod(shape) * dtype.itemsize
    if offset + size > block.size:  # CuPy and DLPack would not notice.
        raise InvalidArgumentError(
            f"an array of {size} bytes at offset {offset} overruns its buffer of {block.size}"
        )
    if like == "numpy":
        return numpy.ndarray(shape, dtype, block, offset)
    gpu = block._owner.gpu
    if like == "cupy":
        cupy = import_cupy()
        streams.watch_captures()
        memory = cupy.cuda.UnownedMemory(block._export() + offset, size, block, gpu.ordinal)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    import torch

    if not size:
        return torch.empty(shape, dtype=dtype, device=f"cuda:{gpu.ordinal}" if gpu else "cpu")
    # A storage of its own, so that saving one tensor does not save its neighbours.
    if gpu:
        streams.watch_captures()
        capsule = native.cuda_capsule(block, block._export() + offset, size, gpu.ordinal)
        flat = torch.from_dlpack(capsule)
    else:
        flat = torch.frombuffer(block, dtype=torch.uint8, count=size, offset=offset)
        if block.device == "cpu_shared":
            lending.note_tensor(block, offset)
    return flat.view(dtype).view(shape).detach()


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"an array on a GPU needs CuPy: {INSTALL_ADVICE}. Or pass like='torch'"
        ) from error
    return cupy
