"""Times a small Llama in half of its peak memory, and compares PyTorch's own memory budget."""

import copy
from typing import Any

import torch
import transformers
from torch._functorch import config as compiler

import memlease as ml
import rig
from figures import Figure, Findings, Median, ratio, size_text
from steps import measure, timing_fingerprints

_PEER = "activation_memory_budget"
_PEERS_SHARE = 0.4


def run(quick: bool) -> Findings:
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=8,
        num_attention_heads=4,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train()
    tokens, rounds = torch.randint(1024, (6, 256)), 1 if quick else 9

    def step(model: Any, context: Any = None, *, trim: bool = True) -> Any:
        return measure(model, lambda: model(tokens, labels=tokens).loss, context, trim=trim)

    def compare(label: str, ways: dict[str, tuple[Any, Any]], limit: int) -> list[Figure]:
        """Time each method's second consecutive step. The first method is the baseline."""
        warm = {name: [step(*way) for _ in range(3)][-1] for name, way in ways.items()}
        if len({each.digest for name, each in warm.items() if name != _PEER}) != 1:
            raise AssertionError("the gradients differ between the ways of training")
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(rounds):
            for name, way in ways.items():
                times[name].append([step(*way, trim=False) for _ in range(2)][-1].seconds)
        plain, *others = (Median.of(each) for each in times.values())
        figures = []
        for name, seconds in zip(list(ways)[1:], others, strict=True):
            rise, target = warm[name].rise, None if label else ("at most", 1.2)
            sizes = f"{size_text(rise)} / {size_text(limit)}, plainly {size_text(warm[''].rise)}"
            figures += [
                Figure(f"{label}{name}: rise over the budget", rise / limit, "x", None, sizes),
                ratio(f"{label}{name}: time over plain", seconds, plain, target),
            ]
        return figures

    def budgets(model: Any, limit: int) -> dict[str, tuple[Any, Any]]:
        return {
            "": (model, None),
            "DTR that may swap": (model, ml.dtr.budget(limit)),
            "LMS": (model, ml.lms.lms_scheduler("cpu", gpu_memory_size=limit)),
        }

    with rig.daemon() as daemon, ml.connect(daemon.address):
        step(model)
        limit = step(model).rise // 2
        recomputing = ml.dtr.budget(limit, swap=False)
        figures = compare("", budgets(model, limit) | {"DTR": (model, recomputing)}, limit)
        with timing_fingerprints() as spent:
            seconds = step(model, recomputing).seconds
        share = 100 * sum(spent) / seconds
        figures.append(Figure("DTR: fingerprints, of a step", share, "%", ("at most", 5)))

        compiled, peer = copy.deepcopy(model), copy.deepcopy(model)
        for layer in compiled.model.layers:
            layer.compile()
        step(compiled)
        peer.compile()
        with compiler.patch(activation_memory_budget=_PEERS_SHARE):
            step(peer)
        limit = step(peer).rise
        figures += compare("compiled, ", budgets(compiled, limit) | {_PEER: (peer, None)}, limit)
    note = (
        "Forward and backward at batch 6 by 256, with dropout. For a budget, Inductor compiles "
        f"each layer. The peer is the whole model, with an `{_PEER}` of {_PEERS_SHARE}, "
        f"and its rise is the budget. Times are medians of {rounds}."
    )
    return Findings("a small Llama in half of its plain peak", figures, note)
