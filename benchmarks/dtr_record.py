"""Records operator logs of one training step of several models, for `dtr_replay.py`.

The models have random weights. An operator's time is the least of three runs, on one thread.
"""

import argparse
import gzip
import itertools
import json
import random
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from memlease._internal.training.pytorch.operators import Operator
from memlease._internal.training.pytorch.tensors import tensors_in

LOGS = Path(__file__).parent / "logs"
_Step = Callable[[], Any]  # Runs the forward pass, and returns the loss.


class Recorder(TorchDispatchMode):
    """Logs each operator. It names storages rather than tensors, so views are not logged."""

    def __init__(self) -> None:
        super().__init__()
        self.log: list[dict[str, Any]] = []
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = Operator(func), kwargs or {}
        if operator.needs_no_tracking or operator.only_reshapes:
            return func(*args, **kwargs)
        inputs = list(map(self._input, tensors_in([args, list(kwargs.values())])))
        began = time.thread_time_ns()
        result = func(*args, **kwargs)
        line = {"NAME": func.__name__, "ARGS": inputs, "TIME": time.thread_time_ns() - began}
        if written := {self._input(each) for each in operator.written(args, kwargs)}:
            positions = sorted(map(inputs.index, written))
            self.log.append({"INSTRUCTION": "MUTATE", **line, "MUTATE": positions})
            return result
        storages = [each.untyped_storage() for each in tensors_in([result])]
        new = [
            (self._name(each), each.nbytes()) for each in storages if id(each) not in self._names
        ]
        self.log.append({"INSTRUCTION": "CALL", **line, "RESULT": [name for name, _ in new]})
        for _, size in new:
            self.log.append({"INSTRUCTION": "MEMORY", "MEMORY": size})
            self.log.append({"INSTRUCTION": "ALIAS", "ALIAS": -1})
        return result

    def _input(self, tensor: Any) -> str:
        storage = tensor.untyped_storage()
        if id(storage) not in self._names:
            self.log.append({"INSTRUCTION": "CONSTANT", "NAME": self._name(storage)})
            self.log.append({"INSTRUCTION": "MEMORY", "MEMORY": storage.nbytes()})
        return self._names[id(storage)]

    def _name(self, storage: Any) -> str:
        self._names[id(storage)] = name = str(next(self._numbers))
        weakref.finalize(storage, self._release, id(storage))
        return name

    def _release(self, key: int) -> None:
        self.log.append({"INSTRUCTION": "RELEASE", "NAME": self._names.pop(key)})


def language_model(kind: str, automatic: Any, **sizes: Any) -> tuple[nn.Module, _Step]:
    model = automatic.from_config(transformers.AutoConfig.for_model(kind, vocab_size=256, **sizes))
    tokens = torch.randint(256, (8, 256))
    return model, lambda: model(input_ids=tokens, labels=tokens).loss


def image_model(kind: str, **sizes: Any) -> tuple[nn.Module, _Step]:
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = transformers.AutoModelForImageClassification.from_config(config)
    images, labels = torch.randn(16, 3, 128, 128), torch.arange(16) % 2
    return model, lambda: model(images, labels=labels).loss


def convolution(inputs: int, outputs: int, side: int = 3) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, side, padding=side // 2)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def unet() -> tuple[nn.Module, _Step]:
    widths, images = [3, 16, 32, 64, 128], torch.randn(8, 3, 96, 96)
    pairs = list(itertools.pairwise(widths))
    down = nn.ModuleList(nn.Sequential(convolution(a, b), convolution(b, b)) for a, b in pairs)
    up = nn.ModuleList(nn.Sequential(convolution(2 * b, b), convolution(b, a)) for a, b in pairs)

    def loss() -> Any:
        x, skips = images, []
        for block in down:
            skips.append(x := block(x))
            x = functional.max_pool2d(x, 2)
        for block in reversed(up):
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return functional.mse_loss(x, images)

    return nn.ModuleList([down, up]), loss


def densenet() -> tuple[nn.Module, _Step]:
    layers = nn.ModuleList(
        nn.Sequential(
            nn.BatchNorm2d(width), nn.ReLU(), convolution(width, 48, 1), convolution(48, 12)
        )
        for width in range(12, 12 * 21, 12)
    )
    images = torch.randn(16, 12, 24, 24)

    def loss() -> Any:
        features = [images]
        for layer in layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1].mean()

    return layers, loss


