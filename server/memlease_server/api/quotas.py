"""The handlers of MemoryService for quotas and priorities."""

import logging
from collections.abc import Sequence

from memlease_common.errors import InvalidArgumentError
from memlease_common.units import parse_size
from memlease_common.v1.memory_pb2 import SetQuotaRequest, SetQuotaResponse
from memlease_server.api.access import AccessRules, require_admin
from memlease_server.core import pressure, quotas
from memlease_server.core.model import Caller, Rules
from memlease_server.core.node import Node
from memlease_server.tenants import Rule, matches, parse_tenant

log = logging.getLogger("memlease")

_MAX_TENANTS = 65_536  # With a quota or a priority on one device.


class QuotaHandlers:
    def __init__(self, node: Node, access: AccessRules) -> None:
        self._node, self._access = node, access

    def configure(self, written: Sequence[Rule], *, reapply: bool) -> None:
        node, access = self._node, self._access
        rules: Rules = {}
        for rule in written:
            tenant = access.named(access.owner, parse_tenant(rule.tenant, shared=node.shared))
            pools = [p for p in node.devices.values() if matches(rule.device, p.name, p.uuid)]
            if not pools:
                log.warning("tenant %s: this daemon has no device %s", rule.tenant, rule.device)
            rules |= {(rule.key, pool.id, tenant): rule.value for pool in pools}
        quotas.configure(node, rules, reapply=reapply)

    async def SetQuota(self, caller: Caller, request: SetQuotaRequest) -> SetQuotaResponse:
        require_admin(caller.peer, "change a quota")
        pool = self._node.device(request.device)
        tenant = self._access.named(caller.peer, request.tenant)
        quota = parse_size(request.quota_bytes) if request.HasField("quota_bytes") else None
        for table, adds in (pool.quotas, quota is not None), (pool.priorities, request.priority):
            if adds and tenant not in table and len(table) >= _MAX_TENANTS:
                raise InvalidArgumentError(
                    f"{_MAX_TENANTS} tenants have this setting, which is the limit: remove one"
                )
        if request.priority:
            pool.priorities[tenant] = request.priority
        elif request.HasField("priority"):
            pool.priorities.pop(tenant, None)
        self._node.mark_changed(None)
        if quota is not None or request.unlimited:
            await pressure.set_quota(self._node, pool, tenant, quota)
        return SetQuotaResponse(used_bytes=pool.by_tenant[tenant])
