"""Working beneath PyTorch's CUDA allocator. Only the tests marked `real_gpu` run a kernel."""

import ctypes
import importlib.util
import os
import signal
import subprocess
import sys
import threading

import pytest

import memlease as ml
from harness import MiB, hazards, wait_until
from harness.box import CAPACITY
from harness.inside import drop, held, hold, in_child
from harness.tensors import ASYNC, EXPANDABLE, empty, empty_cache, filled, has_pattern, network

pytestmark = [pytest.mark.torch_cuda, pytest.mark.gpu_first]

every_allocator = pytest.mark.parametrize(
    "settings", ["", EXPANDABLE, ASYNC], ids=["default", "expandable", "async"]
)


def reserved():
    import torch

    return torch.cuda.memory_reserved()


# Charging


def test_every_threads_tensors_are_charged_and_a_warm_one_sends_nothing(box, hooked, transport):
    def allocate():
        import torch

        class Copy(torch.autograd.Function):
            forward = staticmethod(lambda _, values: values.clone())
            backward = staticmethod(lambda _, grad: hold("autograd", empty(12 * MiB)) or grad)

        before, values = torch.cuda.memory_allocated(), torch.empty(4, device="cuda")
        Copy.apply(values.requires_grad_()).backward(torch.empty(4, device="cuda"))
        thread = threading.Thread(target=lambda: hold("thread", empty(14 * MiB)))
        thread.start()
        thread.join()
        hold("main", filled(MiB))
        del values
        assert has_pattern(held("main")) and torch.cuda.get_allocator_backend() == "native"
        assert ml.device.get_allocated_memory("gpu0") == before + 27 * MiB
        return before + 27 * MiB, reserved()

    worker = hooked()
    live, segments = worker(allocate)
    lease = box.daemon.lease_of(worker.pid)
    assert (lease["liveBytes"], lease["reservedBytes"]) == (live, segments)
    before = box.daemon.stats()["requestCount"]
    assert worker(lambda: sum(len(empty(size)) for size in range(0, 100_000, 999)))
    assert box.daemon.stats()["requestCount"] == before
    worker(drop, "thread")  # The daemon hears of that unasked.
    wait_until(lambda: box.daemon.lease_of(worker.pid)["liveBytes"] == live - 14 * MiB)


@every_allocator
def test_a_quota_holds_and_out_of_memory_is_pytorchs_with_our_explanation(box, hooked, settings):
    def fail():
        import torch

        empty(36 * MiB)  # No cache hides it from the next.
        kept = empty(40 * MiB)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            empty(40 * MiB)
        message = str(caught.value)
        with pytest.raises(torch.OutOfMemoryError, match="memlease"):
            empty(2**36)
        del kept, caught
        assert str(torch.OutOfMemoryError("mine")) == "mine"
        return message, has_pattern(filled(40 * MiB))

    worker = hooked(settings, quota=64 * MiB)
    message, recovered = worker(fail)
    assert recovered and "on gpu0 (quota)" in message and f"pid {worker.pid}" in message
    assert 40 * MiB <= box.used("gpu0") <= 64 * MiB


def test_a_refusal_that_pytorch_gets_over_is_not_counted(box, hooked):
    worker, before = hooked(quota=64 * MiB), box.daemon.refusals()
    worker(lambda: [len(empty(size * MiB)) for size in (40, 42, 44)])
    assert box.daemon.refusals() == before
    with pytest.raises(RuntimeError, match=r"^CUDA out of memory\. Tried to allocate 66"):
        worker(lambda: len(empty(66 * MiB)))
    assert box.daemon.refusals() == before + 1


