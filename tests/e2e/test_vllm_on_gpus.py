"""vLLM's GPU worker over the stand-in, where it loads, sleeps and wakes but computes nothing."""

import zlib

import pytest

import memlease as ml
from harness import MiB, engines, vllm_kernels
from harness.inside import drop, hold
from harness.tensors import EXPANDABLE

pytestmark = [pytest.mark.vllm, pytest.mark.standin]

CAPACITY = 384 * MiB  # Of a GPU of 2 GiB.
WEIGHTS = 84 * MiB
SMALL_CACHE = {"kv_cache_memory_bytes": 64 * MiB, "gpu_memory_utilization": 0.2}


@pytest.fixture(scope="module")
def processes(pool):
    with engines.two_workers(pool.env, vllm_kernels.on_standin) as workers:
        yield workers


@pytest.fixture
def workers(box, processes):
    box.serve(gpu_capacity=CAPACITY, pinned_capacity=CAPACITY)
    with engines.connected(processes, box.daemon.address):
        yield processes


@pytest.fixture
def llama(box, workers):
    workers[0](engines.save_model, box.folder / "llama", 0, 1024)
    return box.folder / "llama"


def start(worker, folder, **options):
    return worker(lambda: engines.start(folder, **{"enable_sleep_mode": True} | options))


def checksums():
    """It leaves out the scales, which only a kernel could set."""
    import torch

    tensors = {name: each.detach().cpu() for name, each in engines.model().named_parameters()}
    return {
        name: zlib.crc32(each.flatten().view(torch.uint8).numpy())
        for name, each in tensors.items()
        if each.numel() > 100
    }


def addresses():
    tensors = *engines.model().parameters(), *engines.worker().model_runner.kv_caches
    return [each.data_ptr() for each in tensors]


def cache_bytes():
    storages = (each.untyped_storage() for each in engines.worker().model_runner.kv_caches)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def test_two_engines_share_weights_and_sleep_and_a_failed_wake_is_retried(box, workers, llama):
    first, second = workers
    start(first, llama, load_format="auto", enable_sleep_mode=False, **SMALL_CACHE)
    expected = first(checksums)
    first(engines.stop)
    empty = box.gpus.used_bytes(0)

    assert "Loaded and shared" in start(first, llama, **SMALL_CACHE)
    one_engine = box.gpus.used_bytes(0) - empty
    assert WEIGHTS + 64 * MiB <= one_engine < 1.5 * WEIGHTS + 64 * MiB
    assert "Attached" in start(second, llama, sleep_mode_backend="memlease", **SMALL_CACHE)
    assert box.gpus.used_bytes(0) - empty <= 2 * one_engine - WEIGHTS
    assert first(checksums) == second(checksums) == expected

    (buffer,), before = box.client().list_buffers(), first(addresses)
    first(lambda: engines.llm().sleep(level=2))
    assert buffer.state == "resident" and second(checksums) == expected
    second(lambda: engines.llm().sleep())
    assert buffer.state == "pinned_host" and box.used("gpu0") == 0
    assert box.gpus.used_bytes(0) - empty <= 4 * MiB

    neighbour = box.worker()
    neighbour(lambda: hold("block", ml.alloc(CAPACITY - 128 * MiB, "gpu0")))
    taken = box.used("gpu0")
    with pytest.raises(ml.OutOfMemoryError):
        first(lambda: engines.llm().wake_up())
    assert first(lambda: engines.llm().llm_engine.is_sleeping()) and box.used("gpu0") == taken
    first(lambda: engines.llm().wake_up(["weights"]))
    with pytest.raises(ml.OutOfMemoryError):
        first(lambda: engines.llm().wake_up(["kv_cache"]))
    neighbour(drop)
    first(lambda: engines.llm().wake_up(["kv_cache"]))
    assert not first(lambda: engines.llm().llm_engine.is_sleeping())
    assert first(checksums) == expected and first(addresses) == before


def test_the_cache_has_one_size_whether_the_weights_are_loaded_attached_or_replaced(workers, llama):
    def cache_after(action):
        assert action in start(worker, llama, gpu_memory_utilization=0.15)
        return worker(cache_bytes)

    worker = workers[0]
    cold = cache_after("Loaded")
    assert 0 < cold <= 0.15 * 2048 * MiB - WEIGHTS
    assert cache_after("Attached") == pytest.approx(cold, abs=4 * MiB)
    worker(engines.save_model, llama, 1, 1024)
    assert cache_after("Loaded") == pytest.approx(cold, abs=4 * MiB)


