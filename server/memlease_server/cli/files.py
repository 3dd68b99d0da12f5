"""Reads and writes arrays as .safetensors and .npy files, and writes JSON. It never unpickles."""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import safetensors
import safetensors.numpy

from memlease._internal.buffers import dtypes
from memlease_common.errors import Error, InvalidArgumentError, quote

_SAFETENSORS, _NPY, _JSON = ".safetensors", ".npy", ".json"
_READABLE = _SAFETENSORS, _NPY
WRITABLE = *_READABLE, _JSON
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


def check_suffix(file: Path, known: Sequence[str]) -> str:
    """Return the file's suffix in lower case, or raise if the format is not supported."""
    if (suffix := file.suffix.lower()) not in known:
        raise InvalidArgumentError(f"{quote(str(file))} must end in {' or '.join(known)}")
    return suffix


def size_of(value: Any) -> int:
    return sum(getattr(each, "nbytes", 0) for _, each in _leaves(value, "", ()))


def _leaves(value: Any, path: str, around: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """Yield whatever is in nested dicts, lists and tuples, with its dotted path."""
    if not isinstance(value, dict | list | tuple):
        yield path, value
        return
    if id(value) in around:
        raise InvalidArgumentError("this value contains itself, so no file format can hold it")
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(each, f"{path}.{key}" if around else str(key), (*around, id(value)))


def _as_json(value: Any) -> Any:
    """Convert what JSON has no type for. Bytes become a list of numbers."""
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    if isinstance(value, complex):
        return [value.real, value.imag]
    return list(value)


def _save_safetensors(file: Path, name: str, value: Any) -> None:
    """Write the arrays under their dotted paths, and everything else as JSON in the metadata."""
    arrays, metadata = {}, {}
    for path, each in _leaves(value, name, ()):
        if path in arrays or path in metadata:
            raise ValueError(f"two parts of the value would have the key {quote(path)}")
        if isinstance(each, numpy.ndarray):
            arrays[path] = numpy.require(each, requirements="C")
        else:
            metadata[path] = json.dumps(each, default=_as_json)
    if "__metadata__" in arrays:
        raise ValueError("that format reserves the key '__metadata__'")
    safetensors.numpy.save_file(arrays, file, metadata or None)


def load(file: Path) -> Any:
    """Return the file's array or dict of arrays. The file is mapped, not copied into memory."""
    suffix = check_suffix(file, _READABLE)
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
    suffix = check_suffix(file, WRITABLE)
    with (
        _as_memlease_error(f"write {quote(str(file))}"),
        tempfile.TemporaryDirectory(dir=file.parent, prefix=".memlease-") as directory,
    ):
        draft = Path(directory) / f"draft{suffix}"
        draft.touch()
        # safetensors sets permissions of its own, so these are restored after the write.
        mode = (file if file.exists() else draft).stat().st_mode
        if suffix == _SAFETENSORS:
            _save_safetensors(draft, name, value)
        elif suffix == _JSON:
            text = json.dumps(value, default=_as_json, ensure_ascii=False)
            draft.write_text(text + "\n", encoding="utf-8")
        elif not isinstance(value, numpy.ndarray) or value.dtype.type.__module__ == "ml_dtypes":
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
