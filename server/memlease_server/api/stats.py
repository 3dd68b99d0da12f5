"""The handlers of StatsService."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from memlease_common.units import MAX_SIZE
from memlease_common.v1 import stats_pb2
from memlease_common.v1.group_pb2 import GroupStats
from memlease_server.core.model import Caller, Pool
from memlease_server.core.node import Node
from memlease_server.engine import epoch
from memlease_server.tenants import show_tenant


class StatsHandlers:
    def __init__(
        self,
        node: Node,
        requests: Callable[[], int],
        groups: Callable[[Caller], Iterable[GroupStats]],
    ) -> None:
        self._node = node
        self._requests = requests
        self._groups = groups
        self._stats_requests = 0
        self._started = node.scheduler.now
        self.extra_fields: Callable[[], dict[str, Any]] = dict  # Fields from outside the core.
        self.unmanaged: dict[Pool, int] = {}  # The daemon samples its GPUs into this.

    async def Watch(
        self, caller: Caller, request: stats_pb2.WatchRequest
    ) -> stats_pb2.WatchResponse:
        events, after = self._node.events, request.after_sequence
        self._stats_requests += 1
        if not request.HasField("after_sequence"):
            return stats_pb2.WatchResponse(last_sequence=events.last)
        if not 0 <= after <= events.last:  # The sequence is from an earlier daemon.
            after = 0
        batch = await events.after(after)
        response = stats_pb2.WatchResponse(
            last_sequence=batch[-1].sequence, missed_count=batch[0].sequence - after - 1
        )
        offset = epoch()
        for event in batch:
            may_know = caller.peer.admin or caller.peer.uid == event.tenant.uid
            response.events.add(
                sequence=event.sequence,
                time_seconds=event.at + offset,
                kind=f"EVENT_KIND_{event.kind.name}",
                tenant=show_tenant(str(event.tenant), event.tenant.uid, shared=self._node.shared),
                pid=event.pid,
                name=event.name if may_know else "",
                device=event.device,
                size_bytes=min(event.size, MAX_SIZE),
                duration_seconds=event.seconds,
                detail=event.detail,
            )
        return response

    async def GetStats(self, caller: Caller, _: object) -> stats_pb2.GetStatsResponse:
        self._stats_requests += 1
        return await self.collect(caller)

    async def collect(self, caller: Caller) -> stats_pb2.GetStatsResponse:
        node = self._node
        response = stats_pb2.GetStatsResponse(
            daemon_pid=os.getpid(),
            shared=node.shared,
            request_count=self._requests() - self._stats_requests,
            groups=self._groups(caller),
            version=_release(),
            lost_buffer_count=len(node.lost),
            descriptors_left=node.descriptor_limit - node.descriptors.total(),
            uptime_seconds=node.scheduler.now - self._started,
            **self.extra_fields(),
        )
        for (kind, device, detail), total in node.events.totals.items():
            response.event_totals.add(
                kind=f"EVENT_KIND_{kind.name}",
                device=device,
                detail=detail,
                count=total.count,
                size_bytes=min(total.size, MAX_SIZE),
                duration_seconds=total.seconds,
            )
        devices = node.devices.values()
        for lease in node.leases.values():
            if lease.open:
                in_heaps = sum(node.live_heap(lease, pool) for pool in devices)
                # A value in a slot is counted with its slab, which may be the tenant's.
                own = [each for each in lease.buffers if each.segment and not each.slab]
                in_buffers = sum(each.size for each in own if each.resident)
                quotas = [
                    stats_pb2.LeaseQuota(device=pool.name, quota_bytes=quota)
                    for pool in devices
                    if (quota := lease.quota_on(pool)) is not None
                ]
                response.leases.add(
                    id=lease.id,
                    pid=lease.pid,
                    uid=lease.tenant.uid,
                    tenant=str(lease.tenant),
                    reserved_bytes=sum(lease.charged[pool] for pool in devices),
                    live_bytes=in_heaps + in_buffers,
                    priority=lease.priority,
                    quota_bytes=min((each.quota_bytes for each in quotas), default=None),
                    quotas=quotas,
                    absent=lease.disconnected,
                    uses=[
                        stats_pb2.LeaseUse(device=pool.name, reserved_bytes=lease.charged[pool])
                        for pool in devices
                        if lease.charged[pool]
                    ],
                    **{f"{tier.name}_bytes": lease.charged[tier] for tier in node.tiers},
                )
        for pool in devices:
            orphaned_heap = sum(lease.orphaned_heap[pool] for lease in node.leases.values())
            response.devices.add(
                name=pool.name,
                uuid=pool.uuid,
                swapped_bytes=pool.swapped,
                unmanaged_bytes=self.unmanaged.get(pool, orphaned_heap),
                **_usage(pool),
            )
            for tenant in sorted({*pool.by_tenant, *pool.quotas, *pool.priorities}):
                response.tenants.add(
                    tenant=str(tenant),
                    uid=tenant.uid,
                    device=pool.name,
                    used_bytes=pool.by_tenant[tenant],
                    quota_bytes=pool.quotas.get(tenant),
                    priority=pool.priorities.get(tenant, 0),
                )
        for pool in node.tiers:
            response.tiers.add(name=pool.name, **_usage(pool))
        return response


@functools.cache
def _release() -> str:
    from importlib import metadata

    return metadata.version("memlease")


def _usage(pool: Pool) -> dict[str, int]:
    return {"capacity_bytes": pool.capacity, "used_bytes": pool.used, "cached_bytes": pool.cached}
