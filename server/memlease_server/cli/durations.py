"""Reading and printing lengths of time as people write them."""

import re

from memlease_common.errors import InvalidArgumentError, quote

_UNITS = {
    0.001: "ms msec millisecond",
    1: "s sec second",
    60: "m min minute",
    3600: "h hr hour",
    86400: "d day",
    7 * 86400: "w wk week",
    365 * 86400: "y yr year",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_SECONDS |= {f"{name}s": seconds for name, seconds in _SECONDS.items() if len(name) > 1}
_TERM = re.compile(
    r"(\d{1,12}(?:\.\d{1,12})?|\.\d{1,12})\s*([a-z]+)(?:\s*(?:,|and\b))?\s*", re.ASCII
)
_MAX_SECONDS = 3 * 365 * 86400


def parse_duration(text: str, what: str) -> float:
    """Return the seconds in text such as "90s", "1h30m" or "2 weeks"."""
    plain, hint = text.strip().lower(), "write a time such as 90s, 15m, 1h30m, 7d or '2 weeks'"
    terms = _TERM.findall(plain)
    if plain == "0":
        return 0.0
    if plain.replace(".", "", 1).isdigit():
        hint = f"add a unit, as in {plain}s, {plain}m, {plain}h or {plain}d"
    elif re.search(r"\d\s*M\s*$", text) and len(terms) == 1:
        hint = "write min for minutes, or give a number of days for months"
    elif terms and not _TERM.sub("", plain) and all(unit in _SECONDS for _, unit in terms):
        if (
            seconds := sum(float(number) * _SECONDS[unit] for number, unit in terms)
        ) <= _MAX_SECONDS:
            return seconds
        hint = "the longest time is three years"
    raise InvalidArgumentError(f"{what} cannot be {quote(text)}: {hint}")


def format_duration(seconds: float) -> str:
    """Return text such as "45s", "12m", "5h" or "7d"."""
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
