"""The handlers of StatsService."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from memlease_common.units import MAX_SIZE
from memlease_common.v1 import stats_pb2
from memlease_common.v1.group_pb2 import GroupStats
from memlease_server.core.model import Caller, Lease, Pool, ViewHold
from memlease_server.core.node import Node
from memlease_server.history import to_message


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
        for event in batch:
            may_know = caller.peer.admin or not event.tenant or caller.peer.uid == event.tenant.uid
            if not may_know:
                event = event._replace(name="", message="", command="", holders=(), pinning_pids=())
            response.events.append(to_message(event, self._node.shared))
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
                self._describe(caller, lease, response.leases.add())
        for pool in devices:
            orphaned_heap = sum(lease.orphaned_heap[pool] for lease in node.leases.values())
            response.devices.add(
                name=pool.name,
                uuid=pool.uuid,
                swapped_bytes=pool.swapped,
                unmanaged_bytes=self.unmanaged.get(pool, orphaned_heap),
                **_usage(pool),
            )
        for pool in node.pools:
            rows = response.tenants_in_tiers if pool in node.tiers else response.tenants
            for tenant in sorted({*pool.by_tenant, *pool.quotas, *pool.priorities}):
                rows.add(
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

    def _describe(self, caller: Caller, lease: Lease, into: stats_pb2.LeaseStats) -> None:
        node, devices = self._node, self._node.devices.values()
        into.id, into.pid, into.priority = lease.id, lease.pid, lease.priority
        into.uid, into.tenant, into.absent = lease.tenant.uid, str(lease.tenant), lease.disconnected
        viewed = {hold.buffer for hold in lease.holds_of(ViewHold)}
        for pool in devices:
            mapped = sum(buffer.size for buffer in viewed if buffer.device is pool)
            if mapped or lease.charged[pool]:
                into.uses.add(
                    device=pool.name, reserved_bytes=lease.charged[pool], mapped_bytes=mapped
                )
            into.reserved_bytes += lease.charged[pool]
            into.mapped_bytes += mapped
            into.live_bytes += node.live_heap(lease, pool)
            if (quota := lease.quota_on(pool)) is not None:
                into.quotas.add(device=pool.name, quota_bytes=quota)
                into.quota_bytes = min(each.quota_bytes for each in into.quotas)
        into.live_bytes += sum(
            b.size for b in lease.buffers if b.segment and b.resident and not b.slab
        )
        for tier in node.tiers:
            setattr(into, f"{tier.name}_bytes", lease.charged[tier])
        may_know = caller.peer.admin or caller.peer.uid == lease.tenant.uid
        into.command = lease.command if may_know else ""
        for name, pool, state in lease.regions:
            into.regions.add(name=name if may_know else "", device=pool.name, state=state)


@functools.cache
def _release() -> str:
    from importlib import metadata

    return metadata.version("memlease")


def _usage(pool: Pool) -> dict[str, int]:
    return {"capacity_bytes": pool.capacity, "used_bytes": pool.used, "cached_bytes": pool.cached}
