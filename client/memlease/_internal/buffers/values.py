"""Copying a value (an array, bytes or a dict of arrays) into a buffer, and rebuilding it."""

import ctypes
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy

from memlease._internal import streams
from memlease._internal.buffers import arrays, dtypes
from memlease._internal.heap.block import Block
from memlease_common.drivers import cuda
from memlease_common.drivers.cuda import LEGACY_STREAM, Gpu
from memlease_common.drivers.pages import address_of
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.layout import ITEM_SIZES, MAX_ARRAYS, size_of
from memlease_common.units import round_up
from memlease_common.v1.buffer_pb2 import Layout

_ALIGNMENT = 256
_PROGRESS_STEP = 64 << 20


class _Source(NamedTuple):
    array: Any
    like: str
    gpu: Gpu | None
    address: int
    size: int
    strides: object  # None for a C-contiguous array. Otherwise it identifies the memory layout.

    def contiguous(self) -> "_Source":
        """Return the array in C order. Call it late, so that only one copy exists at a time."""
        if self.strides is None:
            return self
        if self.like == "torch":
            return _source(self.array.resolve_conj().resolve_neg().contiguous())
        if self.gpu:
            with self.array.device:
                return _source(self.array.copy(order="C"))
        return _source(self.array.copy(order="C"))


def _source(value: Any) -> _Source:
    if isinstance(value, numpy.ndarray | numpy.generic) and not _is_masked(value):
        array = numpy.asarray(value)
        strides = None if array.flags.c_contiguous else (array.shape, array.strides, array.itemsize)
        return _Source(array, "numpy", None, array.ctypes.data, array.nbytes, strides)
    if (cupy := sys.modules.get("cupy")) and isinstance(value, cupy.ndarray):
        strides = None if value.flags.c_contiguous else (value.shape, value.strides, value.itemsize)
        gpu = cuda.find_gpu(value.device.id)
        return _Source(value, "cupy", gpu, value.data.ptr, value.nbytes, strides)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _tensor_source(torch, value.detach())
    raise TypeError(
        f"cannot share a {type(value).__name__} here: a value is a NumPy, CuPy or PyTorch array, "
        "bytes, or a flat dict whose entries are all arrays"
    )


