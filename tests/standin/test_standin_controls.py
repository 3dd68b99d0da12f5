"""Injected faults, stalls and complaints."""

import os
import subprocess
import sys

import pytest
from cuda.bindings import driver as cu

from conformance import gpu
from conformance.gpu import MIB, check, status
from conformance.process import TESTS

pytestmark = pytest.mark.standin
SIZE = 2 * MIB


def try_to_create(times=1):
    gpu.init()
    return [int(status(cu.cuMemCreate(SIZE, gpu.properties(), 0))) for _ in range(times)]


def test_a_fault_reaches_a_running_process_after_the_skipped_calls(gpus, spawn):
    process = spawn()
    process.call(gpu.init)
    fault = gpus.fail("cuMemCreate", skip=1, times=2)
    assert process.call(try_to_create, 4) == [0, 2, 2, 0]
    assert fault.hits == 2
    assert gpus.used_bytes(0) == 2 * SIZE


def test_a_fault_can_be_for_one_process_and_last_until_cancelled(gpus, spawn):
    victim, bystander = spawn(), spawn()
    fault = gpus.fail("cuMemCreate", 999, times=None, pid=victim.pid)
    assert bystander.call(try_to_create) == [0]
    assert victim.call(try_to_create, 3) == [999] * 3
    fault.cancel()
    assert victim.call(try_to_create) == [0]


def test_a_misspelt_function_is_refused(gpus):
    with pytest.raises(ValueError, match="cuMemCreat"):
        gpus.fail("cuMemCreat")


def test_a_stalled_call_waits_for_the_end_of_the_block(gpus, spawn):
    process = spawn()
    process.call(gpu.start)
    with gpus.stall("cuCtxSynchronize") as stall:
        process.start(gpu.synchronize)
        stall.wait_until_entered()
        assert spawn().call(try_to_create) == [0]
        assert not process.has_result()
    assert process.result() is None


def allocate_and_share():
    gpu.start()
    address = gpu.allocate(SIZE)
    return address, gpu.ipc_handle(address)


def open_handle(handle):
    gpu.start()
    check(gpu.ipc_open(handle))


def test_freeing_an_opened_legacy_allocation_is_a_complaint(gpus, spawn):
    exporter, importer = spawn(), spawn()
    address, handle = exporter.call(allocate_and_share)
    importer.call(open_handle, handle)
    assert gpus.complaints() == []

    exporter.call(cu.cuMemFree, address)
    [complaint] = gpus.complaints()
    assert complaint.startswith(f"pid {exporter.pid}: ")
    assert "had it open" in complaint


def release_twice():
    handle = gpu.create(SIZE)
    gpu.release(handle)
    cu.cuMemRelease(handle)


def unregister_with_a_copy_queued():
    pages = gpu.pin(gpu.memfd_pages(SIZE))
    check(cu.cuMemcpyHtoDAsync(gpu.allocate(SIZE), gpu.address_of(pages), SIZE, 0))
    check(cu.cuMemHostUnregister(gpu.address_of(pages)))


def unregister_after_munmap():
    pages = gpu.pin(gpu.memfd_pages(SIZE))
    address = gpu.address_of(pages)
    pages.close()
    check(cu.cuMemHostUnregister(address))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (release_twice, "not a live handle"),
        (unregister_with_a_copy_queued, "a copy queued"),
        (unregister_after_munmap, "after munmap"),
    ],
)
def test_undefined_behaviour_is_a_complaint(gpus, spawn, mistake, words):
    process = spawn()
    process.call(gpu.start)
    process.call(mistake)
    [complaint] = gpus.complaints()
    assert words in complaint


def run_command(code, *options):
    preamble = "from conformance.gpu import *; start(); "
    command = [sys.executable, "-m", "standin", *options, "--", sys.executable, "-c"]
    env = os.environ | {"PYTHONPATH": str(TESTS)}
    return subprocess.run([*command, preamble + code], env=env, capture_output=True, text=True)


def test_the_command_line_builds_the_machine_and_passes_on_the_status():
    result = run_command("print(free_bytes()); exit(7)", "--capacity", "4096", "8192")
    assert (result.returncode, result.stdout) == (7, "4096\n")


def test_the_command_line_fails_on_a_complaint():
    result = run_command("cu.cuMemRelease(1)")
    assert result.returncode == 1
    assert "not a live handle" in result.stderr
