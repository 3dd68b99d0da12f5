"""`memlease trace`: records a timeline in the Trace Event format, which Perfetto opens."""

import contextlib
import json
import math
import queue
import signal
import sys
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
from memlease_common.tasks import spawn
from memlease_common.units import parse_seconds
from memlease_common.v1 import stats_pb2 as pb
from memlease_common.v1.group_pb2 import GroupStats
from memlease_server.cli.daemons import Daemon, RuntimeDirOption
from memlease_server.cli.output import printable

# The ids of the timeline's tracks. The format calls them pids, but they are not real ones.
_DAEMON, _GROUPS, _FIRST_LEASE = 1, 2, 3
# How many batches of events may wait to be written. If the queue stays full, the daemon drops
# events and reports how many.
_MAX_BATCHES = 100


def trace(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The JSON file to write.")] = Path(
        "memlease-trace.json"
    ),
    seconds: Annotated[
        float,
        typer.Option(
            "--seconds",
            metavar="SECONDS",
            help="How long to record. Default: until Ctrl-C.",
            show_default=False,
        ),
    ] = math.inf,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between samples of memory use.")
    ] = 0.05,
    runtime_dir: RuntimeDirOption = None,
) -> None:
    """Record a timeline of memory use, swaps and barrier waits, to open in Perfetto."""
    if not 0.001 <= interval <= 3600:
        raise InvalidArgumentError(f"--interval must be from 0.001 to 3600 seconds, not {interval}")
    daemon, end = Daemon(runtime_dir), time.monotonic() + parse_seconds(seconds, "--seconds")
    stop_signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: stop_signals.append(number))
    batches: queue.Queue[pb.WatchResponse] = queue.Queue(_MAX_BATCHES)
    last = daemon.call("Watch", pb.WatchRequest()).last_sequence
    spawn(lambda: _watch(daemon, last, batches))

    with explained(f"write {quote(str(file))}"), file.open("w") as stream:
        timeline = _Timeline(stream)
        print("recording: end it with Ctrl-C", file=sys.stderr)
        while True:
            done = bool(stop_signals) or time.monotonic() >= end
            # Keep recording while the daemon restarts.
            with contextlib.suppress(DaemonUnavailableError):
                timeline.add_sample(daemon.stats(), time.time())
            while not batches.empty():
                timeline.add_events(batches.get())
            stream.flush()
            if done:
                break
            time.sleep(max(min(interval, end - time.monotonic()), 0))
        timeline.close()
    print(f"wrote {timeline.count} events to {printable(str(file))}: open it in Perfetto")


def _watch(daemon: Daemon, last: int, batches: "queue.Queue[pb.WatchResponse]") -> None:
    """Put each batch of the daemon's events after sequence number `last` into `batches`."""
    while True:
        try:
            batch = daemon.call("Watch", pb.WatchRequest(after_sequence=last))
        except DaemonUnavailableError as error:
            if not isinstance(error, DaemonSilentError):
                last = 0  # A restarted daemon numbers its events from the beginning.
            time.sleep(0.1)
        else:
            last = batch.last_sequence
            batches.put(batch)


class _Timeline:
    """Writes trace events to a JSON stream as they arrive."""

    def __init__(self, stream: TextIO) -> None:
        self.count = 0
        self._stream = stream
        self._counters: dict[tuple[int, str], dict[str, int]] = {}
        self._waits: dict[tuple[str, int, bool], tuple[float, float, GroupStats]] = {}
        stream.write('{"displayTimeUnit": "ms", "traceEvents": [')
        self._name_track(_DAEMON, "memlease")
        self._name_track(_GROUPS, "barrier waits")

    def add_sample(self, stats: pb.GetStatsResponse, now: float) -> None:
        """Write the counters that have changed. A counter that has disappeared drops to zero."""
        counters = {(_DAEMON, tier.name): {"used": tier.used_bytes} for tier in stats.tiers}
        for each in stats.devices:
            sizes = {"used": each.used_bytes, "cached": each.cached_bytes}
            counters[_DAEMON, each.name] = sizes | {"swapped": each.swapped_bytes}
        for lease in stats.leases:
            key = _FIRST_LEASE + lease.id, "memory"
            if key not in self._counters:
                self._name_track(key[0], f"pid {lease.pid} of tenant {lease.tenant}")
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
        self._track_waits(stats.groups, now)

    def add_events(self, batch: pb.WatchResponse) -> None:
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
        self._track_waits((), 0)
        self._stream.write("\n]}\n")

    def _track_waits(self, groups: Iterable[GroupStats], now: float) -> None:
        """Write a span for each barrier wait that is over, ending at its last sample."""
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
        # Spans can overlap, so they are written as the format's asynchronous events.
        number = self.count
        self._write("b", name, process, start, cat=category, id=number, args=details)
        self._write("e", name, process, end, cat=category, id=number)

    def _name_track(self, process: int, name: str) -> None:
        self._write("M", "process_name", process, 0, args={"name": name})

    def _write(self, phase: str, name: str, process: int, at: float, **more: Any) -> None:
        event = {"ph": phase, "name": name, "pid": process, "tid": process, "ts": int(at * 1e6)}
        self._stream.write(f"{',' * bool(self.count)}\n{json.dumps(event | more)}")
        self.count += 1
