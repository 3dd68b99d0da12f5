"""A benchmark's figures, and their formatting."""

import dataclasses
import functools
import operator
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

_RELATIONS = {"under": operator.lt, "at most": operator.le, "at least": operator.ge}
_VERDICTS = {True: "met", False: "MISSED", None: ""}


class Median(float):
    """The median of a benchmark's rounds. Arithmetic is also applied to each round."""

    rounds: list[float]

    @classmethod
    def of(cls, rounds: Iterable[float]) -> "Median":
        rounds = list(rounds)
        median = cls(statistics.median(rounds))
        median.rounds = rounds
        return median

    def _combine(self, other: float, operation: Callable[[float, float], float]) -> "Median":
        others = getattr(other, "rounds", [other] * len(self.rounds))
        result = Median(operation(float(self), float(other)))
        result.rounds = list(map(operation, self.rounds, others))
        return result

    __add__ = functools.partialmethod(_combine, operation=operator.add)
    __sub__ = functools.partialmethod(_combine, operation=operator.sub)
    __mul__ = functools.partialmethod(_combine, operation=operator.mul)
    __truediv__ = functools.partialmethod(_combine, operation=operator.truediv)


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    target: tuple[str, float] | None = None  # Such as ("at most", 1.5).
    detail: str = ""

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        relation, bound = self.target
        return bool(_RELATIONS[relation](self.value, bound))

    @property
    def spread(self) -> float | None:
        """Half of the rounds' interquartile range, as a fraction of the value."""
        rounds = getattr(self.value, "rounds", [])
        if len(rounds) < 3 or not self.value:
            return None
        low, _, high = statistics.quantiles(rounds, method="inclusive")
        return (high - low) / 2 / abs(self.value)

    def cells(self) -> list[str]:
        measured = f"{_number(self.value)} {self.unit}".strip()
        measured += "" if self.spread is None else f" ± {self.spread:.0%}"
        target = f"{self.target[0]} {self.target[1]:g}" if self.target else ""
        return [self.what, measured, target, _VERDICTS[self.met], self.detail]


@dataclass
class Findings:
    title: str
    figures: list[Figure]
    note: str = ""
    versions: dict[str, str] = field(default_factory=dict)  # Of peers in other environments.

    def as_json(self) -> dict[str, Any]:
        figures = [vars(each) | {"met": each.met, "spread": each.spread} for each in self.figures]
        return dataclasses.asdict(self) | {"figures": figures}

    def as_markdown(self) -> str:
        header = ["what", "measured", "target", "result", "from"]
        table = _table(header, [figure.cells() for figure in self.figures])
        peers = f"Peers: {version_list(self.versions)}." if self.versions else ""
        return "\n\n".join(filter(None, [self.note, table, peers]))


def ratio(what: str, ours: float, theirs: float, target: tuple[str, float] | None = None) -> Figure:
    """Return the ratio of two times, which are in seconds."""
    return Figure(what, ours / theirs, "x", target, f"{time_text(ours)} / {time_text(theirs)}")


def duration(what: str, seconds: float, detail: str = "") -> Figure:
    value, unit = _scaled(seconds)
    return Figure(what, value, unit, detail=detail)


def time_text(seconds: float) -> str:
    value, unit = _scaled(seconds)
    return f"{_number(value)} {unit}"


def size_text(size: float) -> str:
    units = [(GiB, "GiB"), (MiB, "MiB"), (KiB, "KiB")]
    scale, unit = next((each for each in units if abs(size) >= each[0]), (1, "B"))
    return f"{size / scale:.4g} {unit}"


def version_list(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _scaled(seconds: float) -> tuple[float, str]:
    units = [(1, "s"), (1e-3, "ms"), (1e-6, "us")]
    scale, unit = next((each for each in units if seconds >= each[0]), (1e-9, "ns"))
    return seconds / scale, unit


def _number(value: float) -> str:
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