def test_weights_that_fill_most_of_the_room_are_loaded_and_then_replaced_by_smaller_ones(
    box, workers, llama
):
    worker, neighbour = workers[0], box.worker()
    neighbour(lambda: hold("block", ml.alloc(CAPACITY - 128 * MiB, "gpu0")))
    options = {"enable_sleep_mode": False, "gpu_memory_utilization": 0.06}
    assert "Loaded and shared" in start(worker, llama, enable_extensible_kv_cache=False, **options)
    worker(engines.save_model, llama, 1, 768)
    assert "Loaded and shared" in start(worker, llama, enable_extensible_kv_cache=False, **options)
    (buffer,) = box.client().list_buffers()
    assert buffer.size < 0.6 * WEIGHTS


def test_the_default_budget_fits_beside_a_stopped_engines_weights_and_within_the_daemon(
    box, workers, llama
):
    def leave_weights():
        import torch

        ml.put("vllm/stopped", torch.empty(256 * MiB, dtype=torch.uint8, device="cuda"))

    workers[1](leave_weights)
    workers[1](lambda: engines.stop() or ml.release_all())
    start(workers[0], llama)
    assert box.client().open("vllm/stopped").state == "pinned_host"
    assert CAPACITY - WEIGHTS - 64 * MiB < workers[0](cache_bytes) < CAPACITY - WEIGHTS


def test_weights_that_are_not_shared_sleep_too_with_expandable_segments(box, workers, llama):
    def configure(settings):
        import torch

        torch._C._accelerator_setAllocatorSettings(settings)

    worker = workers[0]
    worker(configure, EXPANDABLE)
    log = start(worker, llama, weight_transfer_config={"backend": "ipc"}, **SMALL_CACHE)
    worker(configure, "expandable_segments:False")
    assert "without sharing it" in log and box.used("gpu0") >= WEIGHTS + 64 * MiB
    expected, awake = worker(checksums), box.gpus.used_bytes(0)
    worker(lambda: engines.llm().sleep())
    assert box.gpus.used_bytes(0) <= awake - WEIGHTS - 64 * MiB
    worker(lambda: engines.llm().wake_up())
    assert worker(checksums) == expected


@pytest.mark.parametrize("case", ["experts", "fp8", "draft", "compiled", "lora"])
def test_other_engines_attach_and_wake_with_the_weights_of_a_plain_load(box, workers, case):
    worker, folder = workers[0], box.folder / "model"
    worker(lambda: engines.save_model(folder, kind="mixtral" if case == "experts" else "llama"))
    draft = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    options = {
        "fp8": {"quantization": "fp8"},
        "draft": {"speculative_config": draft},
        "compiled": {"enforce_eager": False, "compilation_config": {}},
        "lora": {"enable_lora": True},
    }.get(case, {}) | {"dtype": "bfloat16", **SMALL_CACHE}
    start(worker, folder, load_format="auto", enable_sleep_mode=False, **options)
    expected = worker(checksums)
    for action in "Loaded and shared", "Attached":
        log = start(worker, folder, **options)
        assert action in log and ("it is a draft model" in log) == (case == "draft")
        worker(lambda: engines.llm().sleep())
        worker(lambda: engines.llm().wake_up())
        assert worker(checksums) == expected


def test_with_another_load_format_the_back_end_leaves_sleep_to_vllm(workers, llama):
    def back_end():
        with engines.logged() as lines:
            return type(engines.worker().sleep_mode_backend).__name__, lines

    options = {"sleep_mode_backend": "memlease", "enable_sleep_mode": False, **SMALL_CACHE}
    start(workers[0], llama, load_format="auto", **options)
    kind, (line,) = workers[0](back_end)
    assert kind == "CuMemBackend" and "needs --load-format memlease" in line


def test_workers_that_quantise_together_do_not_share(workers, llama):
    def start_as_one_of_two():
        from vllm.config import ParallelConfig

        from memlease._vllm import weights

        def skeleton(*arguments, original=weights.skeleton):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(ParallelConfig, "world_size_across_dp", 2)
                return original(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(weights, "skeleton", skeleton)
            return engines.start(llama, dtype="bfloat16", quantization="fp8", **SMALL_CACHE)

    assert "without sharing it: its workers quantise" in workers[0](start_as_one_of_two)
