"""A step's limit: a size, or "auto" for what its device has free."""

import contextlib
import sys

from memlease._internal import default
from memlease._internal.connector import Connector
from memlease._internal.lease.room import room
from memlease._internal.training.scope import HOST, heap_of
from memlease_common import runtime
from memlease_common.drivers.cuda import find_gpu
from memlease_common.drivers.ram import available_memory
from memlease_common.errors import Error
from memlease_common.units import MAX_SIZE, parse_size


def parse_budget(size: int | str) -> int | None:
    """None stands for "auto"."""
    return None if isinstance(size, str) and size.strip().lower() == "auto" else parse_size(size)


def running_connector() -> Connector | None:
    """The default client, if it can be had without starting a daemon or waiting for one."""
    if connector := default.connected():
        return connector
    address = runtime.given_address(None) or runtime.find_daemon()
    return default.connector() if address and runtime.is_locked(address) else None


def free_memory(device: int) -> int:
    """What the device and the quota have free, with what this process holds idle there."""
    free = available_memory() if device == HOST else find_gpu(device).memory()[0]
    with contextlib.suppress(Error):  # With no daemon there is no quota.
        if connector := running_connector():
            heap = heap_of(connector, device)
            if heap.session.usable:
                free = room(heap.session, heap.device_id, free).free
            free += heap.backed_bytes - heap.live_bytes
    return free if device == HOST else _with_caches(free, device)


def _with_caches(free: int, ordinal: int) -> int:
    most = MAX_SIZE
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        allocated = torch.cuda.memory_allocated(ordinal)
        free += torch.cuda.memory_reserved(ordinal) - allocated
        share = torch.cuda.get_per_process_memory_fraction(ordinal)
        most = int(share * torch.cuda.get_device_properties(ordinal).total_memory) - allocated
    if cupy := sys.modules.get("cupy"):
        with cupy.cuda.Device(ordinal):
            free += cupy.get_default_memory_pool().free_bytes()
    return max(min(free, most), 0)
