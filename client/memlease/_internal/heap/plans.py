"""The settings that make a heap grow before it needs to. `memlease.device` changes them."""

import math
from typing import NamedTuple

from memlease_common.devices import Kind
from memlease_common.units import MAX_SIZE, round_up


class PreallocConfig(NamedTuple):
    """MegEngine's rule for the size of a new segment. By default it is the requested size."""

    alignment: int = 1
    min_req: int = 32 << 20
    max_overhead: int = 0
    growth_factor: float = 2.0

    def size_for(self, request: int, held: int) -> int:
        grown = math.floor(min(held * self.growth_factor, MAX_SIZE))
        wanted = max(request, self.min_req, grown)
        return round_up(min(wanted, request + self.max_overhead), self.alignment)


class GrowthPlan:
    def __init__(self) -> None:
        # If None, the heap chooses its own growth step.
        self.prealloc: PreallocConfig | None = None
        self.reserve: float = 0  # A number of bytes or, if below 1, a fraction of the capacity.
        self.pooled = True

    def reservation(self, capacity: int) -> int:
        return int(self.reserve if self.reserve >= 1 else self.reserve * capacity)


plans = {Kind.CPU: GrowthPlan(), Kind.GPU: GrowthPlan()}
