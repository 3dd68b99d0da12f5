"""The three pool policies of MXNet, which decide what sizes the segment cache keeps."""

import enum
from dataclasses import dataclass

from memlease._errors import InvalidArgumentError
from memlease._units import round_up


class Strategy(enum.Enum):
    NAIVE = "naive"  # Caches. Rounds to pages, and large sizes to `large_round_size`.
    ROUND = "round"  # Caches. Rounds to powers of two, and large sizes to 2^`linear_cutoff`.
    UNPOOLED = "unpooled"


@dataclass(frozen=True)
class Policy:
    strategy: Strategy = Strategy.NAIVE
    page_size: int = 4096
    large_round_size: int = 2 << 20
    linear_cutoff: int = 24
    # The cache is emptied before less than this percentage of the capacity would be free.
    reserve: int = 5

    def __post_init__(self) -> None:
        rules = {
            "page_size must be at least 32": self.page_size >= 32,
            "large_round_size must be at least 1": self.large_round_size >= 1,
            "linear_cutoff must be from 20 to 34": 20 <= self.linear_cutoff <= 34,
            "reserve must be a percentage from 0 to 100": 0 <= self.reserve <= 100,
        }
        if self.strategy is Strategy.ROUND:
            rules["page_size must be a power of two"] = self.page_size.bit_count() == 1
            rules["page_size must not exceed 2^linear_cutoff"] = (
                self.page_size.bit_length() - 1 <= self.linear_cutoff
            )
        for rule, holds in rules.items():
            if not holds:
                raise InvalidArgumentError(rule)

    @property
    def caches(self) -> bool:
        return self.strategy is not Strategy.UNPOOLED

    def round(self, size: int) -> int:
        if self.strategy is Strategy.NAIVE:
            paged = round_up(size, self.page_size)
            large = self.large_round_size
            return paged if paged <= large else round_up(paged, large)
        if self.strategy is Strategy.ROUND:
            step = 1 << self.linear_cutoff
            if size > step:
                return round_up(size, step)
            return max(self.page_size, 1 << (size - 1).bit_length())
        return size
