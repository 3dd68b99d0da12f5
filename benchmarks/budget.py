"""Times a step of distilgpt2 within 40% of the memory that it needs without a budget."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import memlease as ml
import rig
from figures import Figure, Findings, Median, ratio, size_text
from steps import measure, trimming

_SHARE = 0.4
_ROUNDS, _SECONDS = 3, 240  # A slow machine gets fewer rounds.
_PLAIN, _CHECKPOINT = "plain", "torch.utils.checkpoint"


def run(quick: bool) -> Findings:
    deadline = time.monotonic() + _SECONDS
    transformers.logging.set_verbosity_error()
    small = {"n_embd": 64, "n_head": 4, "vocab_size": 512} if quick else {}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **small)).train()
    tokens = torch.randint(model.config.vocab_size, (2, 256 if quick else 640))

    def loss() -> Any:
        return model(tokens, labels=tokens, use_cache=False).loss

    @contextlib.contextmanager
    def checkpointing() -> Iterator[None]:
        model.activation_checkpointing_enable({"use_reentrant": False})
        with trimming(model.transformer.h):
            yield
        model.activation_checkpointing_disable()

    with rig.daemon() as daemon, ml.connect(daemon.address):
        measure(model, loss)
        limit = int(_SHARE * measure(model, loss).rise)
        limited = {
            "DTR": ml.dtr.budget(limit, swap=False),
            "DTR that may swap": ml.dtr.budget(limit),
            "LMS": ml.lms.lms_scheduler("cpu", gpu_memory_size=limit),
        }
        measure(model, loss, limited["LMS"])  # LMS only records its first step.
        rounds = []
        for _ in range(1 if quick else _ROUNDS):
            ways = {_PLAIN: None, _CHECKPOINT: checkpointing(), **limited}
            rounds.append({name: measure(model, loss, way) for name, way in ways.items()})
            if time.monotonic() + sum(step.seconds for step in rounds[-1].values()) > deadline:
                break
    if len({step.digest for each in rounds for step in each.values()}) != 1:
        raise AssertionError("the gradients differ between the ways of training")

    figures, plain = [], Median.of(each[_PLAIN].seconds for each in rounds)
    for name in [*limited, _CHECKPOINT]:
        judged, rise = name in limited, max(each[name].rise for each in rounds)
        seconds = Median.of(each[name].seconds for each in rounds)
        within, detail = (
            ("at most", 1) if judged else None,
            f"{size_text(rise)} / {size_text(limit)}",
        )
        figures += [
            Figure(f"{name}: resident rise over the budget", rise / limit, "x", within, detail),
            ratio(
                f"{name}: time over plain", seconds, plain, ("at most", 1.25) if judged else None
            ),
        ]
    name = "a tiny model" if quick else "distilgpt2's architecture, batch 2 by 640,"
    note = (
        "Forward and backward, with dropout. The gradients were the same bits in every way. "
        f"Times are medians, and rises the largest, of {len(rounds)}."
    )
    return Findings(f"{name} in 40% of its plain peak", figures, note)
