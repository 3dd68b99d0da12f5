"""`memlease trace`: a timeline in the Trace Event format, which Perfetto opens."""

import contextlib
import json
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from memlease_common.errors import (
    DaemonSilentError,
    DaemonUnavailableError,
    InvalidArgumentError,
    explained,
    quote,
)
from memlease_common.groups.protocol import ranges_text
from memlease_common.units import parse_seconds
from memlease_common.v1 import stats_pb2 as pb
from memlease_common.v1.group_pb2 import GroupStats
from memlease_server.cli.daemons import Daemon, Directory
from memlease_server.cli.output import plain

_DAEMON, _GROUPS, _FIRST_LEASE = 1, 2, 3  # The timeline's own numbers for its processes.
_MOST_BATCHES = 100  # That wait to be written. Beyond that the daemon counts what is missed.


def trace(
    file: Annotated[Path, typer.Argument(help="Where it goes.")] = Path("memlease-trace.json"),
    seconds: Annotated[float, typer.Option(help="How long. By default until Ctrl-C.")] = math.inf,
    interval: Annotated[float, typer.Option(help="Seconds between two samples.")] = 0.05,
    runtime_dir: Directory = None,
) -> None:
    """Record memory by process, swaps and barrier waits, as a timeline for Perfetto."""
    if not 0.001 <= interval <= 3600:
        raise InvalidArgumentError(f"an interval is 0.001 to 3600 seconds, not {interval}")
    daemon, end = Daemon(runtime_dir), time.monotonic() + parse_seconds(seconds)
    stops: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: stops.append(number))
    batches: queue.Queue[pb.WatchResponse] = queue.Queue(_MOST_BATCHES)
    last = daemon.call("Watch", pb.WatchRequest()).last_sequence
    threading.Thread(target=_watch, args=(daemon, last, batches), daemon=True).start()

    with explained(f"write {quote(str(file))}"), file.open("w") as stream:
        timeline = _Timeline(stream)
        print("recording: end it with Ctrl-C", file=sys.stderr)
        while True:
            done = bool(stops) or time.monotonic() >= end
            with contextlib.suppress(DaemonUnavailableError):  # A restart is worth seeing too.
                timeline.sample(daemon.call("GetStats", pb.GetStatsRequest()), time.time())
            while not batches.empty():
                timeline.happen(batches.get())
            stream.flush()
            if done:
                break
            time.sleep(max(min(interval, end - time.monotonic()), 0))
        timeline.close()
    print(f"wrote {timeline.count} events to {plain(str(file))}: open it in Perfetto")


def _watch(daemon: Daemon, last: int, batches: "queue.Queue[pb.WatchResponse]") -> None:
    while True:
        try:
            batch = daemon.call("Watch", pb.WatchRequest(after_sequence=last))
        except DaemonUnavailableError as error:
            if not isinstance(error, DaemonSilentError):
                last = 0  # The next daemon counts anew.
            time.sleep(0.1)
        else:
            last = batch.last_sequence
            batches.put(batch)


class _Timeline:
    def __init__(self, stream: TextIO) -> None:
        self.count = 0
        self._stream = stream
        self._counters: dict[tuple[int, str], dict[str, int]] = {}
        self._waits: dict[tuple[str, int, bool], tuple[float, float, GroupStats]] = {}
        stream.write('{"displayTimeUnit": "ms", "traceEvents": [')
        self._name(_DAEMON, "memlease")
        self._name(_GROUPS, "barrier waits")

    def sample(self, books: pb.GetStatsResponse, now: float) -> None:
        counters = {(_DAEMON, tier.name): {"used": tier.used_bytes} for tier in books.tiers}
        for each in books.devices:
            sizes = {"used": each.used_bytes, "cached": each.cached_bytes}
            counters[_DAEMON, each.name] = sizes | {"swapped": each.swapped_bytes}
        for lease in books.leases:
            key = _FIRST_LEASE + lease.id, "memory"
            if key not in self._counters:
                self._name(key[0], f"pid {lease.pid} of tenant {lease.tenant}")
            counters[key] = {
                "reserved": lease.reserved_bytes,
                "live": lease.live_bytes,
                "swapped": lease.pinned_host_bytes + lease.disk_bytes,
            }
        ended = {key: dict.fromkeys(values, 0) for key, values in self._counters.items()}
        for (process, name), values in (ended | counters).items():
            if values != self._counters.get((process, name)):
                self._write("C", name, process, now, args=values)
        self._counters = counters
        self._follow(books.groups, now)

    def happen(self, batch: pb.WatchResponse) -> None:
        if batch.missed_count:
            self._write("i", f"{batch.missed_count} events missed", _DAEMON, time.time(), s="p")
        for event in batch.events:
            kind = pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_")
            name = " ".join(filter(None, [kind.lower().replace("_", " "), event.name]))
            fields = "tenant", "pid", "device", "size_bytes", "detail"
            details = {field: getattr(event, field) for field in fields}
            if event.duration_seconds:
                start = event.time_seconds - event.duration_seconds
                self._span("swap", name, _DAEMON, start, event.time_seconds, details)
            else:
                self._write("i", name, _DAEMON, event.time_seconds, s="p", args=details)

    def close(self) -> None:
        self._follow((), 0)
        self._stream.write("\n]}\n")

    def _follow(self, groups: Iterable[GroupStats], now: float) -> None:
        """A wait is written once it is over, from its start to the last sample that saw it."""
        waits = {
            (group.name, group.generation, group.coordinated_here): (
                now - group.waited_seconds,
                now,
                group,
            )
            for group in groups
            if group.waiting_ranks and not group.failure
        }
        for key, (start, end, group) in self._waits.items():
            if key not in waits:
                missing = ranges_text(group.missing_ranks)
                details = {"round": group.generation, "waiting": ranges_text(group.waiting_ranks)}
                name = f"{group.name} waits for rank {missing}"
                self._span("barrier", name, _GROUPS, start, end, details)
        self._waits = waits

    def _span(
        self, category: str, name: str, process: int, start: float, end: float, details: object
    ) -> None:
        # Asynchronous, since spans overlap.
        number = self.count
        self._write("b", name, process, start, cat=category, id=number, args=details)
        self._write("e", name, process, end, cat=category, id=number)

    def _name(self, process: int, name: str) -> None:
        self._write("M", "process_name", process, 0, args={"name": name})

    def _write(self, phase: str, name: str, process: int, at: float, **more: Any) -> None:
        event = {"ph": phase, "name": name, "pid": process, "tid": process, "ts": int(at * 1e6)}
        self._stream.write(f"{',' * bool(self.count)}\n{json.dumps(event | more)}")
        self.count += 1
