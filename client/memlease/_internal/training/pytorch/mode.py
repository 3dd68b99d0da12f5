"""The adapter for PyTorch. A dispatch mode sees each operator, and hooks hold what autograd saves.

A storage is evicted only when those hooks alone refer to it, so no tensor that a program can name
is ever without its data.
"""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo  # Meta kernels load it, and its memory should not be part of a step.
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from memlease._internal import native
from memlease._internal.hooks import torch_cache
from memlease._internal.training.dtr.recipes import Recipe
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.lms.swapper import Swapper
from memlease._internal.training.pytorch import saved as torch_saved
from memlease._internal.training.pytorch import writes as torch_writes
from memlease._internal.training.pytorch.backend import Storages, host_storages, is_plain, use_count
from memlease._internal.training.pytorch.convolution import in_two_parts, saved_input
from memlease._internal.training.pytorch.operators import Estimate, Operator, tensors_in
from memlease._internal.training.pytorch.recording import CatalogueWriter
from memlease._internal.training.pytorch.rng import Draw, can_draw_again
from memlease._internal.training.pytorch.saved import Evictable, Held, is_bare
from memlease._internal.training.scope import HOST, Scope
from memlease._internal.training.storage.tier import Tier
from memlease._internal.training.storage.tracker import Cell, Ledger

_Tensor = torch.Tensor
_NO_DISPATCH = _Tensor.__torch_dispatch__
_has_storage = torch._C._has_storage
_GPU_TIMINGS = 2  # Of each shape of call. Each waits for the GPU, and the first may be tuning.
_HOST_TIMINGS = 16
_TIDY_AT = 4096  # References to saved tensors, of which most may be dead.
_OVERRUN_PASSES = 2  # A step that is above its limit ends after so many backward passes.

_operators: dict[int, Operator] = {}  # By id, which is quicker than an operator's own hash.


native.hook_torch_host(torch_cache.library("c10"), None)


def watch(scope: Scope[Any], exits: contextlib.ExitStack) -> None:
    mode = _Mode(scope)
    exits.enter_context(torch_writes.listening(mode))
    exits.callback(mode.hold_originals)
    hooks = _beneath_outer_hooks(mode.pack)
    exits.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
    # TorchScript's optimised graphs would hold all that they save until they return.
    exits.enter_context(torch.jit.optimized_execution(False))
    exits.enter_context(mode)


def unwatch(ledger: Ledger) -> None:
    """PyTorch's CUDA allocator ignores `record_stream` on a marked storage, so none may stay so."""
    for cell in list(ledger.cells.values()):
        if isinstance(storage := cell(), torch.UntypedStorage):
            torch_writes.unwatch(storage)


def _unpack(saved: Held) -> Any:
    return saved.unpack()


