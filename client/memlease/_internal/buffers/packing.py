"""Deciding where each array of a value goes, so that shared memory is stored once.

Arrays whose memory overlaps are stored as one range of bytes, and keep their strides. Only dense
arrays make up such a range, so no byte that is outside the value is ever stored. An array with gaps
is a view of a range if it lies inside one, and is otherwise made contiguous.
"""

import bisect
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

from memlease._internal import native
from memlease._internal.buffers import dtypes, sources
from memlease._internal.buffers.sources import Source, is_c_order, source_of, strides_for
from memlease_common.drivers.cuda import Gpu
from memlease_common.drivers.pages import address_of
from memlease_common.layout import ITEM_SIZES, LAYOUT, MAX_ARRAYS
from memlease_common.units import round_up
from memlease_common.v1.buffer_pb2 import Array, Layout
from memlease_common.wire import MAX_MESSAGE

_STRUCTURE_KEY = "__memlease_structure__"

_ALIGNMENT = 256
_VECTOR = 64  # How a kernel on the host rounds a sum can depend on the address modulo this.
_STEP = 256 << 20  # Ctrl-C and progress are seen after this many bytes.
_ZEROS = source_of(numpy.zeros(_ALIGNMENT + _VECTOR, "u1"))
_MAX_LAYOUT_BYTES = MAX_MESSAGE - (1 << 20)


class Own(enum.Enum):
    DEVICE = enum.auto()  # Each array stays on the device that it is on.


Target = Gpu | Own | None  # None is the host.


class _Item(NamedTuple):
    source: Source
    array: Array
    c_order: bool


@dataclass(slots=True)
class _Range:
    """Bytes that are copied together, and the arrays that use them."""

    start: int
    end: int
    items: list[_Item]
    order: list[int] | None = None  # If set, the one source is copied in this order of dimensions.


@dataclass
class Part:
    """What goes into one buffer."""

    gpu: Gpu | None
    size: int = 0
    ranges: list[tuple[int, _Range]] = field(default_factory=list)  # With their offsets.
    start: int = 0  # The ranges and their padding cover the bytes from here on.

    def as_bytes(self) -> bytes:
        data = bytearray(self.size)
        if data:
            self.copy_to(address_of(memoryview(data)))
        return bytes(data)

    def copy_to(self, address: int, progress: Callable[[int], None] | None = None) -> None:
        """Copy each array after the GPU work that produces it, and wait for the copies."""
        pieces: list[tuple[int, int, int]] = []  # Copies within the host, which are made together.
        pending = 0
        for source, target, start, size, is_temporary in self.copies(address):
            if source.gpu or self.gpu:
                sources.copy(target, self.gpu, source, start, size)
            else:
                pieces.append((target, start, size))
            pending += size
            if is_temporary or pending >= _STEP:
                native.copy_all(pieces)
                pieces, pending = [], 0
            if progress and source is not _ZEROS:
                progress(size)
        native.copy_all(pieces)

    def copies(self, address: int) -> Iterator[tuple[Source, int, int, int, bool]]:
        """Yield each copy's source, addresses and size, and whether the source is temporary."""
        end = self.start
        for offset, each in self.ranges:
            if offset > end:  # Clear the padding, so that old contents cannot reach another user.
                yield _ZEROS, address + end, _ZEROS.address, offset - end, False
            source, start, size = each.items[0].source, each.start, each.end - each.start
            if each.order is not None:  # This is done late, so that few copies exist at a time.
                source = source.in_order(each.order)
                start = source.address
            for done in range(0, size, _STEP):
                count = min(_STEP, size - done)
                yield source, address + offset + done, start + done, count, each.order is not None
            end = offset + size


class Packed(NamedTuple):
    layout: Layout
    parts: list[Part]  # The first is the buffer itself.


