"""Autograd's saved-tensor hooks, which decide whether a saved tensor may be evicted.

A storage is evicted only when saved tensors alone refer to it, so a tensor that the program can
reach always has its data.
"""

import sys
import weakref
from typing import Any

import torch

from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.pytorch.backend import Backends
from memlease._internal.training.pytorch.custom_functions import CustomFunctions
from memlease._internal.training.pytorch.saved import EvictableTensor, SavedTensor
from memlease._internal.training.pytorch.tensors import (
    base_of,
    has_no_python_state,
    has_storage,
    is_plain,
)
from memlease._internal.training.storage.tier import Tier
from memlease._internal.training.storage.tracker import Tracker, TrackerScope

_PRUNE_INTERVAL = 4096  # The list of saved tensors grows by this many at least between prunings.


class SavedTensorHooks:
    def __init__(
        self, scope: TrackerScope[Tracker], backends: Backends, functions: CustomFunctions
    ) -> None:
        self._scope, self._backends, self._functions = scope, backends, functions
        self._saved: list[weakref.ref[SavedTensor]] = []
        self._prune_at = _PRUNE_INTERVAL

    def installed(self) -> Any:
        """Return a context that installs the hooks, chained after any that the program has.

        PyTorch runs only the innermost hooks. These therefore call the program's hooks first, and
        manage the result if it is a tensor.
        """
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if outer is None or outer[1] is _unpack:
            return torch.autograd.graph.saved_tensors_hooks(self.pack, _unpack)

        def pack_both(tensor: Any) -> tuple[bool, Any]:
            packed = outer[0](tensor)
            is_tensor = isinstance(packed, torch.Tensor)
            return is_tensor, self.pack(packed, sys._getframe().f_back) if is_tensor else packed

        def unpack_both(saved: tuple[bool, Any]) -> Any:
            is_tensor, packed = saved
            return outer[1](_unpack(packed) if is_tensor else packed)

        return torch.autograd.graph.saved_tensors_hooks(pack_both, unpack_both)

    def pack(self, tensor: Any, caller: Any = None) -> SavedTensor:
        saved = self._wrap(tensor, caller or sys._getframe().f_back)
        if len(self._saved) > self._prune_at:
            self._saved = [each for each in self._saved if each()]
            self._prune_at = 2 * len(self._saved) + _PRUNE_INTERVAL
        self._saved.append(weakref.ref(saved))
        return saved

    def keep_originals(self) -> None:
        while self._saved:
            if saved := self._saved.pop()():
                saved.keep_original()

    def _wrap(self, tensor: Any, caller: Any) -> SavedTensor:
        manageable = self._scope.active and has_no_python_state(tensor) and has_storage(tensor)
        if not (manageable and (tensor.is_cpu or tensor.is_cuda)):
            return SavedTensor(tensor)
        device, storage = tensor.get_device(), tensor.untyped_storage()
        tracker = self._scope.tracker(device)
        if not (tracker and is_plain(tensor)):
            return SavedTensor(tensor)
        backend, entry = self._backends[device], tracker.find(storage)
        counted = entry and entry.size
        wanted = counted > tracker.min_size if counted else _may_be_compiled_result(tensor, storage)
        if not (wanted and backend.is_current_stream):
            return SavedTensor(tensor)
        self._functions.pin_if_needed(storage, caller)
        with tracker.lock:
            dtr = tracker if isinstance(tracker, Rematerialiser) else None
            entry = entry or tracker.track(storage, 0)
            saved = EvictableTensor(tensor, tracker, entry, backend, dtr and dtr.keep_history())
            if not counted:
                tracker.count_when_idle(saved.hand_over())
            elif dtr:
                dtr.defer(saved)
            else:
                saved.hand_over()
        return saved


def _unpack(saved: SavedTensor) -> Any:
    return saved.unpack()


def _may_be_compiled_result(tensor: Any, storage: Any) -> bool:
    """Return whether compiled code, which bypasses the dispatcher, may have made the storage."""
    is_large = storage.nbytes() >= Tier.MIN_SIZE
    return bool(is_large and has_no_python_state(base_of(tensor)) and storage.resizable())


ENTRY_POINTS = SavedTensorHooks.pack, _unpack  # PyTorch calls these, even from compiled code.
