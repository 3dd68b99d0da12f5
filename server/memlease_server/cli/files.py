"""Reads and writes arrays as .safetensors and .npy files, and writes JSON. It never unpickles."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

from memlease_common.errors import Error, InvalidArgumentError, quote
from memlease_server.cli import model_files, tensor_files

_SAFETENSORS, _NPY, _JSON = ".safetensors", ".npy", ".json"
_READABLE = _SAFETENSORS, _NPY
WRITABLE = *_READABLE, _JSON
_TAG = "safetensors:"  # A JSON object follows, with what the file had beside its arrays.
_MAX_TAG_BYTES = 6 << 20
_MAX_HEADER = 1 << 20  # A longer header keeps its meaning, but not its spacing and order.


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


def _save_safetensors(file: Path, name: str, value: Any, tag: str) -> None:
    """Write the arrays under their dotted paths, and everything else as JSON in the metadata."""
    if tag.startswith(_TAG):
        kept = json.loads(tag.removeprefix(_TAG))
        tensor_files.write(file, tensor_files.Contents(value, **kept))
        return
    arrays, metadata = {}, {}
    for path, each in _leaves(value, name, ()):
        if path in arrays or path in metadata:
            raise ValueError(f"two parts of the value would have the key {quote(path)}")
        if isinstance(each, numpy.ndarray):
            arrays[path] = each
        else:
            metadata[path] = json.dumps(each, default=_as_json)
    tensor_files.write(
        file, tensor_files.Contents(tensor_files.aligned(arrays), metadata or None, {})
    )


def load(source: str) -> tuple[Any, str | None]:
    """Return an array or a dict of arrays, and its buffer's tag. Files are mapped, not copied."""
    path = Path(source)
    with _as_memlease_error(f"read {quote(source)}"):
        if path.is_dir():
            found = model_files.in_folder(path)
        elif path.suffix.lower() not in WRITABLE and model_files.is_hub_id(source):
            found = model_files.on_hub(source)
        elif not path.is_file():
            raise ValueError("there is no such file. A model on the Hub is written OWNER/MODEL")
        elif path.suffix.lower() == _JSON:
            found = model_files.in_index(path)
        elif check_suffix(path, _READABLE) == _NPY:
            return numpy.lib.format.open_memmap(path, "r"), None
        else:
            found = [("", path)]
    return _load_safetensors(found)


def _load_safetensors(found: model_files.Found) -> tuple[tensor_files.Arrays, str]:
    arrays: tensor_files.Arrays = {}
    shapes: tensor_files.Shapes = {}
    metadata: tensor_files.Metadata = None
    for prefix, file in found:
        with _as_memlease_error(f"read {quote(str(file))} as {_SAFETENSORS}"):
            if not file.is_file():
                raise ValueError("there is no such file")
            its_arrays, its_metadata, its_shapes, header = tensor_files.read(file)
            if repeated := [key for key in its_arrays if prefix + key in arrays]:
                raise ValueError(f"another shard has the tensor {quote(repeated[0])} too")
        arrays |= {prefix + key: array for key, array in its_arrays.items()}
        shapes |= {prefix + key: shape for key, shape in its_shapes.items()}
        if its_metadata is not None:
            metadata = metadata or {}
            for key, text in its_metadata.items():
                if metadata.setdefault(key, text) != text:
                    metadata[f"{prefix}{file.name}:{key}"] = text
    kept: dict[str, object] = {"metadata": metadata, "shapes": shapes}
    if header and len(found) == 1 and not prefix and len(header) <= _MAX_HEADER:
        kept["header"] = header
    tag = _TAG + json.dumps(kept, ensure_ascii=False)
    if len(tag.encode()) > _MAX_TAG_BYTES:
        raise InvalidArgumentError(
            f"the metadata of {quote(str(found[0][1]))} is over 6 MiB: save the file with less"
        )
    return tensor_files.aligned(arrays) if len(found) > 1 else arrays, tag


def save(file: Path, name: str, value: Any, tag: str) -> None:
    """Write `value` to `file`. An existing file is replaced only when the new one is complete."""
    suffix = check_suffix(file, WRITABLE)
    with (
        _as_memlease_error(f"write {quote(str(file))}"),
        tempfile.TemporaryDirectory(dir=file.parent, prefix=".memlease-") as directory,
    ):
        draft = Path(directory) / f"draft{suffix}"
        draft.touch()
        mode = (file if file.exists() else draft).stat().st_mode
        if suffix == _SAFETENSORS:
            _save_safetensors(draft, name, value, tag)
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
