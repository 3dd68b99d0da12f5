"""Converting dtypes between a layout's text and each framework's objects, without pickle."""

import functools
import json
from typing import Any

import numpy

from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.layout import ITEM_SIZES
from memlease_common.signals import raise_if_from_handler

# Numbers that are smaller than a byte come in groups. NumPy has no such type, so it sees a record.
_PACKED = {
    json.dumps(name): numpy.dtype([(name, "u1", shape)])
    for name, shape in [
        ("float4_e2m1fn_x2", ()),
        ("float6_e2m3fn_x4", (3,)),
        ("float6_e3m2fn_x4", (3,)),
    ]
}
_PACKED_TEXTS = {dtype: text for text, dtype in _PACKED.items()}


def is_torch_dtype(dtype: object) -> bool:
    return type(dtype).__module__ == "torch"


@functools.lru_cache(maxsize=256)
def to_text(dtype: Any) -> str:
    """Return the text by which a layout names a NumPy or PyTorch dtype."""
    if is_torch_dtype(dtype):
        name = str(dtype).removeprefix("torch.")
        return name if name in ITEM_SIZES else json.dumps(name)
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds Python objects, which cannot be shared: convert the array to "
            "numbers or fixed-size strings"
        )
    if dtype in _PACKED_TEXTS:
        return _PACKED_TEXTS[dtype]
    plain = _to_json(dtype)
    return plain if isinstance(plain, str) and plain in ITEM_SIZES else json.dumps(plain)


def _to_json(dtype: "numpy.dtype[Any]") -> Any:
    if dtype.names is not None and dtype.fields is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        return {
            "names": dtype.names,
            "formats": [_to_json(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if dtype.subdtype:
        return {"base": _to_json(dtype.base), "shape": dtype.shape}
    if dtype.type.__module__ == "ml_dtypes":  # Its `str` gives only the size.
        return dtype.name if dtype.isnative else {"swapped": dtype.name}
    return dtype.name if dtype.name in ITEM_SIZES and dtype.isnative else dtype.str


@functools.lru_cache(maxsize=256)
def to_numpy(text: str) -> "numpy.dtype[Any]":
    if text in _PACKED:
        return _PACKED[text]
    try:
        dtype = _from_json(json.loads(text) if text.startswith(('"', "{")) else text)
        if not dtype.hasobject:  # NumPy would treat the buffer's bytes as pointers.
            return dtype
    except (TypeError, ValueError, KeyError, RecursionError, OverflowError, SyntaxError):
        raise_if_from_handler()
    raise InvalidArgumentError(
        f"NumPy and CuPy have no dtype {quote(text)}: read the data with PyTorch, or as raw bytes"
    )


def _from_json(plain: Any) -> "numpy.dtype[Any]":
    if isinstance(plain, str):
        try:
            return numpy.dtype(plain)
        except TypeError:
            import ml_dtypes  # noqa: F401 - registers bfloat16 and similar types with NumPy

            return numpy.dtype(plain)
    if "swapped" in plain:
        return _from_json(plain["swapped"]).newbyteorder()
    if "base" in plain:
        return numpy.dtype((_from_json(plain["base"]), tuple(plain["shape"])))
    fields: Any = {**plain, "formats": [_from_json(each) for each in plain["formats"]]}
    dtype: numpy.dtype[Any] = numpy.dtype(fields)
    return dtype


def from_text(text: str, like: str) -> Any:
    """Return the dtype that a layout's text names, as an object of the framework `like`."""
    if like != "torch":
        return to_numpy(text)
    import torch

    dtype = vars(torch).get(text.strip('"'))
    # A quantised type needs a scale. A tensor of that type made from raw bytes would crash.
    if isinstance(dtype, torch.dtype) and not text.startswith('"q'):
        return dtype
    raise InvalidArgumentError(f"PyTorch has no dtype {quote(text)}: use NumPy or CuPy for it")


def convert(dtype: Any, like: str) -> Any:
    """Convert anything that a user may pass as a dtype to an object of the framework `like`."""
    if not is_torch_dtype(dtype):
        dtype = _from_json(dtype) if isinstance(dtype, str) else numpy.dtype(dtype)
    return from_text(to_text(dtype), like)