def test_mem_get_info_says_what_this_process_may_get(box, hooked):
    def ask():
        import torch

        answers = {torch.cuda.mem_get_info()}
        if hasattr(torch.accelerator, "get_memory_info"):
            answers.add(torch.accelerator.get_memory_info())
        (answer,) = answers
        return answer

    def take_all():
        import torch

        hold("all", empty(ask()[0]))
        with pytest.raises(torch.OutOfMemoryError):
            empty(12 * MiB)
        return ask()[0]

    box.serve()
    capped, free = hooked(quota="gpu=64MiB"), hooked(tenant="other")
    capped(lambda: hold("some", empty(20 * MiB)))
    used = box.used("gpu0")
    assert capped(ask) == (64 * MiB - capped(reserved), 64 * MiB)
    assert free(ask) == (CAPACITY - box.used("gpu0"), CAPACITY) and used >= 20 * MiB
    assert box.cli("quota", "other", "gpu0", "50MiB").returncode == 0
    assert free(ask)[1] == 50 * MiB
    assert (capped(take_all), free(take_all)) == (0, 0)


@every_allocator
def test_an_idle_cache_goes_to_a_neighbour(box, hooked, settings):
    worker, neighbour = hooked(settings), box.worker()
    worker(lambda: hold("kept", filled(12 * MiB)) or len(empty(80 * MiB)))
    assert box.used("gpu0") >= 92 * MiB
    assert neighbour(lambda: ml.alloc(90 * MiB, "gpu0").size)
    assert worker(lambda: has_pattern(held("kept")))
    assert worker(lambda: len(empty(90 * MiB)))  # And the neighbour's idle heap comes back.


@pytest.mark.standin
def test_a_neighbours_cache_goes_when_the_driver_is_full_and_the_daemon_is_not(box, hooked):
    box.serve(gpu_capacity="100%")
    first, second, outsider = hooked(), hooked(), box.worker()
    first(lambda: len(empty(600 * MiB)))
    outsider(lambda: hold("unmanaged", importlib.import_module("cupy").cuda.Memory(1000 * MiB)))
    assert second(lambda: len(empty(600 * MiB)))
    assert first(reserved) < 600 * MiB


@pytest.mark.standin
@every_allocator
def test_empty_cache_returns_memory_to_the_driver(box, hooked, settings):
    box.serve()
    worker = hooked(settings)
    worker(lambda: len(empty(1)) and empty_cache())
    before, charged = box.gpus.used_bytes(0), box.used("gpu0")
    worker(lambda: len(empty(40 * MiB)) and ml.alloc(20 * MiB, "gpu0").size)
    assert box.used("gpu0") >= 60 * MiB
    worker(empty_cache)
    assert (box.gpus.used_bytes(0), box.used("gpu0")) == (before, charged)


def test_pytorch_and_cupy_take_turns_within_one_quota(box, hooked):
    def check():
        import cupy
        import torch

        with ml.cupy.install():
            for make in empty, lambda size: torch.UntypedStorage(size, device="cuda"):
                cupy.empty(100 * MiB, "u1")
                make(100 * MiB)  # The second holds the GIL, as torch.load and deepcopy do.
        return True

    assert hooked(quota=110 * MiB)(check)


def test_a_profile_has_pytorchs_segments(box, hooked):
    def record(path):
        with ml.profile() as profile, profile.scope("layer"):
            hold("tensor", empty(12 * MiB))
        return profile.write_csv(path).read_text()

    assert f'"layer","{12 * MiB}","0"' in hooked()(record, box.folder / "memory.csv")


@pytest.mark.standin
def test_a_failure_of_the_driver_leaves_nothing_charged(box, hooked):
    worker = hooked()
    worker(lambda: len(empty(1)))
    before = box.used("gpu0")
    box.gpus.fail("cuMemAlloc", 999, pid=worker.pid)
    with pytest.raises(RuntimeError, match="CUDA error"):
        worker(lambda: len(empty(12 * MiB)))
    assert box.used("gpu0") == before and worker(lambda: has_pattern(filled(12 * MiB)))


# PyTorch's own features


