"""Computing how much of a device a lease may use, under its quotas and the device's capacity."""

from typing import NamedTuple

from memlease._internal.lease.session import Session
from memlease_common.v1.stats_pb2 import GetStatsRequest


class Room(NamedTuple):
    free: int
    total: int
    has_quota: bool  # Whether the lease or its tenant has a quota.


def room(session: Session, device_id: str, driver_free: int | None = None) -> Room:
    """Ask the daemon for the lease's limits. Other leases' idle memory is not counted as free."""
    stats = session.call("GetStats", GetStatsRequest())
    (device,) = (each for each in stats.devices if device_id in (each.uuid, each.name))
    limits = [(device.capacity_bytes, device.used_bytes)]
    for lease in (each for each in stats.leases if each.id == session.channel.welcome.lease_id):
        used = sum(use.reserved_bytes for use in lease.uses if use.device == device.name)
        limits += [(each.quota_bytes, used) for each in lease.quotas if each.device == device.name]
        limits += [
            (row.quota_bytes, row.used_bytes)
            for row in stats.tenants
            if row.HasField("quota_bytes") and (row.device, row.uid) == (device.name, lease.uid)
            if row.tenant in (lease.tenant, str(lease.uid))
        ]
    free = min(total - used for total, used in limits)
    if driver_free is not None:
        free = min(free, driver_free + device.cached_bytes)
    granule = session.devices[device_id].granule_bytes
    return Room(max(free, 0) // granule * granule, min(limits)[0], len(limits) > 1)
