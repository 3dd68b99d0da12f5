"""Sharing cuMemAlloc memory through 64-byte handles."""

from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, Status, check, status
from .isolation import isolated, observe
from .process import Process

SIZE = 2 * MIB


def allocate_and_share(contents):
    gpu.start()
    address = gpu.allocate(SIZE)
    gpu.write(address, contents)
    return address, gpu.ipc_handle(address)


def free(address):
    check(cu.cuMemFree(address))


@isolated
def test_another_process_opens_a_handle_and_closes_it_as_often():
    with Process() as exporter:
        gpu.start()
        theirs, handle = exporter.call(allocate_and_share, b"ping")
        address = int(check(gpu.ipc_open(handle)))
        assert gpu.read(address, 4) == b"ping"

        assert int(check(gpu.ipc_open(handle))) == address
        check(cu.cuIpcCloseMemHandle(address))
        gpu.write(address, b"pong")
        check(cu.cuIpcCloseMemHandle(address))

        assert exporter.call(gpu.read, theirs, 4) == b"pong"
        exporter.call(free, theirs)
        stale = status(gpu.ipc_open(handle))
        observe("open a freed allocation", stale, standin=Status.CUDA_ERROR_INVALID_VALUE)


def share_among_virtual_memory():
    """Two handles of one allocation, from before and after other memory has come and gone."""
    address, before = allocate_and_share(b"kept")
    size = gpu.granularity()
    gpu.unmap(gpu.map_new(size), size)
    free(gpu.allocate(SIZE))
    gpu.map_new(size)
    return before, gpu.ipc_handle(address)


@isolated
def test_legacy_memory_keeps_its_handle_beside_virtual_memory():
    with Process() as exporter:
        exporter.start(share_among_virtual_memory)
        gpu.start()
        before, after = exporter.result()
        observe("the handle's bytes stay the same", before == after, standin=True)
        for handle in before, after:
            address = int(check(gpu.ipc_open(handle)))
            assert gpu.read(address, 4) == b"kept"
            check(cu.cuIpcCloseMemHandle(address))


@isolated
def test_a_handle_is_neither_for_virtual_memory_nor_for_its_own_process():
    legacy, handle = allocate_and_share(b"mine")
    virtual = gpu.map_new(gpu.granularity())

    capable = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
    assert check(cu.cuPointerGetAttribute(capable, legacy))
    assert not check(cu.cuPointerGetAttribute(capable, virtual))

    of_virtual = status(cu.cuIpcGetMemHandle(virtual))
    observe("legacy handle of VMM memory", of_virtual, standin=Status.CUDA_ERROR_INVALID_VALUE)
    own = status(gpu.ipc_open(handle))
    observe("open one's own handle", own, standin=Status.CUDA_ERROR_INVALID_CONTEXT)


@isolated(complaint="after its exporter had died")
def test_what_becomes_of_legacy_memory_when_its_exporter_dies():
    with Process() as exporter:
        gpu.start()
        _, handle = exporter.call(allocate_and_share, b"alive")
        address = int(check(gpu.ipc_open(handle)))
        assert gpu.read(address, 5) == b"alive"
        exporter.kill()

    found = bytearray(5)
    observe("read after the exporter died", status(cu.cuMemcpyDtoH(found, address, 5)))
    observe("the bytes survived", found == b"alive")