def _beneath_outer_hooks(pack: Callable[[Any], Held]) -> tuple[Any, Any]:
    """Only the innermost hooks run. The program's go first, and a tensor that they give is ours."""
    outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if outer is None or outer[1] is _unpack:
        return pack, _unpack

    def pack_both(tensor: Any) -> tuple[bool, Any]:
        packed = outer[0](tensor)
        return (True, pack(packed)) if isinstance(packed, _Tensor) else (False, packed)

    return pack_both, lambda saved: outer[1](_unpack(saved[1]) if saved[0] else saved[1])


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, scope: Scope[Ledger]) -> None:
        super().__init__()
        self._scope = scope
        self._storages = {HOST: host_storages()}
        self._passes, self._in_backward = 0, False  # Counted only above the limit.
        self._saved: list[weakref.ref[Held]] = []
        self._tidy_at = _TIDY_AT

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper is slow, and would hide that the compiler is at work.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code runs as it is, and only what it saves is managed.

    def pack(self, tensor: Any) -> Held:
        saved = self._hold(tensor)
        if len(self._saved) > self._tidy_at:
            self._saved = [each for each in self._saved if each()]
            self._tidy_at = 2 * len(self._saved) + _TIDY_AT
        self._saved.append(weakref.ref(saved))
        return saved

    def hold_originals(self) -> None:
        while self._saved:
            if saved := self._saved.pop()():
                saved.hold_original()

    def _hold(self, tensor: Any) -> Held:
        manageable = self._scope.watching and is_bare(tensor) and _has_storage(tensor)
        if not (manageable and (tensor.is_cpu or tensor.is_cuda)):
            return Held(tensor)
        device, storage = tensor.get_device(), tensor.untyped_storage()
        ledger = self._scope.ledger(device)
        if not (ledger and is_plain(tensor)):
            return Held(tensor)
        storages, cell = self._storages_on(device), ledger.find(storage)
        counted = cell and cell.size
        wanted = counted > ledger.minimum if counted else _may_be_compiled_result(tensor, storage)
        if not (wanted and storages.is_at_home):
            return Held(tensor)
        with ledger.lock:
            recomputes = isinstance(ledger, Rematerialiser) and ledger
            cell = cell or ledger.track(storage, 0)
            saved = Evictable(tensor, ledger, cell, storages, recomputes and recomputes.interest())
            if not counted:
                ledger.count_when_idle(saved.hand_over())
            elif recomputes:
                recomputes.defer(saved)
            else:
                saved.hand_over()
        return saved

    def will_lend(self, storage: Any) -> None:
        if (ledger := self._ledger_of(storage)) and (cell := ledger.find(storage)):
            with ledger.lock:
                ledger.will_write(cell)

    @contextlib.contextmanager
    def resizing(self, storage: Any, size: int) -> Iterator[None]:
        self.will_lend(storage)
        ledger = self._ledger_of(storage)
        cell = ledger and ledger.find(storage)
        is_ours = (cell and cell.size) or (not storage.nbytes() and self._is_on_this_thread())
        if ledger and is_ours:
            with ledger.lock:
                ledger.make_room(max(size - storage.nbytes(), 0))
        yield
        if ledger and is_ours:
            with ledger.lock:
                ledger.resize(cell or ledger.track(storage, 0), size)

    def _is_on_this_thread(self) -> bool:
        return self in _get_current_dispatch_mode_stack()

    def _ledger_of(self, storage: Any) -> Ledger | None:
        device = {"cpu": HOST, "cuda": storage.device.index}.get(storage.device.type)
        if device is None or not self._scope.watching:
            return None
        return self._scope.ledgers.get(device)

    def _storages_on(self, device: int) -> Storages:
        if device not in self._storages:
            self._storages[device] = Storages(device)
        return self._storages[device]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiler = eval_frame.set_eval_frame(None)
        try:
            operator = _operators.get(id(func))
            if operator is None:
                if not isinstance(func, torch._ops.OpOverload):
                    return func(*args, **kwargs or {})
                operator = _operators[id(func)] = Operator(func)
            if operator.is_harmless or not self._scope.watching:
                return operator.call(*args, **kwargs) if kwargs else operator.call(*args)
            if types and any(kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
                return NotImplemented  # The subclass goes first, and its own operators come here.
            try:
                return self._dispatch(operator, args, kwargs or {})
            except RuntimeError as error:
                # The kernel of `ctc_loss` asks for an address where a mark cannot be cleared.
                if "ParallelGuard" not in str(error) or operator.writes or operator.needs_addresses:
                    raise
            operator.needs_addresses, operator.is_repeatable = True, False
            return self._dispatch(operator, args, kwargs or {})
        finally:
            eval_frame.set_eval_frame(compiler)

    def _dispatch(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.needs_addresses:
            for tensor in tensors_in([args, list(kwargs.values())]):
                torch_writes.lend(tensor)
        estimate = operator.estimate(args, kwargs)
        device = estimate.device
        ledger = None if device is None else self._scope.ledger(device)
        if ledger is None or device is None:
            self._announce(operator, args, kwargs)
            return operator.call(*args, **kwargs)
        storages = self._storages_on(device)
        with ledger.lock:
            ledger.may_overrun = True
            if ledger.overrun:
                self._end_overrun_in_time(ledger)
            if estimate.size > ledger.minimum or operator.writes or operator.is_batch_norm:
                return self._run(operator, args, kwargs, estimate, ledger, storages)
            ledger.make_room(estimate.size)
            try:
                result = _call(operator, args, kwargs, ledger)
            except (MemoryError, RuntimeError) as error:
                if not (operator.may_be_retried and ledger.recover(error, estimate.size)):
                    raise
                result = ledger.attempt(
                    estimate.size, lambda: _call(operator, args, kwargs, ledger)
                )
            _track(result, estimate, ledger)
            return result

    def _end_overrun_in_time(self, ledger: Ledger) -> None:
        """A block may hold a whole training loop."""
        in_backward = _in_backward()
        self._passes += self._in_backward and not in_backward
        self._in_backward = in_backward
        if self._passes > _OVERRUN_PASSES and (error := ledger.shortfall()):
            raise error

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
        if records and _is_repeatable(operator, args, storages):
            assert isinstance(ledger, Rematerialiser)
            scribe = CatalogueWriter(ledger, storages, size)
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

        # Fresh pages take no memory until they are touched, but the heap's idle ones do.
        trims = operator.wastes_a_result and ledger.footprint and not ledger.fits(2 * size)
        if trims:
            native.trim_step_heap()
        draw = Draw(operator, storages, args, kwargs) if operator.is_random and recipe else None
        timed = records and estimate.timings < (_GPU_TIMINGS if storages.home else _HOST_TIMINGS)
        while True:
            began = _clock(storages) if timed else 0
            try:
                result = draw.first(args, kwargs) if draw else _call(operator, args, kwargs, ledger)
                break
            except (MemoryError, RuntimeError) as error:
                if not (operator.may_be_retried and ledger.recover(error, estimate.size)):
                    raise
        if trims:
            native.trim_step_heap()
        if timed:
            estimate.cost = min(estimate.cost, _clock(storages) - began)
            estimate.timings += 1

        if written and (grown := _count_growth(written, before, ledger)) is not None:
            recipe, new = None, _track(result, estimate, ledger, grown)
        else:
            new = _track(result, estimate, ledger)
        if records:
            assert isinstance(ledger, Rematerialiser)
            cells = _complete(recipe, ledger, result, new, written) if recipe else []
            if recipe:
                call: Any = recipe.run
                call.random, recipe.spare = draw, estimate.spare
                torch_writes.watch_again(tensors_in(args))
            ledger.record(recipe, cells, estimate.cost, size)
        return result

    def _announce(self, operator: Operator, args: Any, kwargs: Any) -> None:
        """Tells the ledgers what is about to be written to."""
        writes = operator.writes and not operator.only_reshapes
        written = operator.written(args, kwargs) if writes else []
        if operator.is_batch_norm and args[5]:
            written += tensors_in(args[3:5])
        for tensor in written:
            ledger = self._scope.ledgers.get(tensor.get_device())
            if ledger and _has_storage(tensor) and (cell := ledger.find(tensor.untyped_storage())):
                with ledger.lock:
                    ledger.will_write(cell)
                torch_writes.unwatch(cell())


def _call(operator: Operator, args: Any, kwargs: Any, ledger: Ledger) -> Any:
    if operator.is_native:
        return operator.call(*args, **kwargs)
    try:
        ledger.lock.release()  # A custom operator may wait for a thread that needs it.
        return operator.call(*args, **kwargs)
    finally:
        ledger.lock.acquire()


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _is_repeatable(operator: Operator, args: Any, storages: Storages) -> bool:
    on_gpu = bool(storages.home)
    return (
        operator.is_repeatable
        and torch.is_grad_enabled()  # Or the backward pass and the optimizer would be recorded.
        and not operator.may_vary(args, on_gpu=on_gpu)
        and (not operator.is_random or can_draw_again(operator, storages))
        # Autograd records a gradient's streams itself, which it cannot do for a watched one.
        and not (on_gpu and _in_backward())
    )


def _may_be_compiled_result(tensor: Any, storage: Any) -> bool:
    """Compiled code allocates without the dispatcher."""
    base = tensor if tensor._base is None else tensor._base
    return bool(storage.nbytes() >= Tier.least and is_bare(base) and storage.resizable())


def _count_growth(written: list[Any], before: list[int], ledger: Ledger) -> int | None:
    """Gives the bytes that their storages have grown by, or None if none has changed in size."""
    grown = None
    for tensor, was in zip(written, before, strict=True):
        if _has_storage(tensor) and (storage := tensor.untyped_storage()).nbytes() != was:
            grown = (grown or 0) + max(storage.nbytes() - was, 0)
            if (cell := ledger.find(storage)) or (not was and use_count(storage._cdata) == 2):
                ledger.resize(cell or ledger.track(storage, 0), storage.nbytes())
                ledger.recheck()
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
    recipe: Recipe, ledger: Ledger, result: Any, new: list[tuple[int, Cell]], written: list[Any]
) -> list[Cell]:
    """Gives the cells of the outputs that it can make again: first those that it overwrote."""
    call: Any = recipe.run
    call.results = []
    cells: list[Cell] = []
    for tensor in written:
        if (cell := ledger.find(tensor.untyped_storage())) and all(cell is not c for c in cells):
            torch_writes.watch(cell(), tensor)
            cells.append(cell)
    outputs = (result,) if isinstance(result, _Tensor) else list(tensors_in([result]))
    first_size = new[0][1].size if new and not new[0][0] and _is_dense(outputs[0]) else 0
    for at, cell in new:
        tensor = outputs[at]
        # A workspace has bytes that nothing sets, so the first result's fingerprint stands for it.
        # A small one is kept, since that costs less.
        is_mask = not tensor.is_floating_point() and tensor.shape == outputs[0].shape
        is_workspace = at and not is_mask
        if is_workspace and 0 < first_size <= cell.size and not recipe.checks_itself:
            call.fingerprint, recipe.checks_itself = recipe.kind.fingerprint(new[0][1]()), True
        if _is_dense(tensor) and (recipe.checks_itself or not is_workspace):
            if call.operator.is_blank:
                tensor.zero_()
            torch_writes.watch(cell(), tensor)
            call.results.append((at, cell.size))
            cells.append(cell)
    return cells


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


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
_hide_from_compiler(
    _Mode.pack, _unpack, torch_saved.saved_tensors, *torch_writes.ENTRY_POINTS, callees=True
)
