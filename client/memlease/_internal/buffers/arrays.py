"""Making a NumPy, CuPy or PyTorch array that uses a block's memory and keeps the block alive."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy

from memlease._internal import native, streams
from memlease._internal.buffers import lending
from memlease._internal.heap.block import Block
from memlease_common.drivers.cuda import INSTALL_ADVICE, Gpu
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.layout import MAX_DIMENSIONS

Shape = tuple[int, ...]


def check_like(like: str | None) -> None:
    if like not in (None, "numpy", "cupy", "torch"):
        raise InvalidArgumentError(f"like must be 'numpy', 'cupy' or 'torch', not {quote(like)}")


def choose_framework(like: str | None, gpu: Gpu | None) -> str:
    check_like(like)
    usual = "cupy" if gpu else "numpy"
    if like not in (None, "torch", usual):
        raise InvalidArgumentError(
            f"{like} cannot address memory on {gpu.name if gpu else 'the host'}: "
            f"use like='{usual}' or like='torch', and then copy the array"
        )
    return like or usual


def parse_shape(shape: int | Iterable[int]) -> Shape:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if len(sizes) > MAX_DIMENSIONS or min(sizes, default=0) < 0:
        raise InvalidArgumentError(
            f"{quote(shape)} is not a shape: give at most {MAX_DIMENSIONS} non-negative sizes"
        )
    return sizes


def from_block(block: Block, like: str, dtype: Any, shape: Shape, offset: int = 0) -> Any:
    """Return an array of the framework `like`. `dtype` must belong to that framework."""
    size = math.prod(shape) * dtype.itemsize
    if offset + size > block.size:  # CuPy and DLPack do not check this.
        raise InvalidArgumentError(
            f"an array of {size} bytes at offset {offset} overruns its buffer of {block.size} "
            "bytes: store the value again with a correct layout"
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
    # Each tensor gets its own storage, so that saving it does not save the rest of the block.
    if gpu:
        streams.watch_captures()
        capsule = native.cuda_capsule(block, block._export() + offset, size, gpu.ordinal)
        flat = torch.from_dlpack(capsule)
    else:
        flat = torch.frombuffer(block, dtype=torch.uint8, count=size, offset=offset)
        if block.device == "cpu_shared":
            lending.register_tensor(block, offset)
    return flat.view(dtype).view(shape).detach()


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"CuPy cannot be imported: {INSTALL_ADVICE}, or use PyTorch tensors"
        ) from error
    return cupy
