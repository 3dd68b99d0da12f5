"""What only a real GPU can say of heaps and regions: its libraries, and its full size."""

import time

import pytest

import memlease as ml
from harness import MiB
from harness.inside import fill, has_pattern, held, hold
from memlease_common.drivers.cuda import gpus
from memlease_common.drivers.ram import host_memory

GiB = 1024 * MiB
PIECE = 256 * MiB


def across_segments(values):
    """A copy of a tensor, whose first and last bytes are in different segments."""
    import torch

    block = ml.alloc(values.nbytes, "gpu0")
    first, last = (block._owner.segment_at(block.ptr + at) for at in (0, block.size - 1))
    assert first != last
    return torch.from_dlpack(block).view(values.dtype).view(values.shape).copy_(values)


def multiply_across_segments():
    import torch

    # Small whole numbers, so that the order of the sums cannot matter.
    left, right = (torch.randint(-2, 3, (2048, 2048), device="cuda").float() for _ in range(2))
    for dtype in torch.float32, torch.bfloat16:
        left, right = left.to(dtype), right.to(dtype)
        expected = left @ right
        found = across_segments(torch.zeros_like(expected))
        torch.matmul(across_segments(left), across_segments(right), out=found)
        assert torch.equal(found, expected)


def reduce_across_segments():
    """Gives NCCL's complaint, if it cannot start here. With one rank, only a mean is a kernel."""
    import torch
    import torch.distributed as dist

    def mean(target, source):
        dist.reduce_scatter_tensor(target, source, op=dist.ReduceOp.AVG)
        return target

    values = torch.rand(4 * MiB, device="cuda")
    try:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        expected = mean(torch.zeros_like(values), values)
    except RuntimeError as error:
        return str(error)
    assert expected.any()
    found = mean(across_segments(torch.zeros_like(values)), across_segments(values))
    assert torch.equal(found, expected)
    return None


@pytest.mark.real_gpu
def test_cublas_and_nccl_work_across_the_join_of_two_segments(box):
    worker = box.worker(env={"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"})
    worker(multiply_across_segments)
    if complaint := worker(reduce_across_segments):
        pytest.skip(f"cuBLAS works, but NCCL fails on PyTorch's own memory: {complaint}")


def seconds_taken(function):
    start = time.perf_counter()
    function()
    return round(time.perf_counter() - start, 3)


def grow(size):
    """Takes it in pieces, as a model does, and marks both ends of each."""
    pieces = []
    seconds = seconds_taken(
        lambda: pieces.extend(ml.empty(PIECE, "uint8", "gpu0") for _ in range(size // PIECE))
    )
    hold("ends", [end for piece in pieces for end in (piece[:64], piece[-64:])])
    for seed, end in enumerate(held("ends")):
        fill(end, seed)
    return seconds


def give_back():
    assert all(has_pattern(end, seed) for seed, end in enumerate(held("ends")))
    hold("ends", None)
    return seconds_taken(ml.release_all)


def sleep_and_wake(size):
    with ml.region(str(size), "gpu0") as region:
        grow(size)
    seconds = seconds_taken(region.sleep), seconds_taken(region.wake)
    give_back()
    return seconds


@pytest.mark.alone
def test_a_heap_and_a_region_of_a_models_size(box, pytestconfig, record_property):
    """The times are for the report. Over the stand-in the sizes are small."""
    real = pytestconfig.getoption("--real-gpu")
    box.serve(gpu_capacity=None, pinned_capacity=host_memory() // 2)
    worker = box.worker(fresh=True)
    room = min(
        worker(lambda: gpus()[0].memory()[0]), box.daemon.pool_stats("gpu0")["capacityBytes"]
    )

    size = min(60 * GiB if real else 2 * PIECE, room * 9 // 10) // PIECE * PIECE
    record_property(f"grow to {size / GiB:g} GiB, s", worker(grow, size))
    record_property("give it back, s", worker(give_back))

    # A small region first. The next is as large as can be moved in about 15 seconds.
    most = min(40 * GiB, size, host_memory() // 3)
    size = 2 * GiB if real else PIECE
    for _ in range(2 if real else 1):
        asleep, awake = worker(sleep_and_wake, size)
        record_property(f"sleep and wake {size / GiB:g} GiB, s", f"{asleep} and {awake}")
        size = max(int(min(most, size * 15 / (asleep + awake))) // PIECE, 1) * PIECE
