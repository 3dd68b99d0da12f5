"""Real CuPy over the stand-in. Only the tests' own processes import it."""

from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

from conformance import gpu
from conformance.gpu import MIB, check
from conformance.isolation import isolated
from conformance.process import Process

pytestmark = pytest.mark.standin


@isolated
def test_arrays_move_between_host_and_devices():
    import cupy

    assert cupy.empty(4, "uint8").get().all()
    assert cupy.zeros(4).get().tolist() == [0] * 4

    first = cupy.asarray(np.arange(4))
    second = cupy.empty_like(first)
    second[...] = first
    first.set(np.arange(4) * 2)
    assert cupy.asnumpy(second).tolist() == [0, 1, 2, 3]

    assert cupy.cuda.runtime.getDeviceCount() == 2
    with cupy.cuda.Device(1):
        assert cupy.cuda.runtime.getDevice() == int(check(cu.cuCtxGetDevice())) == 1
        remote = cupy.empty_like(first)
        remote.data.copy_from_device(first.data, first.nbytes)
    assert cupy.cuda.runtime.getDevice() == 0
    assert (remote.device.id, remote.get().tolist()) == (1, [0, 2, 4, 6])


@isolated
def test_streams_and_events_are_the_drivers():
    import cupy

    array = cupy.asarray(np.ones(4))
    cupy.cuda.runtime.deviceSynchronize()
    producer, consumer = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream()
    with producer:
        array.fill(0)
    cleared = producer.record()
    assert not (producer.done or cleared.done)
    assert array.get().all()

    consumer.wait_event(cleared)
    check(cu.cuStreamSynchronize(consumer.ptr))
    assert producer.done and cleared.done
    assert not array.get().any()

    producer.begin_capture()
    assert producer.is_capturing()
    producer.end_capture()
    assert not producer.is_capturing()


@isolated
def test_foreign_memory_goes_in_and_out_without_a_copy():
    import cupy

    gpu.start(1)
    address = gpu.map_new(2 * MIB, device=1)
    gpu.write(address, b"abcd")
    memory = cupy.cuda.UnownedMemory(address, 2 * MIB, owner=None)
    array = cupy.ndarray(4, "uint8", cupy.cuda.MemoryPointer(memory, 0))

    foreign = SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__)
    for view in (cupy.asarray(foreign), cupy.from_dlpack(array)):
        assert (view.data.ptr, view.device.id, view.get().tobytes()) == (address, 1, b"abcd")


@isolated
def test_driver_errors_become_cupys_exceptions():
    import cupy

    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2 << 30, "uint8")
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="InvalidDevice"):
        cupy.cuda.runtime.setDevice(2)
    assert cupy.zeros(1).get() == 0


def share(contents):
    gpu.start()
    address = gpu.allocate(2 * MIB)
    gpu.write(address, contents)
    return gpu.ipc_handle(address)


@isolated
def test_a_legacy_handle_opens_through_the_runtime():
    with Process() as exporter:
        from cupy.cuda import runtime

        address = runtime.ipcOpenMemHandle(exporter.call(share, b"abcd"))
        assert gpu.read(address, 4) == b"abcd"
        runtime.ipcCloseMemHandle(address)
