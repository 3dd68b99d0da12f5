"""`memlease top`."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import typer
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from memlease_common.errors import DaemonUnavailableError, InvalidArgumentError
from memlease_common.units import format_size
from memlease_common.v1.stats_pb2 import (
    DeviceStats,
    GetStatsRequest,
    GetStatsResponse,
    LeaseStats,
    TierStats,
)
from memlease_server.cli.daemons import Daemon, Directory
from memlease_server.cli.groups import missing_text
from memlease_server.cli.output import Cell, make_table, plain
from memlease_server.tenants import show_tenant

# A holder has a letter as well as a colour, so that a pipe or a plain terminal shows it too.
_HOLDERS = list(zip("ABCDEF", ["cyan", "green", "magenta", "blue", "red", "white"], strict=True))
_OTHERS, _BUFFERS = ("+", "bright_black"), ("#", "yellow")
_MOST_LEASES, _MOST_GROUPS = 20, 5
_STALL_SECONDS = 1.0


def top(
    runtime_dir: Directory = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between updates.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print it once, as for a pipe.")] = False,
) -> None:
    """Show each device's and tier's memory by holder, live."""
    if not 0.05 <= interval <= 3600:
        raise InvalidArgumentError(f"an interval is 0.05 to 3600 seconds, not {interval}")
    daemon, console = Daemon(runtime_dir), Console()
    if once or not console.is_terminal:
        console.print(screen(daemon.call("GetStats", GetStatsRequest())))
        return
    with contextlib.suppress(KeyboardInterrupt), console.screen() as live:
        while True:
            try:
                live.update(screen(daemon.call("GetStats", GetStatsRequest())))
            except DaemonUnavailableError as error:
                live.update(Text(plain(str(error))))
            time.sleep(interval)


def screen(books: GetStatsResponse) -> RenderableType:
    leases = sorted(
        books.leases, key=lambda e: (-e.reserved_bytes - e.pinned_host_bytes - e.disk_bytes, e.id)
    )
    bars = Table.grid(padding=(0, 1), expand=True)
    bars.add_column(no_wrap=True)
    bars.add_column(ratio=1)
    bars.add_column(no_wrap=True, justify="right")
    pools: list[DeviceStats | TierStats] = [*books.devices, *books.tiers]
    for pool in pools:
        shares = [_share(lease, pool.name) for lease in leases]
        used, cached, capacity = pool.used_bytes, pool.cached_bytes, pool.capacity_bytes
        parts = [_Part(*look, size) for look, size in zip(_HOLDERS, shares, strict=False)]
        parts += [
            _Part(*_OTHERS, sum(shares[len(_HOLDERS) :])),
            _Part(*_BUFFERS, used - sum(shares)),
            _Part("-", "bright_black", cached),
        ]
        fullness = f"{format_size(used)} / {format_size(capacity)}"
        bars.add_row(Text(plain(pool.name), "bold"), _Bar(parts, capacity), fullness)
    legend = Text("letters: leases   +: other leases   #: tenants' buffers   -: cached", "dim")
    title = f"memlease, pid {books.daemon_pid}: {len(leases)} leases, {books.buffer_count} buffers"
    return Group(
        Text(title, "bold"), "", bars, legend, "", _leases(books, leases), *_troubles(books)
    )


class _Part(NamedTuple):
    letter: str
    colour: str
    size: int


class _Bar:
    def __init__(self, parts: Sequence[_Part], capacity: int) -> None:
        self._parts, self._capacity = parts, capacity

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[Text]:
        width, bar, total = options.max_width, Text(), 0
        for letter, colour, size in self._parts:
            if size > 0:
                total += size
                cells = max(round(width * total / max(self._capacity, total)) - len(bar), 1)
                bar.append(letter * cells, colour if letter == "-" else f"reverse {colour}")
        bar.append("." * (width - len(bar)), "bright_black")
        yield bar[:width]


def _share(lease: LeaseStats, pool: str) -> int:
    in_tiers = {"pinned_host": lease.pinned_host_bytes, "disk": lease.disk_bytes}
    return (in_tiers | {use.device: use.reserved_bytes for use in lease.uses}).get(pool, 0)


def _leases(books: GetStatsResponse, leases: Sequence[LeaseStats]) -> Table:
    looks = [*_HOLDERS, *[_OTHERS] * _MOST_LEASES]
    rows: list[list[Cell]] = [
        [
            Text(letter, f"reverse {colour}"),
            f"{lease.pid}{' (disconnected)' * lease.absent}",
            show_tenant(lease.tenant, lease.uid, shared=books.shared),
            " ".join(use.device for use in lease.uses),
            lease.reserved_bytes,
            lease.live_bytes,
            lease.pinned_host_bytes,
            lease.disk_bytes,
        ]
        for (letter, colour), lease in zip(looks, leases[:_MOST_LEASES], strict=False)
    ]
    return make_table("KEY PID TENANT DEVICES RESERVED LIVE PINNED_HOST DISK", rows)


def _troubles(books: GetStatsResponse) -> Iterable[Text]:
    stalled = [group for group in books.groups if group.waited_seconds >= _STALL_SECONDS]
    lines = [
        f"group {group.name} has waited {group.waited_seconds:.0f} s for rank {missing_text(group)}"
        for group in stalled[:_MOST_GROUPS]
        if not group.failure
    ]
    if books.lost_buffer_count:
        lines.append(f"{books.lost_buffer_count} buffers were lost: see `memlease ls --lost`")
    if books.catalogue_error:
        lines.append(f"the catalogue cannot be written: {books.catalogue_error}")
    return [Text(plain(line), "red") for line in [""] * bool(lines) + lines]