class Packer:
    """Collects the arrays of one value."""

    def __init__(self, target: Target, tag: str | None = None) -> None:
        self.target = target
        self.keeps_alignment = False  # Of the tensors that are on the host and stay there.
        self._layout = Layout(tag=tag)
        self._items: dict[Gpu | None, list[_Item]] = {}
        self._keys = {_STRUCTURE_KEY}
        self._is_strided = False

    def add(self, value: Any, key: str = "", *, move: bool = True, c_order: bool = False) -> int:
        """Add an array, and return its index. It goes to the target only with `move`."""
        source = source_of(value)
        gpu = self.target if move and not isinstance(self.target, Own) else source.gpu
        if gpu and source.like == "numpy" and not source.array.dtype.isnative:
            # A GPU's kernels read only the native byte order.
            source = source_of(source.array.astype(source.array.dtype.newbyteorder("=")))
        return self._add(source, gpu, key, dtypes.to_text(source.array.dtype), c_order)

    def add_bytes(self, data: Any, key: str = "", dtype: str = "uint8") -> int:
        """Add contiguous bytes that stay on the host, and return their index."""
        return self._add(source_of(numpy.frombuffer(data, "u1")), None, key, dtype, True)

    def place(self) -> Packed:
        """Give every array its part, its offset and its strides. Call it once, after `add`."""
        gpus = [gpu for gpu in self._items if gpu]
        first = next(iter(gpus), None) if isinstance(self.target, Own) else self.target
        parts = [Part(gpu) for gpu in dict.fromkeys([first, *self._items])]
        for number, part in enumerate(parts):
            items = self._items.get(part.gpu, [])
            for item in items:
                item.array.part = number
                if not item.source.size and item.source.like == "torch":
                    self._set_strides(item, item.source.strides)
            for each in _ranges_of([item for item in items if item.source.size]):
                self._append(part, each)
        return Packed(self._layout, parts)

    def is_simple(self, packed: Packed) -> bool:
        """Return whether one small layout of arrays in C order describes what was placed."""
        return len(packed.parts) == 1 and not self._is_strided and _fits(packed.layout, 0)

    def add_structure(self, packed: Packed, dtype: str, data: Any) -> None:
        """Append the bytes from which a reader rebuilds the value around its arrays."""
        layout, parts = packed
        blobs = [(dtype, _STRUCTURE_KEY, data)]
        if not _fits(layout, 1):  # The list of arrays is then stored in the buffer too.
            blobs.insert(0, (LAYOUT, "", layout.SerializeToString()))
            layout.ClearField("arrays")
        if all(part.gpu for part in parts):
            parts.append(Part(None))
        number = [part.gpu for part in parts].index(None)
        for kind, key, blob in blobs:
            source = source_of(numpy.frombuffer(blob, "u1"))
            array = layout.arrays.add(
                key=key, dtype=kind, item_size_bytes=1, shape=source.shape, part=number
            )
            self._append(parts[number], _Range(*source.bounds, [_Item(source, array, True)]))
        layout.keyed = True

    def _add(self, source: Source, gpu: Gpu | None, key: str, dtype: str, c_order: bool) -> int:
        index = len(self._layout.arrays)
        key = key.encode(errors="replace").decode()
        while key in self._keys:
            key += f"#{index}"
        self._keys.add(key)
        array = self._layout.arrays.add(
            key=key,
            dtype=dtype,
            item_size_bytes=0 if dtype in ITEM_SIZES else source.item_size,
            shape=source.shape,
            torch=source.like == "torch",
        )
        self._items.setdefault(gpu, []).append(_Item(source, array, c_order))
        return index

    def _append(self, part: Part, stored: _Range) -> None:
        offset, size = round_up(part.size, _ALIGNMENT), stored.end - stored.start
        if self.keeps_alignment and not part.gpu:
            in_place = all(item.array.torch and not item.source.gpu for item in stored.items)
            offset += stored.start % _VECTOR if in_place else 0
        part.ranges.append((offset, stored))
        part.size = offset + size
        for item in stored.items:
            source, array = item.source, item.array
            if stored.order is None:
                array.offset_bytes = offset + source.address - stored.start
                self._set_strides(item, source.strides)
            else:
                array.offset_bytes = offset
                self._set_strides(item, strides_for(source.shape, source.item_size, stored.order))
            if array.torch and len(stored.items) > 1:
                array.storage_offset_bytes, array.storage_size_bytes = offset, size

    def _set_strides(self, item: _Item, strides: sources.Shape) -> None:
        shape, item_size = item.source.shape, item.source.item_size
        if strides == strides_for(shape, item_size):
            return
        is_strided = not is_c_order(shape, strides, item_size)
        # PyTorch also reads a memory format from the strides of dimensions of size 1.
        if is_strided or item.array.torch:
            item.array.strides_bytes.extend(strides)
        self._is_strided |= is_strided


