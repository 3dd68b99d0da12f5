"""StatsService."""

import os
from collections.abc import Callable, Iterable

from memlease.v1 import stats_pb2
from memlease.v1.group_pb2 import GroupStats
from memlease_server.core.model import Caller, Node, Pool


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
        self._asked = 0
        self.unmanaged: dict[Pool, int] = {}  # The daemon samples its GPUs into this.

    async def GetStats(self, caller: Caller, _: object) -> stats_pb2.GetStatsResponse:
        node = self._node
        self._asked += 1
        response = stats_pb2.GetStatsResponse(
            daemon_pid=os.getpid(),
            shared=node.shared,
            buffer_count=len(node.buffers),
            request_count=self._requests() - self._asked,
            groups=self._groups(caller),
        )
        devices = node.devices.values()
        for lease in node.leases.values():
            if lease.open:
                in_heaps = sum(node.live_heap(lease, pool) for pool in devices)
                in_buffers = sum(b.size for b in lease.buffers if b.segment and b.resident)
                response.leases.add(
                    id=lease.id,
                    pid=lease.pid,
                    uid=lease.tenant.uid,
                    tenant=str(lease.tenant),
                    reserved_bytes=sum(lease.charged[pool] for pool in devices),
                    live_bytes=in_heaps + in_buffers,
                    priority=lease.priority,
                    quota_bytes=lease.quota,
                    **{f"{tier.name}_bytes": lease.charged[tier] for tier in node.tiers},
                )
        for pool in devices:
            strays = sum(lease.strays[pool] for lease in node.leases.values())
            response.devices.add(
                name=pool.name,
                uuid=pool.uuid,
                swapped_bytes=pool.swapped,
                unmanaged_bytes=self.unmanaged.get(pool, strays),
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


def _usage(pool: Pool) -> dict[str, int]:
    return {"capacity_bytes": pool.capacity, "used_bytes": pool.used, "cached_bytes": pool.cached}
