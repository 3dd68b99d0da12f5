"""Parsing and formatting sizes and timeouts."""

import math
import numbers
import operator
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.signals import raise_if_from_handler

T = TypeVar("T")

MAX_SIZE = 2**63 - 1

_LEAST_BARE_LIMIT = 1 << 20
_PREFIXES = "KMGTP"
_SIZE = re.compile(
    rf"\s*(?=\.?\d)(\d{{0,30}})(?:\.(\d{{1,30}}))?\s*(?:([{_PREFIXES}])i?B?|B)?\s*",
    re.ASCII | re.IGNORECASE,
)


def parse_size(size: int | str) -> int:
    """Return bytes from an integer, or from text such as "1.5GiB". K, KB and Ki all mean KiB."""
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size):
            whole, fraction, prefix = match.groups("")
            if fraction and size.strip()[-1].isdigit():  # It may be meant as a share of a device.
                raise InvalidArgumentError(f"{quote(size)} is not a size: add a unit, such as GiB")
            unit = 1 << 10 * (_PREFIXES.index(prefix.upper()) + 1) if prefix else 1
            return int(int(whole + fraction) * unit // 10 ** len(fraction))
    elif isinstance(size, numbers.Integral) and not isinstance(size, bool) and size >= 0:
        return operator.index(size)
    raise InvalidArgumentError(
        f"{quote(size)} is not a size: give a whole number of bytes from 0 up, "
        "or text such as '512MiB' or '1.5 GB'"
    )


def parse_limit(limit: int | str) -> int:
    """Parse a capacity or a quota. A small number with no unit is refused as a likely mistake."""
    size = parse_size(limit)
    if isinstance(limit, str) and limit.strip().isdigit() and 0 < size < _LEAST_BARE_LIMIT:
        unit = "GiB" if size < 1024 else "MiB"
        raise InvalidArgumentError(
            f"{quote(limit)} has no unit: did you mean {size}{unit}? For bytes, write {size}B"
        )
    return min(size, MAX_SIZE)


def format_size(size: int) -> str:
    if size < 1024:
        return f"{size} B"
    power = min((size.bit_length() - 1) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.2f}".rstrip("0").rstrip(".") + f" {_PREFIXES[power - 1]}iB"


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def parse_seconds(seconds: float, what: str = "timeout") -> float:
    if isinstance(seconds, (int, float, numbers.Real)) and seconds >= 0:
        # Sockets and timers refuse far-off deadlines, and nobody will notice the difference.
        return float(seconds) if seconds < 1e8 else math.inf
    raise InvalidArgumentError(
        f"{what} cannot be {quote(seconds)}: give 0 or more seconds, or inf for no limit"
    )


def read_variable(env: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    """Parse an environment variable. Return None if it is unset or blank."""
    text = env.get(name, "").strip()
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise_if_from_handler()
        raise InvalidArgumentError(f"{name} cannot be {quote(text)}: {error}") from None
