"""Several GPUs, streams, graph captures, and a driver that fails."""

import importlib

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import fill, has_pattern, held, hold, on_host, pattern
from memlease_common.drivers.cuda import gpus
from standin import StandIn


def used_by_uuid(box):
    return {d["uuid"]: d["usedBytes"] for d in box.daemon.stats()["devices"] if d["usedBytes"]}


@pytest.mark.standin
@pytest.mark.parametrize("form", ["reordered", "uuids"])
def test_each_allocation_is_charged_to_the_right_gpu(box, form):
    uuids = box.gpus.uuids
    box.serve({"CUDA_VISIBLE_DEVICES": "1,0,3,2"})
    visible = "3,1,2" if form == "reordered" else ",".join(uuids[index] for index in (3, 1, 2))
    worker = box.worker(env={"CUDA_VISIBLE_DEVICES": visible})
    before = [box.gpus.used_bytes(index) for index in range(4)]

    def allocate():
        arrays = [ml.empty(2 * MiB, "u1"), ml.empty(4 * MiB, "u1", "cuda:1")]
        hold("all", [*arrays, ml.empty(6 * MiB, "u1", uuids[2])])
        return [array.device.id for array in held("all")]

    assert worker(allocate) == [0, 1, 2]
    assert used_by_uuid(box) == {uuids[3]: 2 * MiB, uuids[1]: 4 * MiB, uuids[2]: 6 * MiB}
    assert box.gpus.used_bytes(2) - before[2] == 6 * MiB


def test_with_no_gpu_in_sight_the_default_is_the_host_and_a_named_gpu_is_an_error(box):
    worker = box.worker(env={"CUDA_VISIBLE_DEVICES": ""})
    assert worker(lambda: ml.alloc(1).device) == "cpu"
    with pytest.raises(ml.NotFoundError, match="CUDA_VISIBLE_DEVICES"):
        worker(ml.alloc, 1, "gpu0")
    assert box.worker()(lambda: ml.alloc(1).device) == "gpu0"


def test_a_gpu_that_the_daemon_does_not_serve(box):
    box.serve(gpu_capacity=0)
    worker = box.worker()
    assert worker(lambda: ml.alloc(1).device) == "cpu"
    with pytest.raises(ml.NotFoundError, match="does not serve gpu0"):
        worker(ml.alloc, 1, "gpu0")


@pytest.mark.standin
def test_a_buffer_on_a_gpu_that_the_reader_lacks_names_it_and_the_remedy(box):
    box.worker()(lambda: ml.put("far", pattern(100), device="gpu1") and None)
    reader = box.worker(env={"CUDA_VISIBLE_DEVICES": "0"})
    with pytest.raises(ml.NotFoundError, match=f"{box.gpus.uuids[1]}.*CUDA_VISIBLE_DEVICES"):
        reader(ml.get, "far")
    reader(lambda: ml.open("far").swap_out())  # The failed call holds nothing.


@pytest.mark.standin
def test_the_daemon_leaves_a_gpu_in_exclusive_mode_to_the_workers(box):
    def use_without_memlease():
        import cupy

        return has_pattern(fill(cupy.empty(100, "uint8")))

    machine = StandIn(box.folder / "gpus", exclusive=[0])
    daemon = box.serve(machine.env())
    worker = box.worker(env=machine.env())
    assert worker(use_without_memlease)
    assert "compute mode is EXCLUSIVE_PROCESS" in daemon.log
    assert "gpu0 is in the EXCLUSIVE_PROCESS" in box.cli("doctor", **machine.env()).stdout
    with pytest.raises(ml.NotFoundError, match="does not serve gpu0"):
        worker(ml.alloc, 1, "gpu0")
    assert worker(lambda: ml.alloc(1, "gpu1").device) == "gpu1"


def test_a_daemon_with_a_driver_and_no_bindings_says_what_to_install(box):
    (box.folder / "cuda.py").touch()  # It hides the package of that name.
    daemon = box.serve({"PYTHONPATH": f"{box.folder}:{box.env().get('PYTHONPATH', '')}"})
    assert "cuda-bindings is missing: install memlease with its `cuda13` extra" in daemon.log
    assert [device["name"] for device in daemon.stats()["devices"]] == ["cpu0"]


def test_a_block_is_reused_at_once_on_its_own_stream_and_not_on_another(box):
    def check():
        import cupy

        first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        with first:
            address = ml.zeros(8 * MiB, "uint8", "gpu0").data.ptr
            same_stream = ml.alloc(8 * MiB, "gpu0").ptr
        first.synchronize()
        with second:
            return address == same_stream != ml.alloc(8 * MiB, "gpu0").ptr

    assert box.worker()(check)


@pytest.mark.parametrize("quota", [None, 8 * MiB], ids=["it grows", "it must wait"])
def test_work_that_is_still_queued_never_lands_in_another_streams_block(box, quota):
    def check():
        import cupy

        first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        with first:
            ml.zeros(8 * MiB, "uint8", "gpu0")  # Dropped with its memset queued.
        with second:
            array = fill(ml.empty(8 * MiB, "uint8", "gpu0"))
        second.synchronize()
        first.synchronize()
        return has_pattern(array)

    assert box.worker(quota=quota)(check)


def test_a_block_that_another_stream_took_by_dlpack_waits_for_that_too(box):
    def check():
        import cupy

        block, other = ml.alloc(8 * MiB, "gpu0"), cupy.cuda.Stream(non_blocking=True)
        with other:
            cupy.from_dlpack(block).data.memset_async(0, block.size, other)
        del block
        array = fill(ml.empty(8 * MiB, "uint8", "gpu0"))
        other.synchronize()
        return has_pattern(array)

    assert box.worker()(check)
    assert box.used("gpu0") == 8 * MiB


