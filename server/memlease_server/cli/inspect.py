"""Looking at the daemon's books."""

import os
from pathlib import Path

from memlease_common.v1.stats_pb2 import GetStatsRequest
from memlease_server.cli.daemons import Daemon, Directory, Json
from memlease_server.cli.output import print_json, print_table
from memlease_server.tenants import show_tenant

_COMMAND_LENGTH = 60


def stats(runtime_dir: Directory = None, json: Json = False) -> None:
    """Show how full each device and tier is."""
    books = Daemon(runtime_dir).call("GetStats", GetStatsRequest())
    if json:
        print_json(books)
        return
    print(f"pid {books.daemon_pid}: {len(books.leases)} leases, {books.buffer_count} buffers\n")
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
            for d in books.devices
        ),
    )
    print()
    print_table(
        "TIER CAPACITY USED CACHED",
        ((t.name, t.capacity_bytes, t.used_bytes, t.cached_bytes) for t in books.tiers),
    )


def ps(runtime_dir: Directory = None) -> None:
    """Show the processes that have a lease, largest first."""
    daemon = Daemon(runtime_dir)
    books = daemon.call("GetStats", GetStatsRequest())
    same_pids = daemon.link.peer_pid() == books.daemon_pid  # Not so in another PID namespace.
    print_table(
        "LEASE PID TENANT RESERVED LIVE PINNED_HOST DISK DEVICES COMMAND",
        (
            (
                str(lease.id),
                str(lease.pid),
                show_tenant(lease.tenant, lease.uid, shared=books.shared),
                lease.reserved_bytes,
                lease.live_bytes,
                lease.pinned_host_bytes,
                lease.disk_bytes,
                ",".join(use.device for use in lease.uses) or "-",
                (same_pids and _command(lease.pid)) or "-",
            )
            for lease in sorted(books.leases, key=lambda lease: -lease.reserved_bytes)
        ),
    )


def _command(pid: int) -> str:
    try:
        program, *arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    except OSError:
        return ""
    line = " ".join([os.path.basename(program), *arguments]).strip()
    return line if len(line) <= _COMMAND_LENGTH else line[: _COMMAND_LENGTH - 3] + "..."
