"""The LMS policy. A plan only starts swaps early, so a wrong plan costs nothing but time."""

import collections
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memlease._internal.training.lms.plan import IdleSpan, Plan, Recording, Tick
from memlease._internal.training.storage.backend import Backend
from memlease._internal.training.storage.handles import Entry, Handle, dead_ref
from memlease._internal.training.storage.tier import Move
from memlease._internal.training.storage.tracker import Report, Tracker

_REPLAN_DIVISOR = 8  # A plan is made again once the budget has grown by an eighth.


@dataclass
class Schedule:
    """Keeps the plan from one step to the next, and decides when to make a new plan."""

    window: int | None
    plan: Plan | None = None
    departure: list[Tick] | None = None  # The previous step, if it departed from the plan.
    recording: Recording | None = None  # The step that the plan was made from.
    budget: int = 0  # The budget that the plan was made for.

    def learn(self, recording: Recording, budget: int) -> None:
        """Plan from this step if there is no plan, or if two steps have departed alike."""
        if self.plan and self.plan.ticks == recording.ticks:
            self.departure = None
        elif self.plan and self.departure != recording.ticks:
            self.departure = recording.ticks
        else:
            self.recording, self.departure, self.plan = recording, None, None
        self.fit_budget(budget)

    def fit_budget(self, budget: int) -> None:
        """Plan again if the budget is smaller than the plan needs, or clearly larger."""
        fits = self.plan and self.budget <= budget <= self.budget + self.budget // _REPLAN_DIVISOR
        if self.recording and not fits:
            self.plan, self.budget = Plan(self.recording, budget, self.window), budget


