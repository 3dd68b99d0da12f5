"""Validating a buffer's layout. The daemon does so before it stores one, and so does a reader."""

import math
from collections.abc import Sequence

from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.v1.buffer_pb2 import Array, Layout

MAX_ARRAYS = 65_536
MAX_DIMENSIONS = 64
MAX_PARTS = 64

# The dtypes that are stored by name, because every framework uses the same names for them.
ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"complex{bits}": bits // 8 for bits in (32, 64, 128)},
    "bfloat16": 2,
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
}

# The dtypes of the arrays that describe a value. No framework knows them, so a client that cannot
# rebuild the value fails, and does not return something else.
JSON, PICKLE, PICKLE_BUFFER, LAYOUT = '"json"', '"pickle"', '"pickle buffer"', '"layout"'


def size_of(array: Array) -> int:
    return math.prod(array.shape) * ITEM_SIZES.get(array.dtype, array.item_size_bytes)


def extent(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[int, int]:
    """Return the range of bytes that an array touches, relative to its first element."""
    if not strides or 0 in shape:
        return 0, math.prod(shape) * item_size
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + item_size


def check_layout(layout: Layout, size: int) -> None:
    arrays = layout.arrays
    if len(arrays) > (MAX_ARRAYS if layout.keyed else 1):
        raise InvalidArgumentError(
            f"a layout has one array or, if it is keyed, up to {MAX_ARRAYS}; not {len(arrays)}"
        )
    if layout.keyed and len({array.key for array in arrays}) < len(arrays):
        raise InvalidArgumentError("a layout's keys must differ from each other")
    for array in arrays:
        if fault := _fault(array, size, whole=not layout.keyed):
            which = f"array {quote(array.key)}" if layout.keyed else "array"
            raise InvalidArgumentError(f"the layout's {which} {fault}")


def _fault(array: Array, size: int, *, whole: bool) -> str | None:
    item_size = ITEM_SIZES.get(array.dtype)
    if item_size is None and (array.item_size_bytes < 0 or not array.dtype.startswith(('"', "{"))):
        return f"has the unknown dtype {quote(array.dtype)}: use one of {', '.join(ITEM_SIZES)}"
    if len(array.shape) > MAX_DIMENSIONS or min(array.shape, default=0) < 0:
        return f"needs a shape of at most {MAX_DIMENSIONS} numbers, none of them negative"
    if array.offset_bytes < 0 or (array.offset_bytes % (item_size or 1) and not array.torch):
        return "needs an offset from 0 up that is a multiple of its item size"
    strides = array.strides_bytes
    if strides and (len(strides) != len(array.shape) or any(s % (item_size or 1) for s in strides)):
        return "needs a stride for each dimension that is a multiple of its item size"
    if not 0 <= array.part <= (0 if whole else MAX_PARTS):
        return f"needs a keyed layout, and a part from 0 to {MAX_PARTS}"
    low, high = extent(array.shape, strides, item_size or array.item_size_bytes)
    if array.offset_bytes + low < 0:
        return "starts before its buffer: correct the offset or the strides"
    # A part is created later, so a reader checks the arrays that are in one.
    end = array.offset_bytes + high
    if not array.part and (end > size or (whole and end != size)):
        return f"ends at byte {end}, but the buffer has {size}: correct the shape or the size"
    return None
