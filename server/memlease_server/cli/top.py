"""`memlease top`: a live view of who uses the memory of each device and tier."""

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
    GetStatsResponse,
    LeaseStats,
    TierStats,
)
from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption
from memlease_server.cli.groups import missing_text
from memlease_server.cli.inspect import commands, largest_first, regions_text
from memlease_server.cli.output import Cell, counts, make_table, print_json, printable
from memlease_server.tenants import show_tenant

# Each of the largest leases has a letter as well as a colour, so that the bars can be read without
# colours.
_LEASE_STYLES = list(
    zip("ABCDEF", ["cyan", "green", "magenta", "blue", "red", "white"], strict=True)
)
_OTHERS, _BUFFERS = ("+", "bright_black"), ("#", "yellow")
_MAX_LEASES, _MAX_TENANTS, _MAX_GROUPS = 20, 10, 5
_STALL_SECONDS = 1.0


def top(
    runtime_dir: RuntimeDirOption = None,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between updates.")
    ] = 1.0,
    once: Annotated[
        bool,
        typer.Option(
            "--once",
            help="Print one update and exit. This is the default when the output is not a "
            "terminal.",
        ),
    ] = False,
    json: JsonOption = False,
) -> None:
    """Show a live view of who uses the memory of each device and tier."""
    if not 0.05 <= interval <= 3600:
        raise InvalidArgumentError(f"--interval must be from 0.05 to 3600 seconds, not {interval}")
    daemon, console = Daemon(runtime_dir), Console()
    if json:
        print_json(daemon.stats())
        return

    def frame() -> RenderableType:
        stats = daemon.stats()
        return screen(stats, commands(daemon, stats))

    if once or not console.is_terminal:
        console.print(frame())
        return
    with contextlib.suppress(KeyboardInterrupt), console.screen() as live:
        while True:
            try:
                live.update(frame())
            except DaemonUnavailableError as error:
                live.update(Text(printable(str(error))))
            time.sleep(interval)


def screen(stats: GetStatsResponse, lines: dict[int, str]) -> RenderableType:
    """Build one frame: a bar for each device and tier, a table of leases, and any warnings."""
    leases = largest_first(stats)
    bars = Table.grid(padding=(0, 1), expand=True)
    bars.add_column(no_wrap=True)
    bars.add_column(ratio=1)
    bars.add_column(no_wrap=True, justify="right")
    pools: list[DeviceStats | TierStats] = [*stats.devices, *stats.tiers]
    for pool in pools:
        shares = [_bytes_in_pool(lease, pool.name) for lease in leases]
        used, cached, capacity = pool.used_bytes, pool.cached_bytes, pool.capacity_bytes
        parts = [_Part(*style, size) for style, size in zip(_LEASE_STYLES, shares, strict=False)]
        parts += [
            _Part(*_OTHERS, sum(shares[len(_LEASE_STYLES) :])),
            _Part(*_BUFFERS, used - sum(shares)),
            _Part("-", "bright_black", cached),
        ]
        fullness = f"{format_size(used)} / {format_size(capacity)}"
        bars.add_row(Text(printable(pool.name), "bold"), _Bar(parts, capacity), fullness)
    legend = Text("letters: leases   +: other leases   #: tenants' buffers   -: cached", "dim")
    title = f"memlease, pid {stats.daemon_pid}: {counts(stats)}"
    tables = _lease_table(stats, leases), *_processes(leases, lines), "", _tenant_table(stats)
    return Group(Text(title, "bold"), "", bars, legend, "", *tables, *_warnings(stats))


class _Part(NamedTuple):
    letter: str
    colour: str
    size: int


class _Bar:
    """A bar that fills the available width. Every part that is not empty gets at least one cell."""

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


def _bytes_in_pool(lease: LeaseStats, pool: str) -> int:
    in_tiers = {"pinned_host": lease.pinned_host_bytes, "disk": lease.disk_bytes}
    return (in_tiers | {use.device: use.reserved_bytes for use in lease.uses}).get(pool, 0)


def _lease_table(stats: GetStatsResponse, leases: Sequence[LeaseStats]) -> Table:
    styles = [*_LEASE_STYLES, *[_OTHERS] * _MAX_LEASES]
    rows: list[list[Cell]] = [
        [
            Text(letter, f"reverse {colour}"),
            f"{lease.pid}{' (disconnected)' * lease.absent}",
            show_tenant(lease.tenant, lease.uid, shared=stats.shared),
            " ".join(use.device for use in lease.uses),
            lease.reserved_bytes,
            lease.live_bytes,
            lease.mapped_bytes,
            lease.pinned_host_bytes,
            lease.disk_bytes,
        ]
        for (letter, colour), lease in zip(styles, leases[:_MAX_LEASES], strict=False)
    ]
    return make_table("KEY PID TENANT DEVICES RESERVED LIVE MAPPED PINNED_HOST DISK", rows)


def _processes(leases: Sequence[LeaseStats], lines: dict[int, str]) -> list[RenderableType]:
    rows = [(str(e.pid), regions_text(e), lines.get(e.pid) or "-") for e in leases[:_MAX_LEASES]]
    return ["", make_table("PID REGIONS COMMAND", rows)] if rows else []


def _tenant_table(stats: GetStatsResponse) -> Table:
    pools = [each.name for each in stats.devices] + [each.name for each in stats.tiers]
    used: dict[str, dict[str, int]] = {}
    entries = [*stats.tenants, *stats.tenants_in_tiers]
    with_labels = {str(each.uid) for each in entries if each.tenant != str(each.uid)}
    for each in entries:
        name = show_tenant(each.tenant, each.uid, shared=stats.shared)
        name += " and its labels" if each.tenant in with_labels else ""
        used.setdefault(name, {})[each.device] = each.used_bytes
    largest = sorted(used, key=lambda name: -sum(used[name].values()))[:_MAX_TENANTS]
    rows: list[list[Cell]] = [[name, *(used[name].get(p, 0) for p in pools)] for name in largest]
    return make_table(" ".join(["TENANT", *pools]).upper(), rows)


def _warnings(stats: GetStatsResponse) -> Iterable[Text]:
    stalled = [group for group in stats.groups if group.waited_seconds >= _STALL_SECONDS]
    lines = [
        f"group {group.name} has waited {group.waited_seconds:.0f} s for rank {missing_text(group)}"
        for group in stalled[:_MAX_GROUPS]
        if not group.failure
    ]
    if stats.lost_buffer_count:
        lines.append(f"lost buffers: {stats.lost_buffer_count}. See `memlease ls --lost`")
    if stats.catalogue_error:
        lines.append(f"the catalogue cannot be written: {stats.catalogue_error}")
    return [Text(printable(line), "red") for line in [""] * bool(lines) + lines]
