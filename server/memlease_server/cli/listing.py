"""The commands that show buffers: `ls` and `describe`."""

import functools
import json as json_module
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import typer

from memlease_common.errors import InvalidArgumentError, NotFoundError, quote
from memlease_common.layout import JSON, LAYOUT, PICKLE, size_of
from memlease_common.tasks import Task
from memlease_common.units import format_size
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1 import stats_pb2
from memlease_common.v1.buffer_pb2 import BUFFER_STATE_LOST, Array, Buffer, Layout
from memlease_common.wire import BUFFER_STATES, check_name, list_all, pages_of
from memlease_server.cli import events
from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption, TenantOption
from memlease_server.cli.durations import format_duration
from memlease_server.cli.inspect import commands
from memlease_server.cli.output import Cell, as_dict, print_json, print_table, printable
from memlease_server.tenants import show_tenant

_COLUMNS = "NAME SIZE DEVICE STATE LASTS CREATOR AGE USED VERSION READERS"
_MAX_READERS, _MAX_ARRAYS, _MAX_MOVES = 4, 40, 10
_MOVES = stats_pb2.EVENT_KIND_SWAPPED_OUT, stats_pb2.EVENT_KIND_SWAPPED_IN


def ls(
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
    json: JsonOption = False,
    lost: Annotated[
        bool,
        typer.Option(
            "--lost", help="List the buffers whose contents were lost in a restart of the daemon."
        ),
    ] = False,
    all_: Annotated[
        bool,
        typer.Option(
            "--all",
            "-a",
            help="List every tenant that you may see, with the buffers that are unpublished, or "
            "deleted but still held, and the memory that each is charged.",
        ),
    ] = False,
) -> None:
    """List the published buffers."""
    if all_ and tenant is not None:
        raise InvalidArgumentError("--all lists every tenant: leave out --tenant or --all")
    daemon = Daemon(runtime_dir, tenant)
    found = _reading_ahead(pages_of(daemon.call, lost=lost, all=all_, unnamed=all_))
    if json:
        print_json(pb.ListBuffersResponse(buffers=found))
        return
    stats = daemon.stats()
    rows = _Rows(stats)
    if all_:
        print_table(f"TENANT {_COLUMNS} CHARGED", map(rows.with_charges, found))
        return
    print_table(_COLUMNS, map(rows.row, found))
    tenants = *stats.tenants, *stats.tenants_in_tiers
    labels = {each.tenant for each in tenants if each.uid == os.geteuid() and each.used_bytes}
    if others := sorted(labels - {daemon.tenant, str(os.geteuid())}):
        hint = f"other tenants: {', '.join(others)}. Pass --tenant or --all to list their buffers"
        print(printable(hint), file=sys.stderr)


def _reading_ahead(pages: Iterator[pb.ListBuffersResponse]) -> Iterator[Buffer]:
    """Let the daemon prepare each page while the one before it is formatted."""
    page = next(pages, None)
    while page:
        if not (task := Task(lambda: next(pages, None))).start():
            task.run()
        yield from page.buffers
        page = task.result()


def describe(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the buffer.")],
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
    json: JsonOption = False,
) -> None:
    """Show a buffer's layout, its readers and its recent moves.

    Earlier buffers of the name are shown too, for as long as a process holds them.
    """
    daemon = Daemon(runtime_dir, tenant)
    stats, layout, missing = daemon.stats(), Layout(), None
    try:
        layout = daemon.call("GetBuffer", pb.GetBufferRequest(name=check_name(name))).layout
    except NotFoundError as error:
        missing = error
    found = list(list_all(daemon.call, name=name, unnamed=True))
    if not found:
        raise missing or NotFoundError(f"buffer {quote(name)} has just been deleted")
    request = stats_pb2.ListEventsRequest(name=name, tenant=f"{found[0].uid}/{_label(found[0])}")
    moves = [each for each in events.list_all(daemon, request) if each.kind in _MOVES][-_MAX_MOVES:]
    pids = {pid for each in found for pid in each.reader_pids}
    readers = [lease for lease in stats.leases if lease.pid in pids]
    if json:
        parts: dict[str, list[Any]] = {"buffers": found, "readers": readers, "moves": moves}
        whole = {key: list(map(as_dict, each)) for key, each in parts.items()}
        print(json_module.dumps(whole | {"layout": as_dict(layout)}, indent=2))
        return
    rows, lines = _Rows(stats), commands(daemon, stats)
    for buffer in found:
        row = [*rows.with_charges(buffer)[:-2], _charges(buffer), _sharing(buffer)]
        titles = "Tenant,Name,Size,Device,State,Lasts,Creator,Age,Last used,Version,Charged,Shared"
        for title, cell in zip(titles.split(","), row, strict=True):
            text = format_size(cell) if isinstance(cell, int) else printable(str(cell))
            print(f"{title + ':':11}{text}")
        print("Readers:" + ("" if buffer.reader_pids else "   none"))
        for pid in buffer.reader_pids:
            print(f"  pid {pid}  {printable(lines.get(pid, ''))}".rstrip())
        print()
        if buffer.published and not missing:
            _print_layout(layout)
    print("Recent moves:" + ("" if moves else " none"))
    for move in moves:
        print(f"  {events.when(move)}  {printable(events.explain(move))}")


