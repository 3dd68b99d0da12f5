"""`memlease put` of model files as people have them, and `memlease get` of the same."""

import json
import math
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import memlease as ml
from harness import MiB
from harness.inside import pattern

INDEX = "model.safetensors.index.json"


def tensors_in(*files):
    return {k: v for file in files for k, v in safetensors.deserialize(Path(file).read_bytes())}


def metadata_in(file):
    with safetensors.safe_open(file, "numpy") as reader:
        return reader.metadata()


def write_header(file, header, data=b""):
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    Path(file).write_bytes(len(text).to_bytes(8, "little") + text + data)


def save(file, metadata=None, **values):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    arrays = {key: np.array(value) for key, value in values.items()}
    safetensors.numpy.save_file(arrays, file, metadata)


def save_shards(folder):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    save(f"{folder}/{names[0]}", {"format": "pt", "part": "1"}, a=np.ones(3, "u1"))
    save(f"{folder}/{names[1]}", {"format": "pt", "part": "2"}, b=[2.5])
    Path(folder, INDEX).write_text(json.dumps({"weight_map": {"a": names[0], "b": names[1]}}))
    return [Path(folder, name) for name in names]


def comes_back_the_same(run, file):
    assert run("put", "name", file, "--replace")[0] == 0
    assert run("get", "name", "out.safetensors")[0] == 0
    return Path("out.safetensors").read_bytes() == Path(file).read_bytes()


def test_every_dtype_of_the_format_comes_back(run):
    write_header("x.safetensors", {"a": {"dtype": "?", "shape": [], "data_offsets": [0, 0]}})
    with pytest.raises(safetensors.SafetensorError) as refusal:  # It lists those that it knows.
        tensors_in("x.safetensors")
    kinds = re.findall(r"`(\w+)`", str(refusal.value))
    assert {"F4", "F6_E2M3", "F8_E8M0", "BOOL"} <= set(kinds)
    header, end = {}, 0
    for kind in kinds:
        bits = 8 if kind == "BOOL" else int(re.search(r"\d+", kind)[0])
        for shape in [2, 8], [4, 3], [0, 3]:
            start, end = end, end + math.prod(shape) * bits // 8
            header[f"{kind}{shape}"] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    write_header("in.safetensors", header, pattern(end).tobytes())
    assert comes_back_the_same(run, "in.safetensors")


