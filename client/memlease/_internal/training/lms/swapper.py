"""Swapping by a plan. The plan only starts moves early: what is needed is always had on demand."""

import collections
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memlease._internal.training.lms.plan import Gap, Plan, Recording, Tick
from memlease._internal.training.storage.tier import Move
from memlease._internal.training.storage.tracker import Cell, Keep, Kind, Ledger, Report, nothing

_REPLAN_SHARE = 8


@dataclass
class Schedule:
    """What lasts from step to step."""

    window: int | None
    plan: Plan | None = None
    departure: list[Tick] | None = None  # The last step, if it was not the plan's.
    recording: Recording | None = None  # Of the step that the plan was made from.
    budget: int = 0  # That it was made for.

    def learn(self, recording: Recording, budget: int) -> None:
        """A step that departs from the plan replaces it if the next one is the same."""
        if self.plan and self.plan.ticks == recording.ticks:
            self.departure = None
        elif self.plan and self.departure != recording.ticks:
            self.departure = recording.ticks
        else:
            self.recording, self.departure, self.plan = recording, None, None
        self.follow(budget)

    def follow(self, budget: int) -> None:
        """Plans again if there is less room than the plan needs, or clearly more."""
        suits = self.plan and self.budget <= budget <= self.budget + self.budget // _REPLAN_SHARE
        if self.recording and not suits:
            self.plan, self.budget = Plan(self.recording, budget, self.window), budget


