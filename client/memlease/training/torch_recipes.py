"""Writing down a call of one of PyTorch's operators, and running it again to the same bits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from memlease.training.ledger import Cell, Keep
from memlease.training.recipes import Recipe, Value
from memlease.training.remat import Rematerialiser
from memlease.training.torch_operators import Operator, replace, tensors_in
from memlease.training.torch_storages import (
    Layout,
    Storages,
    is_plain,
    layout_of,
    tensor_over,
    unwatched,
)

_Tensor = torch.Tensor
_has_storage = torch._C._has_storage
# Batched gradients run the backward pass under one of these, and they refuse random operators.
_VMAP = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode")).add(
    torch._C._parse_dispatch_key("FuncTorchVmapMode")
)

# An input that is too large to copy: where it is, itself, its version, and whether it is learned.
_Guard = tuple[int, Any, int, bool]


class _Input(tuple[int, Layout]):
    """A tensor: where its storage is among the recipe's inputs, and its layout."""

    __slots__ = ()


class _Unrepeatable(Exception):
    pass


class Call:
    __slots__ = (
        *("_storages", "args", "guards", "kwargs", "operator", "overwrites", "random", "results"),
    )
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[tuple[int, int]]  # Where each new storage is, and its size.
    random: "Draw | None"

    def __init__(self, operator: Operator, storages: Storages) -> None:
        self.operator, self._storages = operator, storages
        self.overwrites: list[int] = []
        self.guards: list[_Guard] = []

    def __call__(self, data: list[Any]) -> list[Any]:
        for at, original, version, learned in self.guards:
            if original.untyped_storage() is data[at] and (
                original._version != version
                or (not learned and self._storages.is_exposed(data[at]))
            ):
                raise RuntimeError(
                    "an input that is needed to recompute a saved tensor has been modified by an "
                    "inplace operation, or lent to NumPy: do that after the backward pass"
                )

        def tensor(each: _Input) -> Any:
            storage, layout = data[each[0]], each[1]
            if storage.nbytes() < _extent(layout):  # PyTorch would grow it, with any bytes.
                raise RuntimeError(
                    "the storage of an input that is needed to recompute a saved tensor has been "
                    "resized: do that after the backward pass"
                )
            return tensor_over(storage, layout)

        # As it was recorded: below autocast and vmap, and with gradients on, which kernels look at.
        with (
            unwatched(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._DisableFuncTorch(),
            torch._C._ExcludeDispatchKeyGuard(_VMAP),
            torch.enable_grad(),
            self.random.again() if self.random else contextlib.nullcontext(),
            torch.cuda.StreamContext(home) if (home := self._storages.home) else unwatched(),
        ):
            values = replace(self.kwargs.values(), _Input, tensor)
            kwargs = dict(zip(self.kwargs, values, strict=True))
            result = self.operator.function(*replace(self.args, _Input, tensor), **kwargs)
        outputs = list(tensors_in([result]))
        new = [outputs[at].untyped_storage() for at, _ in self.results]
        if [each.nbytes() for each in new] != [size for _, size in self.results]:
            raise RuntimeError(
                f"{self.operator.function} gave other sizes when it was recomputed: change "
                "PyTorch's settings, such as the default dtype, only between steps"
            )
        return [*(data[at] for at in self.overwrites), *new]


class Draw:
    """Where a random operator's generator stood before it."""

    def __init__(self, storages: Storages, args: Any, kwargs: Any) -> None:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        if given:
            self._generator = given[0]
        elif storages.home:
            self._generator = torch.cuda.default_generators[storages.place.index]
        else:
            self._generator = torch.default_generator
        with unwatched():
            self._state = self._generator.get_state()

    def rewind(self) -> None:
        with unwatched():
            self._generator.set_state(self._state)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        present = self._generator.get_state()
        try:
            self.rewind()
            yield
        finally:
            self._generator.set_state(present)


def catch_up(ledger: Rematerialiser, cell: Cell, tensor: Any, *, read: bool) -> None:
    """Takes its recipe from a tensor that something unseen has written to, or probably has."""
    recipe = cell.value and cell.value.recipe
    filled_unseen = read and recipe and recipe.run.operator.is_blank
    if tensor._version > cell.writes or filled_unseen:
        ledger.retire(cell)
        cell.writes = tensor._version


class Scribe:
    """Makes the recipe for a call that is about to run."""

    __slots__ = ("_call", "_inputs", "_ledger", "_places", "_roots", "_size", "_storages")

    def __init__(self, ledger: Rematerialiser, storages: Storages, size: int) -> None:
        self._ledger, self._storages, self._size = ledger, storages, size
        self._places: dict[int, int] = {}  # Of the inputs, by their storages' ids.
        self._inputs: list[Value] = []
        self._roots: list[Keep] = []

    def write(
        self, operator: Operator, args: Any, kwargs: Any, written: list[Any]
    ) -> Recipe | None:
        self._call = call = Call(operator, self._storages)
        try:
            for tensor in written:
                at = self._describe(tensor, read=False)[0]
                if at not in call.overwrites:
                    call.overwrites.append(at)
            if operator.is_batch_norm and args[5]:
                # Recomputing updates these copies, and not the model's statistics.
                with unwatched():
                    statistics = replace(args[3:5], _Tensor, torch.clone)
                call.args = [*replace(args[:3], _Tensor, self._describe), *statistics, *args[5:]]
            else:
                call.args = replace(args, _Tensor, self._describe)
            call.kwargs = kwargs and dict(
                zip(kwargs, replace(kwargs.values(), _Tensor, self._describe), strict=True)
            )
        except _Unrepeatable:
            return None
        return Recipe(call, self._storages, self._inputs, self._roots, call.overwrites)

    def _describe(self, tensor: Any, *, read: bool = True) -> Any:
        if not (is_plain(tensor) and _has_storage(tensor)) or tensor.is_inference():
            raise _Unrepeatable
        if tensor.device != self._storages.place:
            if not tensor.is_cpu or tensor.dim():
                raise _Unrepeatable
            with unwatched():
                return tensor.detach().clone()
        storage = tensor.untyped_storage()
        at = self._places.get(id(storage))
        if at is None:
            value = self._value_of(tensor, storage, read=read)
            at = self._places[id(storage)] = len(self._inputs)
            self._inputs.append(value)
        return _Input((at, layout_of(tensor)))

    def _value_of(self, tensor: Any, storage: Any, *, read: bool) -> Value:
        ledger, storages = self._ledger, self._storages
        cell = ledger.find(storage) or ledger.track(storage, 0)
        catch_up(ledger, cell, tensor, read=read)
        if exposed := storages.is_exposed(storage) and not _is_parameter(_base_of(tensor)):
            ledger.retire(cell)
        if cell.value and cell.value.recipe:
            return cell.value  # type: ignore[no-any-return]
        # It has no recipe, so it must be had again as it is now: itself, or a copy.
        ours, base = cell.size > ledger.minimum, _base_of(tensor)
        learned = _is_parameter(base) or (base.requires_grad and not cell.size)
        if not read or (exposed and storage.nbytes() > self._size):
            raise _Unrepeatable
        if exposed or not (ours or learned or storage.nbytes() > self._size):
            keep = ledger.snapshot(cell, storages)
        else:
            keep = ledger.keep(cell, storages)
            if not cell.size:
                self._call.guards.append((len(self._inputs), base, base._version, learned))
        self._roots.append(keep)
        return keep.value  # type: ignore[no-any-return]


def _extent(layout: Layout) -> int:
    """The bytes that it needs of its storage."""
    dtype, offset, shape, strides = layout
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return int((last + 1) * dtype.itemsize) if all(shape) else 0


def _base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _is_parameter(tensor: Any) -> bool:
    return issubclass(type(tensor), torch.nn.Parameter)  # `isinstance` is slow for it.
