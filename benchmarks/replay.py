"""The DTR core on the four operator logs of the DTR paper, against its authors' heuristic."""

import os
import statistics
from pathlib import Path

import dtr_replay
from figures import Figure, Findings

_TITLE = "recomputation on operator logs"
_BUDGETS = [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]
_MARGIN = 0.01
_THRASH = 2.0  # Where the authors' simulator gives up.

# That simulator's DTREqClass, with eager eviction. None is out of memory. U-Net's largest operator
# needs 23% of its peak, so it has no last cell.
_THEIRS = {
    "resnet32": [1.013, 1.025, 1.046, 1.074, 1.107, 1.140, 1.179, 1.332],
    "unet": [1.033, 1.058, 1.085, 1.149, 1.159, None, None],
    "densenet121": [1.026, 1.064, 1.104, 1.141, 1.176, 1.293, 1.426, 1.616],
    "transformer": [1.009, 1.020, 1.031, 1.044, 1.058, 1.091, 1.124, 1.545],
}


def run(quick: bool) -> Findings:
    if not (folder := os.environ.get("BENCHMARK_DTR_LOGS")):
        return Findings(_TITLE, [], "Not run: give the logs' folder with `--dtr-logs`.")
    figures, pairs = [], []
    for model, row in _THEIRS.items():
        if not (paths := sorted(Path(folder).glob(f"*{model}*"))):
            raise FileNotFoundError(f"{folder!r} has no log with {model!r} in its name")
        log = dtr_replay.read(paths[0])
        for share, theirs in zip(_BUDGETS[:1] if quick else _BUDGETS, row, strict=False):
            ours = dtr_replay.compute_ratio(log, share) or float("inf")
            bound = round(theirs + _MARGIN, 3) if theirs else _THRASH
            detail = f"DTREqClass: {theirs or 'out of memory'}"
            figures.append(Figure(f"{model} at {share}", ours, "x", ("at most", bound), detail))
            pairs += [(ours, theirs)] if theirs else []
    ours, theirs = map(statistics.geometric_mean, zip(*pairs, strict=True))
    figures.append(Figure("geometric mean, where both finish", ours, "x", ("under", theirs)))
    return Findings(_TITLE, figures, "All compute over that of a run with no budget.")
