"""CuPy's device and pinned memory on memlease's heaps."""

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

_replaced: list[object] = []  # The allocator that CuPy had, while ours is in its place.


def install() -> AbstractContextManager[None]:
    """From now on, or for a `with` block, every thread's new arrays come from the heaps."""
    cupy = import_cupy()
    if _replaced:
        return serving.Installation(None)
    native.prepare_cupy(_serve, _serve_graph, cupy.cuda)
    earlier = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(native.cupy_allocate)  # CuPy refuses this inside `using_allocator`.
    _replaced.append(earlier)
    cupy.cuda.set_pinned_memory_allocator(native.cupy_allocate_pinned)
    _report_memory_with(functools.partial(_memory_info, _driver_memory_info()))
    streams.watch_captures()
    if probe.has_context():  # Nothing would use what its own pools have kept.
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()
    return serving.Installation(uninstall)


def uninstall() -> None:
    """New arrays come from CuPy's earlier allocator again. Older ones stay valid."""
    if _replaced:
        cupy = import_cupy()
        cupy.cuda.set_allocator(_replaced[0])
        _replaced.clear()
        _report_memory_with(_driver_memory_info())
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)


@functools.cache
def _driver_memory_info() -> _MemoryInfo:
    function: _MemoryInfo = import_cupy().cuda.runtime.memGetInfo
    return function


def _memory_info(ask_driver: _MemoryInfo) -> tuple[int, int]:
    return serving.memory_info(lambda _: ask_driver(), import_cupy().cuda.get_device_id())


def _report_memory_with(function: _MemoryInfo) -> None:
    """For both of CuPy's ways to ask what is free."""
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
    """A graph replays on its temporaries' addresses, and nothing says when it has gone. So as in
    CuPy's own pool they stay with their stream, until `release_all`.
    """
    idle = serving.heap_for(slot).graph_blocks.setdefault((handle, size), [])
    block = idle.pop() if idle else _serve(slot, size, handle)
    loan = Block._over(block._owner, block.ptr, size, False, False)
    weakref.finalize(loan, idle.append, block).atexit = False
    return loan


@functools.cache
def _error_type(pinned: bool) -> Any:
    """Ours and CuPy's at once. For want of pinned memory, CuPy can fall back on a plain copy."""
    cuda = import_cupy().cuda
    theirs = [cuda.memory.OutOfMemoryError, *[cuda.runtime.CUDARuntimeError] * pinned]

    class Both(OutOfMemoryError, *theirs):  # type: ignore[misc]
        status = 2  # cudaErrorMemoryAllocation

        def __init__(self, error: OutOfMemoryError) -> None:
            self.args = error.args
            self.__dict__ = vars(error).copy()

        def __reduce__(self) -> tuple[Any, ...]:
            return OutOfMemoryError, self.args, vars(self)

    Both.__name__ = Both.__qualname__ = "OutOfMemoryError"
    return Both
