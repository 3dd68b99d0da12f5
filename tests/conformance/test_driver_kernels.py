"""Real kernels on memory that is put together from several handles."""

import pytest
from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, OK, check, status
from .isolation import isolated, observe, seconds_taken

pytestmark = pytest.mark.real_gpu

# It takes about a third of a second.
SLOW_WRITE = """
extern "C" __global__ void slow_write(int* word, int value) {
  const long long start = clock64();
  while (clock64() - start < 600000000LL) {}
  *word = value;
}
"""


def array_at(address, size):
    import cupy

    memory = cupy.cuda.UnownedMemory(address, size, owner=None, device_id=0)
    return cupy.ndarray(size // 4, "int32", cupy.cuda.MemoryPointer(memory, 0))


@isolated
def test_kernels_cross_handles_before_and_after_a_swap():
    gpu.start()
    piece = gpu.granularity()
    size = 3 * piece
    address = gpu.reserve(size)
    pieces = range(address, address + size, piece)
    for start in pieces:
        gpu.map_new(piece, at=start)

    array = array_at(address, size)
    array.fill(3)
    assert int(array.sum()) == 3 * array.size

    saved = gpu.read(address, size)
    gpu.synchronize()
    for start in pieces:
        gpu.unmap(start, piece)
    for start in pieces:
        gpu.map_new(piece, at=start)
    gpu.write(address, saved)

    array += 1
    assert int(array.sum()) == 4 * array.size


@isolated
def test_a_kernel_that_writes_to_a_read_only_mapping_is_fatal():
    gpu.start()
    size = gpu.granularity()
    array_at(gpu.map_new(size, flags=gpu.READ_ONLY), size).fill(1)

    code = status(cu.cuCtxSynchronize())
    assert code != OK
    assert status(cu.cuMemAlloc(MIB)) == code
    observe("a kernel's write", code)


@isolated
def test_a_running_kernel_is_unharmed_while_its_neighbours_are_mapped_and_unmapped():
    import cupy

    gpu.start()
    size = gpu.granularity()
    address, handle = gpu.reserve(2 * size), gpu.create(size)
    array, neighbour = array_at(gpu.map_new(size, at=address), size), address + size
    kernel, stream = cupy.RawKernel(SLOW_WRITE, "slow_write"), cupy.cuda.Stream(non_blocking=True)
    calls = {
        "cuMemMap": lambda: check(cu.cuMemMap(neighbour, size, 0, handle, 0)),
        "cuMemSetAccess": lambda: check(
            cu.cuMemSetAccess(neighbour, size, gpu.access(gpu.READ_WRITE), 1)
        ),
        "cuMemUnmap": lambda: gpu.unmap(neighbour, size),
    }
    for value, (name, call) in enumerate(calls.items(), start=1):
        with stream:
            kernel((1,), (1,), (array, cupy.int32(value)))
        seconds = seconds_taken(call)
        observe(f"{name} waited for a running kernel", stream.done)
        observe(f"{name} beside a running kernel, ms", round(seconds * 1e3, 2))
        gpu.synchronize()
        assert gpu.read(address, 4) == value.to_bytes(4, "little")