class Swapper(Ledger):
    """Arrays are named in the order that a step keeps them. Older ones have names below 0."""

    def __init__(self, limit: int, minimum: int, schedule: Schedule) -> None:
        super().__init__(limit, minimum)
        self._schedule = schedule
        self._plan: Plan | None = None  # For as long as this step follows it.
        self._recording: Recording | None = None
        self._names, self._lasting_names = itertools.count(), itertools.count(-1, -1)
        # Not a WeakValueDictionary, whose callbacks could swallow a Ctrl-C.
        self._keeps: dict[int, weakref.ref[Keep]] = {}
        self._busy: dict[int, None] = {}
        self._idle: dict[int, tuple[int, int]] = {}  # Since when, and the size. Oldest first.
        self._idle_bytes = 0  # Of those that are here.
        self._due: collections.deque[int] = collections.deque()
        self._moves: collections.deque[tuple[Callable[[], Keep | None], Move]] = collections.deque()

    def begin(self, report: Report) -> None:
        self._rest()
        super().begin(report)
        if self.is_automatic:
            self._schedule.follow(self._room())
        self._plan, self._recording = self._schedule.plan, Recording()

    def end(self, *, completed: bool) -> None:
        recording, self._recording = self._recording, None
        self.report.planned = bool(
            self._plan and recording and len(recording.ticks) == len(self._plan.ticks)
        )
        if completed and recording and (recording.gaps or self._idle):
            self._schedule.learn(self._wrapped(recording), self._room())
        self._rest()
        super().end(completed=completed)

    def keep(self, cell: Cell, kind: Kind) -> Keep:
        keep = super().keep(cell, kind)
        if keep.name is None:
            self._name(keep, next(self._names if self._recording else self._lasting_names))
        return keep

    def fetch(self, keep: Keep) -> Any:
        assert keep.name is not None
        _pin = keep.pin()
        if (idle := self._idle.pop(keep.name, None)) and self._recording:
            self._recording.gaps.append(Gap(keep.name, keep.size, idle[0], self._clock))
        self._mark(keep, idle=False)
        self._busy.pop(keep.name, None)
        try:
            away = keep.data is None and keep.arrival is None
            self._tick(Tick(keep.name, keep.size), keep.size if away else 0)
            data = super().fetch(keep)
        finally:
            self._busy[keep.name] = None
        self._prefetch(0)
        return data

    def make_room(self, size: int, spare: int = 0) -> None:
        if size + spare > self.minimum:
            self.boundary(size, spare)
        else:
            super().make_room(size)

    def boundary(self, size: int = 0, spare: int = 0) -> None:
        """A point at which moves may start."""
        self._tick(Tick(None, size), size + spare)
        super().make_room(size, spare)
        self._prefetch(size + spare)

    @property
    def _clock(self) -> int:
        return len(self._recording.ticks) if self._recording else 0

    def _alive(self) -> dict[int, Keep]:
        return {name: keep for name, reference in self._keeps.items() if (keep := reference())}

    def _name(self, keep: Keep, name: int) -> None:
        keep.name, self._keeps[name], self._busy[name] = name, weakref.ref(keep), None

    def _rest(self) -> None:
        """Between steps nothing is on the move, and every array has a lasting name."""
        while self._moves:
            self._finish_oldest()
        self._plan, self._names = None, itertools.count()
        self._busy, self._idle, self._idle_bytes = {}, {}, 0
        self._due.clear()
        for cell in list(self.cells.values()):
            cell.idle = False
        for name, keep in self._alive().items():
            self._name(keep, name if name < 0 else next(self._lasting_names))
        self._keeps = {name: self._keeps[name] for name in self._busy}

    def _wrapped(self, recording: Recording) -> Recording:
        """An array that outlasts the step is idle from its last use to its first in the next."""
        count, first_uses = len(recording.ticks), dict[int | None, int]()
        for at, tick in enumerate(recording.ticks):
            first_uses.setdefault(tick.name, at)
        gaps = [gap for gap in recording.gaps if gap.name >= 0 or gap.end > first_uses[gap.name]]
        ending = {name: (count, keep.size) for name, keep in self._alive().items() if name < 0}
        for name, (start, size) in (ending | self._idle).items():
            returns = name in ending and name in first_uses
            gaps.append(Gap(name, size, start, count + returns * first_uses.get(name, 0), returns))
        return Recording(recording.ticks, recording.floors, gaps)

    def _tick(self, tick: Tick, coming: int) -> None:
        while self._moves and self._moves[0][1].done:
            self._finish_oldest()
        self._note_idle()
        if (recording := self._recording) is None:
            return
        now, plan = self._clock, self._plan
        recording.ticks.append(tick)
        recording.floors.append(self.used - self._idle_bytes + coming)
        # Sizes may differ: the order is what a plan relies on.
        if plan is None or now >= len(plan.ticks) or plan.ticks[now].name != tick.name:
            self._plan = None
            return
        for name in plan.leaving.get(now, ()):
            if name in self._idle:
                self._send_out(name)
        self._due.extend(plan.arriving.get(now, ()))

    def _note_idle(self) -> None:
        self._sweep()
        for name in list(self._busy):
            keep = self._keeps[name]()
            if keep is None or keep.data is None or keep.is_idle:
                del self._busy[name]
                if keep and keep.size:
                    self._idle[name] = self._clock, keep.size
                    self._mark(keep, idle=True)

    def _mark(self, keep: Keep, *, idle: bool) -> None:
        if (cell := keep.cell) and self.cells.get(cell.key) is cell and cell.idle != idle:
            cell.idle = idle
            self._idle_bytes += cell.size if idle else -cell.size

    def _count(self, keep: Keep, cell: Cell) -> None:
        assert keep.name is not None
        self._mark(keep, idle=False)
        self._idle.pop(keep.name, None)
        self._busy[keep.name] = None
        super()._count(keep, cell)

    def _forget(self, cell: Cell) -> None:
        super()._forget(cell)
        self._idle_bytes -= cell.size * cell.idle

    def _send_out(self, name: int) -> bool:
        keep = self._keeps[name]()
        if keep is None or not keep.is_idle or not (keep.copy or self._can_swap(keep)):
            return False
        move = self._start_out(keep)
        if move.done:
            self._finish_out(keep, move)
        else:
            self._moves.append((weakref.ref(keep), move))
        return True

    def _finish_oldest(self) -> None:
        reference, move = self._moves[0]
        move.wait()
        self._moves.popleft()
        if keep := reference():
            self._finish_out(keep, move)

    def _prefetch(self, promised: int) -> None:
        """It never waits and never evicts. What finds no room is tried again at the next tick."""
        while self._due:
            keep = self._keeps.get(self._due[0], nothing)()
            if keep and keep.name in self._idle and keep.arrival is None:
                self._sweep()
                if keep.data is not None:
                    if any(reference() is keep for reference, _ in self._moves):
                        return
                elif self.used + promised + keep.size > self._room():
                    return
                else:
                    self._moves.append((nothing, self._start_in(keep, promised)))
                    self._slack -= promised  # It was worked out anew, as if that were spare.
                    self._mark(keep, idle=True)
                    self.report.prefetches += 1
            self._due.popleft()

    def _evict(self) -> bool:
        if self._moves:
            self._finish_oldest()
            return True
        self._note_idle()
        # A backward pass needs the oldest last, and one that was prefetched soonest.
        if any(map(self._send_out, list(self._idle))):
            return True
        for name in reversed(self._idle):
            if (keep := self._keeps[name]()) and keep.arrival:
                keep.arrival = None
                return True
        return False
