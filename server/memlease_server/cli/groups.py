"""Seeing who waits for whom."""

from collections.abc import Iterable
from typing import Annotated

import typer

from memlease_common import network, runtime
from memlease_common.errors import InvalidArgumentError
from memlease_common.groups import page_files
from memlease_common.groups.protocol import ranges_text
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.v1.stats_pb2 import GetStatsRequest, GetStatsResponse
from memlease_server.cli.daemons import Daemon, Directory, Json
from memlease_server.cli.output import plain, print_json, print_table

_MOST_PIDS = 4

Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Ask this mm_server instead.")
]


def groups(
    runtime_dir: Directory = None, coordinator: Coordinator = None, json: Json = False
) -> None:
    """Show each group's round, who waits, who is missing, and for how long. It needs no daemon."""
    found = _at_coordinator(coordinator) if coordinator else _on_this_node(runtime_dir)
    listed = sorted(found, key=lambda group: (-group.waited_seconds, group.name))
    if json:
        print_json(GetStatsResponse(groups=listed))
        return
    print_table("GROUP SIZE ROUND WAITING MISSING FOR COORDINATOR", map(_row, listed))
    for group in listed:
        if group.failure:
            print(f"\n{plain(group.failure)}")


def missing_text(group: GroupStats) -> str:
    """Such as "3 (pid 4242)"."""
    pids = list(map(str, group.missing_pids))
    shown = ", ".join(pids[:_MOST_PIDS] + ["..."] * (len(pids) > _MOST_PIDS))
    return ranges_text(group.missing_ranks) + f" (pid {shown})" * bool(pids)


def _row(group: GroupStats) -> list[str]:
    cells = (
        group.name,
        str(group.size),
        str(group.generation),
        ranges_text(group.waiting_ranks),
        missing_text(group),
        "broken" if group.failure else f"{group.waited_seconds:.1f}s" * bool(group.waiting_ranks),
        "here" if group.coordinated_here else group.coordinator,
    )
    return [cell or "-" for cell in cells]


def _on_this_node(given: str | None) -> Iterable[GroupStats]:
    directory = runtime.given_address(given) or page_files.runtime_dir()
    if not runtime.is_locked(directory):
        return page_files.show(directory)
    return list(Daemon(str(directory)).call("GetStats", GetStatsRequest()).groups)


def _at_coordinator(coordinator: str) -> Iterable[GroupStats]:
    from memlease_common.transport.grpc_channel import TcpChannel

    if network.is_etcd(coordinator):
        raise InvalidArgumentError("etcd keeps no books: run `memlease groups` on a waiting node")
    if network.is_indirect(coordinator):
        raise InvalidArgumentError("that is a job's own: run `memlease groups` on a waiting node")
    channel = TcpChannel(network.check_coordinator(coordinator))
    return list(channel.call("GetStats", GetStatsRequest(), timeout=10).groups)