def test_trimming_waits_for_queued_work_and_for_a_stream_that_was_dropped(box):
    def check():
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            ml.zeros(8 * MiB, "uint8", "gpu0")
        ml.release_all()
        return on_host(ml.zeros(100, "uint8", "gpu0")).any()

    assert not box.worker()(check)


@pytest.mark.parametrize("like", ["cupy", pytest.param("torch", marks=pytest.mark.torch_cuda)])
def test_an_external_stream_is_left_alone_once_its_owner_may_have_destroyed_it(box, like):
    def check():
        cuda = importlib.import_module(like).cuda
        with gpus()[0].own_stream() as handle, cuda.ExternalStream(handle):
            cold, warm = ml.alloc(100, "gpu0"), ml.alloc(100, "gpu0")
            assert warm.__cuda_array_interface__["stream"] == handle
        del warm
        ml.alloc(8 * MiB, "gpu0").free()
        ml.release_all()
        return cold.__cuda_array_interface__["stream"]

    assert box.worker(fresh=True)(check) is None


@pytest.mark.torch_cuda
def test_a_capture_is_seen_on_a_stream_of_pytorchs_that_took_only_a_warm_block(box):
    def check():
        import torch
        from cuda.bindings import driver

        torch.cuda.init()
        kept = ml.alloc(100, "gpu0")
        ml.alloc(8 * MiB, "gpu0").free(direct=True)  # That waits, so any stream may have the rest.
        with torch.cuda.Stream() as stream:
            before, block = ml.stats()["requestCount"], ml.alloc(100, "gpu0")
            assert ml.stats()["requestCount"] == before
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        driver.cuStreamBeginCapture(stream.cuda_stream, relaxed)
        with pytest.raises(ml.InUseError, match="captured"):
            ml.create("name", 1, "gpu0").publish()
        del kept, block
        return int(driver.cuStreamEndCapture(stream.cuda_stream)[0])

    assert box.worker(fresh=True)(check) == 0


def test_pressure_does_not_ruin_a_graph_capture(box):
    def begin():
        import cupy

        hold("stream", cupy.cuda.Stream(non_blocking=True))
        with held("stream"):
            ml.alloc(100 * MiB, "gpu0").free()
        held("stream").begin_capture()

    def end():
        from cuda.bindings import driver

        return int(driver.cuStreamEndCapture(held("stream").ptr)[0])

    capturing, worker = box.worker(fresh=True), box.worker()
    capturing(begin)
    assert worker(lambda: ml.alloc(50 * MiB, "gpu0", failsafe=True)) is None
    assert capturing(end) == 0
    assert worker(lambda: ml.alloc(50 * MiB, "gpu0").size) == 50 * MiB


def test_pinned_memory_is_registered_with_the_driver(box):
    def is_registered(kind):
        from cuda.bindings import driver

        block = ml.alloc(MiB, kind)
        which = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        status, memory_type = driver.cuPointerGetAttribute(which, block.ptr)
        return not status and memory_type == driver.CUmemorytype.CU_MEMORYTYPE_HOST

    worker = box.worker()
    assert worker(is_registered, "cpu_pinned")
    assert not worker(is_registered, "cpu")


@pytest.mark.standin
@pytest.mark.parametrize(
    ("function", "in_daemon"),
    [
        ("cuMemCreate", True),
        ("cuMemExportToShareableHandle", True),
        ("cuMemImportFromShareableHandle", False),
        ("cuMemMap", False),
        ("cuMemSetAccess", False),
    ],
)
def test_a_driver_failure_half_way_through_growth_leaks_nothing(box, function, in_daemon):
    # A supervisor's own exports would take the fault.
    daemon = box.serve({"MEMLEASE_CACHE_SECONDS": "0"}, supervise=False)
    worker = box.worker()
    before = box.gpus.used_bytes(0)
    box.gpus.fail(function, 999, skip=2, pid=daemon.pid if in_daemon else worker.pid)
    with pytest.raises(ml.Error, match=f"{function} failed with CUDA_ERROR_UNKNOWN"):
        worker(ml.alloc, 8 * MiB, "gpu0")
    box.wait_for_used(0, "gpu0")
    wait_until(lambda: box.gpus.used_bytes(0) <= before)
    assert worker(lambda: has_pattern(fill(ml.empty(8 * MiB, "uint8", "gpu0"))))


@pytest.mark.standin
def test_a_gpu_that_is_stuck_in_a_free_holds_up_no_other_device(box):
    daemon = box.serve()
    worker, other = box.worker(), box.worker()
    with box.gpus.stall("cuMemRelease", pid=daemon.pid) as stall:
        worker.start(lambda: ml.alloc(32 * MiB, "gpu0").free(direct=True))
        stall.wait_until_entered()
        assert box.cli("health").returncode == 0
        for device in "gpu1", "cpu_shared":
            assert other(lambda d=device: has_pattern(fill(ml.empty(8 * MiB, "uint8", d))))
    worker.result()
    assert daemon.pool_stats("gpu0")["cachedBytes"] == 0


@pytest.mark.real_gpu
def test_kernels_run_on_an_array_that_spans_several_segments(box):
    def check():
        array = ml.zeros(10 * MiB, "int64", "gpu0")
        array += 3
        return int(array.sum())

    assert box.worker()(check) == 30 * MiB
