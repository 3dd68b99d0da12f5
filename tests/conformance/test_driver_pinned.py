"""Page-locking shared host memory, and copying through it."""

import mmap
import os
import resource

from cuda.bindings import driver as cu

from memlease_common.drivers.pages import map_for_pinning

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


@isolated
def test_each_piece_of_one_mapping_is_pinned_and_copied_by_itself():
    gpu.start()
    pages, address, stream = gpu.memfd_pages(6 * MIB), gpu.map_new(6 * MIB), gpu.new_stream()
    host = gpu.address_of(pages)
    pages[:] = sent = os.urandom(6 * MIB)
    for offset in 0, 2 * MIB:  # The third stays pageable.
        check(cu.cuMemHostRegister(host + offset, 2 * MIB, cu.CU_MEMHOSTREGISTER_PORTABLE))
    for offset in 0, 2 * MIB, 4 * MIB:
        check(cu.cuMemcpyAsync(address + offset, host + offset, 2 * MIB, stream))
    check(cu.cuStreamSynchronize(stream))
    assert gpu.read(address, 6 * MIB) == sent


@isolated
def test_a_fork_leaves_a_heaps_pinned_pages_with_the_parent_and_the_child_can_read_them():
    gpu.start()
    pages = mmap.mmap(-1, 2 * MIB, mmap.MAP_PRIVATE)
    map_for_pinning(gpu.address_of(pages), len(pages))
    host, address = gpu.address_of(gpu.pin(pages)), gpu.map_new(2 * MIB)
    pages[:6] = b"before"
    hold, release = os.pipe()
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.close(release)
        os.read(hold, 1)
        os._exit(pages[:6] not in (b"before", b"device"))  # An old kernel shares them.

    # Were these pages copied on this write, the GPU would go on using the child's.
    pages[:6] = b"parent"
    check(cu.cuMemcpyHtoD(address, host, 6))
    assert gpu.read(address, 6) == b"parent"
    gpu.write(address, b"device")
    check(cu.cuMemcpyDtoH(host, address, 6))
    assert pages[:6] == b"device"

    os.close(release)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0, "the child lacks its copy"
