"""Page-locking shared host memory, and copying through it."""

import mmap
import os
import resource

from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, OK, Status, check, status
from .isolation import isolated, observe, seconds_taken


@isolated
def test_a_memfd_is_pinned_under_a_low_memlock_limit_and_carries_a_swap():
    size = 64 * MIB
    gpu.start()
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))
    observe("run as root, whom the limit may not bind", os.geteuid() == 0)
    address = gpu.map_new(size)
    pages = gpu.memfd_pages(size)
    host = gpu.address_of(pages)

    def observe_rate(name, action):
        observe(f"{name}, GB/s", round(size / seconds_taken(action) / 1e9, 2))

    observe_rate("pin", lambda: gpu.pin(pages))
    pages[-4:] = b"last"
    observe_rate("pinned to device", lambda: check(cu.cuMemcpyHtoD(address, host, size)))
    pages[-4:] = b"gone"
    observe_rate("device to pinned", lambda: check(cu.cuMemcpyDtoH(host, address, size)))
    assert pages[-4:] == b"last"

    check(cu.cuMemHostUnregister(host))
    observe_rate("device to pageable", lambda: check(cu.cuMemcpyDtoH(host, address, size)))


@isolated
def test_a_range_is_registered_once_and_unregistered_by_its_base():
    gpu.start()
    pages = gpu.memfd_pages(2 * MIB)
    host = gpu.address_of(pages)
    check(cu.cuMemHostRegister(host, MIB, 0))

    again = status(cu.cuMemHostRegister(host, MIB, 0))
    assert again == Status.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
    beyond = status(cu.cuMemcpyHtoD(gpu.allocate(2 * MIB), host, 2 * MIB))
    observe("copy past a registration", beyond, standin=Status.CUDA_ERROR_INVALID_VALUE)

    assert status(cu.cuMemHostUnregister(host + mmap.PAGESIZE)) != OK
    check(cu.cuMemHostUnregister(host))
    assert status(cu.cuMemHostUnregister(host)) != OK
