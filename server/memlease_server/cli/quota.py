"""`memlease quota`: shows and changes tenants' quotas and priorities."""

from typing import Annotated

import typer

from memlease_common.errors import InvalidArgumentError, NotFoundError, quote
from memlease_common.quota import parse_devices
from memlease_common.units import format_size, parse_limit
from memlease_common.v1.memory_pb2 import SetQuotaRequest
from memlease_common.v1.stats_pb2 import TenantStats
from memlease_server import tenants
from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption
from memlease_server.cli.output import print_json_list, print_table, printable


def quota(
    tenant: Annotated[
        str | None,
        typer.Argument(
            metavar="TENANT",
            help="A tenant's label, or your uid for the tenant with no label. On a shared "
            "daemon, USER or USER/LABEL. Default: show every tenant.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Argument(
            metavar="DEVICE",
            help="The device to change: cpu, a GPU such as gpu0, a GPU's UUID, gpu for every "
            "GPU, or all.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Argument(
            metavar="SIZE", help="The new quota, such as 8GiB, or none to remove the quota."
        ),
    ] = None,
    priority: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="Set the tenant's priority on DEVICE. Memory with a higher priority is swapped "
            "out later.",
        ),
    ] = None,
    runtime_dir: RuntimeDirOption = None,
    json: JsonOption = False,
) -> None:
    """Show or change tenants' quotas and priorities.

    To make a change, give TENANT and DEVICE, followed by SIZE, --priority or both.
    """
    daemon = Daemon(runtime_dir)
    shared = daemon.stats().shared
    if tenant is not None:
        tenant = tenants.parse_tenant(tenant, shared=shared)
    if tenant is not None and (device, priority) != (None, None):
        if device is None or (size is None and priority is None):
            raise InvalidArgumentError("give TENANT DEVICE and then SIZE, --priority N, or both")
        _change(daemon, tenant, parse_devices(device), size, priority)
    stats = daemon.stats()
    rows = [
        (name, row)
        for row in (*stats.tenants, *stats.tenants_in_tiers)
        for name in [tenants.show_tenant(row.tenant, row.uid, shared=shared)]
        if tenant is None or tenant.removesuffix("/") in (name, f"{row.uid}/{row.tenant}")
    ]
    if tenant is not None and not rows and device is None:
        raise NotFoundError(f"tenant {quote(tenant)} has no memory or quota: see `memlease quota`")
    if json:
        print_json_list("tenants", [row for _, row in rows])
        return
    print_table(
        "TENANT DEVICE USED QUOTA PRIORITY",
        (
            (name, row.device, row.used_bytes, _quota_text(row), str(row.priority))
            for name, row in rows
        ),
    )
    for name, row in rows:
        if row.HasField("quota_bytes") and row.used_bytes > row.quota_bytes:
            print(
                f"\n{printable(name)} is {format_size(row.used_bytes - row.quota_bytes)} over on "
                f"{row.device}. Its idle memory is reclaimed. It keeps the memory in use, and "
                "cannot allocate more."
            )


def _change(
    daemon: Daemon, tenant: str, devices: str, size: str | None, priority: str | None
) -> None:
    served = daemon.stats().devices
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


def _quota_text(row: TenantStats) -> str:
    return format_size(row.quota_bytes) if row.HasField("quota_bytes") else "none"
