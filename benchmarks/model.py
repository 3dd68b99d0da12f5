"""GPT-2 in bfloat16, in four workers: how long each waits for it, and what they hold together."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

import memlease as ml
import memlease.torch
import rig
from figures import Figure, Findings, Median, duration, ratio, size_text, time_text
from model_workers import WORKERS, Outcome, run_workers

_MODEL = "openai-community/gpt2"
_NAME = "gpt2"

PLAIN = "from_pretrained, converting in each worker"
COLD = "shared_model, cold: one loads and three wait"
ATTACH = "shared_model, attaching"
MAPPED = "safetensors' own mmap, of a file converted beforehand"
FORKED = "preload, then fork"


def run(quick: bool) -> Findings:
    torch.set_num_threads(1)  # Or the workers could not be forked from here.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with rig.scratch() as folder, rig.daemon() as daemon:
        original = tiny_model(folder / "tiny") if quick else download()
        ways = _ways(original, folder / "converted", daemon)
        rounds = [{name: way() for name, way in ways.items()} for _ in range(1 if quick else 3)]
    if len({outcome.logits for each in rounds for outcome in each.values()}) != 1:
        raise AssertionError("the outputs differ between the ways of loading")
    medians = {name: median([each[name] for each in rounds]) for name in ways}
    note = (
        "Times are the slowest worker's, with the imports done and the file in the page cache. "
        "Total PSS is that of the workers, their parent and the daemon."
    )
    title = f"{'a tiny model' if quick else 'GPT-2'} in bfloat16, in {WORKERS} workers"
    return Findings(title, list(_figures(medians)), note)


def download() -> Path:
    return Path(snapshot_download(_MODEL, allow_patterns=["config.json", "model.safetensors"]))


def tiny_model(folder: Path) -> Path:
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def _ways(original: Path, converted: Path, daemon: rig.Daemon) -> dict[str, Callable[[], Outcome]]:
    def load(folder: Path = original) -> Any:
        return transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.bfloat16)

    def skeleton() -> Any:
        return transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(original))

    def shared() -> Any:
        ml.connect(daemon.address)
        return memlease.torch.shared_model(_NAME, load)

    def attach_then_delete() -> Outcome:
        outcome = workers(shared)
        with ml.Client(daemon.address) as client:
            client.delete(_NAME)
        return outcome

    def preload_then_fork() -> Outcome:
        start = time.perf_counter()
        model = load()
        loaded = time.perf_counter() - start
        outcome = workers(lambda: model)
        return outcome._replace(load=loaded + outcome.load, ready=loaded + outcome.ready)

    load().save_pretrained(converted)
    _finish_imports(skeleton, daemon)
    workers = partial(run_workers, daemon.pid)
    return {
        PLAIN: partial(workers, load),
        COLD: partial(workers, shared),
        ATTACH: attach_then_delete,
        MAPPED: partial(workers, partial(load, converted)),
        FORKED: preload_then_fork,
    }


def _finish_imports(skeleton: Callable[[], Any], daemon: rig.Daemon) -> None:
    """Those that wait for first use. Converting the file has done the same for from_pretrained."""
    with torch.device("meta"):
        skeleton()
    small = partial(torch.nn.Linear, 1, 1, dtype=torch.bfloat16)
    with ml.Client(daemon.address) as client:
        memlease.torch.shared_model("warm-up", small, client=client)


def median(outcomes: list[Outcome]) -> Outcome:
    *numbers, logits = zip(*outcomes, strict=True)
    return Outcome(*map(Median.of, numbers), logits[0])


def _figures(outcomes: dict[str, Outcome]) -> Iterator[Figure]:
    attach = outcomes[ATTACH]
    what = "copies of the weights in PSS, with shared_model"
    yield Figure(what, attach.copies, "", ("at most", 1.05))
    yield ratio("attaching / from_pretrained", attach.load, outcomes[PLAIN].load, ("at most", 0.2))
    for name, outcome in outcomes.items():
        detail = (
            f"{time_text(outcome.ready)} with a first forward; {outcome.copies:.2f} copies; "
            f"total PSS {size_text(outcome.total_pss)}"
        )
        yield duration(name, outcome.load, detail)
