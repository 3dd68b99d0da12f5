"""Choosing a step's limit, which is a given size or most of the device's free memory."""

import contextlib
import sys

from memlease._internal import default
from memlease._internal.connector import Connector
from memlease._internal.heap.growth import Heap
from memlease._internal.lease.room import room
from memlease._internal.training.storage.backend import HOST
from memlease_common import runtime
from memlease_common.drivers.cuda import find_gpu
from memlease_common.drivers.ram import available_memory
from memlease_common.errors import Error
from memlease_common.units import MAX_SIZE, parse_size

_HEADROOM_DIVISOR = 8  # An automatic limit leaves an eighth of the free memory unused.


def parse_budget(size: int | str) -> int | None:
    """Return the size in bytes, or None for "auto"."""
    return None if isinstance(size, str) and size.strip().lower() == "auto" else parse_size(size)


def automatic_limit(device: int) -> int:
    free = free_memory(device)
    return free - free // _HEADROOM_DIVISOR


def heap_of(connector: Connector, device: int) -> Heap:
    return connector.heap("cpu" if device == HOST else f"gpu{device}")


def running_connector() -> Connector | None:
    """Return the default client, or None if that would mean starting or awaiting a daemon."""
    if connector := default.connected():
        return connector
    address = runtime.given_address(None) or runtime.find_daemon()
    return default.connector() if address and runtime.is_locked(address) else None


def free_memory(device: int) -> int:
    """Return the bytes that the device and the quota have free, plus this process's idle bytes."""
    free = available_memory() if device == HOST else find_gpu(device).memory()[0]
    with contextlib.suppress(Error):  # With no daemon there is no quota.
        if connector := running_connector():
            heap = heap_of(connector, device)
            if heap.session.usable:
                free = room(heap.session, heap.device_id, free).free
            free += heap.backed_bytes - heap.live_bytes
    return free if device == HOST else _with_framework_caches(free, device)


def _with_framework_caches(free: int, ordinal: int) -> int:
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
