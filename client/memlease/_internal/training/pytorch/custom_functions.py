"""Pinning the tensors that a custom autograd function saves, if it may have kept their addresses.

An evicted tensor comes back at another address. A C++ extension can take an address without any
trace, so once one is loaded, every tensor is suspect that has not just gone to a trusted kernel.
"""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.runtime_utils import cache_dir

from memlease._internal.training.pytorch import writes
from memlease._internal.training.pytorch.tensors import next_node_number

_APPLY = torch.autograd.Function.apply.__code__


class CustomFunctions:
    def __init__(self) -> None:
        self._node = -1  # The last autograd node during which an operator ran without gradients.
        self._modules, self._has_extension = 0, False

    def note_operator_without_gradients(self) -> None:
        self._node = next_node_number()

    def pin_if_needed(self, storage: Any, caller: Any) -> None:
        """`caller` is the frame in which autograd is saving a tensor over the storage."""
        if caller and caller.f_code is _APPLY:
            is_custom = not caller.f_locals["cls"].__module__.startswith("torch.")
        else:  # A function in C++ has no frame, but its forward pass has run without gradients.
            is_custom = self._node == next_node_number()
        if is_custom and (
            writes.had_array(storage)
            or (not writes.went_to_kernel(storage) and self._is_extension_loaded())
        ):
            writes.pin(storage)

    def _is_extension_loaded(self) -> bool:
        if self._modules != len(sys.modules):
            maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
            self._has_extension = any(map(_is_extension, set(re.findall(r"/.*\.so\b", maps))))
            self._modules = len(sys.modules)
        return self._has_extension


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
