"""Hooking the CUDA calls of PyTorch's allocator, and adjusting what PyTorch reports to match."""

import contextlib
import functools
import math
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from memlease._internal import native, streams
from memlease._internal.hooks import serving, torch_cache, torch_pools
from memlease._internal.lease.session import sessions
from memlease_common.errors import DaemonUnavailableError, Error, InUseError
from memlease_common.tasks import run_off_main_thread

_TRANSFORMERS_MARGIN = math.ceil(1.2 * 2**30)


@functools.cache
def install() -> None:
    if not torch.version.cuda:
        return
    if torch.cuda.is_initialized():
        raise InUseError(
            "PyTorch is using CUDA already, so what it has allocated cannot be charged: call "
            "memlease.torch.install() first, or start the program with `memlease run`"
        )
    if not native.hook_torch_cuda(*map(torch_cache.library, ["c10_cuda", "torch_cuda"])):
        raise Error(
            f"this build of PyTorch {torch.__version__} does not call a shared CUDA runtime, so "
            "memlease cannot charge for its memory. Use one of PyTorch's own wheels"
        )
    streams.watch_captures()
    torch_cache.charge_gpus()
    torch_pools.install()
    torch.OutOfMemoryError.__init__ = _init_with_reason
    _wrap(torch._C, "_cuda_customAllocator", _charge_pluggable)
    _wrap(torch._C._cudart, "cudaMemGetInfo", _memory_info)
    _wrap(torch._C, "_accelerator_getMemoryInfo", _memory_info)
    _wrap(torch._C, "_cuda_emptyCache", _empty_everything)
    _wrap(torch._C, "_accelerator_emptyCache", _empty_everything)


def _wrap(module: object, name: str, wrapper: Callable[..., Any]) -> None:
    if original := getattr(module, name, None):  # Older versions lack some of these.

        @functools.wraps(original)
        def wrapped(*arguments: Any) -> Any:
            return wrapper(original, *arguments)

        setattr(module, name, wrapped)


def _init_with_reason(self: Exception, *arguments: object) -> None:
    """Add the daemon's reason to PyTorch's error, since PyTorch sees only a CUDA status code."""
    if len(arguments) == 1 and (why := native.take_last_failure()):
        arguments = (f"{arguments[0]}\nmemlease: {why.decode(errors='replace')}",)
    RuntimeError.__init__(self, *arguments)


def _memory_info(query_driver: Callable[[int], tuple[int, int]], ordinal: int) -> tuple[int, int]:
    free, total = serving.memory_info(query_driver, ordinal)
    # transformers subtracts a fixed margin from the total, and crashes on a negative result.
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    if total < _TRANSFORMERS_MARGIN and "caching_allocator_warmup" in callers:
        total = _TRANSFORMERS_MARGIN
    return free, total


def _charge_pluggable(make_allocator: Callable[[int, int], Any], allocate: int, free: int) -> Any:
    return make_allocator(*native.charge_pluggable(allocate, free))


def _empty_everything(empty_cache: Callable[[], None]) -> None:
    """Empty PyTorch's cache, and also return the heaps' idle GPU memory to the driver."""
    empty_cache()
    torch_cache.trim_budgets()
    for session in sessions.alive():
        gpus = {heap.device_id for heap in list(session.heaps.values()) if heap.gpu}
        for gpu in gpus if session.usable else ():
            with contextlib.suppress(DaemonUnavailableError):
                run_off_main_thread(functools.partial(session.release_idle, gpu))
