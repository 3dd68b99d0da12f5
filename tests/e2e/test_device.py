"""`ml.device`, MXNet's settings in a worker, and the profiler."""

import csv
import json
import os
import threading

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.box import CAPACITY
from harness.inside import fill, has_pattern, held, hold, in_child
from memlease._internal import native

ROW_4 = 1024, 32 * MiB, 256 * MiB, 2  # Of the vectors in tests/unit/test_locators.py.


def forget_settings():
    from memlease._internal.heap.plans import plans
    from memlease_common.devices import placement

    for settings in placement, *plans.values():
        settings.__init__()
    for name in list(os.environ):
        if name.startswith(("MXNET_", "MGE_")) or "_POOL_" in name:
            del os.environ[name]


def has_leftovers():
    """An earlier test's blocks would be in its figures."""
    return any(native.read_usage(slot, False)[1][0] for slot in range(native.FIRST_GPU + 1))


@pytest.fixture
def worker(box):
    """Makes one whose heaps will see these variables. Afterwards it forgets all settings."""
    made = []

    def make(**env):
        made.append(box.worker())
        if made[-1](has_leftovers):
            made.append(box.worker(fresh=True))
        made[-1](lambda: os.environ.update(env))
        return made[-1]

    yield make
    for each in made:
        each(forget_settings)


def figures(device):
    """Allocated and reserved MiB."""
    return ml.device.get_allocated_memory(device) / MiB, ml.device.get_reserved_memory(device) / MiB


def test_allocated_and_reserved_bytes_through_a_coalescing(box, worker, device):
    box.serve()  # With others' segments in the cache, a heap would get only what it needs.

    def steps():
        ml.device.set_prealloc_config(*ROW_4, device_type=device[:3])
        first = ml.alloc(MiB, device)
        yield figures(device)
        second = ml.alloc(40 * MiB, device)
        yield figures(device)
        second.free()
        yield figures(device)
        ml.device.coalesce_free_memory()
        yield figures(device)
        peaks = ml.device.get_max_allocated_memory, ml.device.get_max_reserved_memory
        yield tuple(peak(device) / MiB for peak in peaks)
        ml.device.reset_max_memory_stats(device)
        yield tuple(peak(device) / MiB for peak in peaks)
        assert ml.device.get_mem_status_bytes(device) == (CAPACITY, CAPACITY - MiB)
        first.free()
        ml.device.coalesce_free_memory()
        yield figures(device)

    found = worker()(lambda: ml.device.reset_max_memory_stats(device) or list(steps()))
    assert found == [(1, 32), (41, 96), (1, 96), (1, 32), (41, 96), (1, 32), (0, 0)]
    assert box.used() == 0


def test_a_chunk_that_is_refused_gives_way_to_the_request_alone(box, worker, device):
    def grow():
        ml.device.set_prealloc_config(*ROW_4, device_type=device[:3])
        blocks = [ml.alloc(size * MiB, device) for size in (32, 64, 40)]
        return len(blocks), figures(device)

    box.serve(cpu_capacity=200 * MiB, gpu_capacity=200 * MiB)
    assert worker()(grow) == (3, (136, 136))


def test_a_reservation_that_is_refused_is_forgotten(worker):
    def check():
        ml.device.set_default_device("gpu0")
        ml.alloc(1).free()
        with pytest.raises(ml.OutOfMemoryError):
            ml.device.set_mem_reserve_size(100_000)
        with ml.Client(ml._internal.default.connector().address) as other:
            return other.alloc(1).size

    assert worker()(check) == 1


def test_coalescing_reaches_the_middle_of_a_heap(box, worker, device):
    def check():
        arrays = [fill(ml.empty(4 * MiB, "u1", device), seed) for seed in range(3)]
        del arrays[1]
        ml.device.coalesce_free_memory()
        return figures(device), has_pattern(arrays[0], 0), has_pattern(arrays[1], 2)

    assert worker()(check) == ((8, 8), True, True)


@pytest.mark.parametrize(("size", "reserved"), [(48, 48), (0.25, 32), (0, 2)])
def test_a_reservation_is_taken_at_first_use_and_is_no_ceiling(worker, device, size, reserved):
    def check():
        ml.device.set_default_device_type(device[:3])
        ml.device.set_mem_reserve_size(size)
        small = ml.alloc(2 * MiB)
        return figures(device)[1], len([small, ml.alloc(64 * MiB)])

    assert worker()(check) == (reserved, 2)


