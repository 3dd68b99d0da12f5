"""Shared models on a GPU: swapping them out while they are idle, and writing to them."""

import sys

import cloudpickle
import pytest

import memlease as ml
from harness import MiB
from harness.inside import held, hold, pattern

pytestmark = pytest.mark.torch_cuda

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.


def table(seed):
    """Its call only copies, which the stand-in can do."""
    import torch

    class Table(torch.nn.Module):
        def forward(self):
            return self.rows.detach().cpu().numpy().tobytes()

    model = Table()
    rows = torch.from_numpy(pattern(7 * MiB, seed).copy()).cuda()
    model.rows = torch.nn.Parameter(rows, requires_grad=False)
    return model


def attach(seed, **options):
    hold(seed, ml.torch.shared_model(f"table {seed}", lambda: table(seed), **options))


def is_intact(seed):
    return held(seed)() == pattern(7 * MiB, seed).tobytes()


def test_six_models_take_turns_in_room_for_two_and_keep_their_addresses(box):
    def serve():
        addresses = []
        for seed in range(6):
            attach(seed, copy_on_write=seed % 2)
            addresses.append(held(seed).rows.data_ptr())
        assert all(is_intact(seed) for seed in [*range(6), 2, 0, 4, 1, 5, 3])
        assert addresses == [held(seed).rows.data_ptr() for seed in range(6)]
        return sorted(each.state for each in ml.list_buffers())

    box.serve(gpu_capacity=16 * MiB, pinned_capacity=16 * MiB)
    states = box.worker()(serve)
    assert states.count("resident") == 2 and "disk" in states


@pytest.mark.parametrize(
    "way", ["copy_", "data", "setitem", "keyword", "load_state_dict", "asleep"]
)
def test_a_write_changes_every_view_in_its_process_and_nothing_elsewhere(box, way):
    def write():
        import torch

        attach(0, copy_on_write=True)
        model, new = held(0), torch.from_numpy(pattern(7 * MiB, 9).copy())
        tail = model.rows[-16:]
        if way == "asleep":
            ml.torch.sleep(model)
        {
            "data": lambda: model.rows.data.view(7, -1).copy_(new.view(7, -1)),
            "setitem": lambda: model.rows.__setitem__(slice(None), new.cuda()),
            "keyword": lambda: torch.squeeze(input=model.rows).copy_(new),
            "load_state_dict": lambda: model.load_state_dict({"rows": new}),
        }.get(way, lambda: model.rows.copy_(new))()
        assert model() == new.numpy().tobytes() and torch.equal(tail.cpu(), new[-16:])
        assert type(model.rows) is torch.nn.Parameter and not vars(model.rows)

    reader, writer = box.worker(), box.worker()
    reader(attach, 0)
    writer(write)
    assert reader(is_intact, 0)
    assert [each.name for each in box.client().list_buffers()] == ["table 0"]
    writer(lambda: hold(0, None))
    box.wait_for_used(8 * MiB, "gpu0")


def test_reading_copying_and_saving_a_guarded_model_leave_it_shared(box):
    def read():
        import copy
        import io

        import torch

        attach(0, copy_on_write=True)
        model = held(0).cuda().requires_grad_(False)
        assert isinstance(model.rows, torch.nn.Parameter)
        assert type(copy.deepcopy(model).rows) is torch.nn.Parameter
        torch.save(model.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["rows"]
        assert type(saved) is torch.Tensor and saved.numpy().tobytes() == model()
        return ml.open("table 0").state

    assert box.worker()(read) == "resident"
    assert box.used("gpu0") == 8 * MiB


def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Embedding(64, 1024), nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 8)
    return nn.Sequential(*layers).cuda().eval()


def predict(model):
    import torch

    with torch.no_grad():
        return model(torch.arange(32, device="cuda")).cpu().numpy().tobytes()


@pytest.mark.real_gpu
def test_real_kernels_train_compile_and_replay_a_shared_model_as_they_do_a_plain_one(box):
    def train(model, **options):
        import torch

        optimizer = torch.optim.AdamW(model.train().parameters(), **options)
        for _ in range(2):
            model(torch.arange(32, device="cuda")).square().mean().backward()
            optimizer.step()
        return model.eval()

    def merge(model):
        model[1].weight.data += 0.5
        return model

    def initialise(model):
        import torch

        torch.manual_seed(1)
        torch.nn.init.normal_(model[3].weight)
        torch.nn.init.zeros_(model[1].bias)
        return model

    def graphed(model):
        import torch

        ids, graph = torch.arange(32, device="cuda"), torch.cuda.CUDAGraph()
        predict(model)
        with torch.no_grad(), torch.cuda.graph(graph):
            output = model(ids)
        return lambda _: graph.replay() or output

    def compare():
        import torch

        def shared():
            return ml.torch.shared_model("network", network, copy_on_write=True)

        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        changes = [
            train,
            lambda model: train(model, fused=True),
            lambda model: train(torch.nn.parallel.DistributedDataParallel(model)),
            merge,
            initialise,
            lambda model: model.half().float(),
        ]
        for number, change in enumerate(changes):
            assert predict(change(shared())) == predict(change(network())), number
        torch.distributed.destroy_process_group()

        model, expected = shared(), predict(network())
        ml.open("network").swap_out()
        assert predict(model) == expected
        replay = graphed(model)
        with pytest.raises(ml.InUseError):
            ml.open("network").swap_out()
        ml.torch.sleep(model)
        ml.torch.wake(model)
        assert predict(replay) == expected
        compiled = torch.compile(model, fullgraph=True)
        assert predict(compiled) == predict(torch.compile(network(), fullgraph=True))
        plain = train(torch.compile(network()))
        assert predict(train(compiled)) == predict(plain)
        assert predict(shared()) == expected

    box.worker(fresh=True)(compare)