def _label(buffer: Buffer) -> str:
    return "" if buffer.tenant == str(buffer.uid) else buffer.tenant


def _array_name(array: Array) -> str:
    """The arrays inside a pickle have only numbers."""
    if array.dtype in (JSON, PICKLE, LAYOUT):
        return "(structure)"
    return "-" if re.fullmatch(r"(#\d+)?", array.key) else array.key


def _print_layout(layout: Layout) -> None:
    if not layout.arrays:
        print("Layout: plain bytes\n")
        return
    shown = layout.arrays[:_MAX_ARRAYS]
    rows = [(_array_name(a), a.dtype, str(tuple(a.shape)), size_of(a)) for a in shown]
    print_table("ARRAY DTYPE SHAPE SIZE", rows)
    more = len(layout.arrays) - len(shown)
    print(f"and {more} more, which --json shows\n" if more else "")


class _Rows:
    def __init__(self, stats: stats_pb2.GetStatsResponse) -> None:
        self._devices = {each.uuid: each.name for each in stats.devices}
        self._shared, self._now = stats.shared, time.time()
        self._duration = functools.cache(format_duration)

    def row(self, buffer: Buffer) -> list[Cell]:
        size, pid, device = buffer.size_bytes, buffer.creator_pid, buffer.device
        state, born, used = BUFFER_STATES[buffer.state], buffer.published_seconds, "-"
        if buffer.parts:
            size += sum(part.size_bytes for part in buffer.parts.values())
        if buffer.used_seconds:
            used = self._duration(math.floor(self._now - buffer.used_seconds))
        return [
            buffer.name or "(lent blocks)",
            size,
            self._devices.get(device, device),
            state,
            _lifetime(buffer),
            f"{buffer.creator}:{pid}".lstrip(":") if pid else "-",
            self._duration(math.floor(self._now - born)) if born else "-",
            used,
            str(buffer.version or "-"),
            _pids(pids) if (pids := buffer.reader_pids) else "-",
        ]

    def with_charges(self, buffer: Buffer) -> list[Cell]:
        tenant = show_tenant(buffer.tenant, buffer.uid, shared=self._shared)
        return [tenant, *self.row(buffer), _charges(buffer)]


def _pids(pids: Iterable[int]) -> str:
    texts = list(map(str, pids))
    more = len(texts) - _MAX_READERS
    return ",".join(texts[:_MAX_READERS]) + f",+{more}" * (more > 0)


def _lifetime(buffer: Buffer) -> str:
    if buffer.HasField("ttl_seconds") and not buffer.deleted:
        return f"{format_duration(math.ceil(buffer.ttl_seconds))} more"
    if buffer.published:
        return "until deleted" if buffer.persistent else "with its creator"
    if buffer.deleted:
        return "deleted, held"
    if buffer.state == BUFFER_STATE_LOST:
        return "until deleted"
    return "with its values" if buffer.version else "unpublished"


def _charges(buffer: Buffer) -> str:
    texts = [
        f"{format_size(each.size_bytes)} {each.pool}"
        + f" (lease {each.lease_id})" * bool(each.lease_id)
        for each in buffer.charges
    ]
    return ", ".join(texts) or ("-" if buffer.state == BUFFER_STATE_LOST else "in (small values)")


def _sharing(buffer: Buffer) -> str:
    readers = buffer.readers
    with_group = f"with group {readers.gid}" if readers.HasField("gid") else "no"
    return "with everyone" if readers.everyone else with_group
