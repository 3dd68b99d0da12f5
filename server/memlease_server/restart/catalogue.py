"""The catalogue: a SQLite file that records the daemon's state. `core.records` defines the records.

A commit is written to the kernel but not synced, which is enough to survive a crash of the daemon.
Only swap files could survive a power loss, and a clean stop syncs them together with the catalogue.

SQLite silently treats a damaged write-ahead log as one that ends early. To detect this, the daemon
keeps the sum of all the records' checksums in its lock file, and compares the sums at start-up.
"""

import contextlib
import hashlib
import json
import logging
import os
import secrets
import sqlite3
import struct
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from xxhash import xxh32_intdigest

from memlease_common.errors import AlreadyExistsError, Error, quote
from memlease_server.core.records import Record

log = logging.getLogger("memlease")

FORMAT = 2
_APPLICATION = int.from_bytes(b"MLSE")
_SCHEMA = f"""
    PRAGMA synchronous = OFF;
    PRAGMA application_id = {_APPLICATION};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE about (name TEXT NOT NULL);
    CREATE TABLE records (
        id INTEGER PRIMARY KEY,
        kind TEXT NOT NULL,
        fields TEXT NOT NULL,
        data BLOB NOT NULL,
        checksum INTEGER NOT NULL
    );
"""
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
_SUMS = struct.Struct("<QQ")  # The sums before and after the commit that is in progress.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def path_in(directory: Path, runtime_dir: Path) -> Path:
    """Return the path, in `directory`, of the catalogue of the daemon at `runtime_dir`.

    Daemons may share `directory`. The name is derived from the runtime directory, so the lock on
    the runtime directory also protects this file.
    """
    digest = hashlib.sha256(os.fsencode(runtime_dir.resolve())).hexdigest()[:12]
    return directory / f"catalogue-{digest}.db"


class _Damaged(Exception):
    """The file cannot be read as a catalogue."""


