"""PyTorch's CUDA allocations on the heap. Only the tests marked `real_gpu` run a kernel."""

import contextlib
import ctypes
import importlib.util
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest

import memlease as ml
from harness import MiB, hazards
from harness.box import CAPACITY
from harness.inside import drop, held, hold, in_child, pattern, start_afresh
from harness.worker import Worker

pytestmark = pytest.mark.torch_cuda


def empty(size, device="cuda"):
    import torch

    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size, seed=0, device="cuda"):
    import torch

    return empty(size, device).copy_(torch.from_numpy(pattern(size, seed).copy()))


def has_pattern(tensor, seed=0):
    return tensor.cpu().numpy().tobytes() == pattern(len(tensor), seed).tobytes()


def new_process(pool):
    worker = Worker(pool.env | {"HF_HUB_OFFLINE": "1"})
    worker(lambda: ml.torch.install())
    return worker


@pytest.fixture(scope="module")
def spare_processes():
    """The hook cannot be undone, so these cannot go back among the others."""
    processes = []
    yield processes
    for worker in processes:
        worker.kill()


@pytest.fixture
def hooked(box, pool, spare_processes):
    """Connects a worker that has the hook."""
    worker = spare_processes.pop() if spare_processes else new_process(pool)

    def connect(**options):
        address, options["transport"] = box.daemon.address, box.transport
        worker(lambda: ml.connect(address, **options) and None)
        return worker

    yield connect
    if worker.process.poll() is None and not worker.busy:
        worker(start_afresh)
        spare_processes.append(worker)
    else:
        worker.kill()


@pytest.fixture
def roomy(box):
    """For cuBLAS's and cuDNN's workspaces, and for transformers' warm-up."""
    box.serve(gpu_capacity=1024 * MiB)


def test_every_threads_tensors_are_on_the_books(box, hooked, transport):
    def allocate():
        import torch

        class Copy(torch.autograd.Function):
            forward = staticmethod(lambda _, values: values.clone())
            backward = staticmethod(lambda _, grad: hold("autograd", empty(300)) or grad)

        values = torch.empty(4, device="cuda", requires_grad=True)
        Copy.apply(values).backward(torch.empty(4, device="cuda"))
        thread = threading.Thread(target=lambda: hold("thread", empty(20)))
        thread.start()
        thread.join()
        hold("main", filled(MiB))
        return has_pattern(held("main")), empty(0).data_ptr()

    worker = hooked()
    assert worker(allocate) == (True, 0)
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == MiB + 320
    before = box.daemon.stats()["requestCount"]
    assert worker(lambda: sum(len(empty(size)) for size in range(0, 100_000, 999)))
    assert box.daemon.stats()["requestCount"] == before


