"""What DTR adds to each operator when it has nothing to evict."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import memlease as ml
import rig
from figures import Figure, Findings, time_text

_PAIRS = 250
_OPERATORS = 4 * _PAIRS  # A product and a tanh, and one operator for the gradient of each.


def run(quick: bool) -> Findings:
    torch.set_num_threads(1)
    start = torch.ones(1024, requires_grad=True)

    def forward(x: Any) -> Any:
        for _ in range(_PAIRS):
            x = (x * 1.5).tanh()
        return x.sum()

    def step(context: Any, function: Any = forward) -> None:
        with context:
            function(start).backward()

    plainly = contextlib.nullcontext()
    ways = {
        "plain": [plainly],
        "DTR, tensors below the minimum size": [ml.dtr.budget("8GiB", swap=False)],
        "DTR, tensors that get a recipe": [ml.dtr.budget("64MiB", swap=False)],
        "torch.utils.checkpoint": [
            plainly,
            functools.partial(checkpoint, forward, use_reentrant=False),
        ],
    }
    variants = {name: functools.partial(rig.seconds, step, *way) for name, way in ways.items()}
    times = rig.interleave(variants, 1 if quick else 21)
    plain = times.pop("plain") / _OPERATORS
    figures = [
        Figure(
            name,
            (seconds / _OPERATORS - plain) * 1e6,
            "us",
            ("under", 25) if name.startswith("DTR") else None,
            f"above {time_text(plain)}",
        )
        for name, seconds in times.items()
    ]
    return Findings(
        "the cost for each operator", figures, "Forward and backward, on 4 KiB tensors."
    )
