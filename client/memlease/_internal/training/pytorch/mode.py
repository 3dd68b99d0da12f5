"""The dispatch mode, which makes room for each operator, runs it, and tracks its results."""

from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

from memlease._internal import native
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.lms.swapper import Swapper
from memlease._internal.training.pytorch import convolution, special_cases, writes
from memlease._internal.training.pytorch.backend import Backends, TorchBackend
from memlease._internal.training.pytorch.custom_functions import CustomFunctions
from memlease._internal.training.pytorch.operators import Estimate, Operator
from memlease._internal.training.pytorch.recording import start_recording
from memlease._internal.training.pytorch.rng import RandomCall
from memlease._internal.training.pytorch.tensors import has_storage, tensors_in, use_count
from memlease._internal.training.storage.handles import Entry
from memlease._internal.training.storage.tracker import Tracker, TrackerScope

_Tensor, _is_grad_enabled = torch.Tensor, torch.is_grad_enabled
_DEFAULT_DISPATCH = _Tensor.__torch_dispatch__
# How many calls with the same shapes are timed. On a GPU, each timing waits for the stream.
_GPU_TIMINGS, _HOST_TIMINGS = 2, 16
_OVERRUN_PASSES = 2  # A step that has exceeded its limit may run this many more backward passes.

_operators: dict[int, Operator] = {}  # The key is an id, which is faster than an operator's hash.