@pytest.mark.parametrize(
    "how",
    [None, "MXNET_{}_MEM_POOL_TYPE", *(f"MXNET_USE_NAIVE_STORAGE_MANAGER{s}" for s in ("", "S"))],
)
def test_a_heap_with_no_pool_keeps_nothing(box, worker, device, how):
    def allocate():
        if not how:
            ml.device.set_default_device(device)
            ml.device.set_mem_reserve_size(-1)
        ml.alloc(4 * MiB, device).free()
        hold("block", ml.alloc(2 * MiB, device))
        return figures(device)

    env = {how.format(device[:3].upper()): "Unpooled" if "TYPE" in how else "1"} if how else {}
    unpooled = worker(**env)
    assert unpooled(allocate) == (2, 2)
    unpooled(lambda: hold("block", None))
    box.wait_for_used(0)


@pytest.mark.parametrize(
    ("device", "context"), [("cpu", "CPU"), ("gpu0", "GPU"), ("cpu_pinned", "CPU_PINNED")]
)
@pytest.mark.parametrize(
    ("settings", "reserved"),
    [
        ({"MEM_POOL_TYPE": "Naive"}, 18),
        ({"MEM_POOL_TYPE": "Round"}, 32),
        ({"MEM_POOL_TYPE": "Round", "MEM_POOL_ROUND_LINEAR_CUTOFF": "23"}, 24),
        ({"MEM_LARGE_ALLOC_ROUND_SIZE": str(10 * MiB)}, 20),
        ({"POOL_PAGE_SIZE": str(14 * MiB)}, 28),
        ({"MEM_POOL_PAGE_SIZE": str(22 * MiB)}, 22),
    ],
)
def test_mxnets_variables_round_a_heaps_blocks(box, worker, device, context, settings, reserved):
    rounding = worker(**{f"MXNET_{context}_{key}": value for key, value in settings.items()})
    assert rounding(lambda: hold(0, ml.alloc(16 * MiB + 1, device)) or held(0).size) == 16 * MiB + 1
    assert box.used() == reserved * MiB


def test_our_own_variables_come_first_and_a_bad_one_is_named(box, worker):
    both = worker(MXNET_CPU_MEM_POOL_TYPE="Round", MEMLEASE_CPU_POOL_STRATEGY="naive")
    both(lambda: hold(0, ml.alloc(17 * MiB, "cpu")))
    assert box.used() == 18 * MiB
    with pytest.raises(ValueError, match="MXNET_CPU_POOL_PAGE_SIZE must be at least 32"):
        worker(MXNET_CPU_POOL_PAGE_SIZE="31")(lambda: ml.alloc(1, "cpu"))


@pytest.mark.parametrize(("percent", "reserved"), [("0", 64), ("60", 48)])
def test_a_miss_that_cuts_into_the_reserve_empties_the_pool(box, worker, device, percent, reserved):
    def miss():
        blocks = [ml.alloc(size * MiB, device) for size in (16, 8)]
        blocks[0] = None
        blocks[0] = ml.alloc(40 * MiB, device)
        return figures(device)

    box.serve()  # What earlier tests left in the daemon's cache would not count as free.
    assert worker(**{f"MXNET_{device[:3].upper()}_MEM_POOL_RESERVE": percent})(miss) == (
        48,
        reserved,
    )


def test_mxnets_variables_govern_the_daemons_cache(box):
    box.serve(env={"MXNET_CPU_MEM_POOL_TYPE": "Round"})
    with box.client().create("name", 5 * MiB, "cpu"):
        assert box.used() == 8 * MiB
    wait_until(lambda: box.daemon.pool_stats("cpu")["cachedBytes"] == 8 * MiB)


@pytest.mark.standin
def test_maps_and_defaults_decide_where_memory_goes(worker):
    def where(*names):
        return [ml.alloc(1, name).device for name in names]

    def check():
        assert (ml.device.get_default_device(), where(None)) == ("xpu3", ["gpu3"])
        ml.device.set_default_device("xpux")
        for physical in 2, 1:
            ml.device.set_device_map(-1, physical, "CUDA")
            assert where(None, "xpu", "gpux", "gpu0") == [*[f"gpu{physical}"] * 3, "gpu0"]
        ml.device.set_device_map("gpu0:1", "gpu3")
        ml.device.set_device_map("gpu3", "gpu2")
        assert where("gpu0", "xpu0", "gpu3", "cuda:0") == ["gpu3", "gpu3", "gpu2", "gpu0"]
        assert ml.put("name", b"bytes", device="gpu0").device == "gpu3"
        ml.device.set_default_device("cpu0")
        assert (ml.device.what_is_xpu(), where(None, "xpu1")) == ("cpu", ["cpu", "cpu"])
        ml.device.set_default_device_type("gpu")
        ml.device.set_device_map(5, 1)
        assert (ml.device.what_is_xpu(), where("xpu5", "multithread2")) == ("cuda", ["gpu1", "cpu"])
        ml.device.set_default_device(1, "cuda")
        assert (ml.device.get_default_device(), where(None)) == ("gpu1", ["gpu1"])
        ml.device.set_device_map("gpu1", "gpu9")
        for name in "gpu1", "rocm0":
            with pytest.raises(ml.NotFoundError):
                where(name)

    worker(MGE_DEFAULT_DEVICE=" xpu3 ")(check)


