"""Planning, from one recorded step, which arrays to swap out and when to prefetch them.

Time is counted in ticks. A tick is one allocation, or one use of an array. Steps repeat, so a tick
past the end of a step wraps round to the start.
"""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

_OVERLAP_DIVISOR = 4  # At most a quarter of a budget is left free for swaps in progress.
_WINDOW_DIVISOR = 8  # The default prefetch window is at least an eighth of the budget.


class Tick(NamedTuple):
    array_id: int | None  # The array that is used, or None for an allocation.
    size: int


class IdleSpan(NamedTuple):
    """Covers the ticks from `start` up to `end`, in which an array is not needed."""

    array_id: int
    size: int
    start: int
    end: int
    is_reused: bool = True  # Whether the array is used again at `end`.


@dataclass
class Recording:
    ticks: list[Tick] = field(default_factory=list)
    busy_bytes: list[int] = field(default_factory=list)  # The bytes in use at each tick.
    idle_spans: list[IdleSpan] = field(default_factory=list)


class Plan:
    """Lists the arrays to swap out, and to prefetch, at each tick. `window` bounds prefetching."""

    def __init__(self, recording: Recording, budget: int, window: int | None) -> None:
        self.ticks = recording.ticks
        self.swap_outs: dict[int, list[int]] = collections.defaultdict(list)
        self.prefetches: dict[int, list[int]] = collections.defaultdict(list)
        self._demand = numpy.array(recording.busy_bytes, numpy.int64)
        idle_spans = [idle for idle in recording.idle_spans if idle.start < idle.end]
        for idle in idle_spans:
            self._demand[self._ticks(idle.start, idle.end)] += idle.size
        if idle_spans and self._demand.max() > budget:
            overlap = min(2 * max(idle.size for idle in idle_spans), budget // _OVERLAP_DIVISOR)
            chosen = self._schedule_swap_outs(idle_spans, budget - overlap)
            default_window = max([budget // _WINDOW_DIVISOR, *(2 * idle.size for idle in chosen)])
            self._schedule_prefetches(chosen, budget, window or default_window)

    def _ticks(self, start: int, end: int) -> "numpy.typing.NDArray[numpy.int64]":
        return numpy.arange(start, end) % len(self.ticks)

    def _schedule_swap_outs(self, idle_spans: list[IdleSpan], target: int) -> list[IdleSpan]:
        """Schedule swap-outs. At each tick that is over `target`, the array needed last goes."""
        starts = numpy.array([idle.start for idle in idle_spans])
        lengths = numpy.array([idle.end - idle.start for idle in idle_spans])
        chosen = []
        for tick in numpy.flatnonzero(self._demand > target):
            while self._demand[tick] > target:
                remaining = lengths - (tick - starts) % len(self.ticks)
                at = remaining.argmax()
                if remaining[at] <= 0:
                    break
                idle, lengths[at] = idle_spans[at], 0
                self._demand[self._ticks(idle.start, idle.end)] -= idle.size
                self.swap_outs[idle.start % len(self.ticks)].append(idle.array_id)
                chosen.append(idle)
        return chosen

    def _schedule_prefetches(self, chosen: list[IdleSpan], budget: int, window: int) -> None:
        """Schedule prefetches in order of use, each as early as the budget and window allow."""
        count = len(self.ticks)
        due = sorted((idle.end % count, idle) for idle in chosen if idle.is_reused)
        ahead = numpy.zeros_like(self._demand)
        earliest = due[-1][0] - count if due else 0
        for end, idle in due:
            first = max(earliest, end - (idle.end - idle.start) + 1)
            ticks = self._ticks(first, end)
            # One array may always be prefetched, even if it is larger than the window.
            too_far = (ahead[ticks] > 0) & (ahead[ticks] + idle.size > window)
            blocked = numpy.flatnonzero(too_far | (self._demand[ticks] + idle.size > budget))
            earliest = first + (int(blocked[-1]) + 1 if blocked.size else 0)
            if earliest < end:
                self._demand[self._ticks(earliest, end)] += idle.size
                ahead[self._ticks(earliest, end)] += idle.size
                self.prefetches[earliest % count].append(idle.array_id)
