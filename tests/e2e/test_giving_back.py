"""What a GPU's heap reports, returns to the driver, and brings back to a restarted daemon."""

import resource

import pytest

import memlease as ml
from harness import MiB
from harness.inside import drop, fill, has_pattern, held, hold


def test_cupy_is_told_what_this_process_may_get(box):
    def ask():
        import cupy

        def answers():
            return {cupy.cuda.Device(0).mem_info, cupy.cuda.runtime.memGetInfo()}

        with ml.cupy.install():
            hold("array", cupy.empty(20 * MiB, "u1"))
            hooked = answers()
        return hooked, min(total for _, total in answers())

    hooked, plain_total = box.worker(quota="gpu=64MiB")(ask)
    assert hooked == {(44 * MiB, 64 * MiB)} and plain_total > 64 * MiB


@pytest.mark.standin
def test_release_all_returns_gpu_memory_to_the_driver(box):
    box.serve()
    worker = box.worker()
    worker(lambda: hold("block", ml.alloc(40 * MiB, "gpu0")))
    before = box.gpus.used_bytes(0)
    worker(lambda: drop() or ml.release_all())
    assert box.gpus.used_bytes(0) <= before - 40 * MiB


@pytest.mark.standin
def test_a_failed_wait_loses_no_idle_memory(box):
    worker = box.worker()
    worker(lambda: ml.alloc(40 * MiB, "gpu0").size)
    box.gpus.fail("cuCtxSynchronize", 999, pid=worker.pid)
    with pytest.raises(ml.Error, match="cuCtxSynchronize failed"):
        worker(lambda: ml.release_all())
    assert worker(lambda: ml.device.get_reserved_memory("gpu0")) == 40 * MiB
    worker(lambda: ml.release_all())
    assert box.used("gpu0") == 0


@pytest.mark.operations
def test_more_segments_than_the_soft_limit_on_descriptors_outlive_a_restart(box):
    def build():
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
        with ml.region("model", "gpu0"):
            hold("arrays", [fill(ml.empty(2 * MiB, "u1", "gpu0"), seed) for seed in range(200)])
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    daemon = box.serve(gpu_capacity=500 * MiB)
    worker = box.worker(fresh=True, quota="gpu=450MiB")
    assert worker(build) == 128
    daemon.restart()
    worker(lambda: ml.region("model").sleep() or ml.region("model").wake())
    assert worker(lambda: all(map(has_pattern, held("arrays"), range(200))))
    with pytest.raises(ml.OutOfMemoryError, match="quota of 450 MiB"):
        worker(lambda: ml.alloc(80 * MiB, "gpu0").size)
