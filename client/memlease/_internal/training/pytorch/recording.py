"""Writing down a call of one of PyTorch's operators, and running it again to the same bits."""

from typing import Any

import torch

from memlease._internal.training.dtr.recipes import Recipe, Value
from memlease._internal.training.dtr.rematerialiser import RecomputeError, Rematerialiser, mismatch
from memlease._internal.training.pytorch import flags as torch_flags
from memlease._internal.training.pytorch.backend import (
    Layout,
    Storages,
    is_plain,
    layout_of,
    tensor_over,
)
from memlease._internal.training.pytorch.operators import Operator, replace, tensors_in
from memlease._internal.training.pytorch.rng import Draw
from memlease._internal.training.pytorch.writes import is_exposed, unwatch, unwatched, watch_again
from memlease._internal.training.storage.tracker import Keep, nothing

_Tensor = torch.Tensor
_has_storage = torch._C._has_storage
# Batched gradients run the backward pass under one of these, and they refuse random operators.
_VMAP = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode")).add(
    torch._C._parse_dispatch_key("FuncTorchVmapMode")
)

_COPIED_SHARE = 8  # An input that has been lent out is copied if the result is so much larger.


class _Input(tuple[int, Layout]):
    """A tensor: where its storage is among the recipe's inputs, and its layout."""

    __slots__ = ()


class _Unrepeatable(Exception):
    pass


class Call:
    __slots__ = (
        *("_flags", "_storages", "args", "fingerprint", "kwargs", "operator", "overwrites"),
        *("random", "results"),
    )
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[tuple[int, int]]  # Where each new storage is, and its size.
    random: Draw | None

    def __init__(self, operator: Operator, storages: Storages) -> None:
        self.operator, self._storages = operator, storages
        self.overwrites: list[int] = []
        self.fingerprint: Any = None  # Of its first result, if it checks that itself.
        self._flags = torch_flags.current(on_gpu=bool(storages.home))

    def __str__(self) -> str:
        return str(self.operator.function)

    def __call__(self, data: list[Any]) -> list[Any]:
        def tensor(each: _Input) -> Any:
            storage, layout = data[each[0]], each[1]
            if storage.nbytes() < _extent(layout):  # PyTorch would grow it, with any bytes.
                raise RecomputeError(
                    f"the storage of an input that is needed to recompute {self} has been resized "
                    "outside the step: do that inside it, or after the backward pass"
                )
            return tensor_over(storage, layout)

        home = self._storages.home
        # As it was recorded: below autocast and vmap, and with gradients on, which kernels look at.
        with (
            unwatched(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._DisableFuncTorch(),
            torch._C._ExcludeDispatchKeyGuard(_VMAP),
            torch.enable_grad(),
            torch_flags.restored(self._flags, on_gpu=bool(home)),
            torch.cuda.StreamContext(home) if home else unwatched(),
        ):
            args = replace(self.args, _Input, tensor)
            values = replace(self.kwargs.values(), _Input, tensor)
            kwargs = dict(zip(self.kwargs, values, strict=True))
            if self.random:
                result = self.random.again(args, kwargs)
            else:
                result = self.operator.call(*args, **kwargs)
            if self.operator.is_blank:
                result.zero_()
            watch_again(tensors_in(args))
        outputs = list(tensors_in([result]))
        new = [outputs[at].untyped_storage() for at, _ in self.results]
        if [each.nbytes() for each in new] != [size for _, size in self.results]:
            raise mismatch(self)
        if self.fingerprint is not None and not self._storages.matches(new[0], self.fingerprint):
            raise mismatch(self)
        return [*(data[at] for at in self.overwrites), *new]


class CatalogueWriter:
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
        if exposed := is_exposed(storage, tensor):
            unwatch(storage)
            # Weights that are mapped from a file look the same, and are too large to copy.
            exposed = storage.nbytes() <= self._size // _COPIED_SHARE
            if not (exposed or _is_parameter(_base_of(tensor))):
                ledger.will_write(cell)
                raise _Unrepeatable
        if exposed:
            ledger.will_write(cell)
        if cell.value and cell.value.recipe:
            return cell.value  # type: ignore[no-any-return]
        if not read:
            raise _Unrepeatable
        # It has no recipe, so it must be had again as it is now: itself, or a copy.
        ours, base = cell.size > ledger.minimum, _base_of(tensor)
        learned = _is_parameter(base) or (base.requires_grad and not cell.size)
        if exposed or not (ours or learned or storage.nbytes() > self._size):
            if cell.version != tensor._version:
                cell.version, cell.snapshot = tensor._version, nothing
            keep = ledger.snapshot(cell, storages)
        else:
            keep = ledger.keep(cell, storages)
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
