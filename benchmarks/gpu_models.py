"""A Llama of 1.1 billion parameters on a real GPU: attaching, generating, swapping and saving."""

import gc
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers

import gpu
import memlease as ml
import rig
from figures import Figure, Findings, GiB, duration, ratio, size_text

_SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
_TOKENS = 32


def run(quick: bool) -> Findings:
    rounds, layers = (1, {"num_hidden_layers": 2}) if quick else (5, {})
    config = transformers.LlamaConfig(**_SHAPE | layers, num_key_value_heads=4)
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        rig.daemon(gpu_capacity=8 * GiB, pinned_capacity=8 * GiB, cpu_capacity=16 * GiB) as daemon,
        ml.connect(daemon.address),
    ):
        with torch.device("cuda"):
            transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        load = partial(transformers.LlamaForCausalLM.from_pretrained, folder, device_map="cuda")
        stock = rig.interleave({"stock": partial(_seconds, load)}, rounds)["stock"]
        models = {"plain": load(), "shared": ml.torch.shared_model("llama", load)}
        ml.huggingface.install()
        first = _seconds(load)
        attach = rig.interleave({"attach": partial(_seconds, load)}, rounds)["attach"]
        models["copy_on_write"] = load()
        size = size_text(ml.open("llama").size)
        figures = [
            ratio(f"from_pretrained of {size}: attaching / stock", attach, stock),
            duration("the first from_pretrained, which stores the weights", first),
            *_generating(models, rounds),
            _waking(models["shared"], rounds),
            _saving(models["plain"], rounds),
        ]
    note = f"GPU and driver: {gpu.real_gpu()}. The model's file is in the page cache."
    return Findings("a shared model on a GPU", figures, note)


def _seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    torch.cuda.synchronize()
    return rig.seconds(lambda: (work(), torch.cuda.synchronize()))


def _generate(model: Any, count: int = _TOKENS) -> list[list[int]]:
    prompt = torch.arange(8, device="cuda")[None]
    lengths = {"max_new_tokens": count, "min_new_tokens": count}
    return model.generate(prompt, do_sample=False, pad_token_id=0, **lengths).tolist()


def _generating(models: dict[str, Any], rounds: int) -> list[Figure]:
    if len({str(_generate(model)) for model in models.values()}) != 1:
        raise AssertionError("a shared model generates other tokens")
    variants = {key: partial(_seconds, partial(_generate, each)) for key, each in models.items()}
    times = rig.interleave(variants, rounds)
    what = f"generating {_TOKENS} tokens"
    return [ratio(f"{what}: {key} / plain", times[key], times["plain"]) for key in list(models)[1:]]


def _waking(model: Any, rounds: int) -> Figure:
    def swapped() -> float:
        ml.open("llama").swap_out()
        return _seconds(partial(_generate, model, 1))

    swapped()  # The tier is pinned after its first use.
    resident = partial(_seconds, partial(_generate, model, 1))
    times = rig.interleave({"swapped": swapped, "resident": resident}, rounds)
    return ratio("one token: from pinned memory / resident", *times.values())


def _saving(model: Any, rounds: int) -> Figure:
    state, writer = model.state_dict(), ml.torch.CheckpointWriter("llama's saves")
    copies = [torch.empty_like(each, device="cpu").zero_() for each in state.values()]

    def save() -> None:
        dcp.save(state, storage_writer=writer, no_dist=True)

    def copy() -> None:
        for target, source in zip(copies, state.values(), strict=True):
            target.copy_(source)

    for _ in range(3):
        save()
    variants = {"save": partial(_seconds, save), "copy": partial(_seconds, copy)}
    return ratio(
        "a checkpoint / a copy to pageable memory", *rig.interleave(variants, rounds).values()
    )
