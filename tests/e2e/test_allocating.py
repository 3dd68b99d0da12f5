"""`alloc`, `empty`, `zeros` and `release_all`, on each kind of memory."""

import gc
import math
import pickle

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.box import CAPACITY
from harness.inside import drop, fill, has_pattern, held, hold, on_host

KINDS = ["cpu", "cpu_pinned", "cpu_shared", "gpu0"]


@pytest.mark.parametrize("device", KINDS)
def test_arrays_do_not_overlap_and_show_in_the_statistics(box, device, transport):
    sizes = [1, 255, 4097, MiB + 1, 9 * MiB, 3]
    worker = box.worker()
    worker(lambda: hold("all", [fill(ml.empty(size, "uint8", device), size) for size in sizes]))

    assert worker(lambda: all(has_pattern(array, array.size) for array in held("all")))
    lease = box.daemon.lease_of(worker.pid)
    assert lease["liveBytes"] == sum(sizes)
    assert sum(sizes) <= lease["reservedBytes"] == box.used()

    worker(drop)
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == 0
    assert box.used() == lease["reservedBytes"]
    worker(ml.release_all)
    assert box.used() == 0


@pytest.mark.parametrize("device", KINDS)
def test_a_warm_heap_sends_no_message(box, device, transport):
    def churn():
        for size in range(256, MiB, 4099):
            ml.alloc(size, device).free()
            ml.empty(size, "uint8", device)

    worker = box.worker()
    worker(churn)
    before = box.daemon.stats()["requestCount"]
    worker(churn)
    assert box.daemon.stats()["requestCount"] == before


def test_zeros_clears_memory_that_was_used(box, device):
    def check():
        dirty = fill(ml.empty((3, 1000), "float32", device))
        del dirty
        array = ml.zeros((3, 1000), np.float32, device)
        return type(array).__module__, array.shape, str(array.dtype), on_host(array).any()

    module = "numpy" if device == "cpu" else "cupy"
    assert box.worker()(check) == (module, (3, 1000), "float32", False)


def test_the_whole_capacity_can_be_one_block_after_many(box, device):
    def check():
        blocks = [ml.alloc(MiB, device) for _ in range(CAPACITY // MiB)]
        del blocks
        return has_pattern(fill(ml.empty(CAPACITY, "uint8", device)))

    assert box.worker()(check)


def test_a_small_block_does_not_pin_the_large_one_whose_place_it_took(box, device):
    worker = box.worker()
    worker(lambda: ml.alloc(100 * MiB, device).free())
    worker(lambda: hold("small", fill(ml.empty(100, "uint8", device))))
    worker(ml.release_all, device)
    assert 0 < box.used() <= 2 * MiB
    assert worker(lambda: has_pattern(held("small")))


def test_idle_memory_in_the_middle_of_a_heap_goes_back_and_is_used_again(box, device):
    worker = box.worker()
    for key in "abc":
        worker(lambda key=key: hold(key, fill(ml.empty(40 * MiB, "uint8", device), ord(key))))
    worker(drop, "b")
    worker(ml.release_all)
    assert 80 * MiB <= box.used() <= 84 * MiB
    worker(lambda: hold("d", fill(ml.empty(44 * MiB, "uint8", device), ord("d"))))
    assert worker(lambda: all(has_pattern(held(key), ord(key)) for key in "acd"))


def test_direct_free_bypasses_the_heap_and_the_cache(box, device):
    box.serve()
    box.worker()(lambda: ml.alloc(8 * MiB, device).free(direct=True))
    assert box.used() == 0
    wait_until(lambda: box.daemon.pool_stats(device)["cachedBytes"] == 0)


def test_released_pages_leave_the_process(box):
    def resident_drop():
        import psutil

        fill(ml.empty(100 * MiB, "uint8", "cpu"))
        before = psutil.Process().memory_info().rss
        ml.release_all()
        return before - psutil.Process().memory_info().rss

    assert box.worker()(resident_drop) >= 95 * MiB


def test_zero_bytes_cost_nothing(box, device):
    def check():
        return ml.alloc(0, device).size, ml.zeros((0, 3), "int16", device).shape

    assert box.worker()(check) == (0, (0, 3))
    assert box.used() == 0


def test_a_freed_block_refuses_use_and_a_second_free_is_harmless(box):
    client = box.client()
    block = client.alloc("1 KiB", "cpu")
    assert (block.size, block.device, block.ptr % 64) == (1024, "cpu", 0)
    address = block.ptr
    block.free()
    successor = client.alloc(1024, "cpu")
    block.free()
    assert successor.ptr == address != client.alloc(1024, "cpu").ptr
    for use in lambda: block.ptr, lambda: memoryview(block), lambda: np.from_dlpack(block):
        with pytest.raises(ValueError, match="freed"):
            use()


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack, memoryview])
def test_an_exported_block_is_reused_only_when_its_arrays_are_gone(box, export):
    client = box.client()
    block = client.alloc(4096, "cpu")
    address, array = block.ptr, export(block)
    array[0] = 7
    block.free()
    del block
    assert client.alloc(4096, "cpu").ptr != address
    assert array[0] == 7
    del array
    gc.collect()
    assert client.alloc(4096, "cpu").ptr == address


