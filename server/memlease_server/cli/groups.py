"""`memlease groups`: shows which ranks are waiting at each barrier, and which are missing."""

from collections.abc import Iterable
from typing import Annotated

import typer

from memlease_common import network, runtime
from memlease_common.errors import InvalidArgumentError
from memlease_common.groups import page_files
from memlease_common.groups.protocol import ranges_text
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.v1.stats_pb2 import GetStatsRequest
from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption
from memlease_server.cli.output import print_json_list, print_table, printable

_MAX_PIDS_SHOWN = 4

_CoordinatorOption = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Show the groups of the coordinator (mm_server) at this address, instead of the "
        "groups on this machine.",
    ),
]


def groups(
    runtime_dir: RuntimeDirOption = None,
    coordinator: _CoordinatorOption = None,
    json: JsonOption = False,
) -> None:
    """Show which ranks are waiting at each group's barrier, and which are missing.

    This command works without a daemon.
    """
    found = _at_coordinator(coordinator) if coordinator else _on_this_node(runtime_dir)
    listed = sorted(found, key=lambda group: (-group.waited_seconds, group.name))
    if json:
        print_json_list("groups", listed)
        return
    print_table("GROUP SIZE ROUND WAITING MISSING FOR COORDINATOR", map(_row, listed))
    for group in listed:
        if group.failure:
            print(f"\n{printable(group.failure)}")


def missing_text(group: GroupStats) -> str:
    """Format the group's missing ranks and their pids, such as "3 (pid 4242)"."""
    pids = list(map(str, group.missing_pids))
    shown = ", ".join(pids[:_MAX_PIDS_SHOWN] + ["..."] * (len(pids) > _MAX_PIDS_SHOWN))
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
    return list(Daemon(str(directory)).stats().groups)


def _at_coordinator(coordinator: str) -> Iterable[GroupStats]:
    from memlease_common.transport.grpc_channel import TcpChannel

    if network.is_etcd(coordinator):
        raise InvalidArgumentError(
            "etcd does not report which ranks are waiting: run `memlease groups` on a waiting node"
        )
    if network.is_indirect(coordinator):
        raise InvalidArgumentError(
            "only the job's own processes can find that coordinator: run `memlease groups` on a "
            "waiting node"
        )
    channel = TcpChannel(network.check_coordinator(coordinator))
    return list(channel.call("GetStats", GetStatsRequest(), timeout=10).groups)