class Swapper(Tracker):
    """Records each step, follows the plan while the step matches it, and else swaps on demand.

    A step numbers its arrays from 0, in the order that they get handles. An array that persists
    from before the step has a negative id.
    """

    def __init__(self, limit: int, min_size: int, device: int, schedule: Schedule) -> None:
        super().__init__(limit, min_size, device)
        self._schedule = schedule
        self._plan: Plan | None = None  # It becomes None if this step departs from it.
        self._recording: Recording | None = None
        self._step_ids, self._persistent_ids = itertools.count(), itertools.count(-1, -1)
        # Not a WeakValueDictionary, whose callbacks could swallow a Ctrl-C.
        self._handles: dict[int, weakref.ref[Handle]] = {}
        self._busy: dict[int, None] = {}  # An ordered set of the arrays that may be in use.
        self._idle: dict[int, tuple[int, int]] = {}  # Each has (first tick, size), oldest first.
        self._idle_bytes = 0  # The size of the idle arrays that are in memory.
        self._due: collections.deque[int] = collections.deque()  # The arrays to prefetch next.
        self._moves = collections.deque[tuple[Callable[[], Handle | None], Move]]()

    def begin(self, report: Report) -> None:
        self._reset()
        super().begin(report)
        if self.is_automatic:
            self._schedule.fit_budget(self._usable_limit())
        self._plan, self._recording = self._schedule.plan, Recording()

    def end(self, *, completed: bool) -> None:
        recording, self._recording = self._recording, None
        self.report.planned = bool(
            self._plan and recording and len(recording.ticks) == len(self._plan.ticks)
        )
        if completed and recording and (recording.idle_spans or self._idle):
            self._schedule.learn(self._with_final_spans(recording), self._usable_limit())
        self._reset()
        super().end(completed=completed)

    def handle_for(self, entry: Entry, backend: Backend) -> Handle:
        handle = super().handle_for(entry, backend)
        if handle.array_id is None:
            self._set_id(handle, next(self._step_ids if self._recording else self._persistent_ids))
        return handle

    def fetch(self, handle: Handle) -> Any:
        assert handle.array_id is not None
        _guard = handle.prevent_eviction()
        if (idle := self._idle.pop(handle.array_id, None)) and self._recording:
            self._recording.idle_spans.append(
                IdleSpan(handle.array_id, handle.size, idle[0], self._clock)
            )
        self._set_idle(handle, idle=False)
        self._busy.pop(handle.array_id, None)
        try:
            is_out = handle.data is None and handle.swap_in is None
            self._tick(Tick(handle.array_id, handle.size), handle.size if is_out else 0)
            data = super().fetch(handle)
        finally:
            self._busy[handle.array_id] = None
        self._prefetch(0)
        return data

    def make_room(self, size: int, workspace: int = 0) -> None:
        if size + workspace > self.min_size:
            self.swap_point(size, workspace)
        else:
            super().make_room(size)

    def swap_point(self, size: int = 0, workspace: int = 0) -> None:
        """Mark a point in the step at which swaps may start, and make room there."""
        self._tick(Tick(None, size), size + workspace)
        super().make_room(size, workspace)
        self._prefetch(size + workspace)

    @property
    def _clock(self) -> int:
        return len(self._recording.ticks) if self._recording else 0

    def _live_handles(self) -> dict[int, Handle]:
        return {
            array_id: handle
            for array_id, reference in self._handles.items()
            if (handle := reference())
        }

    def _set_id(self, handle: Handle, array_id: int) -> None:
        handle.array_id, self._handles[array_id], self._busy[array_id] = (
            array_id,
            weakref.ref(handle),
            None,
        )

    def _reset(self) -> None:
        """Finish every move, and give every array a persistent id, between two steps."""
        while self._moves:
            self._finish_oldest()
        self._plan, self._step_ids = None, itertools.count()
        self._busy, self._idle, self._idle_bytes = {}, {}, 0
        self._due.clear()
        for entry in list(self.entries.values()):
            entry.idle = False
        for array_id, handle in self._live_handles().items():
            self._set_id(handle, array_id if array_id < 0 else next(self._persistent_ids))
        self._handles = {array_id: self._handles[array_id] for array_id in self._busy}

    def _with_final_spans(self, recording: Recording) -> Recording:
        """Add the spans in which arrays stay idle until the step ends, or into the next step."""
        count, first_uses = len(recording.ticks), dict[int | None, int]()
        for at, tick in enumerate(recording.ticks):
            first_uses.setdefault(tick.array_id, at)
        spans = [
            span
            for span in recording.idle_spans
            if span.array_id >= 0 or span.end > first_uses[span.array_id]
        ]
        ending = {
            array_id: (count, handle.size)
            for array_id, handle in self._live_handles().items()
            if array_id < 0
        }
        for array_id, (start, size) in (ending | self._idle).items():
            is_reused = array_id in ending and array_id in first_uses
            spans.append(
                IdleSpan(
                    array_id,
                    size,
                    start,
                    count + is_reused * first_uses.get(array_id, 0),
                    is_reused,
                )
            )
        return Recording(recording.ticks, recording.busy_bytes, spans)

    def _tick(self, tick: Tick, coming: int) -> None:
        while self._moves and self._moves[0][1].done:
            self._finish_oldest()
        self._find_idle()
        if (recording := self._recording) is None:
            return
        now, plan = self._clock, self._plan
        recording.ticks.append(tick)
        recording.busy_bytes.append(self.used - self._idle_bytes + coming)
        # A plan relies only on the order of the ticks, so their sizes may differ.
        if plan is None or now >= len(plan.ticks) or plan.ticks[now].array_id != tick.array_id:
            self._plan = None
            return
        for array_id in plan.swap_outs.get(now, ()):
            if array_id in self._idle:
                self._try_swap_out(array_id)
        self._due.extend(plan.prefetches.get(now, ()))

    def _find_idle(self) -> None:
        self._remove_dead()
        for array_id in list(self._busy):
            handle = self._handles[array_id]()
            if handle is None or handle.data is None or handle.is_idle:
                del self._busy[array_id]
                if handle and handle.size:
                    self._idle[array_id] = self._clock, handle.size
                    self._set_idle(handle, idle=True)

    def _set_idle(self, handle: Handle, *, idle: bool) -> None:
        if (entry := handle.entry) and self.entries.get(entry.key) is entry and entry.idle != idle:
            entry.idle = idle
            self._idle_bytes += entry.size if idle else -entry.size

    def _count(self, handle: Handle, entry: Entry) -> None:
        assert handle.array_id is not None
        self._set_idle(handle, idle=False)
        self._idle.pop(handle.array_id, None)
        self._busy[handle.array_id] = None
        super()._count(handle, entry)

    def _uncount(self, entry: Entry) -> None:
        super()._uncount(entry)
        self._idle_bytes -= entry.size * entry.idle

    def _try_swap_out(self, array_id: int) -> bool:
        handle = self._handles[array_id]()
        if handle is None or not handle.is_idle or not (handle.swap_out or self._can_swap(handle)):
            return False
        move = self._start_swap_out(handle)
        if move.done:
            self._finish_swap_out(handle, move)
        else:
            self._moves.append((weakref.ref(handle), move))
        return True

    def _finish_oldest(self) -> None:
        reference, move = self._moves[0]
        move.wait()
        self._moves.popleft()
        if handle := reference():
            self._finish_swap_out(handle, move)

    def _prefetch(self, reserved: int) -> None:
        """Start the due prefetches that fit without waiting or evicting. The rest stay due."""
        while self._due:
            handle = self._handles.get(self._due[0], dead_ref)()
            if handle and handle.array_id in self._idle and handle.swap_in is None:
                self._remove_dead()
                if handle.data is not None:
                    if any(reference() is handle for reference, _ in self._moves):
                        return
                elif self.used + reserved + handle.size > self._usable_limit():
                    return
                else:
                    self._moves.append((dead_ref, self._start_swap_in(handle, reserved)))
                    self._slack -= reserved  # The swap-in has counted these bytes as free.
                    self._set_idle(handle, idle=True)
                    self.report.prefetches += 1
            self._due.popleft()

    def _evict(self) -> bool:
        if self._moves:
            self._finish_oldest()
            return True
        self._find_idle()
        # A backward pass needs the oldest array last. Prefetches are cancelled only after that.
        if any(map(self._try_swap_out, list(self._idle))):
            return True
        for array_id in reversed(self._idle):
            if (handle := self._handles[array_id]()) and handle.swap_in:
                handle.swap_in = None
                return True
        return False
