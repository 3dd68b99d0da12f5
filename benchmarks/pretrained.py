"""`from_pretrained` of GPT-2 in four workers, with `ml.huggingface.install()` and without."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import memlease as ml
import memlease.huggingface
import memlease.torch
import rig
from figures import Figure, Findings, duration, ratio, time_text
from model import download, median, tiny_model
from model_workers import WORKERS, Outcome, run_workers

CONVERTED, MAPPED = "converted to bfloat16", "in the file's own dtype"
STOCK, FIRST, ATTACH = "stock", "the first load, which three wait for", "attaching"
_DTYPES = {CONVERTED: torch.bfloat16, MAPPED: torch.float32}
_TARGETS = {CONVERTED: 0.2, MAPPED: 1}


def run(quick: bool) -> Findings:
    torch.set_num_threads(1)  # Or the workers could not be forked from here.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with rig.scratch() as folder, rig.daemon() as daemon:
        source = tiny_model(folder / "tiny") if quick else download()
        _finish_imports(source)
        figures = []
        for case, dtype in _DTYPES.items():
            rounds = [_round(source, dtype, daemon) for _ in range(1 if quick else 7)]
            if len({outcome.logits for each in rounds for outcome in each.values()}) != 1:
                raise AssertionError("the outputs differ between the ways of loading")
            figures += _figures(case, {way: median([r[way] for r in rounds]) for way in rounds[0]})
    note = (
        "Times are the slowest worker's, for `from_pretrained` alone, with the imports done and "
        "the file in the page cache. A sharing worker's time includes its connection to the daemon."
    )
    return Findings(f"{'a tiny model' if quick else 'GPT-2'} in {WORKERS} workers", figures, note)


def _finish_imports(source: Path) -> None:
    """Those that wait for first use."""
    import memlease.huggingface._loaders  # noqa: F401

    transformers.GPT2LMHeadModel.from_pretrained(source, dtype=torch.bfloat16)


def _round(source: Path, dtype: torch.dtype, daemon: rig.Daemon) -> dict[str, Outcome]:
    stock = partial(transformers.GPT2LMHeadModel.from_pretrained, source, dtype=dtype)

    def sharing() -> Any:
        ml.connect(daemon.address)
        ml.huggingface.install()
        return stock()

    ways = {STOCK: stock, FIRST: sharing, ATTACH: sharing}
    outcomes = {way: run_workers(daemon.pid, obtain) for way, obtain in ways.items()}
    with ml.Client(daemon.address) as client:
        (buffer,) = client.list_buffers()
        client.delete(buffer.name)
    return outcomes


def _figures(case: str, outcomes: dict[str, Outcome]) -> Iterator[Figure]:
    stock, attach = outcomes[STOCK], outcomes[ATTACH]
    yield ratio(f"{case}: attaching / stock", attach.load, stock.load, ("at most", _TARGETS[case]))
    yield Figure(f"{case}: copies of the weights in PSS", attach.copies, "", ("at most", 1.05))
    for way, outcome in outcomes.items():
        detail = f"{time_text(outcome.ready)} with a first forward; {outcome.copies:.2f} copies"
        yield duration(f"{case}: {way}", outcome.load, detail)
