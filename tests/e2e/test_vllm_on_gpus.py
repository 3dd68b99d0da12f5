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
    workers[0](engines.save_llama, box.folder / "llama", 0, 1024)
    return box.folder / "llama"


def start(worker, folder, **options):
    return worker(lambda: engines.start(folder, **{"enable_sleep_mode": True} | options))


def checksums():
    tensors = engines.model().named_parameters()
    return {name: zlib.crc32(each.detach().cpu().numpy()) for name, each in tensors}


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


def test_the_cache_has_one_size_whether_the_weights_are_loaded_or_attached(workers, llama):
    sizes = []
    for action in "Loaded and shared", "Attached":
        assert action in start(workers[0], llama, gpu_memory_utilization=0.15)
        sizes.append(workers[0](cache_bytes))
    assert sizes[1] == pytest.approx(sizes[0], abs=4 * MiB)
    assert 0 < sizes[0] <= 0.15 * 2048 * MiB - WEIGHTS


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
