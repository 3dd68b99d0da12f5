"""The slow path that the native hooks share: choosing a heap, and growing it."""

import contextlib
from collections.abc import Callable

from memlease._internal import default, native
from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.lease.room import room
from memlease._internal.regions import innermost
from memlease_common.drivers import probe
from memlease_common.errors import DaemonUnavailableError, Error, OutOfMemoryError
from memlease_common.quota import EVERY_DEVICE, EVERY_GPU
from memlease_common.runtime import given_quota
from memlease_common.units import MAX_SIZE

_HOST_DEVICES = {native.CPU: "cpu", native.PINNED: "cpu_pinned", native.SHARED: "cpu_shared"}

hooked_on_host: set[str] = set()  # The frameworks whose arrays come from the `cpu` heap.


def name_of(slot: int) -> str:
    """Return the name of a slot's device, in the form that `Block.device` uses."""
    return _HOST_DEVICES.get(slot) or f"gpu{slot - native.FIRST_GPU}"


def heap_for(slot: int, *, to_grow: bool = True) -> Heap:
    """Return the heap of this thread's innermost region on a device, or the default client's.

    Without `to_grow`, it prefers an existing heap, which works even while there is no daemon.
    """
    if heap := innermost(slot):
        return heap
    device = _HOST_DEVICES.get(slot) or f"cuda:{slot - native.FIRST_GPU}"
    connector = default.connector()
    heap = None if to_grow else connector.heaps.get(device)
    if heap is None or heap.inherited:
        heap = connector.heap(device)
    if heap.inherited:
        raise Error("this runs in a fork handler before memlease's: import memlease earlier")
    return heap


def serve(slot: int, size: int, handle: int, *, collect: bool = False) -> Block:
    """Allocate a block for a hook. On a GPU, `handle` is the CUDA stream that will use it."""
    stream = native.tag_of(handle) if slot >= native.FIRST_GPU else native.IDLE
    if (block := heap_for(slot, to_grow=False).take(size, stream)) is not None:
        return block
    return heap_for(slot).allocate_on_stream(stream, size, 0, collect=collect)


def failure(error: Error) -> tuple[bool, bytes]:
    """Encode an error for a hook that cannot raise. See `serve_quietly` in routes.hpp."""
    return isinstance(error, OutOfMemoryError), str(error).encode(errors="replace")


def quota_on_gpus() -> int:
    """Return the GPU quota from the environment, which applies while there is no client."""
    quota = given_quota(None)
    return min(quota.get(key, MAX_SIZE) for key in (EVERY_DEVICE, EVERY_GPU))


def memory_info(query_driver: Callable[[int], tuple[int, int]], ordinal: int) -> tuple[int, int]:
    """Return a GPU's free and total bytes, reduced to what the default client may use."""
    free, total = query_driver(ordinal)
    uuid, _ = probe.cards()[ordinal]
    with contextlib.suppress(DaemonUnavailableError):
        if uuid in (session := default.connector().session()).devices:
            return room(session, uuid, free)[:2]
    connector, slot = default.connected(), native.FIRST_GPU + ordinal
    quota = connector.current_session().quota_on(uuid) if connector else quota_on_gpus()
    used = max(native.budget_size(slot), native.read_usage(slot, False)[1][0])
    return max(min(free, quota - used), 0), min(total, quota)


class Installation(contextlib.AbstractContextManager[None]):
    """The result of `install`. Used in a `with` statement, it uninstalls the hook at the end."""

    def __init__(self, undo: Callable[[], None] | None) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        if self._undo:
            self._undo()
