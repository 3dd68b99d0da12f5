"""Pinning the tensors that a custom autograd function saves, if it may have kept their addresses.

An evicted tensor comes back at another address. A C++ extension can take an address without any
trace, so once one is loaded, every tensor is suspect that has not just gone to a trusted kernel.
"""

import ctypes
import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.runtime_utils import cache_dir

from memlease._internal import native
from memlease._internal.training.pytorch import writes
from memlease._internal.training.pytorch.tensors import next_node_number


class CustomFunctions:
    def __init__(self) -> None:
        self._node = -1  # The last autograd node during which an operator ran without gradients.

    def note_operator_without_gradients(self) -> None:
        self._node = next_node_number()

    def pin_if_needed(self, storage: Any, caller: Any) -> None:
        """`caller` is the frame in which autograd is saving a tensor over the storage."""
        # Only a custom function runs operators without gradients once its node has been made.
        if self._node != next_node_number() or writes.went_to_kernel(storage):
            return
        if caller and caller.f_globals is vars(torch.autograd.function):  # Up to PyTorch 2.13.
            caller = caller.f_back
        module = caller.f_globals.get("__name__", "") if caller else ""
        if module.startswith("torch."):
            # It is PyTorch's own, as for compiled code, unless `torch.ops` has called one in C++.
            is_suspect = module == "torch._ops"
        else:
            is_suspect = writes.had_array(storage) or _has_extension(native.libraries_loaded())
        if is_suspect:
            writes.pin(storage)


@functools.lru_cache(1)
def _has_extension(_libraries_loaded: int) -> bool:
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    return any(map(_is_extension, set(re.findall(r"/.*\.so\b", maps))))


@functools.cache
def _is_extension(library: str) -> bool:
    """Return whether a loaded library can take tensors from Python, and is not PyTorch's own."""
    own = *torch.__path__, cache_dir()
    if any(map(Path(library).is_relative_to, map(os.path.realpath, own))):
        return False
    try:
        return hasattr(ctypes.CDLL(library, os.RTLD_NOLOAD), "THPVariableClass")
    except OSError:  # The file is mapped, but not as a library.
        return False
