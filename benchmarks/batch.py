"""Finds the largest ResNet-50 batch that fits in the memory of a plain batch of 8."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.utils.checkpoint import checkpoint

import memlease as ml
import rig
from figures import Figure, Findings, size_text
from steps import Step, measure, timing_fingerprints, trimming

_PLAIN_BATCH = 8
_BUDGETED, _CHECKPOINT = ("DTR", "LMS"), "torch.utils.checkpoint"
# Each try takes many seconds, so the answer is a batch that fits and is near the largest.
_MAX_TRIES = 8
_SECONDS = 90  # Each method's search stops after this time, once a batch has fitted.


def run(quick: bool) -> Findings:
    small = {"embedding_size": 16, "hidden_sizes": [64, 64], "depths": [8, 8]} if quick else {}
    config = transformers.ResNetConfig(num_labels=1000, **small)
    model = transformers.ResNetForImageClassification(config).train()
    side = 96 if quick else 224

    def step(size: int, context: Any = None) -> Step:
        images, labels = torch.randn(size, 3, side, side), torch.arange(size) % 2
        return measure(model, lambda: model(images, labels=labels).loss, context)

    with rig.daemon() as daemon, ml.connect(daemon.address):
        step(_PLAIN_BATCH)
        plain = sorted(step(_PLAIN_BATCH) for _ in range(3))[1]
        limit = plain.rise
        ways = {
            _CHECKPOINT: (3.4, lambda _: _checkpointing(model, trim=True)),
            "DTR": (5, lambda room: ml.dtr.budget(room, swap=False)),
            "LMS": (8.25, lambda room: ml.lms.lms_scheduler("cpu", gpu_memory_size=room)),
        }
        figures, targets = [], {"LMS": [("at least", 10), ("at least", 0.8)]}
        for name, (guess, make) in ways.items():
            size, found = _largest(step, make, int(guess * _PLAIN_BATCH), limit, name)
            seconds = found.seconds
            if name == _CHECKPOINT:  # Checkpointing is timed without the cost of trimming.
                seconds = min(seconds, step(size, _checkpointing(model, trim=False)).seconds)
            times = size / _PLAIN_BATCH if found.rise <= limit else 0
            speed = plain.seconds / _PLAIN_BATCH / (seconds / size)
            targets.setdefault("DTR", [("at least", round(each, 2)) for each in (times, speed)])
            of_batch, of_speed = targets.get(name, [None, None])
            memory = f"batch {size} in {size_text(found.rise)} of {size_text(limit)}"
            took = f"{seconds:.3g} s a step, against {plain.seconds:.3g}"
            figures += [
                Figure(f"{name}: batch over plain", times, "x", of_batch, memory),
                Figure(f"{name}: speed for each sample over plain", speed, "x", of_speed, took),
            ]
            if name == "DTR":
                with timing_fingerprints() as spent:
                    seconds = step(size, make(limit)).seconds
                share = 100 * sum(spent) / seconds
                figures.append(Figure("DTR: fingerprints, of a step", share, "%", ("at most", 5)))
    title = f"the largest batch of {'a tiny model' if quick else 'ResNet-50'}"
    note = (
        "Memory is the rise of the peak resident size in one step, so no way counts its images. "
        "The search is short: a larger batch may fit too. LMS is measured on its second step."
    )
    return Findings(title, figures, note)


def _largest(
    step: Callable[[int, Any], Step],
    make: Callable[[int], Any],
    size: int,
    limit: int,
    name: str,
) -> tuple[int, Step]:
    """Return the largest batch that was seen to fit, or else the last that ran."""
    best, last, too_many, start = None, None, 10 * size, time.monotonic()
    room = limit  # A budget does not count kernels' workspaces, and the measure does.
    for tries in range(1, _MAX_TRIES + 1):
        context, began, tried = make(room), time.monotonic(), size
        try:
            found = step(size, context)
            if name == "LMS" and found.rise <= limit:  # LMS only records its first step.
                found = step(size, context)
            last, needed = (size, found), found.rise
        except ml.OutOfMemoryError as error:
            needed = max(error.requested_bytes * 8 // 9 * limit // room, limit * 33 // 32)
        if needed <= limit:
            best, size = last, min(size * 5 // 4, (size + too_many) // 2)
        elif name in _BUDGETED and last and last[0] == size and room == limit > needed * 16 // 17:
            room -= needed - limit + limit // 32
        else:
            too_many, scaled = size, max(int(0.96**tries * size * limit / needed), 1)
            size = (best[0] + size) // 2 if best else scaled
        now = time.monotonic()
        late = now - start + (now - began) * size / tried > _SECONDS
        if best and (late or size <= best[0] * 17 // 16):
            break
    if last is None:
        raise AssertionError(f"not even a batch of {tried} runs")
    return best or last


@contextlib.contextmanager
def _checkpointing(model: Any, *, trim: bool) -> Iterator[None]:
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    blocks.append(model.resnet.embedder)
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        with trimming(child for block in blocks for child in block.children() if trim):
            yield
    finally:
        for block in blocks:
            del block.forward
