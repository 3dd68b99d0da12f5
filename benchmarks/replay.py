"""Compares memlease's DTR policy with the paper's heuristic by replaying operator logs."""

import math
import os
import statistics
from pathlib import Path

import dtr_replay
from dtr_paper import PapersHeuristic
from figures import Figure, Findings

_LOGS = Path(__file__).parent / "logs"
_BUDGETS = [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]
_MARGIN = 0.01


def run(quick: bool) -> Findings:
    folders = [_LOGS / "held_out", _LOGS / "tuning"]
    folders += map(Path, filter(None, [os.environ.get("BENCHMARK_DTR_LOGS")]))
    paths = [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()]
    figures = []
    for path in paths[:1] if quick else paths:
        log, cells = dtr_replay.read(path), {}
        for share in _BUDGETS[:2] if quick else _BUDGETS:
            if not (theirs := dtr_replay.compute_ratio(log, share, PapersHeuristic)):
                continue
            cells[share] = dtr_replay.compute_ratio(log, share) or math.inf, theirs
        worst = max(ours - theirs for ours, theirs in cells.values())
        mean = statistics.geometric_mean(ours / theirs for ours, theirs in cells.values())
        pairs = (f"{share}: {ours:.3f} ({theirs:.3f})" for share, (ours, theirs) in cells.items())
        name = f"{path.parent.name}/{path.name.partition('.')[0]}"
        figures += [
            Figure(f"{name}: at worst, above", worst, "", ("at most", _MARGIN), ", ".join(pairs)),
            Figure(f"{name}: geometric mean, over", mean, "x", None),
        ]
    note = (
        "A cell is all the compute over that of a run with no budget, at a share of the peak, "
        "with the paper's in brackets. Budgets that the paper's cannot meet are left out."
    )
    return Findings("recomputation on operator logs", figures, note)
