"""The commands that print the daemon's statistics: `stats` and `ps`."""

import itertools
import os
from collections import defaultdict
from pathlib import Path

from memlease_common.v1.stats_pb2 import GetStatsResponse, LeaseStats
from memlease_common.wire import MAX_COMMAND
from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption
from memlease_server.cli.output import counts, print_json, print_json_list, print_table
from memlease_server.tenants import show_tenant

_COMMAND_LENGTH, _WORD_LENGTH = 60, 200
_MAX_REGIONS = 8


def stats(runtime_dir: RuntimeDirOption = None, json: JsonOption = False) -> None:
    """Show the capacity and memory use of each device and tier."""
    response = Daemon(runtime_dir).stats()
    if json:
        print_json(response)
        return
    print(f"pid {response.daemon_pid}: {counts(response)}\n")
    print_table(
        "DEVICE CAPACITY USED CACHED SWAPPED UNMANAGED",
        (
            (
                d.name,
                d.capacity_bytes,
                d.used_bytes,
                d.cached_bytes,
                d.swapped_bytes,
                d.unmanaged_bytes,
            )
            for d in response.devices
        ),
    )
    print()
    print_table(
        "TIER CAPACITY USED CACHED",
        ((t.name, t.capacity_bytes, t.used_bytes, t.cached_bytes) for t in response.tiers),
    )


def ps(runtime_dir: RuntimeDirOption = None, json: JsonOption = False) -> None:
    """List the processes that have a lease, with the largest memory use first."""
    daemon = Daemon(runtime_dir)
    response = daemon.stats()
    leases = largest_first(response)
    if json:
        print_json_list("leases", leases)
        return
    lines = commands(daemon, response)
    print_table(
        "LEASE PID TENANT RESERVED LIVE MAPPED PINNED_HOST DISK DEVICES REGIONS COMMAND",
        (
            (
                str(lease.id),
                str(lease.pid),
                show_tenant(lease.tenant, lease.uid, shared=response.shared),
                lease.reserved_bytes,
                lease.live_bytes,
                lease.mapped_bytes,
                lease.pinned_host_bytes,
                lease.disk_bytes,
                ",".join(use.device for use in lease.uses) or "-",
                regions_text(lease),
                lines[lease.pid] or "-",
            )
            for lease in leases
        ),
    )


def largest_first(stats: GetStatsResponse) -> list[LeaseStats]:
    def order(lease: LeaseStats) -> tuple[int, int, int]:
        charged = lease.reserved_bytes + lease.pinned_host_bytes + lease.disk_bytes
        return -charged, -lease.mapped_bytes, lease.id

    return sorted(stats.leases, key=order)


def regions_text(lease: LeaseStats) -> str:
    texts = [f"{each.name or '(hidden)'}:{each.state}" for each in lease.regions]
    more = len(texts) - _MAX_REGIONS
    return ",".join(texts[:_MAX_REGIONS]) + f",+{more}" * (more > 0) or "-"


def commands(daemon: Daemon, stats: GetStatsResponse) -> dict[int, str]:
    """Return each process's command line, without the words that do not tell it from the others."""
    # The pids differ if the daemon is in another PID namespace, where this /proc does not apply.
    same_pids = daemon.transport.peer_pid() == stats.daemon_pid
    lines = {
        lease.pid: (lease.command or (_read_command(lease.pid) if same_pids else "")).split()
        for lease in stats.leases
    }
    alike = defaultdict(list)
    for words in lines.values():
        alike[tuple(words[:2])].append(_with_context(words))
    common = {start: set.intersection(*map(set, each)) for start, each in alike.items()}
    return {pid: _shorten(words, common[tuple(words[:2])]) for pid, words in lines.items()}


def _with_context(words: list[str]) -> list[tuple[str, str]]:
    return list(itertools.pairwise(["", *words]))


def _shorten(words: list[str], common: set[tuple[str, str]]) -> str:
    """Keep the line's start, and each word that differs from the others with the word before it."""
    differs = [pair not in common for pair in _with_context(words)] + [False]
    label = next((at for at, word in enumerate(words) if word.startswith("[")), len(words))
    kept: list[str] = []
    for at, length in enumerate(itertools.accumulate(len(word) + 1 for word in words)):
        if length <= _COMMAND_LENGTH or at < 2 or at >= label or any(differs[at : at + 2]):
            kept.append(words[at][:_WORD_LENGTH])
        elif kept[-1] != "...":
            kept.append("...")
    return " ".join(kept)


def _read_command(pid: int) -> str:
    """For a client that has not said, and for another user's process."""
    try:
        program, *arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    except OSError:
        return ""
    return " ".join([os.path.basename(program), *arguments])[:MAX_COMMAND]
