"""Telling whether a file has changed, without reading it."""

import os
from typing import NamedTuple


class Identity(NamedTuple):
    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def identity(file: str | os.PathLike[str]) -> Identity:
    found, path = os.stat(file), os.path.realpath(file)
    return Identity(path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