def use_the_allocator(folder):
    """What it gives must not depend on memlease."""
    import torch

    memory, seen = torch.cuda.memory, []
    empty_cache()
    memory._record_memory_history(stacks="python")
    base = torch.cuda.memory_allocated(), reserved()

    def note():
        seen.append((torch.cuda.memory_allocated() - base[0], reserved() - base[1]))

    tensor, side = filled(12 * MiB), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy = empty(12 * MiB).copy_(tensor)
    tensor.record_stream(side)
    was = tensor.data_ptr()
    del tensor
    torch.cuda.synchronize()
    seen += [has_pattern(copy), empty(12 * MiB).data_ptr() == was]
    note()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = copy.clone()
    graph.replay()
    note()
    # As `reduce-overhead` does between its graphs.
    state = torch._C._cuda_getCheckpointState(0, graph.pool())
    seen.append(torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {output.data_ptr()}))
    del output
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    note()

    torch.cuda.set_per_process_memory_fraction(1e-6)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        empty(50 * MiB)
    torch.cuda.set_per_process_memory_fraction(1.0)
    seen.append("memlease" in str(caught.value))
    memory._dump_snapshot(str(folder / "snapshot.pickle"))
    seen.append([each["action"] for each in memory._snapshot()["device_traces"][0]].count("oom"))
    return seen


@pytest.mark.parametrize("settings", ["", EXPANDABLE], ids=["default", "expandable"])
def test_streams_graphs_checkpoints_and_snapshots_are_as_in_a_plain_run(box, settings):
    plain, ours = (box.worker(env={"PYTORCH_CUDA_ALLOC_CONF": settings}) for _ in range(2))
    plain.start(use_the_allocator, box.folder)
    ours(lambda: ml.torch.install())
    expected = plain.result()
    assert ours(use_the_allocator, box.folder) == expected and expected[0]
    assert box.used("gpu0") == ours(reserved) > 0


ALLOCATOR = """
#include <stddef.h>
typedef unsigned long long Handle;
int cuMemAlloc_v2(void**, size_t), cuMemFree_v2(void*), cuMemHostAlloc(void**, size_t, int);
int cuMemFreeHost(void*);
void* plain(size_t size) { void* p = 0; cuMemAlloc_v2(&p, size); return p; }
void free_plain(void* p) { cuMemFree_v2(p); }
void* host(size_t size) { void* p = 0; cuMemHostAlloc(&p, size, 0); return p; }
void free_host(void* p) { cuMemFreeHost(p); }
#ifdef MAPS
int cuMemCreate(Handle*, size_t, void*, Handle), cuMemRelease(Handle), cuMemUnmap(void*, size_t);
int cuMemAddressReserve(void**, size_t, size_t, void*, Handle);
int cuMemMap(void*, size_t, size_t, Handle, Handle), cuMemSetAccess(void*, size_t, void*, size_t);
static Handle handle;
void* mapped(size_t size) {
  int properties[8] = {1, 0, 1}, access[3] = {1, 0, 3};
  void* p;
  if (cuMemCreate(&handle, size, properties, 0)) return 0;
  cuMemAddressReserve(&p, size, 0, 0, 0);
  cuMemMap(p, size, 0, handle, 0);
  cuMemSetAccess(p, size, access, 1);
  return p;
}
void* released(size_t size) { void* p = mapped(size); if (p) cuMemRelease(handle); return p; }
void free_released(void* p, size_t size) { cuMemUnmap(p, size); }
void free_mapped(void* p, size_t size) { cuMemUnmap(p, size); cuMemRelease(handle); }
#endif
"""


