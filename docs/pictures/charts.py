"""Draws the charts of performance.md from results.json, which `make bench` writes."""

import html
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}
_LABELS, _PLOT, _ROW = 400, 420, 18  # In pixels.
_OURS, _THEIRS, _LOSS = "#1f6fb2", "#8a8f98", "#c8442c"

# Each row has a benchmark, part of a figure's name, and the label for that figure.
_RACES = [
    ("allocation", "256 B: ml.alloc", "ml.alloc of 256 B / np.empty"),
    ("allocation", "mixed sizes: ml.alloc", "ml.alloc of mixed sizes / np.empty"),
    ("entry_points", "kv_cpu: over glibc's", "the heap from C, on glibc's best trace / malloc"),
    ("calls", "the local socket /", "a local request / a bare echo"),
    ("calls", "gRPC /", "a gRPC request / an empty call"),
    ("cycle", "4 KiB: memlease put / best", "sharing 4 KiB / the best peer"),
    ("cycle", "1 MiB: memlease put / best", "sharing 1 MiB / the best peer"),
    ("cycle", "256 MiB: memlease put / best", "sharing 256 MiB / the best peer"),
    ("barriers", "4 processes: Group.barrier / a bare", "Group.barrier of 4 / a bare futex"),
    ("barriers", "32 processes: Group.barrier / a bare", "Group.barrier of 32 / a bare futex"),
    ("barriers", "2 processes: group_barrier / Gloo", "group_barrier of 2 / Gloo"),
    ("barriers", "32 processes: group_barrier / Gloo", "group_barrier of 32 / Gloo"),
]


class Dot(NamedTuple):
    label: str
    value: float
    colour: str


def charts() -> dict[str, str]:
    """By file name."""
    results = json.loads((HERE / "results.json").read_text())["benchmarks"]
    return {
        "peers.svg": _draw("memlease's time divided by a peer's", list(_races(results)), "x"),
        "cycle.svg": _draw("One share cycle", list(_cycles(results)), " µs"),
    }


def _races(results: Any) -> Iterator[Dot]:
    for name, part, label in _RACES:
        value = next(each["value"] for each in results[name]["figures"] if part in each["what"])
        yield Dot(label, value, _OURS if value <= 1 else _LOSS)


def _cycles(results: Any) -> Iterator[Dot]:
    for each in results["cycle"]["figures"]:
        if each["unit"] in _SECONDS:
            colour = _OURS if "memlease" in each["what"] else _THEIRS
            yield Dot(each["what"], each["value"] * _SECONDS[each["unit"]] * 1e6, colour)


def _draw(title: str, dots: list[Dot], unit: str) -> str:
    """A dot for each row on a logarithmic axis, where the length of a bar would mean nothing."""
    powers = [math.log10(dot.value) for dot in dots]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    bottom = _ROW * (len(dots) + 2)

    def x(power: float) -> int:
        return round(_LABELS + _PLOT * (power - low) / (high - low))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{x(high) + 50}" height="{bottom + 24}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_LABELS + _PLOT // 2, _ROW, "middle", f"{title}: further left is faster"),
    ]
    for power in range(low, high + 1):
        parts.append(f'<path d="M{x(power)} {_ROW + 8}V{bottom}" stroke="#bbb"/>')
        parts.append(_text(x(power), bottom + 16, "middle", f"{10**power:,}{unit}"))
    for row, (dot, power) in enumerate(zip(dots, powers, strict=True), 2):
        y = _ROW * row
        parts.append(_text(_LABELS - 12, y + 4, "end", dot.label))
        parts.append(f'<path d="M{_LABELS} {y}h{_PLOT}" stroke="#eee"/>')
        parts.append(f'<circle cx="{x(power)}" cy="{y}" r="5" fill="{dot.colour}"/>')
    return "\n".join([*parts, "</svg>\n"])


def _text(x: int, y: int, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(text)}</text>'


if __name__ == "__main__":
    for name, picture in charts().items():
        (HERE / name).write_text(picture)
