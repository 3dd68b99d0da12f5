"""Opening and closing a step, and creating a tracker for each device that the step uses."""

import contextlib
import copy
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic

from memlease._internal import native
from memlease._internal.training.storage.tracker import AnyTracker, Report
from memlease_common import fork
from memlease_common.errors import InUseError, OutOfMemoryError


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope[Any]] = []  # The last is the innermost, and only it is active.


this_thread = _Thread()


class Scope(Generic[AnyTracker]):
    """Runs a series of steps. Between steps, a tracker lives only while an array refers to it."""

    def __init__(
        self, new_tracker: Callable[[int], AnyTracker | None], *, recomputes: bool = True
    ) -> None:
        self.recomputes = recomputes
        self.report = Report()
        self.active = False
        self.trackers: weakref.WeakValueDictionary[int, AnyTracker] = weakref.WeakValueDictionary()
        self._new_tracker = new_tracker
        self._in_step: dict[int, AnyTracker | None] = {}
        self._exits: contextlib.ExitStack | None = None
        self._overheads: dict[int, int] = {}  # Each tracker's overhead in the previous step.
        self._error: OutOfMemoryError | None = None
        _torch_adapter()  # Importing it takes memory, which should not count against a step.

    @property
    def is_open(self) -> bool:
        return self._exits is not None

    def tracker(self, device: int) -> AnyTracker | None:
        """Return the device's tracker, or None if this scope does not manage the device."""
        try:
            return self._in_step[device]
        except KeyError:
            tracker = self.trackers.get(device) or self._new_tracker(device)
        if tracker:
            self.trackers[device] = tracker
        if self.active:
            if tracker:
                with tracker.lock:
                    tracker.previous_overhead = self._overheads.get(device, 0)
                    tracker.begin(self.report)
            self._in_step[device] = tracker
        return tracker

    def open(self) -> None:
        if self.is_open:
            raise InUseError(
                "this step has begun already: end it first, or give each thread a budget or "
                "scheduler of its own"
            )
        self.report, scopes = Report(), this_thread.scopes
        self._error = None
        with contextlib.ExitStack() as exits:
            exits.callback(native.set_in_step, bool(scopes))
            native.set_in_step(True)
            if scopes:
                exits.callback(scopes[-1]._resume)
                scopes[-1]._pause(completed=False)
            exits.callback(scopes.remove, self)
            scopes.append(self)
            if adapter := _torch_adapter():
                adapter.install(self, exits)
            self._resume()
            self._exits = exits.pop_all()

    def close(self, *, completed: bool) -> None:
        if self._exits is None:
            return
        if this_thread.scopes[-1:] != [self]:
            raise InUseError("end a step on the thread that began it, after any step inside it")
        exits, self._exits = self._exits, None
        with exits:
            self._pause(completed=completed)
        if completed and self._error:
            raise copy.copy(self._error)  # The original's traceback would keep frames alive.

    def _resume(self) -> None:
        self.active = True
        for device in list(self.trackers):
            self.tracker(device)

    def _pause(self, *, completed: bool) -> None:
        self.active, trackers, self._in_step = False, self._in_step, {}
        for device, tracker in trackers.items():
            if tracker is None:
                continue
            with tracker.lock:
                self._overheads[device] = tracker.overhead
                self._error = self._error or tracker.overrun_error()
                if adapter := _torch_adapter():
                    adapter.unwatch_all(tracker)
                tracker.end(completed=completed and not tracker.overrun)


def _torch_adapter() -> ModuleType | None:
    """Return the PyTorch adapter's entry module, if the program has imported PyTorch."""
    if "torch" not in sys.modules:
        return None
    from memlease._internal.training.pytorch import step

    return step


def _deactivate_scopes() -> None:
    """Stop tracking in a forked child, which has no lease and no helper thread to swap with."""
    for scope in this_thread.scopes:
        scope.active = False
    native.set_in_step(False)


fork.register(fork.InChild.STOP_TRAINING_SCOPES, _deactivate_scopes)
