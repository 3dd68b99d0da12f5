"""CUDA tensors in regions, through `with region:` and through a MemPool."""

import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import memlease as ml
from harness import MiB, hazards
from harness.inside import drop, held, hold
from harness.tensors import ASYNC, EXPANDABLE, empty, empty_cache, filled, has_pattern, network

pytestmark = [pytest.mark.torch_cuda, pytest.mark.gpu_first]

both_kinds_of_segment = pytest.mark.parametrize(
    "settings", ["", EXPANDABLE], ids=["default", "expandable"]
)


def is_in(name, tensor):
    return ml.region(name)._heap.segment_at(tensor.data_ptr()) is not None


@both_kinds_of_segment
def test_a_model_built_in_a_region_sleeps_and_wakes_in_place(box, hooked, settings, transport):
    def build():
        import torch

        def allocator_settings():
            found = torch.cuda.memory._snapshot()["allocator_settings"]
            return found["expandable_segments"], found["max_split_size"]

        model, before = torch.nn.Linear(2048, 1024), allocator_settings()
        hold("weight", model.weight.detach().clone())
        len(empty(30 * MiB)), len(empty(100))  # The region must not take these cached blocks.
        with ml.region("model", "gpu0") as region:
            hold("model", model.cuda())
            len(empty(100))  # Nor must the next tensor outside take this one.
        hold("outside", filled(100))
        assert allocator_settings() == before
        region.sleep()
        empty_cache()
        return has_pattern(held("outside")), model.weight.data_ptr(), torch.cuda.memory_reserved()

    worker = hooked(settings)
    intact, address, reserved = worker(build)
    assert intact and box.used("gpu0") == reserved - 22 * MiB
    worker(lambda: ml.region("model").wake())
    assert worker(lambda: held("model").weight.cpu().equal(held("weight")))
    assert worker(lambda: held("model").weight.data_ptr()) == address


def test_the_innermost_region_wins_and_other_threads_stay_out(hooked):
    def check():
        outer, inner = ml.region("outer", "gpu0"), ml.region("inner", "gpu0")
        with outer:
            with inner:
                first = empty(100)
            second = empty(100)
            thread = threading.Thread(target=lambda: hold("thread", empty(100)))
            thread.start()
            thread.join()
        tensors = first, second, held("thread"), empty(100)
        return [[name for name in ("outer", "inner") if is_in(name, each)] for each in tensors]

    assert hooked()(check) == [["inner"], ["outer"], [], []]


def test_a_programs_own_pool_stays_out_of_the_region(hooked):
    def check():
        import torch

        pool = torch.cuda.MemPool()
        with ml.region("model", "gpu0"):
            with torch.cuda.use_mem_pool(pool):
                pooled = empty(100)
            after = empty(100)
        found = is_in("model", pooled), is_in("model", after)
        del pooled
        return found

    assert hooked()(check) == (False, True)


def test_threads_share_a_region_under_pressure(box, hooked):
    def make(size):
        with ml.region("shared", "gpu0"):
            tensor = empty(size)
        assert is_in("shared", tensor)
        return tensor

    box.serve(gpu_capacity=512 * MiB)
    worker, neighbour = hooked(), box.worker()
    worker(lambda: hold("something", make(1)))
    worker.start(lambda: hazards.churn(make, lambda tensor: tensor.data_ptr(), steps=100))
    hazards.press(neighbour, "gpu0", until=worker)
    assert worker.result() > 0


def test_entering_again_reuses_memory_and_what_is_idle_is_not_kept(box, hooked):
    def fill():
        for _ in range(20):
            with ml.region("model", "gpu0"):
                hold("small", filled(1000))
                len(empty(80 * MiB))
        return ml.region("model")._heap.backed_bytes

    worker, neighbour = hooked(), box.worker()
    assert 82 * MiB <= worker(fill) <= 86 * MiB
    assert neighbour(lambda: ml.alloc(100 * MiB, "gpu0").size)
    worker(fill)
    worker(lambda: ml.region("model").sleep())
    assert box.daemon.pool_stats("gpu0")["swappedBytes"] <= 4 * MiB
    assert worker(lambda: ml.region("model").wake() or has_pattern(held("small")))


