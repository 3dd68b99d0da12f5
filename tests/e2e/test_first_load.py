"""The first `shared_model` of a name needs room for little more than one copy of the weights."""

import os
import re
import resource
from pathlib import Path

import pytest

import memlease as ml
from harness import MiB
from harness.inside import has_pattern, held, hold, pattern

SIZE = 96 * MiB
LAYERS = 48


def load(device="cpu"):
    import torch

    model = torch.nn.Module()
    for number in range(LAYERS):
        weight = torch.empty(SIZE // LAYERS - 3, dtype=torch.uint8, device=device)
        model.register_buffer(f"w{number}", weight)
        weight.copy_(torch.from_numpy(pattern(len(weight), number).copy()))
    model.cycle, model.on_host = [model], torch.arange(12).reshape(3, 4).T[::2]
    return model


def is_right(model):
    weights = enumerate(model.buffers())
    right = [has_pattern(weight.cpu().numpy(), number) for number, weight in weights]
    return right == [True] * LAYERS and model.on_host.tolist() == [[0, 4, 8], [2, 6, 10]]


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.pytorch
def test_on_the_host(box):
    def check():
        ml.torch.shared_model("warm-up", lambda: __import__("torch").nn.Linear(1, 1))
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = resident("VmRSS")
        model = ml.torch.shared_model("model", load)
        return resident("VmHWM") - before, is_right(model)

    peak, right = box.worker()(check)
    assert right and peak <= 1.1 * SIZE


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("cpu", marks=pytest.mark.pytorch),
        pytest.param("cuda", marks=pytest.mark.torch_cuda),
    ],
)
def test_with_the_allocator_hooked_and_room_for_one_copy_and_a_tenth(box, where):
    def check():
        ml.torch.install(where)
        return is_right(ml.torch.shared_model("model", lambda: load(where)))

    room = int(1.1 * SIZE)
    box.serve(**{"cpu_capacity" if where == "cpu" else "gpu_capacity": room})
    assert box.worker(fresh=True)(check)


@pytest.mark.torch_cuda
@pytest.mark.standin
def test_on_a_gpu(box):
    box.serve()
    worker = box.worker()
    worker(lambda: __import__("torch").cuda.empty_cache())
    before = box.gpus.used_bytes(0)
    with box.gpus.stall("cuMemMap", pid=worker.pid) as filling:  # The buffer exists by then.
        worker.start(lambda: is_right(ml.torch.shared_model("model", lambda: load("cuda"))))
        filling.wait_until_entered()
        assert SIZE <= box.gpus.used_bytes(0) - before <= 1.1 * SIZE
    assert worker.result()


@pytest.mark.pytorch
@pytest.mark.parametrize("keep", [lambda model: model, lambda model: model.w7], ids=["all", "one"])
def test_what_the_caller_still_holds_is_unchanged(box, keep):
    def load_and_keep():
        hold("kept", keep(model := load()))
        return model

    def check():
        shared, kept = ml.torch.shared_model("model", load_and_keep), held("kept")
        weight = getattr(kept, "w7", kept)
        assert has_pattern(weight.numpy(), 7)
        weight.zero_()
        return is_right(shared)

    assert box.worker()(check)


@pytest.mark.pytorch
def test_a_disk_that_fills_up_or_is_missing_costs_only_memory(box):
    def check():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 3 + 1000, limits[1]))
            assert is_right(ml.torch.shared_model("model", load, version=1))
            os.environ["TMPDIR"] = str(box_folder / "missing")
            assert is_right(ml.torch.shared_model("model", load, version=2))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            os.environ.pop("TMPDIR", None)

    box_folder = box.folder
    box.worker()(check)
