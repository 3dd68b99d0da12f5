"""Buffers that any CUDA program can open by a 64-byte handle."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToJson

import memlease as ml
from harness import TIMEOUT, MiB
from harness.inside import drop, fill, has_pattern, held, hold, on_host, pattern
from memlease.v1.memory_pb2 import ExportIpcHandleRequest

EXAMPLE = Path(__file__).parents[2] / "examples" / "open_ipc_handle.py"
SIZE = MiB + 3


@pytest.fixture
def owner(box):
    worker = box.worker()
    worker(lambda: hold("buffer", ml.put("frame", pattern(SIZE), device="gpu0", ipc="legacy")))
    return worker


def export(box):
    return box.daemon.call("ExportIpcHandle", ExportIpcHandleRequest(name="frame"))


@pytest.mark.gpu_first
def test_the_example_opens_a_handle_without_importing_memlease(box, owner):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", EXAMPLE],
        input=MessageToJson(export(box)),
        env=box.env(),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert run.stdout == f"{SIZE} bytes, starting with {pattern(8).tolist()}\n", run.stderr
    imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
    assert "cupy" in imported and "memlease" not in imported


@pytest.mark.gpu_first
def test_the_driver_api_opens_a_handle_to_read_and_write(box, transport, owner):
    handle, exported = owner(lambda: held("buffer").export_ipc_handle()), export(box)
    assert (len(handle), handle, exported.size_bytes) == (64, exported.handle, SIZE)
    uuid, offset = exported.device_uuid, exported.offset_bytes

    def read_and_write():
        import ctypes

        from cuda.bindings import driver

        def call(function, *arguments):
            status, *results = function(*arguments)
            assert not status, status
            return results[0] if results else None

        call(driver.cuInit, 0)
        context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0))
        call(driver.cuCtxSetCurrent, context)
        native, data = driver.CUipcMemHandle(), bytearray(SIZE)
        ctypes.memmove(native.getPtr(), handle, 64)
        flag = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        base = int(call(driver.cuIpcOpenMemHandle, native, flag))
        call(driver.cuMemcpyDtoH, data, base + offset, SIZE)
        call(driver.cuMemcpyHtoD, base + offset, pattern(SIZE, seed=1).tobytes(), SIZE)
        call(driver.cuCtxSynchronize)
        call(driver.cuIpcCloseMemHandle, base)
        return data == pattern(SIZE).tobytes(), "memlease" in sys.modules

    stranger = box.bare_worker(env={"CUDA_VISIBLE_DEVICES": uuid})
    assert stranger(read_and_write) == (True, False)
    assert owner(lambda: has_pattern(ml.get("frame"), seed=1))


def test_a_legacy_buffer_is_created_shared_and_deleted_like_any_other(box, transport):
    creator, reader = box.worker(), box.worker()

    def create():
        with ml.create("frame", SIZE, "gpu0", ipc="legacy") as buffer:
            assert not on_host(buffer.view()).any()
            fill(buffer.view())
            buffer.publish()

    creator(create)
    reader(lambda: hold("view", ml.get("frame")))
    creator(ml.delete, "frame")
    creator(lambda: ml.put("next", pattern(SIZE, 1), device="gpu0", ipc="legacy") and None)
    creator(ml.delete, "next")
    assert reader(lambda: has_pattern(held("view")))
    box.wait_for_used(2 * MiB, "gpu0")
    reader(drop)
    box.wait_for_used(0, "gpu0")


def test_an_exported_buffer_never_moves(box, owner):
    export(box)
    with pytest.raises(ml.InUseError, match="legacy"):
        owner(lambda: held("buffer").swap_out())
    assert owner(lambda: held("buffer").state) == "resident"


def test_only_a_legacy_buffer_on_a_gpu_has_a_handle(box):
    def check():
        with pytest.raises(ValueError, match="create it with legacy IPC"):
            ml.put("plain", b"x", device="gpu0").export_ipc_handle()
        with pytest.raises(ValueError, match="for GPUs"):
            ml.put("host", b"x", ipc="legacy")
        return [buffer.name for buffer in ml.list_buffers()]

    assert box.worker()(check) == ["plain"]