class TrackingMode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(
        self, scope: TrackerScope[Tracker], backends: Backends, functions: CustomFunctions
    ) -> None:
        super().__init__()
        self._scope, self._backends, self._functions = scope, backends, functions
        self._passes, self._in_backward = 0, False  # These are updated only during an overrun.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's wrapper is slow, and would hide that the compiler is running.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code runs unchanged, and only the tensors that it saves are managed.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compiler = eval_frame.set_eval_frame(None)
        try:
            operator = _operators.get(id(func))
            if operator is None:
                if not isinstance(func, torch._ops.OpOverload):
                    return func(*args, **kwargs or {})
                operator = _operators[id(func)] = Operator(func)
            if not _is_grad_enabled():
                self._functions.note_operator_without_gradients()
            if operator.needs_no_tracking or not self._scope.active:
                return operator.call(*args, **kwargs) if kwargs else operator.call(*args)
            if types and any(kind.__torch_dispatch__ is not _DEFAULT_DISPATCH for kind in types):
                return NotImplemented  # The subclass runs first, and its operators then come here.
            try:
                return self._dispatch(operator, args, kwargs or {})
            except RuntimeError as error:
                may_retry = not (operator.writes or operator.exposes_arguments)
                if not (may_retry and special_cases.failed_on_watched_storage(error)):
                    raise
            operator.exposes_arguments, operator.is_repeatable = True, False
            return self._dispatch(operator, args, kwargs or {})
        finally:
            eval_frame.set_eval_frame(compiler)

    def _dispatch(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        if operator.exposes_arguments:
            for tensor in tensors_in([args, list(kwargs.values())]):
                writes.expose(tensor)
        estimate = operator.estimate(args, kwargs)
        device = estimate.device
        tracker = None if device is None else self._scope.tracker(device)
        if tracker is None or device is None:
            self._report_writes(operator, args, kwargs)
            return operator.call(*args, **kwargs)
        backend = self._backends[device]
        with tracker.lock:
            tracker.may_overrun = True
            if tracker.overrun:
                self._stop_long_overrun(tracker)
            if estimate.size > tracker.min_size or operator.writes or operator.is_batch_norm:
                return self._dispatch_slowly(operator, args, kwargs, estimate, tracker, backend)
            tracker.make_room(estimate.size)
            result = _run(operator, args, kwargs, estimate, tracker)
            _track_results(result, estimate, tracker)
            return result

    def _dispatch_slowly(
        self,
        operator: Operator,
        args: Any,
        kwargs: Any,
        estimate: Estimate,
        tracker: Tracker,
        backend: TorchBackend,
    ) -> Any:
        """Run an operator that writes or has a large result, and record it if DTR is in use."""
        size, written, old_sizes = estimate.size, [], []
        if operator.writes:
            written = operator.written(args, kwargs)
            old_sizes = [
                each.untyped_storage().nbytes() if has_storage(each) else 0 for each in written
            ]
            size = max([size, *old_sizes])
        is_large = size > tracker.min_size and not operator.only_reshapes
        dtr = recorder = None
        if is_large and isinstance(tracker, Rematerialiser) and backend.is_current_stream:
            dtr = tracker
            recorder = start_recording(dtr, backend, size, operator, args, kwargs, written)
        if written or operator.is_batch_norm:
            self._report_writes(operator, args, kwargs)

        tracker.make_room(estimate.size, estimate.workspace)
        if (
            estimate.workspace
            and isinstance(tracker, Swapper)
            and not tracker.fits(estimate.size + estimate.workspace)
            and (saved := convolution.saved_input(operator.function, args))
        ):
            return convolution.split_backward(
                lambda part: self._dispatch(operator, part, kwargs), args, saved
            )

        # An allocation that is never touched takes no memory, unless it reuses idle pages.
        trims = operator.allocates_twice and tracker.host and not tracker.fits(2 * size)
        if trims:
            native.trim_step_heap()
        random = None
        if recorder and operator.is_random:
            random = RandomCall(operator, backend, args, kwargs)
        is_timed = dtr and estimate.timings < (_GPU_TIMINGS if backend.stream else _HOST_TIMINGS)
        timed_on = backend if is_timed else None
        result = _run(operator, args, kwargs, estimate, tracker, random, timed_on)
        if trims:
            native.trim_step_heap()

        grown = _count_growth(written, old_sizes, tracker) if written else None
        new = _track_results(result, estimate, tracker, grown or 0)
        if dtr and recorder and grown is None:
            recipe, outputs = recorder.finish(result, new, written, random, estimate.workspace)
            writes.watch_again(tensors_in(args))
            dtr.record(recipe, outputs, estimate.cost, size)
        elif dtr:
            dtr.record(None, [], estimate.cost, size)
        return result

    def _report_writes(self, operator: Operator, args: Any, kwargs: Any) -> None:
        """Tell the trackers which storages the operator is about to write."""
        writes_data = operator.writes and not operator.only_reshapes
        written = operator.written(args, kwargs) if writes_data else []
        if operator.is_batch_norm:
            written += special_cases.updated_statistics(args)
        for tensor in written:
            tracker = self._scope.trackers.get(tensor.get_device())
            entry = tracker and has_storage(tensor) and tracker.find(tensor.untyped_storage())
            if tracker and entry:
                with tracker.lock:
                    tracker.will_write(entry)
                writes.unwatch(entry())

    def _stop_long_overrun(self, tracker: Tracker) -> None:
        """Raise the overrun's error early, as a `with` block may contain a whole training loop."""
        in_backward = torch._C._current_graph_task_id() != -1
        self._passes += self._in_backward and not in_backward
        self._in_backward = in_backward
        if self._passes > _OVERRUN_PASSES and (error := tracker.overrun_error()):
            raise error


def _run(
    operator: Operator,
    args: Any,
    kwargs: Any,
    estimate: Estimate,
    tracker: Tracker,
    random: RandomCall | None = None,
    timed_on: TorchBackend | None = None,
) -> Any:
    """Call the operator, and call it again after evictions if it runs out of memory."""
    while True:
        began = timed_on.clock() if timed_on else 0
        try:
            if random:
                result = random.run(args, kwargs)
            elif operator.is_native:
                result = operator.call(*args, **kwargs)
            else:
                result = _call_unlocked(operator, args, kwargs, tracker)
            break
        except (MemoryError, RuntimeError) as error:
            if not (operator.may_be_retried and tracker.evict_after_oom(error, estimate.size)):
                raise
    if timed_on:
        estimate.cost = min(estimate.cost, timed_on.clock() - began)
        estimate.timings += 1
    return result


def _call_unlocked(operator: Operator, args: Any, kwargs: Any, tracker: Tracker) -> Any:
    """Call a custom operator without the lock, as it may wait for a thread that needs the lock."""
    try:
        tracker.lock.release()
        result = operator.call(*args, **kwargs)
    finally:
        tracker.lock.acquire()
    for tensor in filter(has_storage, tensors_in([result])):
        writes.note_kernel(tensor.untyped_storage())
    return result


def _count_growth(written: list[Any], old_sizes: list[int], tracker: Tracker) -> int | None:
    """Recount resized storages. Return the bytes that they grew, or None if none was resized."""
    grown = None
    for tensor, old in zip(written, old_sizes, strict=True):
        if has_storage(tensor) and (storage := tensor.untyped_storage()).nbytes() != old:
            grown = (grown or 0) + max(storage.nbytes() - old, 0)
            if (entry := tracker.find(storage)) or (not old and use_count(storage._cdata) == 2):
                tracker.resize(entry or tracker.track(storage, 0), storage.nbytes())
                tracker.enforce_limit()
    return grown


def _track_results(
    result: Any, estimate: Estimate, tracker: Tracker, grown: int = 0
) -> list[tuple[int, Entry]]:
    """Count new storages and correct the estimate. Return each one's position and entry."""
    new, total = [], grown
    outputs = (result,) if isinstance(result, _Tensor) else tensors_in([result])
    for at, tensor in enumerate(outputs):
        if has_storage(tensor) and tensor.get_device() == estimate.device:
            storage = tensor.untyped_storage()
            # A new storage has two users: the tensor, and the Python object in `storage`.
            if use_count(storage._cdata) == 2 and tensor._use_count() == 1:
                size = storage.nbytes()
                new.append((at, tracker.track(storage, size)))
                total += size
    if total != estimate.size:
        estimate.size, was_too_low = total, total > estimate.size
        if was_too_low:
            tracker.enforce_limit()
    return new
