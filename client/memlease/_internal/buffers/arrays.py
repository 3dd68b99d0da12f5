"""Making a NumPy, CuPy or PyTorch array that uses a block's memory and keeps the block alive."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy

from memlease._internal import native, streams
from memlease._internal.buffers.sources import Shape, strides_for
from memlease._internal.heap.block import Block
from memlease_common.drivers.cuda import INSTALL_ADVICE, Gpu
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.layout import MAX_DIMENSIONS, extent
from memlease_common.registry import Registry

_blocks: Registry[Block] = Registry()  # By the address of each range that was made from them.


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


def from_block(
    block: Block, like: str, dtype: Any, shape: Shape, offset: int = 0, strides: Shape = ()
) -> Any:
    """Return an array of the framework `like`. `dtype` must belong to that framework.

    `strides` are in bytes. Without them, the array is in C order.
    """
    low, high = extent(shape, strides, dtype.itemsize)
    _check_bounds(block.size, offset + low, high - low)
    if like == "numpy":
        return numpy.ndarray(shape, dtype, block, offset, strides or None)
    if like == "cupy":
        cupy = import_cupy()
        streams.watch_captures()
        start, ordinal = block._export() + offset + low, block._owner.gpu.ordinal
        memory = cupy.cuda.UnownedMemory(start, high - low, block, ordinal)
        _blocks[start] = block
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, -low), strides or None)
    # Each tensor gets its own storage, so that saving it does not save the rest of the block.
    if high and not (strides or block._owner.gpu):
        import torch

        _blocks[block._address + offset] = block
        flat = torch.frombuffer(block, dtype=dtype, count=math.prod(shape), offset=offset)
        return flat.resize_(shape)  # Unlike `view`, this gives a tensor that has no base.
    return tensor_in(storage_over(block, offset + low, high - low), dtype, shape, -low, strides)


def storage_over(block: Block, offset: int, size: int) -> Any:
    """Return a PyTorch storage that is a range of a block."""
    import torch

    _check_bounds(block.size, offset, size)
    gpu = block._owner.gpu
    if not size:
        return torch.empty(0, device=f"cuda:{gpu.ordinal}" if gpu else "cpu").untyped_storage()
    _blocks[block._address + offset] = block
    if gpu:
        streams.watch_captures()
        capsule = native.cuda_capsule(block, block._export() + offset, size, gpu.ordinal)
        return torch.from_dlpack(capsule).untyped_storage()
    return torch.frombuffer(block, dtype=torch.uint8, count=size, offset=offset).untyped_storage()


def tensor_in(storage: Any, dtype: Any, shape: Shape, offset: int, strides: Shape) -> Any:
    """Return a tensor in a storage. The offset and the strides are in bytes."""
    import torch

    if min(strides, default=0) < 0:
        raise InvalidArgumentError("PyTorch has no reversed arrays: get this value without `like`")
    low, high = extent(shape, strides, dtype.itemsize)
    _check_bounds(storage.nbytes(), offset + low, high - low)
    steps = [stride // dtype.itemsize for stride in strides or strides_for(shape, dtype.itemsize)]
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, offset // dtype.itemsize, shape, steps)


def bytes_over(block: Block, offset: int, size: int) -> memoryview:
    _check_bounds(block.size, offset, size)
    if size:
        _blocks[block._address + offset] = block
    return memoryview(block)[offset : offset + size]


def block_at(address: int) -> Block | None:
    """Return the block behind a storage or other memory that starts here, and hides its owner."""
    return _blocks.get(address)


@functools.cache
def follow_torch_streams() -> None:
    """Prepare for CUDA tensors in blocks. `record_stream` protects only PyTorch's own memory."""
    import torch

    torch.cuda.init()  # `with stream:` does not do this, and until then the stream is not seen.
    original = torch.Tensor.record_stream

    @functools.wraps(original)
    def record_stream(tensor: Any, s: Any) -> None:
        original(tensor, s)
        is_plain = torch._C._has_storage(tensor) and not torch.compiler.is_compiling()
        if is_plain and (block := block_at(tensor.untyped_storage().data_ptr())) is not None:
            block._stream = native.MANY

    torch.Tensor.record_stream = record_stream


def _check_bounds(room: int, offset: int, size: int) -> None:
    if offset < 0 or size < 0 or offset + size > room:  # CuPy and DLPack do not check this.
        raise InvalidArgumentError(
            f"an array of {size} bytes at offset {offset} overruns its buffer of {room} "
            "bytes: store the value again with a correct layout"
        )


def import_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"CuPy cannot be imported: {INSTALL_ADVICE}, or use PyTorch tensors"
        ) from error
    return cupy
