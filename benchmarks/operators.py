"""Measures the time that DTR adds to each operator when it has nothing to evict."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import memlease as ml
import rig
from figures import Figure, Findings, time_text

_PAIRS = 250
_OPERATORS = 4 * _PAIRS  # A product and a tanh, and one operator for the gradient of each.


class _Empty(TorchDispatchMode):
    """Intercepts every operator and does nothing else, which is the least that a mode can cost."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch's wrapper is slow.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func._op(*args, **kwargs) if kwargs else func._op(*args)


@contextlib.contextmanager
def _seam() -> Iterator[None]:
    with _Empty(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        yield


def run(quick: bool) -> Findings:
    torch.set_num_threads(1)
    start = torch.ones(1024, requires_grad=True)

    def forward(x: Any) -> Any:
        for _ in range(_PAIRS):
            x = (x * 1.5).tanh()
        return x.sum()

    def step(context: Callable[[], Any], function: Any = forward) -> None:
        with context():
            function(start).backward()

    plainly = contextlib.nullcontext
    small, recorded = (ml.dtr.budget(size, swap=False) for size in ("8GiB", "64MiB"))
    ways = {
        "plain": [plainly],
        "a dispatch mode and hooks that do nothing": [_seam],
        "DTR, tensors below the minimum size": [lambda: small],
        "DTR, tensors that get a recipe": [lambda: recorded],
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