def _is_masked(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def _tensor_source(torch: Any, tensor: Any) -> _Source:
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not dense or tensor.device.type not in ("cpu", "cuda"):
        raise TypeError("only a dense CPU or CUDA tensor can be shared: convert it first")
    size = tensor.numel() * tensor.element_size()
    if size and not tensor.data_ptr():
        raise TypeError(f"this {type(tensor).__name__} has no memory: share a plain tensor instead")
    if torch.cuda.is_initialized() and not tensor.is_cuda and tensor.is_pinned():
        torch.cuda.current_stream().synchronize()  # A copy from the GPU may still be filling it.
    lazy = tensor.is_conj(), tensor.is_neg()
    plain = tensor.is_contiguous() and not any(lazy)
    strides = None if plain else (tensor.shape, tensor.stride(), tensor.element_size(), lazy)
    gpu = cuda.find_gpu(tensor.device.index) if tensor.is_cuda else None
    return _Source(tensor, "torch", gpu, tensor.data_ptr(), size, strides)


class Packed:
    """A value with its layout in a buffer, ready to be copied there."""

    def __init__(self, value: object, *, native_order: bool = False) -> None:
        self.has_swapped_bytes = False
        self._native_order = native_order
        self.layout = Layout()
        self.size = 0
        self._parts: dict[object, tuple[int, _Source]] = {}
        self._gpus: set[Gpu] = set()
        if isinstance(value, bytes | bytearray | memoryview):
            data = memoryview(value)
            self._place(_source(numpy.frombuffer(data if data.c_contiguous else bytes(data), "u1")))
        elif isinstance(value, Mapping):
            if len(value) > MAX_ARRAYS:
                raise InvalidArgumentError(
                    f"a buffer holds at most {MAX_ARRAYS} arrays: split the data over several"
                )
            self.layout.keyed = True
            for key, array in value.items():
                if not isinstance(key, str):
                    raise TypeError(f"a dict's keys must be strings, and {quote(key)} is not")
                self._add(key, _source(array))
        else:
            self._add("", _source(value))

    @property
    def source_gpu(self) -> Gpu | None:
        """The GPU that any of the arrays is on, which is the buffer's default device."""
        if len(self._gpus) > 1:
            raise InvalidArgumentError(
                "these arrays are on several GPUs, but a buffer is on one: move them to one GPU"
            )
        return next(iter(self._gpus), None)

    def as_bytes(self) -> bytes:
        data = bytearray(self.size)
        if data:
            self.copy_to(address_of(memoryview(data)), None)
        return bytes(data)

    def copy_to(
        self, address: int, gpu: Gpu | None, progress: Callable[[int], None] | None = None
    ) -> None:
        """Copy each array after the GPU work that produces it, and wait for the copies."""
        end = 0
        for offset, part in self._parts.values():
            if offset > end:  # Clear the padding, so that old contents cannot reach another user.
                _copy(address + end, gpu, _source(numpy.zeros(offset - end, "u1")))
            end = offset + part.size
            source = part.contiguous()
            if source.gpu and gpu and source.gpu is not gpu:
                # Copy through the host, because the two GPUs may lack peer access.
                staging = _source(numpy.empty(source.size, "u1"))
                _copy(staging.address, None, source)
                source = staging
            step = _PROGRESS_STEP if progress else source.size
            for start in range(0, source.size, step):
                size = min(step, source.size - start)
                piece = source._replace(address=source.address + start, size=size)
                _copy(address + offset + start, gpu, piece)
                if progress:
                    progress(size)

    def _add(self, key: str, source: _Source) -> None:
        dtype = dtypes.to_text(source.array.dtype)
        if source.like == "numpy" and not source.array.dtype.isnative:
            self.has_swapped_bytes = True
            if self._native_order:
                source = _source(source.array.astype(source.array.dtype.newbyteorder("=")))
                dtype = dtypes.to_text(source.array.dtype)
        self.layout.arrays.add(
            key=key,
            dtype=dtype,
            item_size_bytes=0 if dtype in ITEM_SIZES else source.array.dtype.itemsize,
            shape=source.array.shape,
            offset_bytes=self._place(source),
            torch=source.like == "torch",
        )

    def _place(self, source: _Source) -> int:
        """Return the array's offset in the buffer. Arrays of the same memory share an offset."""
        if source.gpu:
            self._gpus.add(source.gpu)
        if not source.size:
            return 0
        key = source.gpu, source.address, source.size, source.strides
        if key not in self._parts:
            offset = round_up(self.size, _ALIGNMENT)
            self._parts[key], self.size = (offset, source), offset + source.size
        return self._parts[key][0]


def _copy(address: int, target: Gpu | None, source: _Source) -> None:
    if gpu := source.gpu or target:
        stream = streams.current(gpu, source.like)[0] if source.gpu else LEGACY_STREAM
        try:
            gpu.copy(address, source.address, source.size, stream)
        finally:
            gpu.wait(stream)
    else:
        ctypes.memmove(address, source.address, source.size)


def wants_torch(layout: Layout, like: str | None) -> bool:
    return like == "torch" or (like is None and any(array.torch for array in layout.arrays))


def unpack(block: Block, layout: Layout, like: str | None, writable: bool) -> Any:
    """Rebuild the value that `layout` describes, as arrays that use the block's memory."""
    gpu = block._owner.gpu
    if not layout.arrays and not layout.keyed:
        if like is None and not gpu:
            return memoryview(block)
        return flat(block, like)

    made: dict[object, Any] = {}
    value = {}
    for array in layout.arrays:
        kind = arrays.choose_framework(like or ("torch" if array.torch else None), gpu)
        shape = tuple(array.shape)
        alias = (kind, array.offset_bytes, array.dtype, shape) if size_of(array) else array.key
        if alias not in made:
            dtype = dtypes.from_text(array.dtype, kind)
            if dtype.itemsize != ITEM_SIZES.get(array.dtype, array.item_size_bytes):
                raise InvalidArgumentError(
                    f"the layout has the wrong item size for dtype {quote(array.dtype)}: "
                    "store the value again"
                )
            made[alias] = arrays.from_block(block, kind, dtype, shape, array.offset_bytes)
            if kind == "numpy" and not writable:
                # The mapping is writable if it also has tensors.
                made[alias].flags.writeable = False
        value[array.key] = made[alias]
    return value if layout.keyed else value.popitem()[1]


def flat(block: Block, like: str | None) -> Any:
    kind = arrays.choose_framework(like, block._owner.gpu)
    return arrays.from_block(block, kind, dtypes.from_text("uint8", kind), (block.size,))


def download(block: Block) -> Block:
    """Copy a GPU's block into ordinary host memory."""
    copy = _source(numpy.empty(block.size, "u1"))
    if block.size:
        source = _Source(block, "cupy", block._owner.gpu, block.ptr, block.size, None)
        _copy(copy.address, None, source)
    owner = types.SimpleNamespace(gpu=None, memory=copy)
    return Block._over(owner, copy.address, copy.size, True, True)