def test_out_of_memory_is_pytorchs_with_our_explanation(box, hooked):
    def fail():
        import torch

        empty(CAPACITY * 6 // 8)  # No cache hides it from the next.
        kept = empty(CAPACITY * 7 // 8)
        before, messages = torch.cuda.memory_stats()["num_ooms"], []
        for size in 32 * MiB, 2**62:
            with pytest.raises(torch.OutOfMemoryError) as caught:
                empty(size)
            messages.append(str(caught.value))
        del kept, caught
        assert torch.cuda.memory_stats()["num_ooms"] - before == 2
        return messages[0], empty(32 * MiB).data_ptr()

    worker = hooked()
    message, address = worker(fail)
    assert message.startswith("CUDA out of memory.") and address
    assert "32 MiB on gpu0 (capacity)" in message and f"pid {worker.pid}" in message


@pytest.mark.standin
def test_a_failure_of_the_driver_is_never_a_null_tensor(box, hooked):
    worker = hooked()
    box.gpus.fail("cuMemMap", 999, pid=worker.pid)
    with pytest.raises(RuntimeError, match="memlease could not allocate: cuMemMap failed"):
        worker(lambda: empty(MiB).data_ptr())
    assert worker(lambda: has_pattern(filled(MiB)))


def test_statistics_and_empty_cache(box, hooked):
    def check(api):
        import torch

        api = getattr(torch, api)
        hold("block", ml.alloc(700, "gpu0"))  # It is not PyTorch's, though it shares the heap.
        api.reset_peak_memory_stats()
        api.reset_accumulated_memory_stats()
        base, small, large = api.memory_allocated(), empty(1), empty(10 * MiB)
        del large
        assert api.memory_allocated() - base == 512
        assert api.max_memory_allocated() - base == 10 * MiB + 512
        stats = api.memory_stats()
        assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (2, 1)
        assert "Allocated memory" in torch.cuda.memory_summary()
        reserved = api.memory_reserved()
        api.empty_cache()
        assert reserved - api.memory_reserved() == 10 * MiB
        assert api.max_memory_reserved() == reserved
        api.reset_peak_memory_stats()
        assert api.max_memory_allocated() - base == 512 * len(small)

    for api in "cuda", "accelerator":
        hooked()(check, api)
        assert max(each["reservedBytes"] for each in box.daemon.stats()["leases"]) == 2 * MiB


@pytest.mark.standin
def test_another_stream_gets_a_block_only_when_its_work_is_done(hooked):
    def check():
        import torch

        source, first, second = filled(2 * MiB, 1), torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            was = empty(2 * MiB).copy_(source).data_ptr()  # The copy stays queued.
            assert empty(2 * MiB).data_ptr() == was
        with torch.cuda.stream(second):
            tensor = filled(2 * MiB)
            first.synchronize()
            return has_pattern(tensor), empty(2 * MiB).data_ptr() == was

    assert hooked()(check) == (True, True)


@pytest.mark.standin
@pytest.mark.parametrize("recorded", [True, False])
def test_record_stream_keeps_a_block_until_that_stream_is_done(hooked, recorded):
    def check():
        import torch

        tensor, target, side = filled(2 * MiB), empty(2 * MiB), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            target.copy_(tensor)
        if recorded:
            tensor.record_stream(side)
            ml.empty(1, "u1", "cpu", like="torch").cuda().record_stream(side)
        was = tensor.data_ptr()
        del tensor
        hold("next", filled(2 * MiB, 1))
        side.synchronize()
        return has_pattern(target), empty(2 * MiB).data_ptr() == was

    assert hooked()(check) == (recorded, recorded)


def test_a_block_that_cupy_frees_serves_pytorch(box, hooked):
    def check():
        import cupy

        with ml.cupy.install():
            return cupy.empty(100 * MiB, "u1").data.ptr == empty(100 * MiB).data_ptr()

    assert hooked()(check)
    assert box.used("gpu0") == 100 * MiB


@pytest.mark.standin
def test_a_graph_keeps_its_temporaries_until_it_is_gone(box, hooked):
    def capture():
        import torch

        graph, source = torch.cuda.CUDAGraph(), filled(8 * MiB)
        with torch.cuda.graph(graph):
            used = {source.clone().data_ptr() for _ in range(3)}
            torch.cuda.empty_cache()  # It would ruin the capture if it waited for the GPU.
        graph.replay()
        with torch.cuda.stream(torch.cuda.graph.default_capture_stream):
            later = empty(8 * MiB).data_ptr()
        hold("graph", graph)
        del source
        torch.cuda.empty_cache()
        return used, later

    worker = hooked()
    used, later = worker(capture)
    assert len(used) == 1 and later not in used
    assert box.used("gpu0") >= 8 * MiB
    worker(lambda: drop() or sys.modules["torch"].cuda.empty_cache())
    assert box.used("gpu0") <= 2 * MiB  # The generator keeps a few bytes for graphs.


def test_a_model_built_in_a_region_sleeps(box, hooked):
    def build():
        import torch

        model = torch.nn.Linear(2048, 1024)
        hold("weight", model.weight.detach().clone())
        with ml.region("model", "gpu0") as region:
            hold("model", model.cuda())
        hold("outside", filled(1000))
        region.sleep()
        return has_pattern(held("outside"))

    worker = hooked()
    assert worker(build)
    assert box.used("gpu0") == 2 * MiB
    worker(lambda: ml.region("model").wake())
    assert worker(lambda: held("model").weight.cpu().equal(held("weight")))


def test_from_pretrained_with_a_device_map(box, roomy, hooked, need):
    def load(folder):
        import transformers

        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=64)
        saved = transformers.GPT2Model(config)
        saved.save_pretrained(folder)
        options = {"device_map": "cuda:0", "use_kernels": False}  # It would download those.
        hold("model", transformers.GPT2Model.from_pretrained(folder, **options))
        weights = saved.state_dict()
        for key, value in held("model").state_dict().items():
            assert value.is_cuda and value.cpu().equal(weights[key])
        return sum(value.nbytes for value in weights.values())

    worker = hooked()
    for package in "transformers", "accelerate":
        need(package, bool(importlib.util.find_spec(package)))
    assert 0 < worker(load, box.folder / "model") <= box.daemon.lease_of(worker.pid)["liveBytes"]


def test_cudnn_is_told_how_large_a_workspace_it_can_have(hooked):
    def largest():
        """Calls `cacheInfo` through the allocator's table, as cudnn.benchmark does."""
        from memlease.hooks.torch_allocator import _SYMBOLS, _symbol

        def words(address):
            return (ctypes.c_size_t * 128).from_address(address)

        found = {key: _symbol(*where) for key, where in _SYMBOLS.items()}
        place = words(found["methods"])[2:].index(found["cache_info"])
        allocator, size = words(found["allocator"])[0], ctypes.c_size_t()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_int8, ctypes.c_void_p)
        signature(words(words(allocator)[0])[place])(allocator, 0, ctypes.byref(size))
        return size.value

    assert hooked()(lambda: hold("some", empty(28 * MiB)) or largest()) == CAPACITY - 28 * MiB


