"""MXNet's three pool policies, and the environment variables that choose them.

In the daemon, a policy decides which sizes the segment cache keeps. In a worker, a policy rounds
the sizes of the heap's blocks.
"""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from memlease_common.errors import InvalidArgumentError, one_of
from memlease_common.units import parse_size, read_variable, round_up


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
            "page_size must be at most 1 TiB": self.page_size <= 1 << 40,
            "large_round_size must be at most 1 TiB": self.large_round_size <= 1 << 40,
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


class Given(NamedTuple):
    """A setting's value, with the variable or the line that it came from, for error messages."""

    value: Any
    where: str


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"-?\d{1,9}", text, re.ASCII):
        raise ValueError("it is not a whole number")
    return int(text)


def _strategy(text: str) -> Strategy:
    return Strategy(one_of(text, [strategy.value for strategy in Strategy]))


PARSERS: dict[str, Callable[[str], Any]] = {
    "strategy": _strategy,
    "page_size": parse_size,
    "large_round_size": parse_size,
    "linear_cutoff": _whole_number,
    "reserve": _whole_number,
}

# Where MXNet's manual and its code spell a name differently, the code's comes last, and wins.
_CONTEXTS = {"cpu": "CPU", "gpu": "GPU", "pinned": "CPU_PINNED"}
_MXNET_KEYS = {
    "MEM_POOL_TYPE": "strategy",
    "MEM_POOL_PAGE_SIZE": "page_size",
    "POOL_PAGE_SIZE": "page_size",
    "MEM_LARGE_ALLOC_ROUND_SIZE": "large_round_size",
    "MEM_POOL_ROUND_LINEAR_CUTOFF": "linear_cutoff",
    "MEM_POOL_RESERVE": "reserve",
}
_NO_POOLS = ("MXNET_USE_NAIVE_STORAGE_MANAGERS", "MXNET_USE_NAIVE_STORAGE_MANAGER")


def policy_for(kind: str, own: Mapping[str, Given], env: Mapping[str, str]) -> Policy | None:
    """Build a policy from memlease's `own` settings, which override MXNet's variables.

    Returns None if neither is set.
    """
    given: dict[str, Given] = {}
    for suffix, key in _MXNET_KEYS.items():
        variable = f"MXNET_{_CONTEXTS[kind]}_{suffix}"
        if key not in own and (value := read_variable(env, variable, PARSERS[key])) is not None:
            given[key] = Given(value, variable)
    switches = [read_variable(env, variable, _whole_number) for variable in _NO_POOLS]
    if next((each for each in reversed(switches) if each is not None), 0):
        given["strategy"] = Given(Strategy.UNPOOLED, _NO_POOLS[-1])
    given |= own
    try:
        return Policy(**{key: each.value for key, each in given.items()}) if given else None
    except InvalidArgumentError as error:
        key, rule = str(error).split(" ", 1)
        raise InvalidArgumentError(f"{given[key].where} {rule}") from None


def workers_policy(kind: str, env: Mapping[str, str]) -> Policy | None:
    own = {}
    for key, parse in PARSERS.items():
        variable = f"MEMLEASE_{kind}_POOL_{key}".upper()
        if (value := read_variable(env, variable, parse)) is not None:
            own[key] = Given(value, variable)
    return policy_for(kind, own, env)
