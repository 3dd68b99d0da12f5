"""Short forms of the driver calls that many tests make."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cu

from memlease_server.linux import memfd_create

Status = cu.CUresult
OK = Status.CUDA_SUCCESS
POSIX_FD = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
READ_ONLY = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
READ_WRITE = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
LEGACY_STREAM = 0
PER_THREAD_STREAM = 2
MIB = 1 << 20


def check(result):
    """What a call returned besides its status, which must be success."""
    code, *values = result
    assert code == OK, code.name
    return values[0] if len(values) == 1 else tuple(values)


def status(result):
    return result[0]


def in_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


# Devices and contexts


def init():
    check(cu.cuInit(0))


def start(device=0):
    """Make a device's primary context current."""
    init()
    context = check(cu.cuDevicePrimaryCtxRetain(device))
    check(cu.cuCtxSetCurrent(context))
    return int(context)


def synchronize():
    check(cu.cuCtxSynchronize())


def free_bytes():
    return check(cu.cuMemGetInfo())[0]


# Virtual memory


def properties(device=0, handle_type=POSIX_FD):
    result = cu.CUmemAllocationProp()
    result.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    result.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    result.location.id = device
    result.requestedHandleTypes = handle_type
    return result


def granularity():
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return check(cu.cuMemGetAllocationGranularity(properties(), minimum))


def access(flags, device=0):
    entry = cu.CUmemAccessDesc()
    entry.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    entry.location.id = device
    entry.flags = flags
    return [entry]


def create(size, device=0):
    return int(check(cu.cuMemCreate(size, properties(device), 0)))


def release(handle):
    check(cu.cuMemRelease(handle))


def export(handle):
    return int(check(cu.cuMemExportToShareableHandle(handle, POSIX_FD, 0)))


def import_and_close(fd):
    handle = int(check(cu.cuMemImportFromShareableHandle(fd, POSIX_FD)))
    os.close(fd)
    return handle


def reserve(size):
    return int(check(cu.cuMemAddressReserve(size, 0, 0, 0)))


def map_handle(handle, size, *, at=None, flags=READ_WRITE, device=0):
    address = at or reserve(size)
    check(cu.cuMemMap(address, size, 0, handle, 0))
    check(cu.cuMemSetAccess(address, size, access(flags, device), 1))
    return address


def map_new(size, *, device=0, **options):
    """New memory that nothing but its mapping holds."""
    handle = create(size, device)
    address = map_handle(handle, size, device=device, **options)
    release(handle)
    return address


def unmap(address, size):
    check(cu.cuMemUnmap(address, size))


# Legacy memory


def allocate(size):
    return int(check(cu.cuMemAlloc(size)))


def ipc_handle(address):
    handle = check(cu.cuIpcGetMemHandle(address))
    return ctypes.string_at(handle.getPtr(), 64)


def ipc_open(handle_bytes):
    """The call's whole result, unchecked."""
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), handle_bytes, 64)
    return cu.cuIpcOpenMemHandle(handle, cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value)


# Host memory, copies and streams


def address_of(pages):
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


def memfd_pages(size):
    fd = memfd_create("conformance")
    os.ftruncate(fd, size)
    pages = mmap.mmap(fd, size)
    os.close(fd)
    return pages


def pin(pages):
    check(cu.cuMemHostRegister(address_of(pages), len(pages), cu.CU_MEMHOSTREGISTER_PORTABLE))
    return pages


def write(address, data):
    check(cu.cuMemcpyHtoD(address, data, len(data)))
    synchronize()


def read(address, size):
    data = bytearray(size)
    check(cu.cuMemcpyDtoH(data, address, size))
    return bytes(data)


def new_stream(*, blocking=False):
    return int(check(cu.cuStreamCreate(0 if blocking else 1)))


def record_event(stream):
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
    check(cu.cuEventRecord(event, stream))
    return event
