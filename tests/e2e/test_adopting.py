"""`ml.torch.adopt`."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

import memlease as ml
from harness import MiB

pytestmark = pytest.mark.pytorch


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


def test_an_optimizers_state_sleeps_with_its_model(box):
    def train(adopt):
        import torch

        model, sample = build()
        optimizer = torch.optim.AdamW(model.train().parameters())
        region = adopt and ml.torch.adopt(model, "model")
        for step in range(4):
            if adopt:
                assert ml.torch.adopt(optimizer, "model") is region
            model(sample).square().mean().backward()
            if adopt:
                region.sleep()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if adopt:
                assert 12 * MiB < ml.stats()["leases"][0]["liveBytes"] < 13 * MiB
                region.sleep()
                assert ml.stats()["devices"][0]["usedBytes"] == 0
        assert len(optimizer._optimizer_step_post_hooks) == adopt
        state = [
            each for kept in optimizer.state_dict()["state"].values() for each in kept.values()
        ]
        return [tensor.numpy().tobytes() for tensor in [*state, *model.state_dict().values()]]

    assert box.worker()(lambda: train(adopt=True) == train(adopt=False))


@pytest.mark.torch_cuda
def test_on_a_gpu_an_optimizers_step_count_stays_on_the_host(box):
    def run():
        import torch

        model = torch.nn.Linear(512, 512, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        with pytest.raises(ValueError, match="adopt the model first"):
            ml.torch.adopt(optimizer, "model", "cuda:0")
        ml.torch.adopt(model, "model", "cuda:0")
        average = torch.rand(512, 512)
        state = optimizer.state[model.weight] = {"step": torch.ones(()), "exp_avg": average.cuda()}
        region = ml.torch.adopt(optimizer, "model")
        assert torch.cuda.memory_allocated() == 0
        region.sleep()
        assert state["step"].item() == 1
        return torch.equal(optimizer.state_dict()["state"][0]["exp_avg"].cpu(), average)

    assert box.worker(fresh=True)(run)


@pytest.mark.torch_cuda
@pytest.mark.parametrize("start", ["cpu", "cuda:0"])
@pytest.mark.gpu_first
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


@pytest.mark.parametrize("was_asleep", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda:0", marks=pytest.mark.torch_cuda)])
def test_discarding_keeps_what_a_state_dict_does_not_restore(box, where, was_asleep):
    def run():
        import torch

        model = torch.nn.Linear(1024, 1024)
        model.register_buffer("frequencies", torch.rand(7), persistent=False)
        model.table = torch.rand(3000)
        expected = model.frequencies.clone(), model.table.clone()
        weights = copy.deepcopy(model.state_dict())
        region = ml.torch.adopt(model, "model", where)
        if was_asleep:
            region.sleep()
        region.sleep(discard=True)
        assert was_asleep or sum(each["usedBytes"] for each in ml.stats()["tiers"]) <= 2 * MiB
        region.wake()
        assert not model.weight.cpu().any()
        model.load_state_dict(weights)
        kept = model.frequencies.cpu(), model.table.cpu(), model.weight.cpu()
        return all(map(torch.equal, kept, [*expected, weights["weight"]]))

    assert box.worker(fresh=where != "cpu")(run)
