"""The largest batch of ResNet-50 in the resident memory that a batch of 8 takes plainly."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint

import memlease as ml
import rig
from figures import Figure, Findings, size_text
from steps import Step, measure

_PLAIN_BATCH = 8
_TRIES = 3  # Each takes many seconds, so the answer is a batch that fits and is near the largest.


def run(quick: bool) -> Findings:
    small = {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [8, 8]} if quick else {}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**small)).train()
    side = 96 if quick else 224

    def step(size: int, context: Any = None) -> Step:
        images, labels = torch.randn(size, 3, side, side), torch.arange(size) % 2
        return measure(model, lambda: model(images, labels=labels).loss, context)

    with rig.daemon() as daemon, ml.connect(daemon.address):
        step(_PLAIN_BATCH)
        plain = sorted(step(_PLAIN_BATCH) for _ in range(3))[1]
        limit = plain.rise
        ways = {
            "DTR": (3, lambda: ml.dtr.budget(limit, swap=False)),
            "LMS": (7.5, lambda: ml.lms.lms_scheduler("cpu", gpu_memory_size=limit)),
            "torch.utils.checkpoint": (None, functools.partial(_checkpointing, model)),
        }
        figures = []
        for name, (target, make) in ways.items():
            size, found, context = _largest(step, make, int((target or 3) * _PLAIN_BATCH), limit)
            if name == "LMS":  # That was the step that it records.
                while (found := step(size, context)).rise > limit and size > 1:
                    size, context = size * 9 // 10, make()
                    step(size, context)
            speed = plain.seconds / _PLAIN_BATCH / (found.seconds / size)
            detail = f"batch {size} in {size_text(found.rise)} of {size_text(limit)}"
            times = size / _PLAIN_BATCH if found.rise <= limit else 0
            figures += [
                Figure(
                    f"{name}: batch over plain", times, "x", target and ("at least", target), detail
                ),
                Figure(
                    f"{name}: speed for each sample over plain",
                    speed,
                    "x",
                    ("at least", 0.55) if name == "LMS" else None,
                    f"{found.seconds:.3g} s a step, against {plain.seconds:.3g}",
                ),
            ]
    title = f"the largest batch of {'a tiny model' if quick else 'ResNet-50'}"
    return Findings(title, figures, "Memory is the rise of the peak resident size in one step.")


def _largest(
    step: Callable[[int, Any], Step], make: Callable[[], Any], size: int, limit: int
) -> tuple[int, Step, Any]:
    best, too_many, tries = None, 10 * size, 0
    while best is None or (tries < _TRIES and best[0] < size < too_many):
        context, tries = make(), tries + 1
        try:
            needed = (found := step(size, context)).rise
        except ml.OutOfMemoryError as error:
            needed = max(error.requested_bytes, limit * 5 // 4)
        if needed <= limit:
            best = size, found, context
            size = min(size * 5 // 4, (size + too_many) // 2)
        elif size == 1:
            raise AssertionError("not even a batch of one fits")
        else:
            too_many, scaled = size, max(int(0.96 * size * limit / needed), 1)
            size = (best[0] + size) // 2 if best else scaled
    return best


@contextlib.contextmanager
def _checkpointing(model: Any) -> Iterator[None]:
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    blocks.append(model.resnet.embedder)
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward
