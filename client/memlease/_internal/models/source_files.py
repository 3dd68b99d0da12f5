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
_IGNORED = {"__pycache__", ".cache", ".git", ".locks"}  # Loading may itself write to these.
_MIN_BYTES = 1 << 20  # There may be millions of smaller values, and each would take a call.


def describe(file: str) -> str:
    return json.dumps([file, _file_system_at(file)])


def version_of(source: str) -> str | None:
    """Return a hash that changes with the source's files, or None if the source is gone."""
    files = list(itertools.islice(_entries_of(source), _MAX_FILES + 1))
    if len(files) > _MAX_FILES:
        raise InvalidArgumentError(
            f"the source {quote(source)} has more than {_MAX_FILES:,} files: pass a version"
        )
    found = []
    for file in sorted(filter(os.path.isfile, files)):
        with contextlib.suppress(OSError):
            found.append((file, identity(file)))  # A link's own name counts too.
    return hashlib.sha256(json.dumps(found).encode()).hexdigest() if found else None


def _entries_of(source: str) -> Iterator[str]:
    yield source
    for folder, folders, files in os.walk(source, followlinks=True):
        above = (each for each in Path(folder).parents if each.is_relative_to(source))
        if any(each.samefile(folder) for each in above):  # Links have formed a cycle.
            folders.clear()
            continue
        folders[:] = [each for each in folders if each not in _IGNORED]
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
