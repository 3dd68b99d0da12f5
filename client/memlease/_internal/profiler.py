"""Recording what the heaps allocate, under named scopes."""

import bisect
import collections
import contextlib
import csv
import itertools
import json
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from memlease._internal import native
from memlease._internal.hooks.serving import name_of
from memlease._internal.lease.jobs import warn
from memlease_common.errors import InUseError, InvalidArgumentError, quote

_ALLOCATED, _REUSED, _FREED, _BACKED, _UNBACKED = range(5)  # Log::Kind in usage.hpp.
_MAX_EVENTS = 100_000_000
_COLUMNS = ["Attribute Name", "Requested Size", "Device", "Actual Size", "Reuse?"]
_NO_SCOPE = "<unk>"  # MXNet's name for an allocation outside any scope.

_next_scope_id = itertools.count(1)


class _Event(NamedTuple):
    kind: int
    slot: int
    address: int
    requested: int
    actual: int
    nanoseconds: int
    scope: int


class Profile:
    """A record of allocations and frees. `profile` returns one.

    It records during its `with` block, and can be written to a file afterwards.
    """

    def __init__(self, max_events: int) -> None:
        if type(max_events) is not int or not 0 < max_events <= _MAX_EVENTS:
            raise InvalidArgumentError(
                f"max_events must be from 1 to {_MAX_EVENTS:,}, not {quote(max_events)}"
            )
        self._max_events = max_events
        self._recording = False
        self._events: list[_Event] = []
        self._scope_ids: dict[str, int] = {}
        self._scope_names: dict[int, str] = {}
        self._spans: list[tuple[str, int, int, int]] = []  # A scope, a thread, a start and an end.

    def __enter__(self) -> Self:
        if not native.open_log(self._max_events):
            raise InUseError("another profile is recording: end it first, or use its scope()")
        self._recording = True
        return self

    def __exit__(self, *_: object) -> None:
        entries, dropped = native.close_log()
        self._events += map(_Event._make, entries)
        self._recording = False
        if dropped:
            warn(f"the profile lacks its last {dropped:,} events: raise profile()'s max_events")

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Label this thread's allocations in a `with` block. Nested names are joined by colons."""
        outer, start = native.log_scope(), time.monotonic_ns()
        path = f"{self._scope_names[outer]}:{name}" if outer in self._scope_names else str(name)
        ids = self._scope_ids
        scope_id = ids.get(path) or ids.setdefault(path, next(_next_scope_id))
        self._scope_names[scope_id] = path
        native.set_log_scope(scope_id)
        try:
            yield
        finally:
            native.set_log_scope(outer)
            if len(self._spans) < self._max_events:
                self._spans.append((path, threading.get_native_id(), start, time.monotonic_ns()))

    def write_csv(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a table of allocations in MXNet's format, and return the file's path.

        A freed block keeps its row until its memory is reused or released.
        """
        rows = sorted(self._row(event) for event in _latest_allocations(self._recorded()))
        target = Path(path or f"gpu_memory_profile-pid_{os.getpid()}.csv")
        with target.open("w", encoding="utf-8", errors="replace", newline="") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(
                [_COLUMNS, *rows]
            )
        return target

    def write_chrome_trace(self, path: str | os.PathLike[str] = "profile.json") -> Path:
        """Write a trace for Perfetto or chrome://tracing, and return the file's path.

        The trace shows the scopes, and the requested bytes on each device over time.
        """
        events = [each | {"pid": os.getpid()} for each in self._trace(self._recorded())]
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        return Path(path)

    def _recorded(self) -> list[_Event]:
        if self._recording:
            raise InUseError("the profile is still recording: write it after its `with` block")
        return self._events

    def _row(self, event: _Event) -> tuple[str, int, str, int, int]:
        name = self._scope_names.get(event.scope, _NO_SCOPE)
        if name.startswith(tuple("=+-@\t\r")):  # A spreadsheet would treat it as a formula.
            name = f"'{name}"
        device = name_of(event.slot).removeprefix("gpu")
        return name, event.requested, device, event.actual, int(event.kind == _REUSED)

    def _trace(self, events: list[_Event]) -> Iterator[dict[str, Any]]:
        for name, thread, start, end in self._spans:
            span = {"ts": start / 1000, "dur": (end - start) / 1000}
            yield {"name": name, "cat": "Scope", "ph": "X", "tid": thread, **span}
        totals: collections.Counter[int] = collections.Counter()
        for event in events:
            if event.kind in (_ALLOCATED, _REUSED, _FREED):
                change = -event.requested if event.kind == _FREED else event.requested
                # A block from before the profile may be freed, so the total is clamped at 0.
                totals[event.slot] = total = max(totals[event.slot] + change, 0)
                name = f"Memory: {name_of(event.slot)}"
                sample = {"ts": event.nanoseconds / 1000, "args": {name: total}}
                yield {"name": name, "cat": "Device Storage", "ph": "C", "tid": 0, **sample}


def _latest_allocations(events: list[_Event]) -> list[_Event]:
    """Return the latest allocation at each address that is still backed, sorted by address.

    Devices share one address space, so their allocations never overlap.
    """
    latest: list[_Event] = []
    for event in events:
        if event.kind in (_ALLOCATED, _REUSED, _UNBACKED):
            first = bisect.bisect_right(latest, event.address, key=lambda e: e.address + e.actual)
            last = bisect.bisect_left(latest, event.address + event.actual, key=lambda e: e.address)
            latest[first:last] = [] if event.kind == _UNBACKED else [event]
    return latest


def profile(*, max_events: int = 1_000_000) -> Profile:
    """Return a `Profile`, which records allocations and frees during a `with` block.

    It covers every heap, and the frameworks whose hooks are installed. Events after the first
    `max_events` are dropped with a warning.
    """
    return Profile(max_events)
