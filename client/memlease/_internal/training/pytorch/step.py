"""Installing the adapter's hooks when a step opens, and removing them when it closes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo  # Meta kernels import it, and its memory should not count against a step.
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from memlease._internal import native
from memlease._internal.hooks import torch_cache
from memlease._internal.training.pytorch import saved, saved_hooks, writes
from memlease._internal.training.pytorch.backend import Backends
from memlease._internal.training.pytorch.custom_functions import CustomFunctions
from memlease._internal.training.pytorch.mode import TrackingMode
from memlease._internal.training.storage.backend import HOST
from memlease._internal.training.storage.tracker import Tracker, TrackerScope


def install(scope: TrackerScope[Any], exits: contextlib.ExitStack) -> None:
    """Intercept this thread's operators and saved tensors until `exits` is closed."""
    backends, functions = Backends(), CustomFunctions()
    mode = TrackingMode(scope, backends, functions)
    hooks = saved_hooks.SavedTensorHooks(scope, backends, functions)
    exits.enter_context(writes.listening(_StorageListener(scope, mode)))
    exits.callback(hooks.keep_originals)
    exits.enter_context(hooks.installed())
    # TorchScript's optimised graphs would keep every saved tensor alive until they return.
    exits.enter_context(torch.jit.optimized_execution(False))
    exits.enter_context(mode)


def unwatch_all(tracker: Tracker) -> None:
    """Clear every copy-on-write mark, as CUDA's allocator ignores `record_stream` under one."""
    for entry in list(tracker.entries.values()):
        if isinstance(storage := entry(), torch.UntypedStorage):
            writes.unwatch(storage)


class _StorageListener:
    """Tells a step's trackers about the changes to storages that bypass the dispatcher."""

    def __init__(self, scope: TrackerScope[Tracker], mode: TrackingMode) -> None:
        self._scope, self._mode = scope, mode

    def will_expose(self, storage: Any) -> None:
        if (tracker := self._tracker_of(storage)) and (entry := tracker.find(storage)):
            with tracker.lock:
                tracker.will_write(entry)

    @contextlib.contextmanager
    def resizing(self, storage: Any, size: int) -> Iterator[None]:
        self.will_expose(storage)
        tracker = self._tracker_of(storage)
        entry = tracker.find(storage) if tracker else None
        counts = (entry and entry.size) or (not storage.nbytes() and self._is_on_this_thread())
        if tracker and counts:
            with tracker.lock:
                tracker.make_room(max(size - storage.nbytes(), 0))
        yield
        if tracker and counts:
            with tracker.lock:
                tracker.resize(entry or tracker.track(storage, 0), size)

    def _is_on_this_thread(self) -> bool:
        return self._mode in _get_current_dispatch_mode_stack()

    def _tracker_of(self, storage: Any) -> Tracker | None:
        device = {"cpu": HOST, "cuda": storage.device.index}.get(storage.device.type)
        if device is None or not self._scope.active:
            return None
        return self._scope.trackers.get(device)


def _hide_from_compiler(*functions: Any, callees: bool) -> None:
    """Stop `torch.compile` from tracing the functions and, optionally, what they call."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if callees else action.DEFAULT
    )
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


native.hook_torch_host(torch_cache.library("c10"), None)
_hide_from_compiler(TrackingMode.__torch_dispatch__, callees=False)
_hide_from_compiler(
    *saved_hooks.ENTRY_POINTS, *writes.ENTRY_POINTS, saved.saved_tensors, callees=True
)
