"""Recording an operator's call as a recipe for DTR, and repeating it with the same result."""

from typing import Any

import torch

from memlease._internal.training.dtr.recipes import Recipe, Value
from memlease._internal.training.dtr.rematerialiser import (
    RecomputeError,
    Rematerialiser,
    mismatch_error,
)
from memlease._internal.training.pytorch import flags, special_cases, writes
from memlease._internal.training.pytorch.backend import TorchBackend
from memlease._internal.training.pytorch.operators import Operator
from memlease._internal.training.pytorch.rng import RandomCall, can_repeat
from memlease._internal.training.pytorch.tensors import (
    Layout,
    base_of,
    has_storage,
    is_plain,
    layout_of,
    no_dispatch,
    replace,
    tensor_over,
    tensors_in,
)
from memlease._internal.training.storage.handles import Entry, Handle, dead_ref

_Tensor = torch.Tensor
# Batched gradients run the backward pass under one of these keys, which refuse random operators.
_VMAP = torch._C.DispatchKeySet(torch._C._parse_dispatch_key("VmapMode")).add(
    torch._C._parse_dispatch_key("FuncTorchVmapMode")
)

_COPY_DIVISOR = 8  # An exposed input is copied if it is at most an eighth of the result's size.


class _Input(tuple[int, Layout]):
    """Stands for a tensor argument: its storage's position among the inputs, and its layout."""

    __slots__ = ()


class _Unrepeatable(Exception):
    """An argument could not be reproduced, so the call gets no recipe."""


class _RecordedCall:
    """Repeats an operator's call on its inputs' storages. It is a recipe's `run`."""

    __slots__ = (
        *("_backend", "_flags", "args", "fingerprint", "kwargs", "operator", "overwrites"),
        *("random", "results"),
    )
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[tuple[int, int]]  # Each new storage's position in the result, and its size.
    random: RandomCall | None

    def __init__(self, operator: Operator, backend: TorchBackend) -> None:
        self.operator, self._backend = operator, backend
        self.overwrites: list[int] = []
        self.fingerprint: Any = None  # It is set if the call verifies its first output itself.
        self._flags = flags.current(on_gpu=bool(backend.stream))

    def __str__(self) -> str:
        return str(self.operator.function)

    def __call__(self, data: list[Any]) -> list[Any]:
        def tensor(each: _Input) -> Any:
            storage, layout = data[each[0]], each[1]
            if storage.nbytes() < _extent(layout):  # PyTorch would pad it with garbage.
                raise RecomputeError(
                    f"the storage of an input that is needed to recompute {self} has been resized "
                    "outside the step: resize it inside the step, or after the backward pass"
                )
            return tensor_over(storage, layout)

        stream = self._backend.stream
        # These are the conditions of the first call: below autocast and vmap, and with gradients
        # enabled, which some kernels check.
        with (
            no_dispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._DisableFuncTorch(),
            torch._C._ExcludeDispatchKeyGuard(_VMAP),
            torch.enable_grad(),
            flags.restored(self._flags, on_gpu=bool(stream)),
            torch.cuda.StreamContext(stream) if stream else no_dispatch(),
        ):
            args = replace(self.args, _Input, tensor)
            values = replace(self.kwargs.values(), _Input, tensor)
            kwargs = dict(zip(self.kwargs, values, strict=True))
            if self.random:
                result = self.random.repeat(args, kwargs)
            else:
                result = self.operator.call(*args, **kwargs)
            if self.operator.is_uninitialised:
                result.zero_()
            writes.watch_again(tensors_in(args))
        outputs = list(tensors_in([result]))
        new = [outputs[at].untyped_storage() for at, _ in self.results]
        if [each.nbytes() for each in new] != [size for _, size in self.results]:
            raise mismatch_error(self)
        if self.fingerprint is not None and not self._backend.matches(new[0], self.fingerprint):
            raise mismatch_error(self)
        return [*(data[at] for at in self.overwrites), *new]


def start_recording(
    tracker: Rematerialiser,
    backend: TorchBackend,
    size: int,
    operator: Operator,
    args: Any,
    kwargs: Any,
    written: list[Any],
) -> "Recorder | None":
    """Record the inputs of a call that is about to run, or return None if it is unrepeatable."""
    on_gpu = bool(backend.stream)
    if (
        not operator.is_repeatable
        or not torch.is_grad_enabled()  # This leaves out the backward pass and the optimizer.
        or operator.is_nondeterministic(args, on_gpu=on_gpu)
        or (operator.is_random and not can_repeat(operator, backend))
        # In a backward pass, autograd calls `record_stream`, which a watched storage would ignore.
        or (on_gpu and torch._C._current_graph_task_id() != -1)
    ):
        return None
    recorder = Recorder(tracker, backend, size, operator)
    try:
        recorder.add_arguments(args, kwargs, written)
    except _Unrepeatable:
        return None
    return recorder