class Catalogue:
    """An open catalogue file."""

    def __init__(self, path: Path, lock: int, former_name: Callable[[], str | None]) -> None:
        """Open or create the catalogue, and read its records. A damaged file is renamed.

        `lock` is the descriptor of the daemon's lock file. `former_name` returns the name of a lost
        catalogue, which a new catalogue takes so that it finds the old swap files.
        """
        self.path, self._lock, self._former_name = path, lock, former_name
        self._checksums: dict[int, int] = {}
        # The prefix of this daemon's swap files, which tells them from other daemons' files.
        self.name = ""
        self.records: list[Record] = []  # The records that were read at start-up.
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            try:
                self._open()
            except _Damaged as damage:
                self.set_aside(str(damage))
                self._open()
        except (OSError, sqlite3.Error) as error:
            raise self.unusable(error) from None
        self._sum = sum(self._checksums.values())

    def is_current(self) -> bool | None:
        """Return whether the catalogue has all the last daemon's changes, or None if unknown."""
        sums = os.pread(self._lock, _SUMS.size, 0)
        return len(sums) == _SUMS.size and self._sum in _SUMS.unpack(sums) if sums else None

    def write(self, records: Iterable[Record], deleted: list[int] | None) -> None:
        """Write `records` and delete the ids in `deleted`, in one transaction.

        If `deleted` is None, `records` replaces the whole contents of the catalogue.
        """
        rows = [
            (each.id, each.kind, fields, each.data, _checksum(each.id, fields, each.data))
            for each in records
            for fields in [_encode(each.fields)]
        ]
        if deleted is None:
            self._checksums, total = {}, 0
        else:
            old = [*deleted, *(row[0] for row in rows)]
            total = self._sum - sum(self._checksums.pop(record_id, 0) for record_id in old)
        self._checksums.update((row[0], row[-1]) for row in rows)
        total += sum(row[-1] for row in rows)
        if deleted is not None:
            self._write_sums(self._sum, total)
        try:
            with self._db as db:
                if deleted is None:
                    db.execute("DELETE FROM records")
                elif deleted:
                    db.executemany("DELETE FROM records WHERE id = ?", zip(deleted))
                if rows:
                    db.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?)", rows)
        except sqlite3.Error:
            # A lock file of one byte marks the catalogue as out of date. Truncating works even on a
            # full disk.
            os.ftruncate(self._lock, 1)
            raise
        self._sum = total
        self._write_sums(total, total)

    def _write_sums(self, before: int, after: int) -> None:
        """Write the sums to the lock file. If that fails, empty the file, which means "unknown"."""
        try:
            os.pwrite(self._lock, _SUMS.pack(before, after), 0)
        except OSError:
            os.ftruncate(self._lock, 0)

    def close(self, *, sync: bool) -> None:
        with contextlib.suppress(sqlite3.Error):
            if sync:
                self._db.execute("PRAGMA synchronous = FULL")
            self._db.close()

    def remove(self) -> None:
        """Close the catalogue and delete its files."""
        self.close(sync=False)
        os.ftruncate(self._lock, 0)
        for file in self._files():
            file.unlink()

    def set_aside(self, why: str) -> None:
        """Close a damaged catalogue, and rename its files so that they can be inspected."""
        self.close(sync=False)
        aside = self.path.with_suffix(f".damaged-{time.time_ns()}.db")
        for file in self._files():
            file.rename(f"{aside}{file.name.removeprefix(self.path.name)}")
        log.error("the catalogue is damaged (%s). It is kept as %s", why, quote(str(aside)))

    def unusable(self, error: Exception) -> Error:
        """Return the error to report when the catalogue cannot be opened or written."""
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            return AlreadyExistsError(
                f"another daemon has the catalogue {quote(str(self.path))}: stop that one, or "
                "choose another --runtime-dir"
            )
        return Error(
            f"cannot write the catalogue {quote(str(self.path))}: "
            f"{getattr(error, 'strerror', None) or error}. Make room there, make it writable, "
            "or move it and set `memlease serve --state-dir`"
        )

    def _files(self) -> list[Path]:
        return [file for file in (self.path, Path(f"{self.path}-wal")) if file.exists()]

    def _open(self) -> None:
        self._checksums = {}
        if not self.path.exists():
            self._create()
        self._db = db = sqlite3.connect(self.path, timeout=1)
        try:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._check_format()
            db.execute("PRAGMA synchronous = OFF")
            self._read()
            # Format 2 only adds fields, so a file of format 1 needs no other change.
            if db.execute("PRAGMA user_version").fetchone() != (FORMAT,):
                db.execute(f"PRAGMA user_version = {FORMAT}")
            db.execute("PRAGMA journal_mode = WAL")
            # Frequent checkpoints keep the log small, so that it seldom needs more disk space.
            db.execute("PRAGMA wal_autocheckpoint = 100")
        except sqlite3.Error as error:
            # An error with no SQLite name comes from Python, and means that some text is not UTF-8.
            if getattr(error, "sqlite_errorname", _DAMAGE[0]).startswith(_DAMAGE):
                raise _Damaged(error) from None
            raise

    def _create(self) -> None:
        """Create an empty catalogue under a temporary name, and rename it when it is complete."""
        draft = self.path.with_suffix(".new")
        for file in draft, *self._files():
            file.unlink(missing_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(draft)) as db, db:
                db.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
                name = self._former_name() or secrets.token_hex(6)
                db.execute("INSERT INTO about VALUES (?)", [name])
            draft.rename(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _check_format(self) -> None:
        if self._db.execute("PRAGMA application_id").fetchone() != (_APPLICATION,):
            raise _Damaged("it is not a catalogue")
        (found,) = self._db.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            self._db.close()
            raise Error(
                f"the catalogue {quote(str(self.path))} has format {found}, from a newer release, "
                f"and this one knows format {FORMAT}: upgrade memlease, or choose another "
                "--state-dir to start empty"
            )

    def _read(self) -> None:
        integrity = self._db.execute("PRAGMA quick_check(1)").fetchone()[0]
        names = self._db.execute("SELECT name FROM about").fetchall()
        if integrity != "ok" or len(names) != 1 or not str(names[0][0]).isalnum():
            raise _Damaged(" ".join(integrity.split()) if integrity != "ok" else "it has no name")
        self.name, self.records = str(names[0][0]), []
        for record_id, kind, fields, data, checksum in self._db.execute("SELECT * FROM records"):
            typed = isinstance(fields, str) and isinstance(data, bytes)
            if not typed or checksum != _checksum(record_id, fields, data):
                raise _Damaged(f"record {record_id} has been altered")
            self.records.append(Record(record_id, kind, json.loads(fields), data))
            self._checksums[record_id] = checksum


def _checksum(record_id: int, fields: str, data: bytes) -> int:
    return xxh32_intdigest(data, xxh32_intdigest(fields.encode(), record_id & 0xFFFFFFFF))
