"""Tensors on a GPU. Only those marked `real_gpu` run a kernel: the rest fill and check by copy."""

import sys

import cloudpickle
import numpy as np
import pytest

import memlease as ml
from harness import MiB
from harness.inside import drop, fill, has_pattern, held, hold, pattern

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.

pytestmark = pytest.mark.torch_cuda

DTYPES = [
    *("bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64", "complex64"),
    *("bfloat16", "float8_e4m3fn", "float8_e5m2"),
]


def random_tensor(size, seed=0):
    import torch

    return torch.from_numpy(pattern(size, seed).copy())


def bits(tensor):
    import torch

    tensor = tensor.detach().cpu()
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def facts(tensors):
    return {
        key: (str(tensor.device), str(tensor.dtype), tuple(tensor.shape), bits(tensor))
        for key, tensor in tensors.items()
    }


def test_tensors_of_every_dtype_and_shape_reach_another_process(box, transport):
    def put():
        import torch

        value = {}
        for seed, name in enumerate(DTYPES):
            dtype = getattr(torch, name)
            items = (random_tensor(6 * dtype.itemsize, seed) & (1 if seed == 0 else 255)).view(
                dtype
            )
            for tensor in items.view(2, 3), items[1], items[:0].view(0, 3):
                value[f"{name} {tensor.shape}"] = tensor.cuda()
        assert ml.put("name", value).device == "gpu0"
        return facts(value)

    assert box.worker()(put) == box.worker()(lambda: facts(ml.get("name")))


def test_what_one_framework_put_another_gets_at_the_same_address(box):
    def put():
        import cupy
        import torch

        ml.put("cupy", fill(cupy.empty((2, 500), "int16")))
        ml.put("numpy", pattern(2000), device="gpu0")
        tensor = random_tensor(2000).view(torch.bfloat16)
        ml.put("host tensor", tensor, device="cuda:0")
        ml.put("torch", tensor.cuda())
        ml.put("downloaded", tensor.cuda(), device="cpu")

    def get():
        for name in "cupy", "numpy", "host tensor", "torch":
            array, tensor = ml.get(name, like="cupy"), ml.get(name, like="torch")
            assert (array.data.ptr, f"torch.{array.dtype}") == (
                tensor.data_ptr(),
                str(tensor.dtype),
            )
            assert has_pattern(array) and bits(tensor) == pattern(2000).tobytes()
        assert ml.get("host tensor").is_cuda and not ml.get("downloaded").is_cuda
        assert has_pattern(ml.get("downloaded", like="numpy"))

    box.worker()(put)
    box.worker()(get)


def test_a_tensor_holds_its_buffer_and_shares_its_writes_if_asked(box):
    reader, owner = box.worker(), box.worker()
    owner(lambda: ml.put("name", random_tensor(2 * MiB).cuda()) and None)
    reader(lambda: hold("slice", ml.get("name")[:1000]))

    def overwrite():
        import torch

        ml.get("name", writable=True).copy_(random_tensor(2 * MiB, seed=1))
        torch.cuda.synchronize()
        ml.delete("name")

    owner(overwrite)
    box.wait_for_used(2 * MiB, "gpu0")
    assert reader(lambda: bits(held("slice"))) == pattern(1000, seed=1).tobytes()
    reader(drop)
    box.wait_for_used(0, "gpu0")


def test_empty_and_zeros_give_tensors_on_the_gpu_heap(box):
    def make():
        import torch

        ml.empty(1200, "uint8", "gpu0", like="torch").copy_(random_tensor(1200))
        hold("zeros", ml.zeros((2, 300), torch.bfloat16, "cuda:0"))
        return facts({"zeros": held("zeros"), "none": ml.empty((0, 2), "int8", like="torch")})

    worker = box.worker()
    assert worker(make) == {
        "zeros": ("cuda:0", "torch.bfloat16", (2, 300), bytes(1200)),
        "none": ("cuda:0", "torch.int8", (0, 2), b""),
    }
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == 1200
    worker(drop)
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == 0


def test_put_waits_for_the_stream_that_fills_a_tensor(box):
    def produce():
        import torch

        source, tensor = random_tensor(MiB).pin_memory(), random_tensor(MiB, seed=1).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.copy_(source, non_blocking=True)
            ml.put("name", tensor)
        hold("pending", (source, tensor))

    box.worker()(produce)
    assert box.worker()(lambda: bits(ml.get("name")) == pattern(MiB).tobytes())


@pytest.mark.standin
def test_a_tensor_stays_on_its_own_gpu(box):
    def check():
        ml.put("name", random_tensor(1000).to("cuda:2"))
        return facts({"name": ml.get("name")})["name"]

    assert box.worker()(check) == ("cuda:2", "torch.uint8", (1000,), pattern(1000).tobytes())
    assert (box.used("gpu0"), box.used("gpu2")) == (0, 2 * MiB)


@pytest.mark.real_gpu
def test_a_tensor_that_is_not_contiguous_comes_back_equal(box):
    def check():
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            ml.put("name", torch.arange(24, device="cuda").reshape(4, 6).T[::2])
        return (ml.get("name") + 1).cpu().numpy()

    assert np.array_equal(box.worker()(check), np.arange(24).reshape(4, 6).T[::2] + 1)


def skeleton():
    import torch
    from torch import nn

    model = nn.Sequential(nn.Embedding(64, 16), nn.LayerNorm(16), nn.Linear(16, 64, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("scale", torch.rand(3), persistent=False)
    model.left_on_the_host = torch.rand(2)
    return model


def load():
    import torch

    torch.manual_seed(0)
    return skeleton().bfloat16().cuda().eval()


def test_a_model_on_a_gpu_is_loaded_once(box):
    def weights(model):
        assert model[2].weight is model[0].weight
        return facts({**model.state_dict(), "scale": model.scale, "host": model.left_on_the_host})

    first, second = box.worker(), box.worker()
    first(lambda: hold("model", ml.torch.shared_model("model", load, skeleton)))
    second(lambda: hold("model", ml.torch.shared_model("model", pytest.fail, skeleton)))
    assert second(lambda: weights(held("model"))) == first(lambda: weights(load()))
    # The host has the model's pickle, and the tensor that `load` left there.
    assert (box.used("gpu0"), box.used("cpu")) == (2 * MiB, 4096)


@pytest.mark.real_gpu
def test_a_shared_models_outputs_on_a_gpu_are_bit_identical(box):
    def output(model):
        import torch

        return bits(model(torch.arange(8, device="cuda")))

    first, second = box.worker(), box.worker()
    first(lambda: ml.torch.shared_model("model", load, skeleton) and None)
    shared = second(lambda: output(ml.torch.shared_model("model", pytest.fail, skeleton)))
    assert shared == first(lambda: output(load()))


def test_put_waits_for_a_copy_that_is_filling_a_pinned_tensor(box):
    def check():
        import torch

        on_gpu, pinned = torch.arange(1000).cuda(), torch.full((1000,), -1).pin_memory()
        pinned.copy_(on_gpu, non_blocking=True)
        ml.put("name", pinned)
        return ml.get("name").tolist()

    assert box.worker()(check) == list(range(1000))
