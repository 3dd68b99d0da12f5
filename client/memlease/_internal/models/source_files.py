"""Noticing that a stored model's files have changed, and deleting it once they are removed.

A model's tag names its file, and the file system that held the file. A process in another
container, or a machine that has not mounted that file system, finds another file system there.
"""

import contextlib
import hashlib
import itertools
import json
import os
import stat
from pathlib import Path

from memlease._internal.buffers.reading import MODEL_TAG
from memlease._internal.lease.session import Session
from memlease_common.errors import DataLossError, InvalidArgumentError, NotFoundError, quote
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import list_all

_MAX_FILES = 100_000
_MIN_BYTES = 1 << 20  # There may be millions of smaller values, and each would take a call.


def describe(file: str) -> str:
    return json.dumps([file, _file_system_at(file)])


def version_of(source: str) -> str | None:
    """Return a hash of the files' sizes and times, or None if the source is gone."""
    path = Path(source)
    files = list(itertools.islice(path.rglob("*"), _MAX_FILES + 1)) if path.is_dir() else [path]
    if len(files) > _MAX_FILES:
        raise InvalidArgumentError(
            f"the source {quote(source)} has more than {_MAX_FILES:,} files: pass a version"
        )
    found = []
    for file in sorted(files):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := file.stat()).st_mode):
                found.append([str(file.relative_to(path)), status.st_size, status.st_mtime_ns])
    return hashlib.sha256(json.dumps(found).encode()).hexdigest() if found else None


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
