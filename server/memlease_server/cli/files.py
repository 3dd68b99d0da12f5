"""Reads and writes arrays as .safetensors and .npy files. Nothing is ever unpickled."""

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import safetensors
import safetensors.numpy

from memlease._internal.buffers import dtypes
from memlease_common.errors import Error, InvalidArgumentError, quote

_SAFETENSORS, _NPY = ".safetensors", ".npy"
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
}


def check_suffix(file: Path) -> str:
    """Return the file's suffix in lower case, or raise if the format is not supported."""
    if (suffix := file.suffix.lower()) not in (_SAFETENSORS, _NPY):
        raise InvalidArgumentError(f"{quote(str(file))} must end in {_SAFETENSORS} or {_NPY}")
    return suffix


def size_of(value: Any) -> int:
    return sum(array.nbytes for array in (value.values() if isinstance(value, dict) else [value]))


def load(file: Path) -> Any:
    """Return the file's array or dict of arrays. The file is mapped, not copied into memory."""
    suffix = check_suffix(file)
    with _as_memlease_error(f"read {quote(str(file))} as {suffix}"):
        if not file.is_file():
            raise ValueError("there is no such file")
        if suffix == _NPY:
            return numpy.lib.format.open_memmap(file, "r")
        with safetensors.safe_open(file, "numpy") as reader:
            parts = {key: reader.get_slice(key) for key in reader.offset_keys()}
            kinds = {key: (part.get_dtype(), part.get_shape()) for key, part in parts.items()}
        # safetensors has checked that the tensors are contiguous and end where the file ends, so
        # their offsets can be computed backwards from there.
        data, arrays = numpy.memmap(file, "u1", "r"), {}
        end = len(data)
        for key, (kind, shape) in reversed(kinds.items()):
            if kind not in _DTYPES:
                raise ValueError(
                    f"{quote(key)} has the type {kind}, whose items are not whole bytes"
                )
            dtype = dtypes.to_numpy(_DTYPES[kind])
            end -= math.prod(shape) * dtype.itemsize
            arrays[key] = numpy.ndarray(shape, dtype, data, end)
        return dict(reversed(arrays.items()))


def save(file: Path, name: str, value: Any) -> None:
    """Write `value` to `file`. An existing file is replaced only when the new one is complete."""
    suffix = check_suffix(file)
    with (
        _as_memlease_error(f"write {quote(str(file))}"),
        tempfile.TemporaryDirectory(dir=file.parent, prefix=".memlease-") as directory,
    ):
        draft = Path(directory) / f"draft{suffix}"
        draft.touch()
        # safetensors sets permissions of its own, so these are restored after the write.
        mode = (file if file.exists() else draft).stat().st_mode
        if suffix == _SAFETENSORS:
            arrays = value if isinstance(value, dict) else {name: value}
            if "__metadata__" in arrays:
                raise ValueError("that format reserves the key '__metadata__'")
            safetensors.numpy.save_file(arrays, draft)
        elif isinstance(value, dict) or value.dtype.type.__module__ == "ml_dtypes":
            raise ValueError(f"{_NPY} holds one array of a type that NumPy has: use {_SAFETENSORS}")
        else:
            numpy.save(draft, value, allow_pickle=False)
        draft.chmod(mode & 0o777)
        os.replace(draft, file)


@contextlib.contextmanager
def _as_memlease_error(action: str) -> Iterator[None]:
    """Turn any exception into a memlease error that says which action failed."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot {action}: {error.strerror or error}") from None
    except Exception as error:  # NumPy's parser raises several kinds of exception.
        raise InvalidArgumentError(f"cannot {action}: {error}") from None