class Recorder:
    """Builds one call's recipe: the inputs before the call runs, and the outputs afterwards."""

    __slots__ = ("_backend", "_call", "_inputs", "_positions", "_roots", "_size", "_tracker")

    def __init__(
        self, tracker: Rematerialiser, backend: TorchBackend, size: int, operator: Operator
    ) -> None:
        self._tracker, self._backend, self._size = tracker, backend, size
        self._call = _RecordedCall(operator, backend)
        self._positions: dict[int, int] = {}  # Each input's position, by the id of its storage.
        self._inputs: list[Value] = []
        self._roots: list[Handle] = []

    def add_arguments(self, args: Any, kwargs: Any, written: list[Any]) -> None:
        call = self._call
        for tensor in written:
            at = self._add_input(tensor, is_written=True)[0]
            if at not in call.overwrites:
                call.overwrites.append(at)
        if call.operator.is_batch_norm:
            call.args = special_cases.record_batch_norm(args, self._add_input)
        else:
            call.args = replace(args, _Tensor, self._add_input)
        call.kwargs = kwargs and dict(
            zip(kwargs, replace(kwargs.values(), _Tensor, self._add_input), strict=True)
        )

    def finish(
        self,
        result: Any,
        new: list[tuple[int, Entry]],
        written: list[Any],
        random: RandomCall | None,
        workspace: int,
    ) -> tuple[Recipe, list[Entry]]:
        """Return the recipe and the outputs that it can recompute, the overwritten ones first."""
        call, backend = self._call, self._backend
        call.random, call.results = random, []
        recipe = Recipe(call, backend, self._inputs, self._roots, call.overwrites, workspace)
        entries: list[Entry] = []
        for tensor in written:
            entry = self._tracker.find(tensor.untyped_storage())
            if entry and all(entry is not other for other in entries):
                writes.watch(entry(), tensor)
                entries.append(entry)
        outputs = (result,) if isinstance(result, _Tensor) else list(tensors_in([result]))
        first_size = new[0][1].size if new and not new[0][0] and _is_dense(outputs[0]) else 0
        for at, entry in new:
            tensor = outputs[at]
            # An auxiliary output may contain uninitialised bytes, so it is verified through the
            # first output's fingerprint. A small one is never evicted, because that is cheaper.
            is_mask = not tensor.is_floating_point() and tensor.shape == outputs[0].shape
            is_auxiliary = at and not is_mask
            if is_auxiliary and 0 < first_size <= entry.size and not recipe.checks_itself:
                call.fingerprint, recipe.checks_itself = backend.fingerprint(new[0][1]()), True
            if _is_dense(tensor) and (recipe.checks_itself or not is_auxiliary):
                if call.operator.is_uninitialised:
                    tensor.zero_()
                writes.watch(entry(), tensor)
                call.results.append((at, entry.size))
                entries.append(entry)
        return recipe, entries

    def _add_input(self, tensor: Any, *, is_written: bool = False) -> Any:
        """Add the tensor's storage to the inputs, and return what replaces it in the call."""
        if not (is_plain(tensor) and has_storage(tensor)) or tensor.is_inference():
            raise _Unrepeatable
        if tensor.device != self._backend.device:
            if not tensor.is_cpu or tensor.dim():
                raise _Unrepeatable
            with no_dispatch():
                return tensor.detach().clone()
        storage = tensor.untyped_storage()
        at = self._positions.get(id(storage))
        if at is None:
            value = self._value_of(tensor, storage, is_written=is_written)
            at = self._positions[id(storage)] = len(self._inputs)
            self._inputs.append(value)
        return _Input((at, layout_of(tensor)))

    def _value_of(self, tensor: Any, storage: Any, *, is_written: bool) -> Value:
        tracker, backend = self._tracker, self._backend
        entry = tracker.find(storage) or tracker.track(storage, 0)
        must_copy = False
        if writes.is_exposed(storage, tensor):
            writes.unwatch(storage)
            must_copy = storage.nbytes() <= self._size // _COPY_DIVISOR
            # A parameter that is mapped from a file looks exposed. A large one is trusted.
            if must_copy:
                tracker.will_write(entry)
            elif not _is_parameter(base_of(tensor)):
                tracker.will_write(entry)
                raise _Unrepeatable
        if entry.value and entry.value.recipe:
            return entry.value  # type: ignore[no-any-return]
        if is_written:
            raise _Unrepeatable
        # The input cannot be recomputed, so the recipe keeps either the storage or a copy of it.
        is_evictable, base = entry.size > tracker.min_size, base_of(tensor)
        is_weight = _is_parameter(base) or (base.requires_grad and not entry.size)
        if must_copy or not (is_evictable or is_weight or storage.nbytes() > self._size):
            if entry.version != tensor._version:
                entry.version, entry.private_copy = tensor._version, dead_ref
            handle = tracker.private_copy(entry, backend)
        else:
            handle = tracker.handle_for(entry, backend)
        self._roots.append(handle)
        return handle.value  # type: ignore[no-any-return]


def _extent(layout: Layout) -> int:
    """Return the size of the smallest storage that a tensor with this layout fits in."""
    dtype, offset, shape, strides = layout
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return int((last + 1) * dtype.itemsize) if all(shape) else 0


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def _is_parameter(tensor: Any) -> bool:
    return issubclass(type(tensor), torch.nn.Parameter)  # `isinstance` is slower.
