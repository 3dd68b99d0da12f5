"""PyTorch on the host: with memlease, plainly, and with tcmalloc or jemalloc preloaded."""

import contextlib
import ctypes.util
from functools import partial
from pathlib import Path

import torch

import memlease as ml
import rig
from figures import Figure, Findings, KiB, MiB, ratio, size_text
from remote import Remote
from steps import status

_PEERS = {"tcmalloc": "tcmalloc_minimal", "jemalloc": "jemalloc"}
_MODELS = {"resnet": "ResNet-50 at batch 32", "gpt": "distilgpt2 at 8 x 128 tokens"}


def run(quick: bool) -> Findings:
    found = {name: ctypes.util.find_library(library) for name, library in _PEERS.items()}
    with rig.daemon() as daemon:
        start = {"memlease": partial(Remote, Program, daemon.address)}
        start["plain"] = partial(Remote, Program, None)
        with start["memlease"]() as ours, start["plain"]() as plain:
            sizes = [256, MiB] if quick else [256, 4 * KiB, 64 * KiB, MiB]
            figures = [_empty(ours, plain, size, quick) for size in sizes]
        for name, library in found.items():
            if library:
                start[name] = partial(Remote, Program, None, env={"LD_PRELOAD": library})
        for model in [] if quick else _MODELS:
            with contextlib.ExitStack() as stack:
                figures += _train({k: stack.enter_context(v()) for k, v in start.items()}, model)
    note = "A step is forward, backward and the optimizer's. Memory is the process's whole peak."
    if missing := [name for name, library in found.items() if not library]:
        note += f" Not installed, so left out: {' and '.join(missing)}."
    return Findings("PyTorch's host tensors", figures, note)


def _empty(ours: Remote, plain: Remote, size: int, quick: bool) -> Figure:
    pairs, rounds = (200, 1) if quick else (10_000, 31)
    times = rig.interleave(
        {side: partial(side.empty, size, pairs) for side in (ours, plain)}, rounds
    )
    what = f"{size_text(size)}: torch.empty and free on the host, hooked / plain"
    return ratio(what, times[ours], times[plain], ("at most", 1.05))


def _train(sides: dict[str, Remote], model: str) -> list[Figure]:
    for side in sides.values():
        side.build(model)
    times = rig.interleave({name: side.step for name, side in sides.items()}, rounds=5)
    if len({side.loss() for side in sides.values()}) != 1:
        raise AssertionError("the losses differ between the allocators")
    peaks = {name: side.peak() for name, side in sides.items()}

    figures, title = [], _MODELS[model]
    for name in list(sides)[1:]:
        is_plain, ours = name == "plain", peaks["memlease"]
        what, target = f"{title}: a step, memlease / {name}", ("at most", 0.85 if is_plain else 1)
        figures.append(ratio(what, times["memlease"], times[name], target))
        what, target = f"{title}: peak resident, memlease / {name}", ("at most", 1.05)
        detail = f"{size_text(ours)} / {size_text(peaks[name])}"
        figures.append(Figure(what, ours / peaks[name], "x", target if is_plain else None, detail))
    return figures


class Program:
    def __init__(self, address: Path | None) -> None:
        if address:
            ml.connect(address)
            ml.torch.install("cpu")

    def empty(self, size: int, pairs: int) -> float:
        names = {"empty": torch.empty, "size": size, "byte": torch.uint8}
        return rig.repeated("empty(size, dtype=byte)", pairs, **names)()

    def build(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        if name == "resnet":
            config = transformers.ResNetConfig(num_labels=1000)
            self._model = transformers.ResNetForImageClassification(config)
            self._batch = torch.randn(32, 3, 224, 224), torch.arange(32)
            self._optimizer = torch.optim.SGD(self._model.parameters(), 1e-3, momentum=0.9)
        else:
            config = transformers.GPT2Config(n_layer=6, use_cache=False)
            self._model = transformers.GPT2LMHeadModel(config)
            self._batch = (torch.randint(config.vocab_size, (8, 128)),) * 2
            self._optimizer = torch.optim.AdamW(self._model.parameters())

    def step(self) -> float:
        return rig.seconds(self._step)

    def loss(self) -> float:
        return self._loss

    def peak(self) -> int:
        return status("VmHWM")

    def _step(self) -> None:
        inputs, labels = self._batch
        self._optimizer.zero_grad()
        loss = self._model(inputs, labels=labels).loss
        loss.backward()
        self._optimizer.step()
        self._loss = loss.item()