def test_a_region_gets_the_room_that_pytorchs_cache_has(hooked):
    def check():
        import torch

        len(empty(50 * MiB))
        with ml.region("model", "gpu0"):
            hold("tensor", empty(50 * MiB))
            with pytest.raises(torch.OutOfMemoryError, match=r"50 MiB on gpu0 \(quota\)"):
                empty(50 * MiB)
        return is_in("model", held("tensor"))

    assert hooked(quota=64 * MiB)(check)


@both_kinds_of_segment
@pytest.mark.parametrize("outermost", ["region", "graph"])
def test_a_graphs_temporaries_sleep_too_and_no_tensor_gets_them(hooked, settings, outermost):
    def check():
        import torch

        region, graph = ml.region("served", "gpu0"), torch.cuda.CUDAGraph()
        source, capture = filled(12 * MiB), torch.cuda.graph(graph)
        outer, inner = (region, capture) if outermost == "region" else (capture, region)
        with outer, inner:
            temporary = source.clone()
            torch.rand(1, device="cuda")  # The generator's state belongs to no region.
        assert is_in("served", temporary)
        address = temporary.data_ptr()
        del temporary
        with region, torch.cuda.stream(capture.capture_stream):
            later = empty(12 * MiB)
        assert is_in("served", later) and later.data_ptr() != address
        region.sleep()
        return has_pattern(filled(100)) and has_pattern(source)

    assert hooked(settings)(check)


def test_a_region_is_a_mem_pool_with_no_install(box):
    def build():
        import torch

        region = ml.region("weights", "gpu0")
        hold("pool", ml.torch.mem_pool(region))
        with torch.cuda.use_mem_pool(held("pool")):
            hold("tensor", filled(12 * MiB))
        hold("outside", filled(12 * MiB, 1))

    def sleep():
        import torch

        ml.region("weights").sleep()
        with torch.cuda.use_mem_pool(held("pool")), pytest.raises(torch.OutOfMemoryError):
            empty(12 * MiB)
        return has_pattern(held("outside"), 1)

    worker = box.worker(fresh=True)
    worker(build)
    assert box.used("gpu0") == 12 * MiB
    assert worker(sleep) and box.used("gpu0") == 0
    assert worker(lambda: ml.region("weights").wake() or has_pattern(held("tensor")))
    worker(lambda: drop("tensor", "pool") or ml.release_all())
    assert box.used("gpu0") == 0
    with pytest.raises(ValueError, match="needs a region on a GPU"):
        worker(lambda: ml.torch.mem_pool(ml.region("host", "cpu")))


def test_the_manuals_example(box):
    page = Path(__file__).parents[2] / "docs" / "frameworks.md"
    (script,) = re.findall(r"^```python cuda\n(.*?)^```", page.read_text(), re.M | re.S)
    subprocess.run([sys.executable, "-c", script], env=box.env(), check=True)


def test_a_region_outlives_a_restart_and_grows_after_it(box, hooked):
    def add(key, seed):
        with ml.region("model", "gpu0"):
            hold(key, filled(12 * MiB, seed))

    daemon = box.serve()
    worker = hooked()
    worker(add, "before", 1)
    daemon.stop(signal.SIGKILL)
    worker.start(add, "during", 2)
    daemon.start()
    worker.result()
    worker(lambda: ml.region("model").sleep() or ml.region("model").wake())
    assert worker(lambda: has_pattern(held("before"), 1) and has_pattern(held("during"), 2))


def test_another_allocator_is_refused_and_the_region_is_left(hooked):
    def check():
        with pytest.raises(ml.Error, match="cudaMallocAsync allocator"), ml.region("model", "gpu0"):
            pass
        ml.region("model").sleep()
        return has_pattern(filled(1000))

    assert hooked(ASYNC)(check)


@pytest.mark.real_gpu
def test_a_graph_replays_after_its_region_has_slept(roomy, hooked):
    def check():
        import torch

        with ml.region("served", "gpu0") as region, torch.no_grad():
            model, inputs = network()
            inputs, graph = inputs.cuda(), torch.cuda.CUDAGraph()
            expected = model(inputs * 2).cpu()
            with torch.cuda.graph(graph):
                outputs = model(inputs)
        region.sleep()
        other = torch.ones(64 * MiB, dtype=torch.uint8, device="cuda")
        region.wake()
        inputs *= 2
        graph.replay()
        return torch.allclose(outputs.cpu(), expected, atol=1e-3) and bool(other.all())

    worker = hooked()
    assert worker(check)
    worker.kill()  # cuBLAS keeps a workspace in the region.
