"""The slow path of every hook: choosing the heap, and growing it."""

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

_ON_HOST = {native.CPU: "cpu", native.PINNED: "cpu_pinned", native.SHARED: "cpu_shared"}

hooked_on_host: set[str] = set()  # The frameworks whose arrays come from the `cpu` heap.


def name_of(slot: int) -> str:
    """As `Block.device` has it."""
    return _ON_HOST.get(slot) or f"gpu{slot - native.FIRST_GPU}"


def heap_for(slot: int, *, to_grow: bool = True) -> Heap:
    """That of this thread's innermost region on the device, or else the default client's."""
    if heap := innermost(slot):
        return heap
    device = _ON_HOST.get(slot) or f"cuda:{slot - native.FIRST_GPU}"
    connector = default.connector()
    heap = None if to_grow else connector.heaps.get(device)  # It serves with no daemon too.
    if heap is None or heap.inherited:
        heap = connector.heap(device)
    if heap.inherited:
        raise Error("this runs in a fork handler before memlease's: import memlease earlier")
    return heap


def serve(slot: int, size: int, handle: int, *, collect: bool = False) -> Block:
    stream = native.tag_of(handle) if slot >= native.FIRST_GPU else native.IDLE
    if (block := heap_for(slot, to_grow=False).take(size, stream)) is not None:
        return block
    return heap_for(slot).allocate_on_stream(stream, size, 0, collect=collect)


def failure(error: Error) -> tuple[bool, bytes]:
    """How a hook that cannot raise is told of one. See `serve_quietly` in routes.hpp."""
    return isinstance(error, OutOfMemoryError), str(error).encode(errors="replace")


def quota_on_gpus() -> int:
    """The one that `memlease run` has passed down, for when there is no client."""
    quota = given_quota(None)
    return min(quota.get(key, MAX_SIZE) for key in (EVERY_DEVICE, EVERY_GPU))


def memory_info(ask_driver: Callable[[int], tuple[int, int]], ordinal: int) -> tuple[int, int]:
    """A GPU's free and total bytes, as far as the default client may have them."""
    free, total = ask_driver(ordinal)
    uuid, _ = probe.cards()[ordinal]
    with contextlib.suppress(DaemonUnavailableError):
        if uuid in (session := default.connector().session()).devices:
            return room(session, uuid, free)[:2]
    connector, slot = default.connected(), native.FIRST_GPU + ordinal
    quota = connector.current_session().quota_on(uuid) if connector else quota_on_gpus()
    used = max(native.budget_size(slot), native.read_usage(slot, False)[1][0])
    return max(min(free, quota - used), 0), min(total, quota)


class Installation(contextlib.AbstractContextManager[None]):
    """What `install` gives. As a context manager, it undoes that call at the end of the block."""

    def __init__(self, undo: Callable[[], None] | None) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        if self._undo:
            self._undo()