@pytest.mark.parametrize("allocator", [None, "plain", "mapped", "released", "host"])
def test_every_mem_pool_is_charged_for_what_it_has_on_the_gpu(box, hooked, allocator):
    def use_pool(library):
        import torch

        ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        pluggable = allocator and torch.cuda.memory.CUDAPluggableAllocator(
            library, allocator, f"free_{allocator}"
        )
        pool = torch.cuda.MemPool(pluggable and pluggable.allocator())
        with torch.cuda.use_mem_pool(pool):
            tensor = empty(40 * MiB)
            during = ml.device.get_reserved_memory("gpu0") - before
            try:
                refused = not len(empty(40 * MiB))
            except torch.OutOfMemoryError as error:
                refused = "(quota)" in str(error)
        del tensor, pool
        empty_cache()
        return during, refused, ml.device.get_reserved_memory("gpu0") - before

    library = str(box.folder / "allocator.so")
    compiler = [
        "cc",
        "-xc",
        "-",
        "-shared",
        "-fPIC",
        "-o",
        library,
        *["-DMAPS"] * (allocator in ("mapped", "released")),
    ]
    subprocess.run(compiler, input=ALLOCATOR, text=True, check=True)
    worker = hooked(quota=64 * MiB)
    before = worker(lambda: (len(empty(1)) and empty_cache()) or reserved())
    expected = (0, False, 0) if allocator == "host" else (40 * MiB, True, 0)
    assert worker(use_pool, library) == expected


SENDER = """
import torch, torch.multiprocessing as mp

def double(tensors, done):
    tensor = tensors.get()
    tensor.copy_(tensor.cpu() * 2)
    torch.cuda.synchronize()
    del tensor
    done.set()

if __name__ == "__main__":
    context = mp.get_context("spawn")
    tensors, done = context.Queue(), context.Event()
    child = context.Process(target=double, args=(tensors, done))
    child.start()
    tensor = torch.arange(4).cuda()
    tensors.put(tensor)
    assert done.wait(100)
    child.join()
    print(tensor.tolist())
"""


def test_a_tensor_goes_through_torch_multiprocessing(box):
    (script := box.folder / "sender.py").write_text(SENDER)
    result = box.cli("run", "--quota", "16MiB", "--", sys.executable, script)
    assert result.stdout == "[0, 2, 4, 6]\n", result.stderr


@pytest.mark.standin
@pytest.mark.parametrize("source", ["cuda:1", "cuda:2"], ids=["apart", "peers"])
def test_tensors_move_between_gpus(box, hooked, source):
    worker = hooked()
    worker(lambda: hold("moved", filled(12 * MiB, device=source).to("cuda:3")) or empty_cache())
    assert worker(lambda: has_pattern(held("moved")))
    assert [box.used(f"gpu{ordinal}") for ordinal in (1, 2, 3)] == [0, 0, 12 * MiB]


@pytest.mark.standin
def test_a_neighbours_request_does_not_ruin_a_capture(box, hooked):
    def begin():
        import torch

        hold("source", filled(MiB))
        len(empty(80 * MiB))
        torch.cuda.set_stream(torch.cuda.Stream())
        hold("graph", torch.cuda.CUDAGraph())
        held("graph").capture_begin()

    def end():
        import torch

        held("source").clone()
        held("graph").capture_end()
        torch.cuda.set_stream(torch.cuda.default_stream())

    worker, neighbour = hooked(), box.worker()
    worker(begin)
    assert neighbour(lambda: ml.alloc(90 * MiB, "gpu0", failsafe=True) is None)
    worker(end)
    assert neighbour(lambda: ml.alloc(90 * MiB, "gpu0").size)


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
    assert 0 < worker(load, box.folder / "model") <= box.used("gpu0")


# Threads, forks and outages


@pytest.mark.parametrize("settings", ["", EXPANDABLE], ids=["default", "expandable"])
def test_threads_the_collector_and_pressure(box, hooked, settings):
    def make(size):
        import torch

        if size % 2:  # This one is allocated with the GIL held, and `empty` without.
            return empty(0).set_(torch.UntypedStorage(size, device="cuda"))
        return empty(size)

    box.serve(gpu_capacity=512 * MiB)
    worker, neighbour = hooked(settings), box.worker()
    worker(lambda: hold("something", empty(1)))
    worker.start(lambda: hazards.churn(make, lambda tensor: tensor.data_ptr()))
    hazards.press(neighbour, "gpu0", until=worker)
    assert worker.result() > 0


