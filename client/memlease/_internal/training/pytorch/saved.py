"""The tensors that autograd saves, as the hooks of a step hold them."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from memlease._internal.training.pytorch.backend import Storages, layout_of, tensor_over
from memlease._internal.training.pytorch.writes import Source, unwatched
from memlease._internal.training.storage.tracker import Cell, Keep, Ledger

# What is made in inference mode has no version counter, nor has a tensor that is given its data.
_with_versions = functools.partial(torch._C._InferenceMode, False)
_set_data = torch._C.TensorBase.data.__set__
_next_node_number = torch._C._autograd._get_sequence_nr

with _with_versions():
    _NO_DATA = torch.empty(0, device="cpu")


def is_bare(tensor: Any) -> bool:
    """Whether its object has nothing that a backward pass could miss in a new one."""
    return type(tensor) is torch.Tensor and all(key.startswith("_dynamo") for key in vars(tensor))


def _is_result(tensor: Any) -> bool:
    """Of the node that is saving it. To hold that very tensor would make a cycle."""
    node = tensor.grad_fn
    return node is not None and node._sequence_nr() + 1 >= _next_node_number()


class Held:
    """A tensor that autograd has saved, and that stays where it is.

    Autograd does not check versions once hooks hold its tensors, so this does.
    """

    __slots__ = ("__weakref__", "_alias", "_source", "_version", "attributes")
    _source: Any  # True if the alias is the original, and None if that was its node's result.

    def __init__(self, tensor: Any) -> None:
        if tensor.grad_fn is None or not (is_bare(tensor) or _is_result(tensor)):
            self._version, self._alias, self._source = tensor._version, tensor, True
        else:
            self._detach(tensor)

    def original(self) -> Any:
        """The object that plain autograd would give back, or None."""
        return self._alias if self._source is True else self._source and self._source()

    def hold_original(self) -> None:
        """For when the step ends: after that, nothing would notice it being given other data."""
        if isinstance(self._source, Source):
            self._source.reassigned = self._source()

    def unpack(self) -> Any:
        if self._alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {self._alias._version}; expected version "
                f"{self._version} instead"
            )
        reassigned = getattr(self._source, "reassigned", None)
        return self._fetch() if reassigned is None else reassigned

    def _fetch(self) -> Any:
        return self._alias

    def _detach(self, tensor: Any) -> None:
        """An alias shares the version counter."""
        self._version = tensor._version
        self._source = None if _is_result(tensor) else Source(tensor)
        self.attributes = self._source and vars(tensor)  # More may be set, and outlast the object.
        if type(tensor) is torch.Tensor:
            with unwatched():
                self._alias = tensor.detach()
        else:
            self._alias = tensor.detach()


class Evictable(Held):
    """It is held like any other until `hand_over`, which most never need."""

    __slots__ = ("_cell", "_interest", "_keep", "_layout", "_ledger", "_storages")

    def __init__(
        self, tensor: Any, ledger: Ledger, cell: Cell, storages: Storages, interest: object
    ) -> None:
        self._ledger, self._cell, self._storages = ledger, cell, storages
        self._interest = interest
        self._keep: Keep | None = None
        self._detach(tensor)

    def hand_over(self) -> Keep:
        """From now on the ledger has the only reference to its storage."""
        self._layout = layout_of(self._alias)
        self._keep = keep = self._ledger.keep(self._cell, self._storages)
        with unwatched():
            _set_data(self._alias, _NO_DATA)
        return keep

    def is_under(self, tensor: Any) -> bool:
        return self._keep is not None and tensor.untyped_storage() is self._keep.data

    def _fetch(self) -> Any:
        with self._ledger.lock, unwatched():
            # With the original's version counter, since a double backward pass saves it again.
            tensor = self._alias.detach()
            if keep := self._keep:
                storage = self._ledger.fetch(keep)
                with _with_versions():
                    _set_data(tensor, tensor_over(storage, self._layout))
            return tensor


def saved_tensors(context: Any) -> tuple[Any, ...]:
    """Under hooks, autograd gives a custom function new objects, with no class or attributes."""
    tensors = list(torch._C._FunctionBase.saved_tensors.__get__(context))
    for at, saved in enumerate(context._raw_saved_tensors):
        held = None if tensors[at] is None else saved.data
        if isinstance(held, Held) and (original := held.original()) is not None:
            tensors[at] = original
        elif isinstance(held, Held) and held.attributes:
            vars(tensors[at]).update(held.attributes)
    return tuple(tensors)


# For good, since a backward pass may come after the step.
BackwardCFunction.saved_tensors = property(saved_tensors)
