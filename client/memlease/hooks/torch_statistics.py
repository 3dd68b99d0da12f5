"""PyTorch's memory statistics, which its pluggable allocator does not keep."""

import collections
from typing import Any

import torch

from memlease import _core
from memlease.common.errors import Error, OutOfMemoryError

_Gauge = tuple[int, int, int]

# What the heap has no counterpart of reads zero.
_UNUSED_GAUGES = ["segment", "inactive_split", "inactive_split_bytes"]
_UNUSED_SINGLES = ["oversize_allocations", "oversize_segments"]
_UNUSED_COUNTS = [
    "num_alloc_retries",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
]

_out_of_memory: collections.Counter[int] = collections.Counter()
_at_reset: dict[int, dict[str, _Gauge]] = {}


def count_failure(ordinal: int, error: Error) -> None:
    _out_of_memory[ordinal] += isinstance(error, OutOfMemoryError)


def _gauges(ordinal: int, reset_peaks: bool = False) -> dict[str, _Gauge]:
    if not 0 <= ordinal < torch.cuda.device_count():
        raise RuntimeError(f"Invalid device argument {ordinal}")
    blocks, requested, allocated = _core.read_torch_usage(ordinal, reset_peaks)
    return {
        "allocation": blocks,
        "active": blocks,
        "requested_bytes": requested,
        "allocated_bytes": allocated,
        "active_bytes": allocated,
        "reserved_bytes": _core.read_ledger(_core.FIRST_GPU + ordinal, reset_peaks)[1],
    }


def _figures(now: _Gauge = (0, 0, 0), then: _Gauge = (0, 0, 0)) -> dict[str, int]:
    current, peak, added = now
    since = added - then[2]
    return {
        "current": current,
        "peak": peak,
        "allocated": since,
        "freed": since - current + then[0],
    }


def _statistics(ordinal: int) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(_UNUSED_COUNTS, 0)
    found |= {"num_ooms": _out_of_memory[ordinal], "max_split_size": -1}
    found |= {name: _figures() for name in _UNUSED_SINGLES}
    earlier = _at_reset.get(ordinal, {})
    for name, gauge in (dict.fromkeys(_UNUSED_GAUGES, (0, 0, 0)) | _gauges(ordinal)).items():
        figures = _figures(gauge, earlier.get(name, (0, 0, 0)))
        found[name] = {"all": figures, "large_pool": figures.copy(), "small_pool": _figures()}
    return found


def _reset_peaks(ordinal: int) -> None:
    _gauges(ordinal, reset_peaks=True)


def _reset_totals(ordinal: int) -> None:
    _at_reset[ordinal] = _gauges(ordinal)
    _out_of_memory[ordinal] = 0


FOR_CUDA = {
    "_cuda_memoryStats": _statistics,
    "_cuda_resetPeakMemoryStats": _reset_peaks,
    "_cuda_resetAccumulatedMemoryStats": _reset_totals,
}
_FOR_ACCELERATOR = {
    "_accelerator_getDeviceStats": _statistics,
    "_accelerator_resetPeakStats": _reset_peaks,
    "_accelerator_resetAccumulatedStats": _reset_totals,
    "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
    "_accelerator_emptyCache": torch.cuda.empty_cache,
}


def install() -> None:
    for name, function in (FOR_CUDA | _FOR_ACCELERATOR).items():
        if hasattr(torch._C, name):  # Older releases have no torch.accelerator.
            setattr(torch._C, name, function)
