"""The saves of one name, in one node's memory and in the folder."""

import contextlib
import datetime
import functools
import os
import re
import shutil
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from memlease._internal.checkpoints.shards import ShardFile
from memlease._internal.client import Client, default_client
from memlease_common.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    explained,
    quote,
)
from memlease_common.wire import check_name

_MAX_NAME = 180  # A buffer's name and a file's have 255 bytes, and the save takes the rest.
_SAVE = r"(\d{8,})-(\d{8}T\d{6}\.\d{6}Z)-(\d+)ranks"
_TIME_FORMAT = "%Y%m%dT%H%M%S.%fZ"


class Save(NamedTuple):
    """Identifies a save. A newer save compares greater."""

    time: str  # Later than that of every save that its ranks could see, whatever their clocks say.
    number: int  # One more than that of the newest save that was whole when it began.
    size: int  # How many ranks made it.

    def __str__(self) -> str:
        return f"{self.number:08}-{self.time}-{self.size}ranks"

    @classmethod
    def of(cls, match: re.Match[str]) -> "Save":
        return cls(match[2], int(match[1]), int(match[3]))


Found = dict[Save, set[int]]  # The ranks whose shards exist.


def whole_saves(places: Iterable[Found]) -> list[Save]:
    """Return the saves that have each shard in at least one of the places, newest first."""
    merged: Found = {}
    for place in places:
        for save, ranks in place.items():
            merged.setdefault(save, set()).update(ranks)
    whole = [save for save, ranks in merged.items() if ranks.issuperset(range(save.size))]
    return sorted(whole, reverse=True)


def next_save(
    places: Iterable[Found], whole: list[Save], now: datetime.datetime, size: int
) -> Save:
    """Numbers start again if the earlier saves are out of sight, so the time orders the saves."""
    seen = (datetime.datetime.fromisoformat(save.time) for place in places for save in place)
    time = max([now, *(each + datetime.timedelta(microseconds=1) for each in seen)])
    return Save(time.strftime(_TIME_FORMAT), whole[0].number + 1 if whole else 1, size)


class Storage:
    """A copy that is pickled into another process uses the same daemon and tenant."""

    def __init__(self, name: str, folder: str | os.PathLike[str] | None, client: Client | None):
        self.name = check_name(name, "checkpoint's name")
        self._stem = urllib.parse.quote(name, safe="")
        if len(self._stem) > _MAX_NAME:
            raise InvalidArgumentError(
                f"the checkpoint's name {quote(name)} is too long: use at most {_MAX_NAME} ASCII "
                "letters and digits, or a third as many bytes of other characters"
            )
        if folder is not None and (not (text := os.fspath(folder)) or "://" in text):
            raise InvalidArgumentError(
                f"folder must be a path on a mounted file system, not {quote(text)}"
            )
        self.folder = None if folder is None else Path(folder).absolute()
        self._client = client

    @property
    def client(self) -> Client:
        return self._client or default_client()

    def identity(self) -> tuple[str, Path | None, Path, str]:
        connector = self.client._connector
        return self.name, self.folder, connector.address, connector._hello.tenant

    def __reduce__(self) -> tuple[Any, ...]:
        return from_identity, self.identity()

    def check_id(self, checkpoint_id: object) -> None:
        if checkpoint_id not in (None, self.name):
            raise InvalidArgumentError(
                f"the saves of {quote(self.name)} are numbered by memlease: "
                f"leave out checkpoint_id={quote(checkpoint_id)}"
            )

    def open(self, save: Save, rank: int) -> Any:
        """Return a shard from this node's memory, or else from the folder."""
        try:
            return self.client.get(self.buffer_name(save, rank))
        except (NotFoundError, DataLossError):
            if not (self.folder and self.file_path(save, rank).exists()):
                raise
        return ShardFile(self.file_path(save, rank))

    # In memory

    def buffer_name(self, save: Save, rank: int) -> str:
        return f"{self.name}/{save}/{rank}"

    def in_memory(self) -> Found:
        pattern = re.compile(rf"{re.escape(self.name)}/{_SAVE}/(\d+)")
        found: Found = {}
        for buffer in self.client.list_buffers():
            if match := pattern.fullmatch(buffer.name):
                found.setdefault(Save.of(match), set()).add(int(match[4]))
        return found

    def delete_buffers(self, found: Found) -> None:
        for save, ranks in sorted(found.items()):
            for rank in ranks:
                with contextlib.suppress(NotFoundError):  # The node's other ranks delete them too.
                    self.client.delete(self.buffer_name(save, rank))

    # In the folder

    def path(self, save: Save) -> Path:
        assert self.folder
        return self.folder / f"{self._stem}-{save}"

    def file_path(self, save: Save, rank: int) -> Path:
        return self.path(save) / f"__{rank}_0.distcp"

    def metadata_path(self, save: Save) -> Path:
        return self.path(save) / ".metadata"

    def in_folder(self) -> Found:
        found: Found = {}
        for entry in _entries(self.folder) if self.folder else ():
            if match := re.fullmatch(rf"{re.escape(self._stem)}-{_SAVE}", entry):
                names = _entries(self.path(save := Save.of(match)))
                files = (re.fullmatch(r"__(\d+)_0\.distcp", name) for name in names)
                found[save] = {int(file[1]) for file in files if file}
        return found

    def delete_files(self, save: Save) -> None:
        """Delete a save from the folder. Other ranks may be deleting it too."""
        with contextlib.suppress(OSError):
            self.metadata_path(save).unlink()
        shutil.rmtree(self.path(save), ignore_errors=True)


def _entries(folder: Path) -> list[str]:
    with explained(f"read the folder {quote(str(folder))}"), contextlib.suppress(FileNotFoundError):
        return os.listdir(folder)
    return []


def from_identity(name: str, folder: Path | None, address: Path, tenant: str) -> Storage:
    return Storage(name, folder, _connect(address, tenant))


@functools.cache
def _connect(address: Path, tenant: str) -> Client:
    return Client(address, tenant=tenant)
