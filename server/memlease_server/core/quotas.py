"""Tenants' quotas and priorities, which come from the config file and from administrators."""

from typing import Any

from memlease_server.core import pressure
from memlease_server.core.model import Rules, Tenant
from memlease_server.core.node import Node


def configure(node: Node, wanted: Rules, *, reapply: bool) -> None:
    """Apply the config file's rules. Unless `reapply`, skip the rules that have not changed."""
    before, node.configured = node.configured, wanted
    node.mark_changed(None)
    for rule in before | wanted:
        kind, device, tenant = rule
        value, pool = wanted.get(rule), node.devices.get(device)
        if pool is None or (value == before.get(rule) and not reapply):
            continue
        if kind == "quota":
            node.scheduler.spawn(pressure.set_quota(node, pool, tenant, value))
        elif value:
            pool.priorities[tenant] = value
        else:
            pool.priorities.pop(tenant, None)


def are_changed(node: Node) -> bool:
    """Return whether the rules in force differ from the config file."""
    return _in_force(node) != node.configured


def record(node: Node) -> dict[str, Any]:
    tables = {"in_force": _in_force(node), "configured": node.configured}
    return {name: [[*rule, v] for rule, v in table.items()] for name, table in tables.items()}


def restore(node: Node, recorded: dict[str, Any]) -> None:
    for kind, device, tenant, value in recorded["configured"]:
        node.configured[kind, device, Tenant(*tenant)] = value
    for kind, device, tenant, value in recorded["in_force"]:
        if pool := node.devices.get(device):
            (pool.quotas if kind == "quota" else pool.priorities)[Tenant(*tenant)] = value


def _in_force(node: Node) -> Rules:
    return {
        (kind, pool.id, tenant): value
        for pool in node.devices.values()
        for kind, table in (("quota", pool.quotas), ("priority", pool.priorities))
        for tenant, value in table.items()
    }
