"""Allocating CuPy's GPU and pinned memory from memlease's heaps."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from memlease._internal import native, streams
from memlease._internal.buffers.arrays import import_cupy
from memlease._internal.heap.block import Block
from memlease._internal.hooks import serving
from memlease_common.drivers import probe
from memlease_common.errors import OutOfMemoryError

__all__ = ["install", "uninstall"]
__dir__ = __all__.copy

_MemoryInfo = Callable[[], tuple[int, int]]

_previous: list[object] = []  # CuPy's previous allocator, while the hook is installed.


def install() -> AbstractContextManager[None]:
    """Allocate new CuPy arrays from memlease's heaps, in every thread.

    This lasts until `uninstall` or, if it is used in a `with` statement, until the block ends.
    """
    cupy = import_cupy()
    if _previous:
        return serving.Installation(None)
    native.prepare_cupy(_serve, _serve_graph, cupy.cuda)
    allocator = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(native.cupy_allocate)  # CuPy refuses this inside `using_allocator`.
    _previous.append(allocator)
    cupy.cuda.set_pinned_memory_allocator(native.cupy_allocate_pinned)
    _report_memory_with(functools.partial(_memory_info, _driver_memory_info()))
    streams.watch_captures()
    if probe.has_context():  # CuPy's own pools are unused now, so free what they have cached.
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
    return serving.Installation(uninstall)


def uninstall() -> None:
    """Restore CuPy's previous allocator. Existing arrays stay valid."""
    if _previous:
        cupy = import_cupy()
        cupy.cuda.set_allocator(_previous[0])
        _previous.clear()
        _report_memory_with(_driver_memory_info())
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)


@functools.cache
def _driver_memory_info() -> _MemoryInfo:
    """Return CuPy's original `memGetInfo`. The first call comes before that is replaced."""
    function: _MemoryInfo = import_cupy().cuda.runtime.memGetInfo
    return function


def _memory_info(query_driver: _MemoryInfo) -> tuple[int, int]:
    return serving.memory_info(lambda _: query_driver(), import_cupy().cuda.get_device_id())


def _report_memory_with(function: _MemoryInfo) -> None:
    """Make both `runtime.memGetInfo` and `Device.mem_info` call `function`."""
    cuda = import_cupy().cuda

    def mem_info(device: Any) -> tuple[int, int]:
        with cuda.Device(device.id):
            return function()

    cuda.runtime.memGetInfo = function
    native.set_attribute(cuda.Device, "mem_info", property(mem_info))


def _serve(slot: int, size: int, handle: int) -> Block:
    try:
        block = serving.serve(slot, size, handle, collect=True)
    except OutOfMemoryError as error:
        raise _error_type(pinned=slot == native.PINNED)(error) from None
    if gpu := block._owner.gpu:
        block._owner.note_stream(*streams.current(gpu, "cupy"))
    return block


def _serve_graph(slot: int, size: int, handle: int) -> Block:
    """Allocate a temporary for a graph that is being captured.

    A graph reuses its temporaries' addresses at each replay, and CuPy does not report when a graph
    is destroyed. As in CuPy's own pool, only the same stream may therefore reuse a freed temporary,
    until `release_all` frees it.
    """
    idle = serving.heap_for(slot).graph_blocks.setdefault((handle, size), [])
    block = idle.pop() if idle else _serve(slot, size, handle)
    handed_out = Block._over(block._owner, block.ptr, size, False, False)
    weakref.finalize(handed_out, idle.append, block).atexit = False
    return handed_out


@functools.cache
def _error_type(pinned: bool) -> Any:
    """Return an exception class that is both memlease's `OutOfMemoryError` and CuPy's.

    For pinned memory it is also a `CUDARuntimeError`, so that CuPy falls back on a plain copy.
    """
    cuda = import_cupy().cuda
    cupy_bases = [cuda.memory.OutOfMemoryError, *[cuda.runtime.CUDARuntimeError] * pinned]

    class Combined(OutOfMemoryError, *cupy_bases):  # type: ignore[misc]
        status = 2  # cudaErrorMemoryAllocation

        def __init__(self, error: OutOfMemoryError) -> None:
            self.args = error.args
            self.__dict__ = vars(error).copy()

        def __reduce__(self) -> tuple[Any, ...]:
            return OutOfMemoryError, self.args, vars(self)

    Combined.__name__ = Combined.__qualname__ = "OutOfMemoryError"
    return Combined
