"""MegEngine's device names and chunk sizes. The vectors come from running its own code."""

import math
import os

import pytest

from memlease import NotFoundError, device
from memlease._internal.heap.plans import PreallocConfig
from memlease.device import DeviceType

MiB, GiB = 1 << 20, 1 << 30
XPU, GPU, CPU, THREADS = map(DeviceType, (0, 1, 2, 11))

LOCATORS = {
    **dict.fromkeys(["xpu", "xpux"], (XPU, -1, 0)),
    "xpux:23": (XPU, -1, 23),
    "xpu2:23": (XPU, 2, 23),
    "xpu21:23": (XPU, 21, 23),
    "xpu23": (XPU, 23, 0),
    "xpu23:1": (XPU, 23, 1),
    "cpux": (CPU, -1, 0),
    "cpux:23": (CPU, -1, 23),
    "cpu2:23": (CPU, 2, 23),
    "cpu21:23": (CPU, 21, 23),
    "cpu007": (CPU, 7, 0),
    "cpu:default": (CPU, -1024, 0),
    "gpu1:2": (GPU, 1, 2),
    "gpux": (GPU, -1, 0),
    "gpux:1": (GPU, -1, 1),
    "multithread4": (THREADS, 0, 4),
    "multithread2:0": (THREADS, 0, 2),
    "multithread1:3": (THREADS, 3, 1),
    "multithread:default:2": (THREADS, -1025, 2),
    **{
        name + ending: (code, *numbers)
        for name, code in {"cambricon": 3, "rocm": 8, "atlas": 9}.items()
        for ending, numbers in {"x": (-1, 0), "2": (2, 0), "2:3": (2, 3)}.items()
    },
    # MegEngine refuses these, which are memlease's own.
    **dict.fromkeys(["cpu", "cpu0", "cpu_pinned", "cpu_shared"], (CPU, 0, 0)),
    "cuda:1": (GPU, 1, 0),
}
NOT_NAMES = [
    *("apu", "fpgbx", "cab0", "cpu-1", "cpu0:", "cpu0:x", "cpu2:23x", "rcom0", "cmabricon0"),
    *("atlast0", "multithread", "multithread1:", "multithread1:default", "multithread1:default:0"),
    *("multithread0", "cpu0\n", "cpu\u0663", "gpu:1", "multithreadx", "multithread:default:0"),
    *("multithread:defaultX2z", "gpu4294967296", "gpu", "CPU0", "cuda0"),
]


@pytest.mark.parametrize("name", LOCATORS)
def test_a_name(name):
    assert device.parse_locator(name) == LOCATORS[name]


@pytest.mark.parametrize("text", NOT_NAMES)
@pytest.mark.parametrize("function", [device.parse_locator, device.set_default_device])
def test_what_is_no_name_is_no_default(function, text):
    with pytest.raises(ValueError, match="is not a device name"):
        function(text)
    assert device.get_default_device() == "xpux"


def test_a_bad_default_in_the_environment_is_named_when_it_is_needed(monkeypatch):
    monkeypatch.setenv("MGE_DEFAULT_DEVICE", "tpu0")
    with pytest.raises(ValueError, match="MGE_DEFAULT_DEVICE is wrong: 'tpu0'"):
        device.get_default_device()


ROW_4 = PreallocConfig(1024, 32 * MiB, 256 * MiB, 2)


@pytest.mark.parametrize(
    ("chunks", "held", "request_size", "chunk"),
    [
        (PreallocConfig(), 0, MiB, 1048576),
        (PreallocConfig(), GiB, 1024, 1024),
        (PreallocConfig(4096), 0, 5120, 8192),
        (ROW_4, 0, MiB, 33554432),
        (ROW_4, 32 * MiB, MiB, 67108864),
        (ROW_4, 96 * MiB, 40 * MiB, 201326592),
        (ROW_4, GiB, MiB, 269484032),
        (ROW_4, 0, 500 * MiB, 524288000),
        (PreallocConfig(1, 32 * MiB, 8 * MiB, 2), 0, MiB, 9437184),
        (PreallocConfig(2 * MiB, 32 * MiB, 256 * MiB, 1.5), 50 * MiB, MiB, 79691776),
        (PreallocConfig(1, MiB, GiB, 1), 100 * MiB, MiB, 104857600),
    ],
)
def test_a_chunks_size(chunks, held, request_size, chunk):
    assert chunks.size_for(request_size, held) == chunk


def test_a_thousand_small_requests_take_six_chunks():
    taken = []
    while sum(taken) < 1000 * MiB:
        taken.append(ROW_4.size_for(MiB, sum(taken)))
    assert [size / MiB for size in taken] == [32, 64, 192, 257, 257, 257]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *((device.set_mem_reserve_size, [each]) for each in (1, -2, math.nan, math.inf, True, "2")),
        *((device.set_prealloc_config, each) for each in ([0], [1000], [1, 0], [1, 1, -1])),
        *((device.set_prealloc_config, [1, 1, 0, each]) for each in (0.5, math.nan, "2")),
        *((device.set_device_map, each) for each in (["gpu0", "cpu0"], [0, -1], [0, "gpux"])),
        (device.set_device_map, ["gpu0", 1, "cpu"]),
        (device.get_device_count, ["tpu"]),
        (device.set_fork_cuda_warning_flag, [3]),
    ],
)
def test_bad_settings(function, arguments):
    with pytest.raises(ValueError):
        function(*arguments)


def test_a_type_with_no_back_end_is_not_found():
    with pytest.raises(NotFoundError, match="no ROCM device"):
        device.set_default_device("rocm0")


def test_the_hosts_count_is_its_cores():
    assert device.get_device_count("CPU") == len(os.sched_getaffinity(0))
    assert device.max_size_t() == 2**64 - 1
