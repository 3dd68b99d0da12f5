"""Noticing that a stored model's files have changed, and deleting it once they are removed.

A model's tag names its file, and the file system that held the file. A process in another
container, or a machine that has not mounted that file system, finds another file system there.
"""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from memlease._internal.buffers.reading import MODEL_TAG
from memlease._internal.lease.session import Session
from memlease_common.errors import DataLossError, InvalidArgumentError, NotFoundError, quote
from memlease_common.files import identity
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import list_all

_MAX_FILES = 100_000
# Loading may itself write to these.
_IGNORED = "__pycache__", ".git", ".locks", ".cache/huggingface/download"
_MIN_BYTES = 1 << 20  # There may be millions of smaller values, and each would take a call.


def describe(file: str) -> str:
    return json.dumps([file, _file_system_at(file)])


def path_in(description: str) -> str | None:
    return json.loads(description)[0] if description else None


def version_of(source: str) -> str | None:
    """Return a hash that changes with the source's files, or None if it has none."""
    files = list(itertools.islice(_entries_of(source), _MAX_FILES + 1))
    if len(files) > _MAX_FILES:
        raise InvalidArgumentError(
            f"the source {quote(source)} has more than {_MAX_FILES:,} files: pass a version"
        )
    found = []
    for file in sorted(filter(os.path.isfile, files)):
        with contextlib.suppress(OSError):
            found.append((file, identity(file)))
    links = sorted((each, os.path.realpath(each)) for each in filter(os.path.islink, files))
    return hashlib.sha256(json.dumps([found, links]).encode()).hexdigest() if found else None


def _entries_of(source: str) -> Iterator[str]:
    yield source
    seen = set()
    for folder, folders, files in os.walk(source, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not any(map(Path(real, f).match, _IGNORED)))
        yield from (os.path.join(folder, each) for each in folders + files)


def delete_orphans(session: Session) -> None:
    for info in list_all(session.call):
        if info.size_bytes > _MIN_BYTES:
            with contextlib.suppress(NotFoundError, DataLossError):
                tag = session.call("GetBuffer", pb.GetBufferRequest(id=info.id)).layout.tag
                if tag.startswith(MODEL_TAG) and _is_removed(tag.partition("\n")[2]):
                    session.call("DeleteBuffer", pb.DeleteBufferRequest(name=info.name, id=info.id))


def _is_removed(description: str) -> bool:
    if description:
        file, file_system = json.loads(description)
        try:
            os.stat(file)
        except OSError as error:
            return isinstance(error, FileNotFoundError) and _file_system_at(file) == file_system
    return False


def _file_system_at(file: str) -> int:
    return os.stat(next(filter(os.path.exists, Path(file).parents), "/")).st_dev