def test_sending_a_tensor_points_to_put(hooked):
    def send():
        import torch.multiprocessing

        assert pickle.loads(ForkingPickler.dumps(torch.arange(3))).tolist() == [0, 1, 2]
        ForkingPickler.dumps(empty(100))

    with pytest.raises(RuntimeError, match=r"ml\.put"):
        hooked()(send)


def test_what_a_pluggable_allocator_lacks_raises_and_does_no_harm(hooked):
    def check():
        import torch

        tensor = filled(MiB)
        for attempt in (
            torch.cuda.memory_snapshot,
            torch.cuda.memory._record_memory_history,
            torch.cuda.MemPool,
            torch.cuda.get_per_process_memory_fraction,
            # The first step of `reduce-overhead` ends with this.
            lambda: torch._C._cuda_checkPoolLiveAllocations(0, (0, 1), set()),
        ):
            with pytest.raises(RuntimeError, match="does not yet support"):
                attempt()
        torch.cuda.set_per_process_memory_fraction(1e-6)
        return has_pattern(tensor) and has_pattern(filled(8 * MiB))

    assert hooked()(check)


@pytest.mark.standin
def test_tensors_move_between_gpus(box, hooked):
    worker = hooked()
    worker(lambda: hold("moved", filled(4 * MiB, device="cuda:1").to("cuda:3")))
    assert worker(lambda: has_pattern(held("moved")))
    assert (box.used("gpu0"), box.used("gpu3")) == (0, 4 * MiB)


def test_threads_the_collector_and_pressure(box, hooked):
    def make(size):
        import torch

        if size % 2:  # This one is allocated with the GIL held, and `empty` without.
            return empty(0).set_(torch.UntypedStorage(size, device="cuda"))
        return empty(size)

    worker, neighbour = hooked(), box.worker()
    worker(lambda: hold("something", empty(1)))
    worker.start(lambda: hazards.churn(make, lambda tensor: tensor.data_ptr()))
    hazards.press(neighbour, "gpu0", until=worker)
    assert worker.result() > 0


def test_a_forked_child_leaves_its_parents_tensors_and_lease_alone(box, hooked):
    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            empty(100)
        return drop() is None

    def fork():
        hold("tensor", filled(MiB))
        with hazards.in_background(lambda: empty(3000)):
            return in_child(child)

    worker = hooked()
    assert worker(fork) == 0
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == MiB
    assert worker(lambda: has_pattern(held("tensor")))


def test_exit_with_live_tensors_and_a_handler_that_allocates(hooked):
    """Threads are left out: with any allocator, PyTorch aborts if one is inside it at exit."""
    worker = hooked()
    worker(lambda: hazards.until_exit(empty, threads=False))
    assert worker.exit() == 0


def test_an_install_that_cannot_work_changes_nothing(box):
    def check():
        import torch

        statistics = torch._C._cuda_memoryStats
        with contextlib.ExitStack() as undo:
            name = "_cuda_resetPeakMemoryStats"
            undo.callback(setattr, torch._C, name, getattr(torch._C, name))
            delattr(torch._C, name)
            with pytest.raises(ml.Error, match=f"has no torch._C.{name}.*Nothing was changed"):
                ml.torch.install()
        tensor = filled(1000)
        with pytest.raises(ml.InUseError, match="is using CUDA already"):
            ml.torch.install()
        assert torch._C._cuda_memoryStats is statistics and has_pattern(tensor)
        return torch.cuda.get_allocator_backend(), ml.device.get_allocated_memory("gpu0")

    assert box.worker(fresh=True)(check) == ("native", 0)


def test_memlease_run_hooks_an_unmodified_program(box):
    program = "import torch; a = torch.empty(1 << 20, device='cuda'); a.repeat(8)"
    result = box.cli("run", "--quota", "16MiB", "--", sys.executable, "-c", program)
    assert result.returncode == 1
    assert "torch.OutOfMemoryError: CUDA out of memory" in result.stderr
    assert "32 MiB on gpu0 (quota)" in result.stderr


def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32 * 28 * 28, 10)).cuda(), torch.randn(16, 3, 32, 32)


def train(benchmark):
    import torch

    with torch.backends.cudnn.flags(True, benchmark, deterministic=not benchmark):
        model, inputs = network()
        optimiser, losses = torch.optim.SGD(model.parameters(), 1e-3), []
        for _ in range(3):
            optimiser.zero_grad()
            loss = model(inputs.cuda()).square().mean()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


@pytest.mark.real_gpu
def test_training_gives_the_same_losses_also_when_cudnn_benchmarks(box, roomy, hooked):
    expected = box.worker()(train, False)
    worker = hooked(quota=256 * MiB)  # Less than cuDNN is told that there is.
    assert worker(train, True) == pytest.approx(expected, rel=1e-2)
    assert worker(train, False) == pytest.approx(expected, rel=1e-2)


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

    assert hooked()(check)
