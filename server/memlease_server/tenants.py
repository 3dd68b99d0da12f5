"""Parses and formats tenants, quotas and priorities for the settings and the command line."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from memlease_common.errors import InvalidArgumentError, nearest, quote
from memlease_common.quota import EVERY_DEVICE, EVERY_GPU, parse_devices
from memlease_common.units import parse_limit
from memlease_common.users import own_label_or_tenant, tenant_of
from memlease_common.wire import check_tenant


class Rule(NamedTuple):
    """One configured quota or priority, for a tenant on one or more devices."""

    tenant: str
    key: str  # "quota" or "priority".
    device: str
    value: int


def matches(devices: str, name: str, uuid: str) -> bool:
    """Return whether `devices`, such as "gpu" or "all", includes the given device."""
    return devices in (EVERY_DEVICE, name, uuid) or (devices == EVERY_GPU and bool(uuid))


def parse_tenant(text: str, *, shared: bool) -> str:
    """Convert a tenant, as an operator writes it, to the form that requests use.

    A bare word names a user on a shared daemon, and a label on a single-user daemon.
    """
    return check_tenant(tenant_of(text) if shared else own_label_or_tenant(text))


def show_tenant(tenant: str, uid: int, *, shared: bool) -> str:
    """Format a tenant for display. On a shared daemon, a label is shown as UID/LABEL."""
    return f"{uid}/{tenant}" if shared and tenant != str(uid) else tenant


def parse_priority(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d{1,9}", text.strip(), re.ASCII):
        raise InvalidArgumentError(f"{quote(text)} is not a priority: give a whole number")
    return int(text)


def read_rules(label: str, table: Any) -> Iterator[Rule]:
    """Yield the rules in a tenant's table. Rules for single devices come last, so they win."""
    parsers = {"quota": parse_limit, "priority": parse_priority}
    if not isinstance(table, dict):
        raise InvalidArgumentError('a tenant is a table, such as { quota = { gpu0 = "8GiB" } }')
    for written, value in table.items():
        if (key := written.strip().lower()) not in parsers:
            raise InvalidArgumentError(
                f"a tenant has a quota and a priority: did you mean {nearest(key, parsers)}?"
            )
        given = value.items() if isinstance(value, dict) else [(EVERY_DEVICE, value)]
        rules = [
            Rule(label, key, parse_devices(device), parsers[key](str(each)))
            for device, each in given
        ]
        yield from sorted(rules, key=lambda r: (r.device != EVERY_DEVICE, r.device != EVERY_GPU))
