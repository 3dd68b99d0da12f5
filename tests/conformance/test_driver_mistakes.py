"""Planted mistakes. The stand-in must show each one, however a real driver treats it."""

import ctypes
import resource
import signal

import pytest
from cuda.bindings import driver as cu

from . import gpu
from .gpu import MIB, OK, Status, check, status
from .isolation import isolated, observe
from .process import Process, RemoteError


def dereference_device_memory():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gpu.start()
    return ctypes.string_at(gpu.map_new(gpu.granularity()), 1)


@isolated
def test_the_host_cannot_dereference_device_memory():
    with Process() as victim, pytest.raises(RemoteError, match=f"status -{signal.SIGSEGV:d}"):
        victim.call(dereference_device_memory)


def read_only(size):
    return gpu.map_new(size, flags=gpu.READ_ONLY)


def unmapped(size):
    address = gpu.map_new(size)
    gpu.unmap(address, size)
    return address


def remapped_without_access(size):
    address = unmapped(size)
    check(cu.cuMemMap(address, size, 0, gpu.create(size), 0))
    return address


@pytest.mark.parametrize("prepare", [read_only, unmapped, remapped_without_access])
@isolated
def test_a_forbidden_copy_is_refused_and_does_no_harm(prepare):
    gpu.start()
    code = status(cu.cuMemcpyHtoD(prepare(gpu.granularity()), b"oops", 4))
    assert code == Status.CUDA_ERROR_INVALID_VALUE
    assert status(cu.cuCtxSynchronize()) == status(cu.cuMemAlloc(MIB)) == OK


@isolated(complaint="work queued")
def test_unmapping_does_not_wait_for_a_queued_copy():
    size = 64 * MIB
    gpu.start()
    address, pages = gpu.map_new(size), gpu.pin(gpu.memfd_pages(size))
    check(cu.cuMemcpyDtoHAsync(gpu.address_of(pages), address, size, gpu.new_stream()))
    observe("the unmap", status(cu.cuMemUnmap(address, size)), standin=OK)

    outcome = status(cu.cuCtxSynchronize())
    observe("the next sync", outcome, standin=Status.CUDA_ERROR_LAUNCH_FAILED)
    assert status(cu.cuCtxSynchronize()) == outcome


def ask_a_destroyed_stream():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gpu.start()
    stream = gpu.new_stream()
    check(cu.cuStreamDestroy(stream))
    return status(cu.cuStreamIsCapturing(stream)).name


@isolated(complaint="does not exist")
def test_a_destroyed_stream_must_not_be_asked():
    with Process() as victim:
        try:
            outcome = victim.call(ask_a_destroyed_stream)
        except RemoteError as crash:
            outcome = str(crash)
    observe("the question", outcome, standin="CUDA_ERROR_INVALID_HANDLE")
