"""Creating, mapping and sharing memory through the virtual memory calls."""

import ctypes
import os
import time

from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, OK, Status, check, status
from .isolation import isolated, observe
from .process import Process, receive_fd


@isolated
def test_the_device_can_share_virtual_memory():
    gpu.init()
    attribute = cu.CUdevice_attribute
    for needed in (
        attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    ):
        assert check(cu.cuDeviceGetAttribute(needed, 0)) == 1
    identity = ctypes.create_string_buffer(16)
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(identity, 0) == 0
    same = check(cu.cuDeviceGetUuid(0)).bytes == identity.raw  # Not under MIG with CUDA 12.
    observe("the bindings give the same UUID", same, standin=True)

    size = gpu.granularity()
    assert size.bit_count() == 1
    observe("device", check(cu.cuDeviceGetName(64, 0)).split(b"\0")[0].decode())
    observe("driver version", check(cu.cuDriverGetVersion()))
    observe("granularity, bytes", size, standin=2 * MIB)


def read_then_overwrite(size, reply):
    gpu.start()
    handle = gpu.import_and_close(receive_fd())
    address = gpu.map_handle(handle, size)
    gpu.release(handle)
    found = gpu.read(address, len(reply))
    gpu.write(address, reply)
    return found


@isolated
def test_an_importer_sees_the_same_bytes_and_can_map_them_writable():
    with Process() as importer:
        gpu.start()
        size = gpu.granularity()
        handle = gpu.create(size)
        address = gpu.map_handle(handle, size)
        gpu.write(address, b"ping")

        fd = gpu.export(handle)
        observe("exported fds are close-on-exec", not os.get_inheritable(fd), standin=False)
        importer.send_fd(fd)
        assert importer.call(read_then_overwrite, size, b"pong") == b"ping"
        assert gpu.read(address, 4) == b"pong"


@isolated
def test_a_handle_is_mapped_and_unmapped_whole():
    gpu.start()
    half = gpu.granularity()
    handle = gpu.create(2 * half)

    offset = status(cu.cuMemMap(gpu.reserve(half), half, half, handle, 0))
    observe("map at an offset", offset, standin=Status.CUDA_ERROR_NOT_SUPPORTED)
    prefix = status(cu.cuMemMap(gpu.reserve(half), half, 0, handle, 0))
    observe("map a prefix", prefix, standin=Status.CUDA_ERROR_NOT_SUPPORTED)

    address = gpu.map_handle(handle, 2 * half)
    assert status(cu.cuMemMap(address, 2 * half, 0, handle, 0)) != OK
    gpu.unmap(address, 2 * half)
    check(cu.cuMemAddressFree(address, 2 * half))

    partial = status(cu.cuMemUnmap(gpu.map_handle(handle, 2 * half), half))
    observe("unmap a part", partial, standin=Status.CUDA_ERROR_INVALID_VALUE)


@isolated
def test_bad_requests_are_refused_and_do_no_harm():
    gpu.start()
    size = gpu.granularity()
    too_much = (check(cu.cuDeviceTotalMem(0)) // size + 1) * size
    assert status(cu.cuMemCreate(too_much, gpu.properties(), 0)) == Status.CUDA_ERROR_OUT_OF_MEMORY
    assert status(cu.cuMemCreate(size + 1, gpu.properties(), 0)) != OK

    unshared = gpu.properties(handle_type=cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_NONE)
    handle = check(cu.cuMemCreate(size, unshared, 0))
    assert status(cu.cuMemExportToShareableHandle(handle, gpu.POSIX_FD, 0)) != OK

    foreign = status(cu.cuMemImportFromShareableHandle(gpu.memfd_create("foreign"), gpu.POSIX_FD))
    assert foreign != OK
    observe("import a memfd", foreign, standin=Status.CUDA_ERROR_UNKNOWN)

    imported = gpu.import_and_close(gpu.export(gpu.create(size)))
    again = status(cu.cuMemExportToShareableHandle(imported, gpu.POSIX_FD, 0))
    observe("export an imported handle", again, standin=Status.CUDA_ERROR_INVALID_VALUE)
    gpu.write(gpu.map_handle(imported, size), b"still working")


@isolated
def test_copies_span_adjacent_mappings_and_a_remap_keeps_the_address():
    gpu.start()
    size = gpu.granularity()
    address = gpu.reserve(2 * size)
    second = gpu.create(size)
    gpu.map_new(size, at=address)
    gpu.map_handle(second, size, at=address + size)
    observe("new memory is zero", not any(gpu.read(address, size)), standin=False)

    gpu.write(address + size - 3, b"bridge")
    assert gpu.read(address + size - 3, 6) == b"bridge"

    gpu.unmap(address + size, size)
    gpu.map_handle(second, size, at=address + size, flags=gpu.READ_ONLY)
    assert gpu.read(address + size - 3, 6) == b"bridge"


@isolated
def test_what_expandable_segments_ask_of_the_driver():
    gpu.start()
    size = gpu.granularity()
    address, legacy = gpu.reserve(3 * size), gpu.allocate(size)
    for index in range(3):
        gpu.map_new(size, at=address + index * size)

    start, length = check(cu.cuMemGetAddressRange(legacy + 5))
    assert (int(start), length) == (legacy, size)
    code, start, length = cu.cuMemGetAddressRange(address + size + 5)
    found = (int(start) - address, length) if code == OK else code
    observe("the range around a mapped address", found, standin=(size, size))

    gpu.unmap(address, 2 * size)
    gpu.map_new(2 * size, at=address)
    gpu.write(address + 2 * size - 3, b"bridge")

    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED
    observe("fabric handles", cu.cuDeviceGetAttribute(attribute, 0)[1], standin=0)
    fabric = gpu.properties(handle_type=cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC)
    created = status(cu.cuMemCreate(size, fabric, 0))
    observe("create with a fabric handle", created, standin=Status.CUDA_ERROR_NOT_PERMITTED)


def time_import(size):
    gpu.start()
    fd = receive_fd()
    start = time.perf_counter()
    handle = gpu.import_and_close(fd)
    seconds = time.perf_counter() - start
    return seconds, gpu.read(gpu.map_handle(handle, size) + size - 4, 4)


@isolated
def test_memory_of_any_size_is_exported_and_imported():
    with Process() as importer:
        gpu.start()
        for size in (gpu.granularity(), 32 * MIB, 256 * MIB):
            handle = gpu.create(size)
            gpu.write(gpu.map_handle(handle, size) + size - 4, b"last")

            start = time.perf_counter()
            fd = gpu.export(handle)
            observe(f"export {size // MIB} MiB, us", round((time.perf_counter() - start) * 1e6))

            importer.send_fd(fd)
            seconds, found = importer.call(time_import, size)
            assert found == b"last"
            observe(f"import {size // MIB} MiB, us", round(seconds * 1e6))
