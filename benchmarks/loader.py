"""A DataLoader's batches, handed over by `ml.torch.collate` and in PyTorch's default way."""

import time
from typing import Any

import torch
from torch.utils.data import DataLoader

import memlease as ml
import rig
from figures import Findings, ratio, size_text

_BATCH = 32


class _Images(torch.utils.data.Dataset[Any]):
    """Its samples are ready-made, so a worker only collates them and hands them over."""

    def __init__(self, batches: int, side: int) -> None:
        self._images, self._length = torch.ones(_BATCH, 3, side, side), batches * _BATCH

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._images[index % _BATCH], index


def run(quick: bool) -> Findings:
    images = _Images(4, 16) if quick else _Images(100, 224)

    def per_batch(loader: Any) -> float:
        start = time.perf_counter()
        for batch, _ in loader:
            if batch.view(-1)[:: rig.PAGE // 4].min() != 1:  # This reads each page.
                raise AssertionError("a batch came back changed")
        return (time.perf_counter() - start) / len(loader)

    torch.set_num_threads(1)
    with rig.daemon() as daemon, ml.connect(daemon.address):
        loaders = [
            DataLoader(images, _BATCH, num_workers=1, collate_fn=each, persistent_workers=True)
            for each in (None, ml.torch.collate)
        ]
        rounds = {index: lambda each=each: per_batch(each) for index, each in enumerate(loaders)}
        default, ours = rig.interleave(rounds, 1 if quick else 9).values()
        loaders.clear()
        rounds.clear()
    size = size_text(images[0][0].nbytes * _BATCH)
    figure = ratio(f"batches of {size}: default / memlease", default, ours, ("at least", 4))
    return Findings("a DataLoader with one worker", [figure])
