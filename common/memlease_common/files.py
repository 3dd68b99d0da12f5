"""Telling whether a file has changed, without reading it."""

import os


def identity(file: str | os.PathLike[str]) -> object:
    found = os.stat(file)
    return os.path.realpath(file), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