def test_a_gpu_block_goes_to_cupy_by_either_protocol(box):
    def check():
        import cupy

        block = ml.alloc(1000, "cuda:0")
        first, second = cupy.asarray(block), cupy.from_dlpack(block)
        fill(first)
        with pytest.raises(BufferError):
            memoryview(block)
        same = first.data.ptr == second.data.ptr == block.ptr
        del block, first
        fill(ml.empty(1000, "uint8", "gpu0"), seed=1)
        return same, has_pattern(second)

    assert box.worker()(check) == (True, True)


@pytest.mark.pytorch
def test_host_tensors_lie_on_the_heap(box):
    def check():
        import torch

        tensor = ml.zeros((2, 3), torch.bfloat16, "cpu")
        other = ml.empty(5, "float32", "cpu", like="torch")
        return (
            tensor.dtype is torch.bfloat16,
            tensor.sum().item(),
            other.dtype is torch.float32,
            ml.stats(),
        )

    *facts, stats = box.worker()(check)
    assert facts == [True, 0, True]
    assert stats["leases"][0]["liveBytes"] == 12 + 20


@pytest.mark.parametrize("size", [-1, "-1", "", "12 parsecs", "1e3", 1.5, math.nan, None, True])
def test_a_bad_size_is_a_value_error_even_with_failsafe(box, size):
    client = box.client()
    client.alloc(1, "cpu")
    with pytest.raises(ValueError, match="is not a size"):
        client.alloc(size, "cpu", failsafe=True)


def test_other_bad_arguments(box):
    client = box.client()
    for call, error, text in [
        (lambda: client.alloc(1, "tpu0"), ValueError, "not a device name"),
        (lambda: client.alloc(1, "gpu63"), ml.NotFoundError, "gpu63"),
        (lambda: client.alloc(1, "cpu", timeout=-1), ValueError, "timeout cannot be -1"),
        (lambda: client.empty((2, -1), "u1", "cpu"), ValueError, "not a shape"),
        (lambda: client.empty(2, object, "cpu"), TypeError, "Python objects"),
        (lambda: client.empty(2, "u1", "cpu", like="cupy"), ValueError, "cannot address"),
        (lambda: client.empty(2, "u1", "cpu", like="jax"), ValueError, "like must be"),
        (lambda: pickle.dumps(client.alloc(1, "cpu")), TypeError, "cpu_shared"),
        (lambda: ml.Client(box.daemon.address, transport="smoke"), ValueError, "transport"),
        (lambda: ml.Client(box.daemon.address, tenant="a\nb"), ValueError, "tenant"),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_closing_a_client_ends_its_lease_and_spares_its_arrays(box, device, transport):
    worker, address = box.worker(), box.daemon.address

    def close_under_an_array():
        with ml.Client(address, transport=transport, tenant="brief") as client:
            hold("array", fill(client.empty(4 * MiB, "uint8", device)))
        with pytest.raises(ValueError, match="closed"):
            client.alloc(1, device)

    worker(close_under_an_array)
    assert "brief" not in [lease["tenant"] for lease in box.daemon.stats()["leases"]]
    assert box.used() == 0
    wait_until(lambda: box.daemon.pool_stats(device)["unmanagedBytes"] >= 4 * MiB)
    assert worker(lambda: has_pattern(held("array")))


def test_a_dropped_client_keeps_its_lease_until_its_last_block_goes(box):
    block = ml.Client(box.daemon.address).alloc(MiB, "cpu")
    gc.collect()
    assert box.daemon.stats()["leases"][0]["liveBytes"] == MiB
    del block
    wait_until(lambda: not box.daemon.stats()["leases"])


def test_closed_clients_leave_no_thread_or_descriptor(box, transport):
    address = box.daemon.address

    def check():
        import _thread

        import psutil

        def open_and_close(count):
            for _ in range(count):
                with ml.Client(address, transport=transport) as client:
                    client.alloc(1, "cpu_shared")
            wait_until(lambda: _thread._count() == 0, "every helper thread has ended")

        open_and_close(1)  # gRPC keeps a few descriptors from its first use.
        before = psutil.Process().num_fds()
        open_and_close(20)
        return wait_until(lambda: psutil.Process().num_fds() <= before)

    assert box.bare_worker()(check)


def test_a_limit_on_address_space_only_shrinks_the_reservation(box):
    def check():
        import resource

        import psutil

        limit = psutil.Process().memory_info().vms + 512 * MiB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        return has_pattern(fill(ml.empty(MiB, "uint8", "cpu")))

    box.serve(cpu_capacity="8GiB")
    assert box.worker(fresh=True)(check)