def test_a_header_in_another_writers_style_comes_back(run):
    late, early = ({"shape": [1], "dtype": "U8", "data_offsets": [n, n + 1]} for n in (1, 0))
    text = json.dumps({"late": late, "é": early, "__metadata__": {}}, indent=1).encode()
    Path("in.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"ab")
    assert comes_back_the_same(run, "in.safetensors")


@pytest.mark.parametrize(
    "metadata",
    [None, {"b": 'é\n"\\\x01', "a": "", "c": "1"}, {"tags": "x" * 5 * MiB}],
    ids=["none", "odd", "large"],
)
def test_metadata_comes_back_and_is_not_in_the_value(box, run, metadata):
    save("in.safetensors", metadata, weight=[1.5], step=7)
    assert comes_back_the_same(run, "in.safetensors")
    assert {k: v.tolist() for k, v in box.client().get("name").items()} == {
        "weight": [1.5],
        "step": 7,
    }


@pytest.mark.pytorch
def test_fp4_is_pytorchs_packed_type_in_both_directions(box, run):
    def tensors():
        import torch

        raw = torch.arange(32, dtype=torch.uint8).reshape(4, 8)
        return {"w": raw.view(torch.float4_e2m1fn_x2), "s": (raw + 99).view(torch.float8_e8m0fnu)}

    def facts(value):
        import torch

        return {k: (str(v.dtype), v.view(torch.uint8).tolist()) for k, v in value.items()}

    def write(file):
        import safetensors.torch

        safetensors.torch.save_file(tensors(), file)
        ml.put("python", tensors())
        return facts(tensors())

    worker = box.worker()
    expected = worker(write, box.folder / "in.safetensors")
    assert comes_back_the_same(run, "in.safetensors")
    assert worker(lambda: facts(ml.get("name", like="torch"))) == expected
    assert run("get", "python", "out.safetensors")[0] == 0
    assert tensors_in("out.safetensors") == tensors_in("in.safetensors")


@pytest.mark.parametrize("source", ["model", f"model/{INDEX}"])
def test_shards_become_one_buffer_and_one_file(run, source):
    shards = save_shards("model")
    save("model/consolidated.safetensors", other=1)
    assert run("put", "name", source)[0] == run("get", "name", "out.safetensors")[0] == 0
    assert tensors_in("out.safetensors") == tensors_in(*shards)
    assert metadata_in("out.safetensors") == {
        "format": "pt",
        "part": "1",
        f"{shards[1].name}:part": "2",
    }


def test_a_folder_means_its_usual_or_only_checkpoint_or_a_pipelines_models(box, run):
    save("usual/model.safetensors", usual=1)
    save("usual/model.fp16.safetensors", variant=1)
    save("usual/checkpoint-1/model.safetensors", old=1)
    save("only/lora.safetensors", only=1)
    save("pipeline/unet/diffusion_pytorch_model.safetensors", a=1)
    save("pipeline/all-in-one.safetensors", whole=1)
    save_shards("pipeline/text")
    Path("pipeline/model_index.json").write_text("{}")
    expected = {"usual": ["usual"], "only": ["only"], "pipeline": ["text.a", "text.b", "unet.a"]}
    for folder, keys in expected.items():
        assert run("put", folder, folder)[0] == 0
        assert sorted(box.client().get(folder)) == keys


def test_a_source_that_is_not_one_whole_model_is_refused(box, run, monkeypatch):
    Path("empty").mkdir()
    save("two/a.safetensors", a=1)
    save("two/b.safetensors", b=1)
    save_shards("gap")[1].unlink()
    save(save_shards("twice")[1], a=1)
    for folder in "unlisted", "outside", "garbled":
        save_shards(folder)
    os.remove(f"unlisted/{INDEX}")
    Path("outside", INDEX).write_text('{"weight_map": {"a": "../two/a.safetensors"}}')
    Path("garbled", INDEX).write_text("[]")
    save("wordy.safetensors", {"text": "x" * 7 * MiB}, a=1)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for source, text in {
        "empty": "no .safetensors file",
        "two": "name one of them",
        "gap": "00002-of-00002",
        "twice": "tensor 'a' too",
        "unlisted": "is missing",
        "outside": "not beside it",
        "garbled": "no weight_map",
        "wordy.safetensors": "6 MiB",
        "gpt2": "OWNER/MODEL",
        "folder/missing.safetensors": "no such file. A",
        "owner/model": "memlease[hub]",
    }.items():
        status, output = run("put", "name", source)
        assert status == 2 and text in output and output.count("\n") == 1, output
    assert box.client().list_buffers() == []


@pytest.mark.operations
def test_a_model_on_the_hub_comes_back_the_same(box, distilgpt2):
    box.serve(cpu_capacity="512MiB")
    copy, original = box.folder / "out.safetensors", Path(distilgpt2, "model.safetensors")
    assert box.cli("put", "name", "distilbert/distilgpt2@main").returncode == 0
    assert box.cli("get", "name", copy).returncode == 0
    same = copy.read_bytes() == original.read_bytes()
    assert same
    offline = box.cli("put", "name", "distilbert/distilgpt2", "--replace", HF_HUB_OFFLINE="1")
    assert offline.returncode == 0, offline.stderr
    absent = box.cli("put", "other", "distilbert/distilgpt2@absent", HF_HUB_OFFLINE="1")
    assert absent.returncode == 2 and "no such model" in absent.stderr