def _fits(layout: Layout, more: int) -> bool:
    return len(layout.arrays) + more <= MAX_ARRAYS and layout.ByteSize() <= _MAX_LAYOUT_BYTES


def _ranges_of(items: list[_Item]) -> list[_Range]:
    """Return the ranges that hold these arrays, in the order in which the arrays were added."""
    ranges: list[_Range] = []
    for gpu in dict.fromkeys(item.source.gpu for item in items):
        ranges += _ranges_on_one_device([item for item in items if item.source.gpu is gpu])
    position = {id(item): index for index, item in enumerate(items)}
    return sorted(ranges, key=lambda each: min(position[id(item)] for item in each.items))


def _ranges_on_one_device(items: list[_Item]) -> Iterator[_Range]:
    merged: list[_Range] = []
    bounds = {id(item): item.source.bounds for item in items}
    dense = [item for item in items if item.source.is_dense]
    for item in sorted(dense, key=lambda each: bounds[id(each)]):
        start, end = bounds[id(item)]
        if merged and (start < merged[-1].end or _continues(merged[-1], item.source, start)):
            merged[-1].end = max(merged[-1].end, end)
            merged[-1].items.append(item)
        else:
            merged.append(_Range(start, end, [item]))

    starts, apart = [each.start for each in merged], []
    for each in merged:
        each.items.clear()
    for item in items:
        start, end = bounds[id(item)]
        around = merged[bisect.bisect_right(starts, start) - 1] if merged else None
        if around and around.start <= start and end <= around.end and _is_aligned(item, around):
            around.items.append(item)
        else:
            apart.append(item)
    for each in merged:
        shapes = {_identity(item.source) for item in each.items}
        if len(shapes) == 1 and any(map(_needs_reordering, each.items)):
            apart += each.items
        elif each.items:
            yield each

    copies: dict[object, _Range] = {}
    for item in apart:
        source = item.source
        order = list(range(len(source.shape)))
        if not item.c_order:
            order.sort(key=lambda dimension: -abs(source.strides[dimension]))
        stored = _Range(0, source.size, [], order)
        copies.setdefault((_identity(source), *order), stored).items.append(item)
    yield from copies.values()


def _identity(source: Source) -> object:
    return source.address, source.shape, source.strides, source.item_size


def _continues(stored: _Range, source: Source, start: int) -> bool:
    """Return whether a tensor comes next in the same storage. cuDNN needs such weights adjacent."""
    tensors = stored.items[-1].source, source
    if start != stored.end or any(each.like != "torch" for each in tensors):
        return False
    return len({each.array.untyped_storage().data_ptr() for each in tensors}) == 1


def _is_aligned(item: _Item, stored: _Range) -> bool:
    source = item.source
    unit = source.item_size if item.array.dtype in ITEM_SIZES or item.array.torch else 1
    return not any(each % unit for each in (source.address - stored.start, *source.strides))


def _needs_reordering(item: _Item) -> bool:
    source = item.source
    return item.c_order and not is_c_order(source.shape, source.strides, source.item_size)
