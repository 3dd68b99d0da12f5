"""The adapter for PyTorch. A dispatch mode sees each operator, and hooks hold what autograd saves.

A storage is evicted only when those hooks alone refer to it, so no tensor that a program can name
is ever without its data.
"""

import contextlib
import time
import warnings
from typing import Any

import torch
import torch._dynamo  # Meta kernels load it, and its memory should not be part of a step.
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from memlease.training.ledger import Cell, Ledger
from memlease.training.recipes import Recipe
from memlease.training.remat import Rematerialiser
from memlease.training.scope import HOST, Scope
from memlease.training.swapper import Swapper
from memlease.training.torch_convolution import in_two_parts, saved_input
from memlease.training.torch_operators import Estimate, Operator, tensors_in
from memlease.training.torch_recipes import Draw, Scribe, catch_up
from memlease.training.torch_storages import (
    Evictable,
    Held,
    Storages,
    host_storages,
    is_plain,
    use_count,
)

_Tensor = torch.Tensor
_NO_DISPATCH = _Tensor.__torch_dispatch__
_has_storage = torch._C._has_storage
_GPU_TIMINGS = 2  # Of each shape of call. Each waits for the GPU, and the first may be tuning.
_HOST_TIMINGS = 16

_operators: dict[int, Operator] = {}  # By id, which is quicker than an operator's own hash.


def watch(scope: Scope[Any], exits: contextlib.ExitStack) -> None:
    mode = _Mode(scope)
    exits.enter_context(torch.autograd.graph.saved_tensors_hooks(mode.pack, _unpack))
    exits.enter_context(mode)