def lstm() -> tuple[nn.Module, _Step]:
    cells, inputs = (
        nn.ModuleList(nn.LSTMCell(128, 128) for _ in range(2)),
        torch.randn(48, 256, 128),
    )

    def loss() -> Any:
        states, total = [None, None], 0
        for x in inputs:
            for at, cell in enumerate(cells):
                states[at] = cell(states[at - 1][0] if at else x, states[at])
            total = total + states[-1][0].square().mean()
        return total

    return cells, loss


def tree(*, balanced: bool) -> tuple[nn.Module, _Step]:
    """Build a binary tree LSTM."""
    gates, words = nn.Linear(256, 640), torch.randn(256, 128)

    def encode(leaves: int, draws: random.Random) -> tuple[Any, Any]:
        if leaves == 1:
            return words.tanh(), words
        split = leaves // 2 if balanced else draws.randint(1, leaves - 1)
        (h1, c1), (h2, c2) = encode(split, draws), encode(leaves - split, draws)
        new, *rest = gates(torch.cat([h1, h2], 1)).chunk(5, 1)
        admit, keep1, keep2, emit = (each.sigmoid() for each in rest)
        cell = admit * new.tanh() + keep1 * c1 + keep2 * c2
        return emit * cell.tanh(), cell

    return gates, lambda: encode(64, random.Random(0))[0].sum()


def unrolled(steps: int, depth: int) -> tuple[nn.Module, _Step]:
    """Build a model that differentiates through gradient descent, like an unrolled GAN or MAML."""
    model = nn.ParameterList(torch.randn(96, 96) / 10 for _ in range(depth))
    inputs = torch.randn(1024, 96)

    def error(weights: list[Any]) -> Any:
        x = inputs
        for weight in weights:
            x = (x @ weight).tanh()
        return functional.mse_loss(x, inputs)

    def loss() -> Any:
        weights = list(model)
        for _ in range(steps):
            gradients = torch.autograd.grad(error(weights), weights, create_graph=True)
            weights = [old - 0.1 * step for old, step in zip(weights, gradients, strict=True)]
        return error(weights)

    return model, loss


_LAYERS = {"hidden_size": 128, "num_hidden_layers": 8, "num_attention_heads": 4}
_CAUSAL = transformers.AutoModelForCausalLM
_SEQUENCES = transformers.AutoModelForSeq2SeqLM
MODELS: dict[str, Callable[[], tuple[nn.Module, _Step]]] = {
    "tuning/gpt2": lambda: language_model("gpt2", _CAUSAL, **_LAYERS, use_cache=False),
    "tuning/resnet": lambda: image_model("resnet", hidden_sizes=[64, 128, 192, 256]),
    "tuning/densenet": densenet,
    "tuning/balanced_tree": lambda: tree(balanced=True),
    "tuning/unrolled_3_deep": lambda: unrolled(10, 3),
    "held_out/llama": lambda: language_model(
        "llama", _CAUSAL, **_LAYERS, intermediate_size=344, use_cache=False
    ),
    "held_out/t5": lambda: language_model(
        "t5", _SEQUENCES, d_model=64, d_ff=256, d_kv=16, num_heads=4, decoder_start_token_id=0
    ),
    "held_out/mobilenet": lambda: image_model("mobilenet_v2"),
    "held_out/unet": unet,
    "held_out/lstm": lstm,
    "held_out/random_tree": lambda: tree(balanced=False),
    "held_out/unrolled_8_deep": lambda: unrolled(4, 8),
}


def record(model: nn.Module, loss: _Step) -> list[dict[str, Any]]:
    runs = []
    for _ in range(3):
        model.train().zero_grad()
        with Recorder() as recorder:
            loss().backward()
        runs.append(list(recorder.log))
    timed = ([line for line in run if "TIME" in line] for run in runs)
    for lines in zip(*timed, strict=True):
        lines[-1]["TIME"] = min(line["TIME"] for line in lines)
    return runs[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--into", type=Path, default=LOGS, metavar="DIR")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODELS):
        parser.error(f"no model is called {unknown.pop()!r}")
    torch.set_num_threads(1)
    for name in options.names or MODELS:
        torch.manual_seed(0)
        text = "\n".join(map(json.dumps, record(*MODELS[name]())))
        (path := options.into / f"{name}.jsonl.gz").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