def test_a_thread_that_holds_the_gil_cannot_hang_an_allocation(box, hooked):
    """It waits for the allocator's lock, which is held while the daemon answers."""

    def race():
        import torch

        with hazards.in_background(torch.cuda.memory_stats):
            for _ in range(30):
                len(empty(12 * MiB))
                empty_cache()
        return True

    assert hooked()(race)


def test_counting_what_is_idle_does_not_hang_an_allocator_that_takes_the_gil(box, hooked):
    """vLLM's is one such. It needs the GIL to return, while the count waits for PyTorch's lock."""

    def allocate_slowly():
        import torch

        size, pointer = ctypes.c_size_t, ctypes.c_void_p
        driver, inside, counted = ctypes.CDLL("libcuda.so.1"), threading.Event(), threading.Event()

        @ctypes.CFUNCTYPE(pointer, size, ctypes.c_int, pointer)
        def allocate(wanted, *_):
            inside.set()
            counted.wait()
            driver.cuMemAlloc_v2(ctypes.byref(address := pointer()), size(wanted))
            return address.value

        def count():
            inside.wait()
            counted.set()  # This thread keeps the GIL until it asks PyTorch.
            ml.device.get_allocated_memory("gpu0")

        free = ctypes.cast(driver.cuMemFree_v2, pointer).value
        allocator = torch._C._cuda_customAllocator(ctypes.cast(allocate, pointer).value, free)
        pool, counter = torch.cuda.MemPool(allocator), threading.Thread(target=count)
        len(empty(1)), ml.device.get_allocated_memory("gpu0")
        counter.start()
        with torch.cuda.use_mem_pool(pool):
            tensor = empty(12 * MiB)
        counter.join()
        del tensor, pool
        return True

    assert hooked()(allocate_slowly)


def test_a_forked_child_leaves_its_parents_tensors_and_lease_alone(box, hooked):
    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            empty(100)
        return drop() is None

    def fork():
        hold("tensor", filled(MiB))
        # Even in plain PyTorch, a child hangs if another thread had the allocator's lock.
        with hazards.in_background(lambda: ml.alloc(3000, "cpu")):
            return in_child(child)

    worker = hooked()
    assert worker(fork) == 0
    assert box.used("gpu0") == worker(reserved) > 0
    assert worker(lambda: has_pattern(held("tensor")))


def test_exit_with_live_tensors_and_a_handler_that_allocates(hooked):
    """Threads are left out: with any allocator, PyTorch aborts if one is inside it at exit."""
    worker = hooked()
    worker(lambda: hazards.until_exit(empty, threads=False))
    assert worker.exit() == 0


def test_tensors_go_on_through_an_outage_and_are_charged_afterwards(box, hooked):
    daemon = box.serve()
    worker = hooked(quota=64 * MiB)
    worker(lambda: hold("before", filled(12 * MiB)) or hold("freed", empty(14 * MiB)))
    daemon.stop(signal.SIGKILL)
    worker(lambda: drop("freed") or empty_cache() or hold("during", filled(30 * MiB)))
    with pytest.raises(RuntimeError, match="would exceed its quota"):
        worker(lambda: len(empty(30 * MiB)))
    daemon.start()
    box.wait_for_used(worker(reserved), "gpu0")
    assert worker(lambda: has_pattern(held("before")) and has_pattern(held("during")))


def test_cuda_starts_with_no_daemon_and_is_charged_when_one_is_back(box):
    daemon = box.serve()
    worker = box.bare_worker(box.env(MEMLEASE_TIMEOUT="0.5", MEMLEASE_QUOTA="gpu=64MiB"))
    daemon.stop()
    worker(lambda: ml.torch.install() or hold("tensor", filled(12 * MiB)))
    assert worker(lambda: sys.modules["torch"].cuda.mem_get_info()) == (52 * MiB, 64 * MiB)
    daemon.start()
    box.wait_for_used(12 * MiB, "gpu0")


