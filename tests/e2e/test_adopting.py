"""`ml.torch.adopt`."""

import copy
import io
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import memlease as ml
from harness import MiB

EXAMPLE = Path(__file__).parents[2] / "examples/take_turns.py"


def build():
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.Flatten()]
    model = torch.nn.Sequential(*layers, *(torch.nn.Linear(1024, 1024) for _ in range(2)))
    model[4].weight = model[3].weight
    return model.eval().to(memory_format=torch.channels_last), torch.rand(2, 3, 6, 6)


def test_a_model_moves_in_sleeps_and_wakes_when_it_is_called(box):
    def run():
        import torch

        model, sample = build()
        expected, parameters = model(sample), list(model.parameters())
        region = ml.torch.adopt(model, "model")
        assert ml.torch.adopt(model, "model") is region
        assert 4 * MiB < ml.stats()["leases"][0]["liveBytes"] < 5 * MiB  # The tied weight is one.
        assert all(map(lambda a, b: a is b, model.parameters(), parameters))

        for use in model, model[0], lambda _: model.state_dict():
            region.sleep()
            assert ml.stats()["devices"][0]["usedBytes"] == 0
            use(sample)
            assert region.state == "awake"
        region.park()
        assert torch.equal(model(sample), expected) and region.state == "awake"

        clone, saved = copy.deepcopy(model), io.BytesIO()
        torch.save(model, saved)
        region.sleep(discard=True)
        with pytest.raises(ml.DataLossError, match="discarded"):
            model(sample)
        assert torch.equal(clone(sample), expected) and region.state == "asleep"
        model.load_state_dict(clone.state_dict())
        assert torch.equal(model(sample), expected)

    box.worker()(run)


def test_a_model_cannot_be_put_to_sleep_during_a_call(box):
    def run():
        import torch

        model, sample = build()
        region = ml.torch.adopt(model, "model")
        with ThreadPoolExecutor(1) as other:
            refusals = []
            hook = model[2].register_forward_hook(
                lambda *_: refusals.append(other.submit(region.sleep).exception())
            )
            model(sample)
            hook.remove()
            with pytest.raises(RuntimeError):
                model(torch.ones(1))
            other.submit(region.sleep).result()
        with pytest.raises(TypeError, match="TorchScript"):
            ml.torch.adopt(torch.jit.script(torch.nn.Linear(1, 1)), "script")
        return [type(each) for each in refusals]

    assert box.worker()(run) == [ml.InUseError]


def test_an_adopted_model_trains_as_before(box):
    def train(adopt):
        import torch

        model, sample = build()
        optimizer = torch.optim.SGD(model.train().parameters(), 0.1, momentum=0.9)
        region = adopt and ml.torch.adopt(model, "model")
        for _ in range(3):
            model(sample).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if region:
                region.sleep()
        return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]

    assert box.worker()(lambda: train(adopt=True) == train(adopt=False))


@pytest.mark.torch_cuda
@pytest.mark.parametrize("start", ["cpu", "cuda:0"])
def test_a_model_moves_into_a_gpus_region_from_either_side(box, start):
    def run():
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
        model[1].weight = model[0].weight
        expected = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        region = ml.torch.adopt(model.to(start), "model", "cuda:0" if start == "cpu" else None)
        address = model[1].weight.data_ptr()
        assert (region.device, model[0].weight.data_ptr()) == ("gpu0", address)
        assert torch.cuda.memory_allocated() == 0
        region.sleep()
        weights = model.state_dict()
        assert model[0].weight.data_ptr() == address
        return all(torch.equal(weights[key].cpu(), expected[key]) for key in expected)

    assert box.worker(fresh=True)(run)


@pytest.mark.timeout(900)  # It may have the models to download.
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu)])
def test_three_real_models_take_turns_on_a_device_that_holds_one(box, need, where):
    import huggingface_hub

    for name in re.findall(r'"(distilbert/.*)"', EXAMPLE.read_text()):
        try:
            for file in "config.json", "model.safetensors":
                huggingface_hub.hf_hub_download(name, file)
        except Exception:
            need(f"the model {name}", False)

    box.serve(cpu_capacity="400MiB", gpu_capacity="400MiB", pinned_capacity="1GiB")
    result = subprocess.run([sys.executable, EXAMPLE, where], env=box.env(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    moves = re.findall(r"the same output in 3 turns, and moved out after (\d)", str(result.stdout))
    assert len(moves) == 3 and sum(map(int, moves)) >= 6
