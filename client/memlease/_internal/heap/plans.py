"""MegEngine's ways for a heap to take memory ahead of need. `memlease.device` sets them."""

import math
from typing import NamedTuple

from memlease_common.devices import Kind
from memlease_common.units import MAX_SIZE, round_up


class Chunks(NamedTuple):
    """With these defaults, a chunk is just what was asked for."""

    alignment: int = 1
    min_req: int = 32 << 20
    max_overhead: int = 0
    growth_factor: float = 2.0

    def size_for(self, request: int, held: int) -> int:
        grown = math.floor(min(held * self.growth_factor, MAX_SIZE))
        wanted = max(request, self.min_req, grown)
        return round_up(min(wanted, request + self.max_overhead), self.alignment)


class Plan:
    def __init__(self) -> None:
        self.chunks: Chunks | None = None  # With none, a heap grows in its own way.
        self.reserve: float = 0  # Bytes or, below 1, a share of the capacity.
        self.pooled = True

    def reservation(self, capacity: int) -> int:
        return int(self.reserve if self.reserve >= 1 else self.reserve * capacity)


plans = {Kind.CPU: Plan(), Kind.GPU: Plan()}
