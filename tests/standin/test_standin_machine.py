"""Devices, their capacity, and what a process sees of them."""

import os
import resource
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver as cu

from conformance import gpu
from conformance.gpu import MIB, OK, Status, check, status
from conformance.process import RemoteError, receive_fd, send_fd

from . import StandIn
from .machine import POISON

pytestmark = pytest.mark.standin
SIZE = 2 * MIB
REFUSED = Status.CUDA_ERROR_INVALID_VALUE


def visible_uuids():
    gpu.init()
    devices = range(check(cu.cuDeviceGetCount()))
    return [f"GPU-{uuid.UUID(bytes=check(cu.cuDeviceGetUuid(d)).bytes)}" for d in devices]


@pytest.mark.parametrize(
    ("setting", "expected"), [("1,0", [1, 0]), ("{1},{0:.12}", [1, 0]), ("0,7,1", [0])]
)
def test_visible_devices_are_chosen_by_index_or_uuid(gpus, spawn, setting, expected):
    process = spawn(CUDA_VISIBLE_DEVICES=setting.format(*gpus.uuids))
    assert process.call(visible_uuids) == [gpus.uuids[index] for index in expected]

    process.call(gpu.create, SIZE)
    assert gpus.used_bytes(expected[0]) == SIZE
    assert gpus.used_bytes(1 - expected[0]) == 0


def test_with_no_visible_device_there_is_no_device(spawn):
    assert spawn(CUDA_VISIBLE_DEVICES="").call(cu.cuInit, 0) == (Status.CUDA_ERROR_NO_DEVICE,)


def export_new_memory():
    gpu.init()
    send_fd(gpu.export(gpu.create(SIZE)))


def try_to_import():
    gpu.init()
    return status(cu.cuMemImportFromShareableHandle(receive_fd(), gpu.POSIX_FD))


def test_memory_of_an_invisible_device_cannot_be_imported(spawn):
    exporter, importer = spawn(), spawn(CUDA_VISIBLE_DEVICES="1")
    exporter.call(export_new_memory)
    importer.send_fd(exporter.receive_fd())
    assert importer.call(try_to_import) == Status.CUDA_ERROR_INVALID_DEVICE


def try_to_create(size):
    gpu.init()
    return status(cu.cuMemCreate(size, gpu.properties(), 0))


def test_capacity_is_shared_and_comes_back_from_a_killed_process(gpus, spawn):
    hog, other = spawn(), spawn()
    assert hog.call(try_to_create, gpus.capacities[0]) == OK
    assert other.call(try_to_create, SIZE) == Status.CUDA_ERROR_OUT_OF_MEMORY
    hog.kill()
    assert gpus.used_bytes(0) == 0
    assert other.call(try_to_create, gpus.capacities[0]) == OK


def test_a_context_is_charged_until_its_last_release(tmp_path, spawn):
    gpus = StandIn(tmp_path / "costly", context_bytes=5 * MIB)
    process = spawn(gpus)
    process.call(gpu.start)
    process.call(gpu.allocate, SIZE)
    assert gpus.used_bytes(0) == 5 * MIB + SIZE
    process.call(cu.cuDevicePrimaryCtxRelease, 0)
    assert gpus.used_bytes(0) == 0


def test_a_gpu_in_exclusive_mode_takes_one_context_at_a_time(tmp_path, spawn):
    gpus = StandIn(tmp_path / "exclusive", exclusive=[0])
    first, second = spawn(gpus), spawn(gpus)
    first.call(gpu.start, 0)
    second.call(gpu.start, 1)
    with pytest.raises(RemoteError, match="CUDA_ERROR_DEVICE_UNAVAILABLE"):
        second.call(gpu.start, 0)
    first.kill()
    second.call(gpu.start, 0)


def reach_across(legacy, ask):
    """The statuses of asking for access to another GPU's memory, and of a copy and a set."""
    owner = gpu.start(0)
    address = gpu.allocate(SIZE) if legacy else gpu.map_new(SIZE)
    gpu.start(1)
    asked = None
    if ask and legacy:
        asked = status(cu.cuCtxEnablePeerAccess(owner, 0))
    elif ask:
        asked = status(cu.cuMemSetAccess(address, SIZE, gpu.access(gpu.READ_WRITE, 1), 1))
    copied = status(cu.cuMemcpyDtoD(gpu.allocate(SIZE), address, SIZE))
    return asked, copied, status(cu.cuMemsetD8(address, 0, SIZE))


@pytest.mark.parametrize(
    ("peers", "legacy", "ask", "expected"),
    [
        ((0, 1), False, True, (OK, OK, OK)),
        ((0, 1), True, True, (OK, OK, OK)),
        ((0, 1), False, False, (None, REFUSED, REFUSED)),
        ((0, 1), True, False, (None, OK, REFUSED)),
        ((), False, True, (Status.CUDA_ERROR_INVALID_DEVICE, REFUSED, REFUSED)),
        ((), True, True, (Status.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, OK, REFUSED)),
    ],
)
def test_a_gpu_reaches_anothers_memory_only_with_access(
    tmp_path, spawn, peers, legacy, ask, expected
):
    process = spawn(StandIn(tmp_path / "linked", peers=peers))
    assert process.call(reach_across, legacy, ask) == expected


def new_bytes():
    gpu.start()
    return set(gpu.read(gpu.map_new(SIZE), SIZE) + gpu.read(gpu.allocate(100), 100))


def test_new_memory_is_poisoned(spawn):
    assert spawn().call(new_bytes) == {POISON}


def map_and_clear(count, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    gpu.start()
    for _ in range(count):
        check(cu.cuMemsetD8(gpu.map_handle(gpu.create(size), size), 0, size))
    gpu.synchronize()


def test_a_sparse_machine_holds_many_large_handles_with_no_pages_or_descriptors(tmp_path, spawn):
    gpus = StandIn(tmp_path / "sparse", [40 << 30], sparse=True)
    process = spawn(gpus)
    process.call(map_and_clear, 2000, 20 * MIB)
    assert gpus.used_bytes(0) == 2000 * 20 * MIB
    assert sum(file.stat().st_blocks for file in (gpus.folder / "memory").iterdir()) == 0
    assert process.call(new_bytes) == {0}


def round_trip(value):
    gpu.start(value % 2)
    address = gpu.map_new(SIZE, device=value % 2)
    gpu.write(address, bytes([value]) * 100)
    found = gpu.read(address + 99, 1)[0]
    gpu.unmap(address, SIZE)
    return found


def round_trips_in_threads(values):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(round_trip, values))


def test_threads_use_the_driver_at_once(gpus, spawn):
    assert spawn().call(round_trips_in_threads, range(200)) == list(range(200))
    assert (gpus.used_bytes(0), gpus.used_bytes(1), gpus.complaints()) == (0, 0, [])


def test_the_site_hook_loads_nothing_but_the_sitecustomize_it_shadows(gpus, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('shadowed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import importlib.util, sys; importlib.util.find_spec('cupy'); "
    code += "print({'standin', 'ctypes', 'cupy_backends'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | gpus.env())
    assert output.split() == [b"shadowed", b"set()"]
