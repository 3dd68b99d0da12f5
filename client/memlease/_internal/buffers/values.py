"""Turning any value into a layout and the bytes of a buffer, and rebuilding it from them.

There are four encodings, and a value gets the first that can hold it: raw bytes, a layout of arrays
alone, arrays with a structure in JSON, and arrays with a pickle.
"""

import functools
import types
from collections.abc import Mapping
from typing import Any

import numpy
from google.protobuf.message import DecodeError

from memlease._internal.buffers import (
    arrays,
    dtypes,
    pickling,
    sending,
    sources,
    structure,
)
from memlease._internal.buffers.packing import Packed, Packer, Target
from memlease._internal.heap.block import Block
from memlease_common.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    quote,
)
from memlease_common.layout import ITEM_SIZES, JSON, LAYOUT, PICKLE, PICKLE_BUFFER, size_of
from memlease_common.signals import raise_if_from_handler
from memlease_common.v1.buffer_pb2 import Array, Layout

Classes = dict[tuple[str, str], type]


def pack(
    value: Any,
    target: Target,
    pickler: type[pickling.Pickler] = pickling.Pickler,
    tag: str | None = None,
) -> Packed:
    packer = Packer(target, tag)
    if type(value) in (bytes, bytearray, memoryview):
        data = memoryview(value)
        packer.add(numpy.frombuffer(data if data.c_contiguous else bytes(data), "u1"))
        return packer.place()._replace(layout=Layout(tag=tag))
    keyed = type(value) is dict
    is_flat = all(map(structure.is_bare, value.values())) if keyed else structure.is_bare(value)
    try:
        tree = structure.Encoder(packer, is_flat=is_flat).encode(value)
    except structure.NotPlain:
        tree = NotImplemented
    if tree is NotImplemented:
        packer = Packer(target, tag)
        pickled = pickling.dumps(value, packer, pickler)
        packer.add_structure(packed := packer.place(), PICKLE, pickled)
        return packed
    packed = packer.place()
    packed.layout.keyed = keyed
    has_its_keys = not keyed or [array.key for array in packed.layout.arrays] == list(value)
    if not (is_flat and has_its_keys and packer.is_simple(packed)):
        packer.add_structure(packed, JSON, structure.to_bytes(tree))
    return packed


@functools.lru_cache(256)
def layout_of_array(dtype: "numpy.dtype[Any]", shape: sources.Shape) -> bytes:
    """Return the serialised layout of a NumPy array in C order, or b"" if its dtype is unusual."""
    if not (dtype.isbuiltin == 1 and dtype.name in ITEM_SIZES):
        return b""
    return Layout(arrays=[Array(dtype=dtype.name, shape=shape)]).SerializeToString()


def is_pickled(layout: Layout) -> bool:
    return layout.keyed and bool(layout.arrays) and layout.arrays[-1].dtype == PICKLE


def needs_own_mapping(layout: Layout, like: str | None) -> bool:
    """Return whether the value will have host arrays that a reader may write to."""
    if like == "torch" or is_pickled(layout):
        return True
    return like is None and any(a.torch or a.dtype == LAYOUT for a in layout.arrays)


def unpack(
    blocks: Mapping[int, Block],
    layout: Layout,
    like: str | None,
    writable: bool,
    classes: Classes | None = None,
) -> Any:
    """Rebuild the value that `layout` describes, with arrays that use the parts' memory."""
    sending.enable()
    if not layout.arrays and not layout.keyed:
        block = blocks[0]
        return memoryview(block) if like is None and not block._owner.gpu else flat(block, like)
    reader = _Reader(blocks, layout, like, writable)
    encoding = layout.arrays[-1].dtype if layout.keyed and layout.arrays else ""
    if encoding not in (JSON, PICKLE):
        return reader.arrays_alone(keyed=layout.keyed)
    data = reader.raw(layout.arrays[-1])
    try:
        if layout.arrays[0].dtype == LAYOUT:
            reader.arrays = Layout.FromString(bytes(reader.raw(layout.arrays[0]))).arrays
        if encoding == JSON:
            return structure.Decoder(reader.array).load(data)
    except (ValueError, LookupError, TypeError, RecursionError, DecodeError) as error:
        raise_if_from_handler()
        if isinstance(error, Error):
            raise
        raise InvalidArgumentError(
            f"the value's structure is not valid ({error}): store the value again"
        ) from None
    buffers = [reader.raw(each) for each in reader.arrays if each.dtype == PICKLE_BUFFER]
    return pickling.loads(data, reader.array, buffers, classes, writable)


class _Reader:
    """Makes the arrays of one value."""

    def __init__(
        self, blocks: Mapping[int, Block], layout: Layout, like: str | None, writable: bool
    ) -> None:
        self.arrays = layout.arrays
        self._blocks, self._like, self._writable = blocks, like, writable
        self._storages: dict[tuple[int, int, int], Any] = {}

    def arrays_alone(self, *, keyed: bool) -> Any:
        made: dict[object, Any] = {}
        value = {}
        for index, array in enumerate(self.arrays):
            where = array.part, array.offset_bytes, *array.strides_bytes
            alias = (
                (array.torch, array.dtype, tuple(array.shape), where) if size_of(array) else index
            )
            if alias not in made:
                made[alias] = self.array(index, True)
            value[array.key] = made[alias]
        return value if keyed else value.popitem()[1]

    def array(self, index: int, convert: bool, writable: bool = False) -> Any:
        array = self.arrays[index]
        block = self._block_of(array)
        wanted = (self._like if convert else None) or ("torch" if array.torch else None)
        like = arrays.choose_framework(wanted, block._owner.gpu)
        dtype = dtypes.from_text(array.dtype, like)
        if dtype.itemsize != ITEM_SIZES.get(array.dtype, array.item_size_bytes):
            raise InvalidArgumentError(
                f"the layout has the wrong item size for dtype {quote(array.dtype)}: "
                "store the value again"
            )
        shape, offset, strides = tuple(array.shape), array.offset_bytes, tuple(array.strides_bytes)
        if like == "torch" and (size := array.storage_size_bytes):
            start = array.storage_offset_bytes
            key = array.part, start, size
            if key not in self._storages:
                self._storages[key] = arrays.storage_over(block, start, size)
            return arrays.tensor_in(self._storages[key], dtype, shape, offset - start, strides)
        made = arrays.from_block(block, like, dtype, shape, offset, strides)
        if like == "numpy" and not (writable or self._writable):
            made.flags.writeable = False  # The block is writable if it is this value's alone.
        return made

    def raw(self, array: Array) -> memoryview:
        block = self._block_of(array)
        if block._owner.gpu:
            raise InvalidArgumentError("a value's structure must be on the host: store it again")
        return arrays.bytes_over(block, array.offset_bytes, size_of(array))

    def _block_of(self, array: Array) -> Block:
        if array.part not in self._blocks:
            raise DataLossError("a part of this value was lost or never stored: put it again")
        return self._blocks[array.part]


def flat(block: Block, like: str | None) -> Any:
    sending.enable()
    kind = arrays.choose_framework(like, block._owner.gpu)
    return arrays.from_block(block, kind, dtypes.from_text("uint8", kind), (block.size,))


def download(block: Block) -> Block:
    """Copy a GPU's block into ordinary host memory."""
    copy = sources.source_of(numpy.empty(block.size, "u1"))
    if block.size:
        source = copy._replace(like="cupy", gpu=block._owner.gpu)
        sources.copy(copy.address, None, source, block.ptr, block.size)
    owner = types.SimpleNamespace(gpu=None, device="cpu", memory=copy)
    return Block._over(owner, copy.address, copy.size, True, True)
