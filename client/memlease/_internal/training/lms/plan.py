"""From one recorded step to a plan: which arrays leave, and when they start to come back.

Time is counted in ticks, each an allocation or a use of an array. Steps repeat, so it wraps round.
"""

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy

_OVERLAP_SHARE = 4  # At most this part of a budget is left free for arrays that are on the move.
_WINDOW_SHARE = 8


class Tick(NamedTuple):
    name: int | None  # Of the array that is used, or None for an allocation.
    size: int


class Gap(NamedTuple):
    """The ticks from `start` up to `end`, in which an array is not needed."""

    name: int
    size: int
    start: int
    end: int
    returns: bool = True


@dataclass
class Recording:
    ticks: list[Tick] = field(default_factory=list)
    floors: list[int] = field(default_factory=list)  # The bytes at each tick that cannot leave.
    gaps: list[Gap] = field(default_factory=list)


class Plan:
    def __init__(self, recording: Recording, budget: int, window: int | None) -> None:
        """With no `window`, it is only as wide as will keep the tier ahead of the step."""
        self.ticks = recording.ticks
        self.leaving: dict[int, list[int]] = collections.defaultdict(list)  # Names, by tick.
        self.arriving: dict[int, list[int]] = collections.defaultdict(list)
        self._demand = numpy.array(recording.floors, numpy.int64)
        gaps = [gap for gap in recording.gaps if gap.start < gap.end]
        for gap in gaps:
            self._demand[self._span(gap.start, gap.end)] += gap.size
        if gaps and self._demand.max() > budget:
            overlap = min(2 * max(gap.size for gap in gaps), budget // _OVERLAP_SHARE)
            chosen = self._choose(gaps, budget - overlap)
            narrow = max([budget // _WINDOW_SHARE, *(2 * gap.size for gap in chosen)])
            self._schedule_returns(chosen, budget, window or narrow)

    def _span(self, start: int, end: int) -> "numpy.typing.NDArray[numpy.int64]":
        return numpy.arange(start, end) % len(self.ticks)

    def _choose(self, gaps: list[Gap], target: int) -> list[Gap]:
        """Wherever too much is here, what is needed last leaves, as soon as it has been used."""
        starts = numpy.array([gap.start for gap in gaps])
        lengths = numpy.array([gap.end - gap.start for gap in gaps])
        chosen = []
        for tick in numpy.flatnonzero(self._demand > target):
            while self._demand[tick] > target:
                remaining = lengths - (tick - starts) % len(self.ticks)
                at = remaining.argmax()
                if remaining[at] <= 0:
                    break
                gap, lengths[at] = gaps[at], 0
                self._demand[self._span(gap.start, gap.end)] -= gap.size
                self.leaving[gap.start % len(self.ticks)].append(gap.name)
                chosen.append(gap)
        return chosen

    def _schedule_returns(self, chosen: list[Gap], budget: int, window: int) -> None:
        """In order of use, each as early as the budget and the window allow."""
        count = len(self.ticks)
        due = sorted((gap.end % count, gap) for gap in chosen if gap.returns)
        ahead = numpy.zeros_like(self._demand)
        earliest = due[-1][0] - count if due else 0
        for end, gap in due:
            first = max(earliest, end - (gap.end - gap.start) + 1)
            span = self._span(first, end)
            # One array may always be on its way, even if it is larger than the window.
            too_far = (ahead[span] > 0) & (ahead[span] + gap.size > window)
            blocked = numpy.flatnonzero(too_far | (self._demand[span] + gap.size > budget))
            earliest = first + (int(blocked[-1]) + 1 if blocked.size else 0)
            if earliest < end:
                self._demand[self._span(earliest, end)] += gap.size
                ahead[self._span(earliest, end)] += gap.size
                self.arriving[earliest % count].append(gap.name)