def test_a_new_default_client_pays_for_what_pytorch_has(box, hooked):
    worker, address = hooked(tenant="first"), box.daemon.address
    worker(lambda: hold("tensor", empty(12 * MiB)))
    worker(lambda: ml.connect(address, tenant="second") and None)
    paying = {each["tenant"]: each["reservedBytes"] for each in box.daemon.stats()["leases"]}
    assert paying["second"] == worker(reserved) == box.used("gpu0")


# Installing


def test_install_after_cuda_has_started_changes_nothing(box):
    def check():
        tensor = filled(1000)
        with pytest.raises(ml.InUseError, match="is using CUDA already"):
            ml.torch.install()
        return has_pattern(tensor) and has_pattern(filled(12 * MiB))

    assert box.worker(fresh=True)(check) and box.used("gpu0") == 0


def test_memlease_run_caps_the_gpu_and_leaves_the_host_alone(box):
    program = "import torch; h = torch.empty(1 << 28); torch.empty(8 << 20, device='cuda')"
    result = box.cli("run", "--quota", "16MiB", "--", sys.executable, "-c", program)
    assert result.returncode == 1
    assert "torch.OutOfMemoryError: CUDA out of memory" in result.stderr
    assert "32 MiB on gpu0 (quota)" in result.stderr


def test_what_cpp_code_allocates_before_python_starts_cuda_is_charged(box):
    program = """
import io, torch, memlease
module = torch.jit.script(torch.nn.Embedding(3 << 10, 1 << 10))
loaded = torch._C.import_ir_module_from_buffer(
    torch._C.CompilationUnit(), module.save_to_buffer(), torch.device("cuda:0"), {}, False
)
while memlease.device.get_reserved_memory("gpu0") < 12 << 20:
    pass
print(torch.cuda.is_initialized())
"""
    result = box.cli("run", "--", sys.executable, "-c", program)
    assert result.stdout == "False\n", result.stderr


def test_pinned_tensors_count_on_a_capped_host(box):
    program = "import torch; print(len(torch.empty(1 << 20, pin_memory=True)), flush=True)"
    program += "; torch.empty(7 << 19); torch.empty(8 << 20, pin_memory=True)"  # The first fits.
    result = box.cli("run", "--quota", "cpu=16MiB", "--", sys.executable, "-c", program)
    assert (result.returncode, result.stdout) == (1, f"{1 << 20}\n")
    assert "32 MiB on cpu0 (quota)" in result.stderr


def test_a_gpu_that_the_daemon_leaves_alone_still_runs_within_its_quota(box):
    box.serve(gpu_capacity=0)
    program = "import torch; print(torch.cuda.mem_get_info()[1], torch.arange(2).cuda().tolist())"
    program += "; torch.empty(8 << 20, device='cuda')"
    result = box.cli("run", "--quota", "16MiB", "--", sys.executable, "-c", program)
    assert result.stdout == f"{16 * MiB} [0, 1]\n" and "is not charged" in result.stderr
    assert "would exceed its quota" in result.stderr


# Real kernels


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
def test_nccls_pool_is_charged(box, roomy, hooked):
    def use_pool(path):
        import torch
        import torch.distributed as dist

        gpu = torch.device("cuda:0")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        try:
            dist.init_process_group("nccl", f"file://{path}", world_size=1, rank=0, device_id=gpu)
            pool = torch.cuda.MemPool(dist.group.WORLD._get_backend(gpu).mem_allocator)
        except RuntimeError as error:
            return str(error)
        before = ml.device.get_reserved_memory("gpu0")
        with torch.cuda.use_mem_pool(pool):
            hold("tensor", (filled(40 * MiB), pool))
        return ml.device.get_reserved_memory("gpu0") - before

    worker = hooked()
    charged = worker(use_pool, box.folder / "store")
    worker.kill()
    if isinstance(charged, str):
        pytest.skip(charged)
    assert charged == 40 * MiB
