"""Turning PyTorch's expandable segments off while any thread is in a region.

They bypass cudaMalloc, so a region could not hold them. Existing segments stay valid.
"""

import functools
import re
import threading

import torch

_lock = threading.RLock()
_suspensions = 0
_to_restore: str | None = None


def suspend_expandable_segments() -> None:
    global _suspensions, _to_restore
    with _lock:
        if not _suspensions:
            # Reading the settings needs a slow snapshot, so the result is cached. Newer versions
            # report the last settings string, which serves as the cache's key.
            last_set = getattr(torch._C, "_accelerator_getAllocatorSettings", object)()
            if (_to_restore := _settings_if_expandable(last_set)) is not None:
                _set(_to_restore, expandable=False)
        _suspensions += 1


def restore_expandable_segments() -> None:
    global _suspensions
    with _lock:
        _suspensions -= 1
        if not _suspensions and _to_restore is not None:
            _set(_to_restore, expandable=True)


@functools.lru_cache(maxsize=1)
def _settings_if_expandable(_last_set: object) -> str | None:
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    return str(settings["PYTORCH_CUDA_ALLOC_CONF"]) if settings["expandable_segments"] else None


def _set(settings: str, *, expandable: bool) -> None:
    """Change the one option. The others are repeated, or PyTorch would reset them."""
    others = re.sub(r",?\s*expandable_segments\s*:\s*\w+", "", settings)
    change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    text = f"{others},expandable_segments:{expandable}".strip(", ")
    (change or torch.cuda.memory._set_allocator_settings)(text)