def _unpack(saved: Held) -> Any:
    return saved.unpack()


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, scope: Scope[Ledger]) -> None:
        super().__init__()
        self._scope = scope
        self._storages = {HOST: host_storages()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper is slow, and would hide that the compiler is at work.

    def pack(self, tensor: Any) -> Held:
        device = tensor.get_device()
        storages = self._storages.get(device)
        ledger = storages and self._scope.watching and self._scope.ledger(device)
        if not (storages and ledger and _has_storage(tensor)):
            return Held(tensor)
        cell = ledger.find(tensor.untyped_storage())
        if not (cell and cell.size > ledger.minimum and is_plain(tensor) and storages.is_at_home):
            return Held(tensor)
        with ledger.lock:
            if isinstance(ledger, Rematerialiser):
                catch_up(ledger, cell, tensor, read=True)
                ledger.defer(saved := Evictable(tensor, ledger, cell, storages, ledger.interest()))
            else:
                (saved := Evictable(tensor, ledger, cell, storages, None)).hand_over()
        return saved

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiler = eval_frame.set_eval_frame(None)
        try:
            if compiler:
                warnings.warn(
                    "torch.compile is off inside a memlease budget or schedule, which has to see "
                    "each operator: the code runs eagerly, within the limit",
                    stacklevel=2,
                )
            operator = _operators.get(id(func))
            if operator is None:
                if not isinstance(func, torch._ops.OpOverload):
                    return func(*args, **kwargs or {})
                operator = _operators[id(func)] = Operator(func)
            if operator.is_harmless or not self._scope.watching:
                return operator.call(*args, **kwargs) if kwargs else operator.call(*args)
            if types and any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
                return NotImplemented  # The subclass goes first, and its own operators come here.
            return self._dispatch(operator, args, kwargs or {})
        finally:
            eval_frame.set_eval_frame(compiler)

    def _dispatch(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        estimate = operator.estimate(args, kwargs)
        device = estimate.device
        ledger = None if device is None else self._scope.ledger(device)
        if ledger is None or device is None:
            self._announce(operator, args, kwargs)
            return operator.call(*args, **kwargs)
        if device not in self._storages:
            self._storages[device] = Storages(device)
        with ledger.lock:
            if estimate.size > ledger.minimum or operator.writes or operator.is_batch_norm:
                return self._run(operator, args, kwargs, estimate, ledger, self._storages[device])
            ledger.make_room(estimate.size)
            try:
                result = operator.call(*args, **kwargs)
            except (MemoryError, RuntimeError) as error:
                if not ledger.recover(error, estimate.size):
                    raise
                result = ledger.attempt(estimate.size, lambda: operator.call(*args, **kwargs))
            _track(result, estimate, ledger)
            return result

    def _run(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        estimate: Estimate,
        ledger: Ledger,
        storages: Storages,
    ) -> Any:
        size, written, before = estimate.size, [], []
        if operator.writes:
            written = operator.written(args, kwargs)
            before = [
                each.untyped_storage().nbytes() if _has_storage(each) else 0 for each in written
            ]
            size = max([size, *before])
        large = size > ledger.minimum and not operator.only_reshapes
        records = large and isinstance(ledger, Rematerialiser) and storages.is_at_home
        recipe = None
        # With gradients off this may be a custom function, whose own kernels write unseen.
        if records and operator.is_repeatable and torch.is_grad_enabled():
            assert isinstance(ledger, Rematerialiser)
            scribe = Scribe(ledger, storages, size)
            recipe = scribe.write(operator, args, kwargs, written)
        if written or operator.is_batch_norm:
            self._announce(operator, args, kwargs)
        ledger.make_room(estimate.size, estimate.spare)
        cramped = estimate.spare and not ledger.fits(estimate.size + estimate.spare)
        if (
            cramped
            and isinstance(ledger, Swapper)
            and (saved := saved_input(operator.function, args))
        ):
            return in_two_parts(lambda part: self._dispatch(operator, part, kwargs), args, saved)

        draw = Draw(storages, args, kwargs) if operator.is_random and large else None
        timed = records and estimate.timings < (_GPU_TIMINGS if storages.home else _HOST_TIMINGS)
        while True:
            began = _clock(storages) if timed else 0
            try:
                result = operator.call(*args, **kwargs)
                break
            except (MemoryError, RuntimeError) as error:
                if not (operator.may_be_retried and ledger.recover(error, estimate.size)):
                    raise
                if draw:
                    draw.rewind()
        if timed:
            estimate.cost = min(estimate.cost, _clock(storages) - began)
            estimate.timings += 1

        if written and (grown := _count_growth(written, before, ledger)) is not None:
            recipe, new = None, _track(result, estimate, ledger, grown)
        else:
            new = _track(result, estimate, ledger)
        if records:
            assert isinstance(ledger, Rematerialiser)
            cells = _complete(recipe, ledger, new, draw, estimate, written) if recipe else []
            ledger.record(recipe, cells, estimate.cost, size)
        return result

    def _announce(self, operator: Operator, args: Any, kwargs: Any) -> None:
        """Tells the ledgers what is about to be written to."""
        written = operator.written(args, kwargs) if operator.writes else []
        if operator.is_batch_norm and args[5]:
            written += tensors_in(args[3:5])
        for tensor in written:
            ledger = self._scope.ledgers.get(tensor.get_device())
            if ledger and _has_storage(tensor) and (cell := ledger.find(tensor.untyped_storage())):
                with ledger.lock:
                    if operator.only_reshapes:
                        cell.writes += 1
                    else:
                        ledger.will_write(cell)


def _count_growth(written: list[Any], before: list[int], ledger: Ledger) -> int | None:
    """Gives the bytes that their storages have grown by, or None if none has changed in size."""
    grown = None
    for tensor, was in zip(written, before, strict=True):
        if _has_storage(tensor) and (storage := tensor.untyped_storage()).nbytes() != was:
            grown = (grown or 0) + max(storage.nbytes() - was, 0)
            if (cell := ledger.find(storage)) or (not was and use_count(storage._cdata) == 2):
                ledger.resize(cell or ledger.track(storage, 0), storage.nbytes())
    return grown


def _track(
    result: Any, estimate: Estimate, ledger: Ledger, total: int = 0
) -> list[tuple[int, Cell]]:
    """Counts the new storages. Gives their cells, and where they are among the results."""
    new = []
    outputs = (result,) if isinstance(result, _Tensor) else tensors_in([result])
    for at, tensor in enumerate(outputs):
        if _has_storage(tensor) and tensor.get_device() == estimate.device:
            storage = tensor.untyped_storage()
            # A new one has two users: the tensor, and its object here.
            if use_count(storage._cdata) == 2 and tensor._use_count() == 1:
                size = storage.nbytes()
                new.append((at, ledger.track(storage, size)))
                total += size
    if total != estimate.size:
        estimate.size, short = total, total > estimate.size
        if short:
            ledger.recheck()
    return new


def _complete(
    recipe: Recipe,
    ledger: Ledger,
    new: list[tuple[int, Cell]],
    draw: Draw | None,
    estimate: Estimate,
    written: list[Any],
) -> list[Cell]:
    """Gives the cells of its outputs: first those that it overwrote."""
    call: Any = recipe.run
    call.random, recipe.spare = draw, estimate.spare
    call.results, cells = [], []
    if written:
        old = {id(storage := each.untyped_storage()): ledger.find(storage) for each in written}
        cells = list(filter(None, old.values()))
    for at, cell in new:
        call.results.append((at, cell.size))
        cells.append(cell)
    return cells


def _clock(storages: Storages) -> float:
    if storages.home:
        storages.home.synchronize()
    return time.perf_counter()


def _hide_from_compiler(*functions: Any, callees: bool) -> None:
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if callees else action.DEFAULT
    )
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


_hide_from_compiler(_Mode.__torch_dispatch__, callees=False)
_hide_from_compiler(_Mode.pack, _unpack, callees=True)
