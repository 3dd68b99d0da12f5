"""Parsing and combining quotas. A quota is one size, or a size for each device."""

import re
from collections.abc import Mapping

from memlease_common.devices import HOST, Kind, parse_device, uuid_in
from memlease_common.errors import Error, InvalidArgumentError, quote
from memlease_common.units import MAX_SIZE, parse_limit

EVERY_DEVICE, EVERY_GPU = "all", "gpu"
MAX_DEVICES = 256

# The keys are as `parse_devices` returns them. If several apply to a device, the smallest wins.
Quota = dict[str, int]


def parse_devices(text: str) -> str:
    """Return "all", "gpu" for every GPU, or one device: "cpu0", "gpu" and a number, or a UUID."""
    if (word := text.strip().lower()) in (EVERY_DEVICE, EVERY_GPU):
        return word
    try:
        name = parse_device(text)
    except InvalidArgumentError:
        raise InvalidArgumentError(
            f"{quote(text)} is not a device name: use cpu, gpu0, GPU-<uuid>, gpu or all"
        ) from None
    if name.kind is Kind.ANY:
        raise InvalidArgumentError(f"{quote(text)} could be the host or a GPU: write cpu or gpu0")
    return name.uuid or (f"gpu{name.ordinal}" if name.kind is Kind.GPU else HOST)


def parse_quota(quota: int | str) -> Quota:
    """Read a size, which caps each device, or text such as "gpu=8GiB,cpu=32GiB"."""
    if not isinstance(quota, str) or "=" not in quota:
        return {EVERY_DEVICE: parse_limit(quota)}
    sizes: dict[str, str] = {}
    for part in filter(str.strip, re.split("[,;]", quota)):
        name, _, size = part.rpartition("=")
        try:
            # To a PyTorch user, "cuda" with no number is any GPU.
            device = parse_devices(EVERY_GPU if name.strip().lower() == "cuda" else name)
        except Error:
            raise InvalidArgumentError(
                f"{quote(part.strip())} does not start with gpu=, gpu0= or cpu=: "
                "write a quota as in 'gpu=8GiB,cpu=32GiB'"
            ) from None
        if device in sizes:
            raise InvalidArgumentError(f"{quote(quota)} has two sizes for {device}: keep one")
        sizes[device] = size
    return {device: parse_limit(size) for device, size in sizes.items()}


def tightest(*quotas: Quota) -> Quota:
    devices = dict.fromkeys(device for quota in quotas for device in quota)
    return {device: min(quota.get(device, MAX_SIZE) for quota in quotas) for device in devices}


def smallest_cap(overall: int | None, by_device: Mapping[str, int], device_id: str) -> int | None:
    """Return the smallest of a lease's quotas that applies to a device, or None if none does."""
    keys = [HOST] if device_id == HOST else [device_id, EVERY_GPU]
    caps = overall, *map(by_device.get, keys)
    return min((cap for cap in caps if cap is not None), default=None)


def format_quota(quota: Quota) -> str:
    return ",".join(f"{device}={size}B" for device, size in quota.items())


def is_wire_key(device: str) -> bool:
    """Return whether a quota's key may be sent. Ordinals may not, as they differ by process."""
    return device in (HOST, EVERY_GPU, uuid_in(device))
