"""`memlease quota`."""

from typing import Annotated

import typer

from memlease_common.errors import InvalidArgumentError, NotFoundError, quote
from memlease_common.quota import parse_devices
from memlease_common.units import format_size, parse_limit
from memlease_common.v1.memory_pb2 import SetQuotaRequest
from memlease_common.v1.stats_pb2 import GetStatsRequest, TenantStats
from memlease_server import tenants
from memlease_server.cli.daemons import Daemon, Directory
from memlease_server.cli.output import plain, print_table


def quota(
    tenant: Annotated[
        str | None,
        typer.Argument(help="A label or the uid. On a shared daemon, USER or USER/LABEL."),
    ] = None,
    device: Annotated[str | None, typer.Argument(help="cpu, gpu0, a UUID, gpu or all.")] = None,
    size: Annotated[str | None, typer.Argument(help="A size, or none for no limit.")] = None,
    priority: Annotated[
        str | None, typer.Option(metavar="N", help="Higher moves out later.")
    ] = None,
    runtime_dir: Directory = None,
) -> None:
    """Show tenants' quotas and priorities, or change one's on a device."""
    daemon = Daemon(runtime_dir)
    shared = daemon.call("GetStats", GetStatsRequest()).shared
    if tenant is not None:
        tenant = tenants.parse_tenant(tenant, shared=shared)
    if tenant is not None and (device, priority) != (None, None):
        if device is None or (size is None and priority is None):
            raise InvalidArgumentError("give TENANT DEVICE and then SIZE, --priority N, or both")
        _change(daemon, tenant, parse_devices(device), size, priority)
    rows = [
        (name, row)
        for row in daemon.call("GetStats", GetStatsRequest()).tenants
        for name in [tenants.show_tenant(row.tenant, row.uid, shared=shared)]
        if tenant is None or tenant.removesuffix("/") in (name, f"{row.uid}/{row.tenant}")
    ]
    if tenant is not None and not rows and device is None:
        raise NotFoundError(f"tenant {quote(tenant)} has no memory or quota: see `memlease quota`")
    print_table(
        "TENANT DEVICE USED QUOTA PRIORITY",
        ((name, row.device, row.used_bytes, _limit(row), str(row.priority)) for name, row in rows),
    )
    for name, row in rows:
        if row.HasField("quota_bytes") and row.used_bytes > row.quota_bytes:
            print(
                f"\n{plain(name)} is {format_size(row.used_bytes - row.quota_bytes)} over on "
                f"{row.device}. It gives up what is idle, keeps what is in use, and cannot grow."
            )


def _change(
    daemon: Daemon, tenant: str, devices: str, size: str | None, priority: str | None
) -> None:
    served = daemon.call("GetStats", GetStatsRequest()).devices
    chosen = [each for each in served if tenants.matches(devices, each.name, each.uuid)]
    if not chosen:
        names = ", ".join(each.name for each in served)
        raise NotFoundError(f"the daemon has no device {devices}, only {names}")
    request = SetQuotaRequest(tenant=tenant)
    if priority is not None:
        request.priority = tenants.parse_priority(priority)
    if size is not None and size.strip().lower() == "none":
        request.unlimited = True
    elif size is not None:
        request.quota_bytes = parse_limit(size)
    for each in chosen:
        request.device = each.uuid or each.name
        daemon.call("SetQuota", request)


def _limit(row: TenantStats) -> str:
    return format_size(row.quota_bytes) if row.HasField("quota_bytes") else "none"
