"""What one rank stores of a save: a dict of host tensors, in a buffer or in a file.

The file is a `.distcp` file, as PyTorch writes it. It ends with a table of its items, which PyTorch
ignores, so that it can be read before the other ranks' files and `.metadata` exist.
"""

import contextlib
import dataclasses
import io
import json
import os
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy
import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import MetadataIndex

from memlease_common.errors import DataLossError, quote

# The key, in rank 0's shard, of the pickled `Metadata`. Its `storage_data` gives each key's rank.
METADATA = "bytes of the metadata"
_LENGTH_BYTES = 8


def key_of(index: Any, *, is_bytes: bool) -> str:
    offset = None if index.offset is None else list(index.offset)
    return f"{'bytes' if is_bytes else 'tensor'} {json.dumps([index.fqn, offset])}"


def _is_bytes(key: str) -> bool:
    return key.startswith("bytes ")


def from_bytes(data: Any) -> Any:
    return torch.from_numpy(numpy.frombuffer(bytearray(data), "u1"))


def to_bytes(tensor: Any) -> bytes:
    return bytes(tensor.cpu().numpy().data)


def write_file(path: Path, shard: dict[str, Any]) -> None:
    table = {}
    with _replacing(path) as file:
        for key, tensor in shard.items():
            start = file.tell()
            if _is_bytes(key):
                file.write(to_bytes(tensor))
            else:
                _save(tensor, file)
            table[key] = start, file.tell() - start
        length = file.write(json.dumps(table).encode())
        file.write(length.to_bytes(_LENGTH_BYTES, "little"))


def _save(tensor: Any, file: BinaryIO) -> None:
    is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
    try:
        torch.save(tensor.clone() if is_view else tensor, file)
    except RuntimeError as error:  # After a failed write, PyTorch also fails to close its archive.
        raise error.__context__ or error from None


class ShardFile:
    """Reads a shard's items from its file, each when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            end = path.stat().st_size - _LENGTH_BYTES
            length = int.from_bytes(self._read(end, _LENGTH_BYTES), "little")
            self.table: dict[str, list[int]] = json.loads(self._read(end - length, length))
        except ValueError:
            raise DataLossError(
                f"{quote(str(path))} is damaged: delete its folder to load an older save"
            ) from None

    def __getitem__(self, key: str) -> Any:
        data = self._read(*self.table[key])
        if _is_bytes(key):
            return from_bytes(data)
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)

    def _read(self, start: int, length: int) -> bytes:
        if start < 0:
            raise ValueError("the file is too short")
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(length)


def write_metadata(path: Path, shard_paths: list[Path]) -> None:
    """Write the file that makes a folder of shards a checkpoint which PyTorch can read."""
    files, places = [ShardFile(each) for each in shard_paths], {}
    metadata = pickle.loads(to_bytes(files[0][METADATA]))
    for key, rank in metadata.storage_data.items():
        index = MetadataIndex(*json.loads(key.partition(" ")[2]))
        places[index] = filesystem._StorageInfo(shard_paths[rank].name, *files[rank].table[key])
    version = filesystem.CURRENT_DCP_VERSION
    with _replacing(path) as file:
        pickle.dump(dataclasses.replace(metadata, storage_data=places, version=version), file)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Give a file that appears at `path` only when all of it is on the disk."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    for folder in path.parents[:2]:  # The save's own folder is new too.
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
