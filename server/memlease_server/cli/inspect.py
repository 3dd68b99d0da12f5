"""The commands that print the daemon's statistics: `stats` and `ps`."""

import os
from pathlib import Path

from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption
from memlease_server.cli.output import counts, print_json, print_table
from memlease_server.tenants import show_tenant

_COMMAND_LENGTH = 60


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


def ps(runtime_dir: RuntimeDirOption = None) -> None:
    """List the processes that have a lease, with the largest memory use first."""
    daemon = Daemon(runtime_dir)
    response = daemon.stats()
    # The pids differ if the daemon is in another PID namespace, where this /proc does not apply.
    same_pids = daemon.transport.peer_pid() == response.daemon_pid
    print_table(
        "LEASE PID TENANT RESERVED LIVE PINNED_HOST DISK DEVICES COMMAND",
        (
            (
                str(lease.id),
                str(lease.pid),
                show_tenant(lease.tenant, lease.uid, shared=response.shared),
                lease.reserved_bytes,
                lease.live_bytes,
                lease.pinned_host_bytes,
                lease.disk_bytes,
                ",".join(use.device for use in lease.uses) or "-",
                (same_pids and _command(lease.pid)) or "-",
            )
            for lease in sorted(response.leases, key=lambda lease: -lease.reserved_bytes)
        ),
    )


def _command(pid: int) -> str:
    try:
        program, *arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    except OSError:
        return ""
    line = " ".join([os.path.basename(program), *arguments]).strip()
    return line if len(line) <= _COMMAND_LENGTH else line[: _COMMAND_LENGTH - 3] + "..."
