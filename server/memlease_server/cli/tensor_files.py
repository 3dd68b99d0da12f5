"""Reads and writes the safetensors format, with every dtype that it has and with no copy."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import safetensors

from memlease._internal.buffers import dtypes
from memlease_common.errors import quote

Arrays = dict[str, "numpy.ndarray[Any, Any]"]
Shapes = dict[str, list[int]]
Metadata = dict[str, str] | None

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": '"float4_e2m1fn_x2"',
    "F6_E2M3": '"float6_e2m3fn_x4"',
    "F6_E3M2": '"float6_e3m2fn_x4"',
}
_KINDS = {text: kind for kind, text in _DTYPES.items()}
_NUMBERS_IN_ITEM = {"F4": 2, "F6_E2M3": 4, "F6_E3M2": 4}  # These are smaller than a byte.


class Contents(NamedTuple):
    arrays: Arrays
    metadata: Metadata
    shapes: Shapes  # Of the tensors that are flat, because their rows do not end on a whole byte.
    header: str | None = None  # The file's own, if `write` would otherwise spell it differently.


def read(file: Path) -> Contents:
    """Map a file's tensors, in the order of their bytes."""
    with safetensors.safe_open(file, "numpy"):  # This checks the header against the file.
        data = numpy.memmap(file, "u1", "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(text := data[8:start].tobytes())
    metadata = header.pop("__metadata__", None)
    arrays: Arrays = {}
    shapes: Shapes = {}
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        kind, shape = entry["dtype"], entry["shape"]
        if kind not in _DTYPES:
            raise ValueError(f"{quote(key)} has the type {kind}, which memlease does not know")
        if count := _NUMBERS_IN_ITEM.get(kind):
            if shape[-1] % count:
                shapes[key], shape = shape, [math.prod(shape)]
            shape = [*shape[:-1], shape[-1] // count]
        dtype = dtypes.to_numpy(_DTYPES[kind])
        arrays[key] = numpy.ndarray(shape, dtype, data, start + entry["data_offsets"][0])
    is_usual = text == _header(arrays, metadata, shapes)
    return Contents(arrays, metadata, shapes, None if is_usual else text.decode())


def aligned(arrays: Arrays) -> Arrays:
    """Return the arrays in an order in which each is aligned with no padding."""
    return dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.alignment))


def write(file: Path, contents: Contents) -> None:
    text = contents.header.encode() if contents.header else _header(*contents[:3])
    with file.open("wb") as output:
        output.write(len(text).to_bytes(8, "little") + text)
        for array in contents.arrays.values():
            plain = numpy.ascontiguousarray(array, array.dtype.newbyteorder("="))
            output.write(plain.reshape(-1).view("u1").data)


def _header(arrays: Arrays, metadata: Metadata, shapes: Shapes) -> bytes:
    """Return the header that safetensors itself would write for arrays in this order."""
    if "__metadata__" in arrays:
        raise ValueError("that format reserves the key '__metadata__'")
    header: dict[str, object] = {} if metadata is None else {"__metadata__": metadata}
    end = 0
    for key, array in arrays.items():
        kind, shape = _KINDS.get(dtypes.to_text(array.dtype.newbyteorder("="))), list(array.shape)
        if kind is None:
            raise ValueError(f"that format has no type for {quote(key)}, which is {array.dtype}")
        if count := _NUMBERS_IN_ITEM.get(kind):
            shape = shapes.get(key) or [*shape[:-1], math.prod(shape[-1:]) * count]
        header[key] = {"dtype": kind, "shape": shape, "data_offsets": [end, end + array.nbytes]}
        end += array.nbytes
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)
