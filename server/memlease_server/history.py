"""The events that explain a failure afterwards. They are kept in an SQLite file, and logged."""

import asyncio
import contextlib
import functools
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from memlease_common.units import MAX_SIZE
from memlease_common.v1 import stats_pb2 as pb
from memlease_server.core.events import Event, Kind
from memlease_server.core.model import Tenant
from memlease_server.engine import epoch
from memlease_server.tenants import show_tenant

log = logging.getLogger("memlease")

T = TypeVar("T")

MAX_OF_A_KIND = 2000  # For each user, so that a flood of one kind leaves the others.
MAX_EVENTS = 20_000
PAGE = 500
_MAX_MESSAGE = 2000
_MAX_PENDING = 10_000
_REPEAT_SECONDS = 5.0  # Within this time, a repeated event only raises the count of the first.
_WRITE_SECONDS = 0.1  # The least time between two writes.
_ABANDONED_SECONDS = 30 * 24 * 3600
_LOGGED_PER_MINUTE = 10

_OF_THE_DAEMON = Kind.DAEMON_STARTED, Kind.DAEMON_STOPPED
_REPEATING = Kind.OUT_OF_MEMORY, Kind.BARRIER_BROKEN
_KEPT = {*_OF_THE_DAEMON, *_REPEATING, Kind.WORKER_DIED, Kind.BUFFER_LOST, Kind.QUOTA_CHANGED}
_KEPT |= {Kind.SWAPPED_OUT, Kind.SWAPPED_IN}
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, time REAL, uid INTEGER, label TEXT, kind INTEGER, name TEXT, event BLOB
);
CREATE INDEX IF NOT EXISTS by_kind ON events (uid, kind, id);
"""

_Row = tuple[Any, ...]  # In the order of the table's columns.


def beside(catalogue: Path) -> Path:
    """Return the path of the history that belongs with a catalogue."""
    return catalogue.with_name(catalogue.name.replace("catalogue", "history"))


def to_message(event: Event, shared: bool) -> pb.Event:
    tenant = event.tenant
    return pb.Event(
        sequence=event.sequence,
        time_seconds=event.at + epoch(),
        kind=f"EVENT_KIND_{event.kind.name}",
        tenant=show_tenant(str(tenant), tenant.uid, shared=shared) if tenant else "",
        pid=event.pid,
        name=event.name,
        device=event.device,
        size_bytes=min(event.size, MAX_SIZE),
        duration_seconds=event.seconds,
        detail=event.detail,
        message=event.message[:_MAX_MESSAGE],
        command=event.command,
        holders=[pb.MemoryHolder(**holder._asdict()) for holder in event.holders],
        pinning_pids=event.pinning_pids,
        count=1,
    )


def read(
    path: Path, request: pb.ListEventsRequest, uid: int | None, tenant: Tenant | None
) -> pb.ListEventsResponse:
    """Return a page of the events of `uid`, or of every user, and those of the daemon itself."""
    query = """
        SELECT id, event FROM events
        WHERE id > :after AND time >= :since AND (:name = '' OR name = :name) AND (uid IS NULL OR (
            (:uid IS NULL OR uid = :uid) AND (:owner IS NULL OR (uid = :owner AND label = :label))))
        ORDER BY id LIMIT :page"""
    values = {"after": request.after_id, "since": request.since_seconds, "name": request.name}
    values |= {"uid": uid, "owner": tenant and tenant.uid, "label": tenant and tenant.label}
    with _opened(path) as database:
        rows = database.execute(query, values | {"page": PAGE}).fetchall()
    events = [pb.Event.FromString(body) for _, body in rows]
    return pb.ListEventsResponse(events=events, last_id=rows[-1][0] if rows else request.after_id)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    path.touch(0o600)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        yield database


class History:
    """Writes on a thread of its own, so that a slow disk never delays a call."""

    def __init__(self, path: Path, shared: bool) -> None:
        self.path, self._shared = path, shared
        self.writes = 0
        self._thread = ThreadPoolExecutor(1, "history")
        self._pending: dict[int, tuple[Tenant | None, pb.Event]] = {}  # By id.
        self._recent: dict[object, tuple[int, pb.Event]] = {}
        self._last_id = 0
        self._has_failed = False
        self._flushing: asyncio.Task[None] | None = None
        self._thread.submit(self._remove_abandoned)

    def add(self, event: Event) -> None:
        is_eviction = event.kind is Kind.REGION_SLEPT and event.message
        if not (event.kind in _KEPT or is_eviction) or len(self._pending) >= _MAX_PENDING:
            return
        message = to_message(event, self._shared)
        key = (
            event.kind,
            event.tenant,
            event.pid,
            event.name,
            event.device,
            event.detail,
            event.size,
        )
        row_id, first = self._recent.get(key, (0, None))
        if first and message.time_seconds < first.time_seconds + _REPEAT_SECONDS:
            first.count += 1
            message = first
        else:
            # Ids come from the clock, so that they go on rising after a restart.
            row_id = self._last_id = max(self._last_id + 1, time.time_ns() // 1000)
            if len(self._recent) >= _MAX_PENDING:
                self._recent.clear()
            if event.kind in _REPEATING:
                self._recent[key] = row_id, message
        self._pending[row_id] = event.tenant, message
        if not self._flushing or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush_until_idle())

    def after_writes(self, work: Callable[[], T]) -> Future[T]:
        self._submit_pending()
        return self._thread.submit(work)

    def close(self, *, is_final: bool) -> None:
        """Finish writing. A daemon that has merely come and gone leaves no file."""
        if self._flushing:
            self._flushing.cancel()
        self._submit_pending()
        self._thread.shutdown()
        with contextlib.suppress(OSError, sqlite3.Error):
            with _opened(self.path) as database:
                kinds = [kind for (kind,) in database.execute("SELECT kind FROM events LIMIT 3")]
            if is_final and kinds == [pb.EVENT_KIND_DAEMON_STARTED, pb.EVENT_KIND_DAEMON_STOPPED]:
                _remove(self.path)

    async def _flush_until_idle(self) -> None:
        while self._pending:
            await asyncio.wrap_future(self.after_writes(int))
            await asyncio.sleep(_WRITE_SECONDS)

    def _submit_pending(self) -> None:
        if self._pending:
            pending, self._pending = self._pending, {}
            rows = [
                (i, e.time_seconds, *(who or (None, "")), e.kind, e.name, e.SerializeToString())
                for i, (who, e) in pending.items()
            ]
            self._thread.submit(functools.partial(self._write, rows))
            self.writes += 1

    def _write(self, rows: list[_Row]) -> None:
        try:
            with _opened(self.path) as database:
                rows = [_noting_a_crash(database, row) for row in rows]
                database.executemany("INSERT OR REPLACE INTO events VALUES (?,?,?,?,?,?,?)", rows)
                for uid, kind in {(row[2], row[4]) for row in rows}:
                    _trim(database, MAX_OF_A_KIND, "uid IS ? AND kind = ?", uid, kind)
                query = "SELECT count(*), uid FROM events GROUP BY uid ORDER BY 1"
                counts = database.execute(query).fetchall()
                if (excess := sum(count for count, _ in counts) - MAX_EVENTS) > 0:
                    # One user's flood must not cost the others their events.
                    most, uid = counts[-1]
                    _trim(database, max(most - excess, 0), "uid IS ?", uid)
            self._has_failed = False
        except (OSError, sqlite3.Error) as error:
            if type(error) is sqlite3.DatabaseError and not self._has_failed:  # It is damaged.
                log.warning("the history of events is damaged, so it starts again: %s", error)
                self._has_failed = True
                _remove(self.path)
                self._write(rows)
            elif not self._has_failed:
                self._has_failed = True
                log.warning("cannot write the history of events to %r: %s", str(self.path), error)

    def _remove_abandoned(self) -> None:
        """Remove the histories of other daemons that have recorded nothing for a month."""
        for path in self.path.parent.glob("history-*.db"):
            with contextlib.suppress(OSError):
                if path != self.path and path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    _remove(path)


def _noting_a_crash(database: sqlite3.Connection, row: _Row) -> _Row:
    """Add to a start that the daemon before it has recorded no stop."""
    query = "SELECT kind FROM events WHERE uid IS NULL ORDER BY id DESC LIMIT 1"
    if (row[4],) == (pb.EVENT_KIND_DAEMON_STARTED,) == database.execute(query).fetchone():
        addition = pb.Event(message="The one before it was killed, or crashed")
        return *row[:-1], row[-1] + addition.SerializeToString()
    return row


def _trim(database: sqlite3.Connection, keep: int, where: str, *values: object) -> None:
    newest = f"SELECT id FROM events WHERE {where} ORDER BY id DESC LIMIT 1 OFFSET {keep}"
    database.execute(f"DELETE FROM events WHERE {where} AND id <= ({newest})", values * 2)


def _remove(path: Path) -> None:
    for each in path, path.with_name(f"{path.name}-journal"):
        each.unlink(missing_ok=True)


class EventLog:
    """Logs refusals, deaths and broken barriers, at a limited rate for each kind."""

    def __init__(self) -> None:
        self._counts: dict[Kind, int] = {}  # In the present minute.

    def add(self, event: Event) -> None:
        if event.kind not in (*_REPEATING, Kind.WORKER_DIED):
            return
        if not self._counts:
            asyncio.get_running_loop().call_later(60, self._end_minute)
        self._counts[event.kind] = self._counts.get(event.kind, 0) + 1
        if self._counts[event.kind] <= _LOGGED_PER_MINUTE:
            who = f"pid {event.pid} of tenant" if event.pid else "tenant"
            log.warning("%s %s: %r", who, event.tenant, event.message[:_MAX_MESSAGE])

    def _end_minute(self) -> None:
        counts, self._counts = self._counts.values(), {}
        if skipped := sum(max(count - _LOGGED_PER_MINUTE, 0) for count in counts):
            log.warning("%d more such failures in the last minute: see `memlease events`", skipped)
