"""The objects that stand for autograd's saved tensors during and after a step."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from memlease._internal.training.pytorch.backend import TorchBackend
from memlease._internal.training.pytorch.tensors import (
    has_no_python_state,
    layout_of,
    next_node_number,
    no_dispatch,
    tensor_over,
)
from memlease._internal.training.pytorch.writes import OriginalRef
from memlease._internal.training.storage.handles import Entry, Handle
from memlease._internal.training.storage.tracker import Tracker

# A tensor that is made in inference mode has no version counter. Nor has a tensor that is given
# such a tensor's data.
_with_versions = functools.partial(torch._C._InferenceMode, False)
_set_data = torch._C.TensorBase.data.__set__

with _with_versions():
    _NO_DATA = torch.empty(0, device="cpu")


def _is_result(tensor: Any) -> bool:
    """Return whether the tensor is an output of the autograd node that is saving it.

    A strong reference to such a tensor would make a reference cycle.
    """
    node = tensor.grad_fn
    return node is not None and node._sequence_nr() + 1 >= next_node_number()


class SavedTensor:
    """Keeps a saved tensor in memory.

    Autograd does not check the version of a tensor that hooks have packed, so `unpack` does.
    """

    __slots__ = ("__weakref__", "_alias", "_original", "_version", "attributes")
    # This is an `OriginalRef`, True if `_alias` is the original, or None for a node's own output.
    _original: Any

    def __init__(self, tensor: Any) -> None:
        if tensor.grad_fn is None or not (has_no_python_state(tensor) or _is_result(tensor)):
            self._version, self._alias, self._original = tensor._version, tensor, True
        else:
            self._detach(tensor)

    def original(self) -> Any:
        """Return the tensor object that autograd would return without hooks, or None."""
        return self._alias if self._original is True else self._original and self._original()

    def keep_original(self) -> None:
        """Keep the original alive, because after the step a change of its `data` goes unseen."""
        if isinstance(self._original, OriginalRef):
            self._original.reassigned = self._original()

    def unpack(self) -> Any:
        if self._alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {self._alias._version}; expected version "
                f"{self._version} instead"
            )
        reassigned = getattr(self._original, "reassigned", None)
        return self._fetch() if reassigned is None else reassigned

    def _fetch(self) -> Any:
        return self._alias

    def _detach(self, tensor: Any) -> None:
        """Replace the tensor with a detached alias, which shares its version counter."""
        self._version = tensor._version
        self._original = None if _is_result(tensor) else OriginalRef(tensor)
        # The dictionary is shared, so it also has the attributes that are set later.
        self.attributes = self._original and vars(tensor)
        if type(tensor) is torch.Tensor:
            with no_dispatch():
                self._alias = tensor.detach()
        else:
            self._alias = tensor.detach()


class EvictableTensor(SavedTensor):
    """Keeps a saved tensor in memory until `hand_over`, and then lets the tracker evict it."""

    __slots__ = ("_backend", "_entry", "_handle", "_history", "_layout", "_tracker")

    def __init__(
        self, tensor: Any, tracker: Tracker, entry: Entry, backend: TorchBackend, history: object
    ) -> None:
        self._tracker, self._entry, self._backend = tracker, entry, backend
        self._history = history
        self._handle: Handle | None = None
        self._detach(tensor)

    def hand_over(self) -> Handle:
        """Drop this object's reference to the storage, and leave the storage to a handle."""
        self._layout = layout_of(self._alias)
        self._handle = handle = self._tracker.handle_for(self._entry, self._backend)
        with no_dispatch():
            _set_data(self._alias, _NO_DATA)
        return handle

    def shares_storage_with(self, tensor: Any) -> bool:
        return self._handle is not None and tensor.untyped_storage() is self._handle.data

    def _fetch(self) -> Any:
        with self._tracker.lock, no_dispatch():
            # This shares the original's version counter, as a double backward saves it again.
            tensor = self._alias.detach()
            if handle := self._handle:
                storage = self._tracker.fetch(handle)
                with _with_versions():
                    _set_data(tensor, tensor_over(storage, self._layout))
            return tensor


def saved_tensors(context: Any) -> tuple[Any, ...]:
    """Return a custom function's saved tensors, with their subclasses and attributes.

    Under hooks, autograd itself returns new objects that have neither.
    """
    tensors = list(torch._C._FunctionBase.saved_tensors.__get__(context))
    for at, saved in enumerate(context._raw_saved_tensors):
        packed = None if tensors[at] is None else saved.data
        if isinstance(packed, SavedTensor) and (original := packed.original()) is not None:
            tensors[at] = original
        elif isinstance(packed, SavedTensor) and packed.attributes:
            vars(tensors[at]).update(packed.attributes)
    return tuple(tensors)


# This is never undone, because a backward pass may run after its step has ended.
BackwardCFunction.saved_tensors = property(saved_tensors)