@pytest.mark.standin
def test_counting_gpus_leaves_cuda_uninitialised_until_the_fork_warning_says_otherwise(box):
    def inventory():
        device = ml.device
        assert device.is_cuda_available() and device.is_compiled_with_cuda()
        assert not (device.is_rocm_available() or device.is_atlas_available())
        assert not (device.is_cambricon_available() or device.is_cuda_ctx_set())
        assert [device.get_device_count(each) for each in ("xpu", "GPU", "atlas")] == [2, 2, 0]
        assert [device.get_cuda_compute_capability(each) for each in (-1, 1, 2)] == [0, 90, 0]
        assert (device.get_cuda_gencode(True), device.get_cuda_version()) == (["90"], 13000)
        assert device.get_cuda_gencode() == "-gencode arch=compute_90,code=sm_90"
        return device.parse_locator(uuid).device

    def forks():
        ml.device.set_fork_cuda_warning_flag(2)
        assert in_child(lambda: ml.alloc(1, "gpu1").size) == 0  # So CUDA was untouched.
        ml.alloc(1, "gpu0")
        with pytest.raises(ml.InUseError, match="spawn"):
            os.fork()
        ml.device.set_fork_cuda_warning_flag(1)
        with pytest.warns(RuntimeWarning, match="spawn"):
            return in_child(lambda: True)

    fresh, uuid = box.worker(env={"CUDA_VISIBLE_DEVICES": "2,0"}), box.gpus.uuids[0]
    assert (fresh(inventory), fresh(forks), fresh(inventory)) == (1, 0, 1)


@pytest.mark.standin
def test_a_failing_driver_counts_as_no_gpu(box):
    def count():
        with pytest.warns(RuntimeWarning, match="cuInit failed with status 999"):
            return ml.device.get_device_count("gpu"), ml.device.what_is_xpu()

    fresh, fault = box.worker(fresh=True), box.gpus.fail("cuInit", 999, times=None)
    try:
        assert fresh(count) == (0, "cpu")
    finally:
        fault.cancel()


def test_a_profile_names_each_block_by_its_scope(box, worker, device):
    def record():
        older = ml.alloc(64, device)
        with ml.profile() as profile, ml.numpy.install():
            del older
            with profile.scope('=net"'):
                ml.alloc(8 * MiB, device).free(direct=True)  # It leaves no row.
                with profile.scope("layer"):
                    kept = [ml.alloc(4 * MiB - 1, device)]
                    other = threading.Thread(target=lambda: kept.append(np.empty(100, "u1")))
                    other.start()
                    other.join()
            with profile.scope("cached"):
                ml.alloc(2 * MiB, device)
            with profile.scope("again"):
                ml.alloc(2 * MiB, device)
            with pytest.raises(ml.InUseError), ml.profile():
                pass
        return profile.write_csv(folder / "a.csv"), profile.write_chrome_trace(folder / "a.json")

    folder = box.folder
    table, trace = (path.read_text() for path in worker()(record))
    assert table.startswith('"Attribute Name","Requested Size","Device","Actual Size","Reuse?"\n')
    layer, thread, again = list(csv.reader(table.splitlines()))[1:]
    where = device.removeprefix("gpu")
    assert layer == ["'=net\":layer", str(4 * MiB - 1), where, str(4 * MiB), "0"]
    assert thread[:4] == ["<unk>", "100", "cpu", "128"]
    assert again == ["again", str(2 * MiB), where, str(2 * MiB), "1"]

    events, name = json.loads(trace)["traceEvents"], f"Memory: {device}"
    assert [each["args"][name] for each in events if each["name"] == name][:4] == [
        *(0, 8 * MiB, 0, 4 * MiB - 1)
    ]
    assert {each["name"] for each in events if each["ph"] == "X"} == {
        *('=net"', '=net":layer', "cached", "again")
    }


def test_a_full_profile_says_so(box, caplog):
    client = box.client()
    with ml.profile(max_events=10) as profile:
        for _ in range(20):
            client.alloc(1, "cpu")
    assert "lacks its last 31 events" in caplog.text
    assert (
        len(json.loads(profile.write_chrome_trace(box.folder / "a").read_text())["traceEvents"])
        == 9
    )
