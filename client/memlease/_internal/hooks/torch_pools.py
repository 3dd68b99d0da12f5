"""Placing PyTorch's CUDA tensors in regions.

A region's tensors must not share a segment with other tensors. Inside `with region:` a thread
therefore allocates from a private PyTorch pool, and its cudaMalloc calls go to the region's heap.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from memlease._internal import native, regions
from memlease._internal.heap.growth import Heap
from memlease._internal.hooks import torch_cache, torch_settings
from memlease._internal.lease.room import room
from memlease_common.errors import Error

_PoolId = tuple[int, int]
_MIN_BYTES_TO_EMPTY = 16 << 20

_BEGIN, _END = "_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool"

# The originals, before they are wrapped. A PyTorch that is built without CUDA lacks them.
_make_allocator: Any = getattr(torch._C, "_cuda_customAllocator", None)
_begin_pool: Any = getattr(torch._C, _BEGIN, None)
_end_pool: Any = getattr(torch._C, _END, None)
_allocators: dict[tuple[int, int], Any] = {}  # Kept alive, as a pool has only a raw pointer.


def mem_pool(heap: Heap, ordinal: int) -> Any:
    functions = native.pluggable_for(heap)
    allocator = _allocators.setdefault(functions, _make_allocator(*functions))
    with torch.cuda.device(ordinal):
        torch.cuda.init()
        return torch.cuda.MemPool(allocator)


class _Pools:
    """A region's private pools. PyTorch lets only one thread at a time allocate from a pool."""

    def __init__(self, heap: Heap, ordinal: int) -> None:
        self._ordinal, self._heap = ordinal, weakref.proxy(heap)
        self._unused: list[_PoolId] = []

    def enter(self) -> _PoolId:
        """Make this thread allocate from an unused pool, or from a new one, and return its id.

        PyTorch counts references to a pool. A new pool keeps its first reference until `close`.
        """
        self._make_room()
        try:
            pool, is_new = self._unused.pop(), False
        except IndexError:
            pool, is_new = torch.cuda.graph_pool_handle(), True
        _begin_pool(self._ordinal, pool)
        if not is_new:
            torch._C._cuda_releasePool(self._ordinal, pool)
        return pool

    def leave(self, pool: _PoolId) -> None:
        _end_pool(self._ordinal, pool)
        self._unused.append(pool)

    def empty(self) -> None:
        """Free the pools' idle segments. PyTorch does that only for a pool that is released."""
        if not torch_cache.is_allocator_free():
            return
        with torch_cache.yielding_gil():
            idle = [each for each in torch.cuda.memory_snapshot() if not each["allocated_size"]]
        if any(self._heap.segment_at(each["address"]) for each in idle):
            self.close()
            torch_cache.empty_gpu(self._ordinal)

    def close(self) -> None:
        with contextlib.suppress(IndexError), torch_cache.yielding_gil():
            while True:
                torch._C._cuda_releasePool(self._ordinal, self._unused.pop())

    def _make_room(self) -> None:
        """Empty PyTorch's cache if memory is short, since PyTorch will not while in a pool."""
        if (idle := torch_cache.idle_bytes(self._ordinal)) >= _MIN_BYTES_TO_EMPTY:
            with contextlib.suppress(Error):
                if idle * 8 > room(self._heap.session, self._heap.device_id).free:
                    torch_cache.empty_gpu(self._ordinal)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.capturing = False
        self.routes: dict[int, tuple[Heap, _PoolId | None]] = {}  # By ordinal.
        # The program's own pools that this thread is in. Each maps to the number of regions that
        # the thread was in when it entered the pool.
        self.user_pools: dict[tuple[int, _PoolId], int] = {}


_this_thread = _Thread()


def install() -> None:
    regions.listeners.append(_update_routes)
    for kind in torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None):
        for name in "capture_begin", "capture_end":
            if method := getattr(kind, name, None):
                setattr(kind, name, _track_capture(method, begins=name == "capture_begin"))
    for module in torch._C, torch.cuda.memory:
        setattr(module, _BEGIN, _begin_user_pool)
        setattr(module, _END, _end_user_pool)
    _update_routes()


def _begin_user_pool(ordinal: int, pool: _PoolId) -> None:
    """Enter one of the program's own pools. It may outlive a region, so it stays outside it."""
    _this_thread.user_pools[ordinal, pool] = len(regions.this_thread.entered)
    _update_routes()
    try:
        _begin_pool(ordinal, pool)
    except BaseException:
        del _this_thread.user_pools[ordinal, pool]
        _update_routes()
        raise


def _end_user_pool(ordinal: int, pool: _PoolId) -> None:
    _end_pool(ordinal, pool)
    _this_thread.user_pools.pop((ordinal, pool), None)
    _update_routes()


def _update_routes() -> None:
    """Route this thread to its innermost region on each GPU."""
    routes, capturing = _this_thread.routes, _this_thread.capturing
    heaps = (region._heap for region, _ in regions.this_thread.entered)
    for ordinal in {*routes, *(heap.gpu.ordinal for heap in heaps if heap.gpu)}:
        slot = native.FIRST_GPU + ordinal
        depths = [depth for (at, _), depth in _this_thread.user_pools.items() if at == ordinal]
        wanted = regions.innermost(slot, skip=max(depths, default=0))
        heap, pool = routes.get(ordinal, (None, None))
        if heap is wanted and (pool is None) == capturing:
            continue
        if heap:
            native.route_cuda_malloc(slot, None, False)
            del routes[ordinal]
            if pool and not heap.inherited:
                _pools_of(heap, ordinal).leave(pool)
            torch_settings.restore_expandable_segments()
        if wanted:
            _require_native_allocator()
            # A graph that is being captured allocates from its own private pool.
            routes[ordinal] = wanted, None if capturing else _pools_of(wanted, ordinal).enter()
            torch_settings.suspend_expandable_segments()
            native.route_cuda_malloc(slot, wanted, capturing)


def _pools_of(heap: Heap, ordinal: int) -> _Pools:
    if not isinstance(heap.pools, _Pools):
        heap.pools = _Pools(heap, ordinal)
    return heap.pools


def _require_native_allocator() -> None:
    torch.cuda.init()
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise Error(
            f"tensors cannot go into a GPU region with PyTorch's {backend} allocator: "
            "leave `backend` out of PYTORCH_ALLOC_CONF, and do not change the allocator"
        )


def _track_capture(method: Callable[..., Any], *, begins: bool) -> Callable[..., Any]:
    def set_capturing(capturing: bool) -> None:
        _this_thread.capturing = capturing
        _update_routes()

    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        began = False
        try:
            set_capturing(begins or _this_thread.capturing)
            result = method(*arguments, **keywords)
            began = begins
            return result
        finally:
            set_capturing(began)

    return wrapper
