"""Deleting the stored models whose files have been removed.

A model's tag names its file, and the file system that held the file. A process in another
container, or a machine that has not mounted that file system, finds another file system there.
"""

import contextlib
import json
import os
from pathlib import Path

from memlease._internal.buffers.reading import MODEL_TAG
from memlease._internal.lease.session import Session
from memlease_common.errors import DataLossError, NotFoundError
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import list_all

_MIN_BYTES = 1 << 20  # There may be millions of smaller values, and each would take a call.


def describe(file: str) -> str:
    return json.dumps([file, _file_system_at(file)])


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
