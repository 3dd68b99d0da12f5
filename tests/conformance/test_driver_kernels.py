"""Real kernels on memory that is put together from several handles."""

import pytest
from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, OK, status
from .isolation import isolated, observe

pytestmark = pytest.mark.real_gpu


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
