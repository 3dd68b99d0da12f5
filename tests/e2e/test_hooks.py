"""The hooks of CuPy and NumPy, and what all three share. PyTorch's is in test_torch_hook.py."""

import contextlib
import gc
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

import memlease as ml
from harness import MiB, hazards, wait_until
from harness.box import CAPACITY
from harness.inside import drop, fill, has_pattern, held, hold, in_child, pattern

DEVICES = {"cupy": "gpu0", "numpy": "cpu"}


@pytest.fixture(params=DEVICES)
def framework(request):
    return request.param


def empty(framework, size):
    return __import__(framework).empty(size, "u1")


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def allocated(framework):
    return ml.device.get_allocated_memory(DEVICES[framework])


@pytest.fixture
def hooked(box, framework):
    """Makes workers that have the hook, until the test ends."""
    with contextlib.ExitStack() as stack:

        def make(**options):
            worker = box.worker(**options)
            worker(lambda: pattern(1).size)  # The first call leaves arrays in numpy.random.
            worker(lambda: getattr(ml, framework).install() and None)
            if not options.keys() & {"fresh", "env"}:
                stack.callback(worker, lambda: getattr(ml, framework).uninstall())
            return worker

        yield make


cupy_only = pytest.mark.parametrize("framework", ["cupy"])
numpy_only = pytest.mark.parametrize("framework", ["numpy"])


def test_every_threads_arrays_are_counted(box, framework, hooked, transport):
    def allocate():
        hold("main", empty(framework, MiB))
        thread = threading.Thread(target=lambda: hold("other", empty(framework, 1000)))
        thread.start()
        thread.join()

    worker = hooked()
    worker(allocate)
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == MiB + 1000
    assert box.used(DEVICES[framework]) > MiB
    worker(drop)
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == 0


def test_a_warm_hook_sends_no_message(box, framework, hooked):
    worker = hooked()
    worker(lambda: empty(framework, 4 * MiB).size)
    before = box.daemon.stats()["requestCount"]
    assert worker(lambda: sum(empty(framework, size).size for size in range(0, MiB, 999)))
    assert box.daemon.stats()["requestCount"] == before


def test_older_arrays_outlive_installing_and_uninstalling(box, framework):
    def check():
        hook = getattr(ml, framework)
        base, before = allocated(framework), fill(empty(framework, 5000), 1)
        with hook.install():
            with hook.install():  # It found the hook on, so it leaves it on.
                pass
            during = fill(empty(framework, 6000), 2)
            assert has_pattern(before, 1)
            del before
        after = empty(framework, 7000)
        assert has_pattern(during, 2) and allocated(framework) - base == 6000
        del during, after
        return allocated(framework) - base

    assert box.worker()(check) == 0


@cupy_only
def test_a_switch_that_cupy_refuses_changes_nothing(box, framework):
    def check():
        import cupy

        served = []
        for switch in ml.cupy.install, ml.cupy.uninstall:
            with (
                cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc),
                pytest.raises(ValueError),
            ):
                switch()
            switch()
            served.append(cupy.cuda.get_allocator() is ml._internal.native.cupy_allocate)
        return served

    assert box.worker()(check) == [True, False]


def test_idle_memory_goes_to_a_neighbour(box, framework, hooked):
    worker = hooked()
    worker(lambda: hold("kept", fill(empty(framework, 1000))) or empty(framework, 100 * MiB).size)
    assert box.used(DEVICES[framework]) >= 100 * MiB
    assert box.worker()(lambda: ml.alloc(120 * MiB, DEVICES[framework]).size)
    assert worker(lambda: has_pattern(held("kept")))


def test_freed_memory_serves_a_larger_array(box, framework, hooked):
    """No cache of the framework's hides it."""
    sizes = [CAPACITY * share // 8 for share in (6, 7)]
    assert hooked()(lambda: [empty(framework, size).size for size in sizes]) == sizes


@cupy_only
def test_cupys_out_of_memory_is_ours_too_and_names_the_holder(box, hooked):
    def fail():
        import cupy

        hold("most", cupy.empty(6 * MiB, "u1"))
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="quota") as caught:
            cupy.empty(5 * MiB, "u1")
        with pytest.raises(ml.OutOfMemoryError):
            cupy.empty(2**62, "u1")
        assert cupy.empty(MiB, "u1").data.ptr
        raise caught.value

    worker = hooked(quota=8 * MiB)
    with pytest.raises(ml.OutOfMemoryError) as caught:
        worker(fail)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.cause, error.requested_bytes) == ("quota", 5 * MiB)
    assert error.holders[0].pid == worker.pid


@cupy_only
@pytest.mark.parametrize("way", ["cupy.empty", "ml.empty"])
def test_cupys_garbage_is_collected_before_a_neighbours_memory_moves(box, hooked, way):
    size = CAPACITY * 3 // 8

    def make():
        return ml.empty(size, "u1", "gpu0") if way == "ml.empty" else empty("cupy", size)

    def check():
        neighbours = ml.put("idle", bytes(size), device="gpu0")
        cycle = [make()]
        cycle.append(cycle)
        gc.collect()  # It is old now, so it will not be collected by chance.
        del cycle
        return make().size, neighbours.state

    assert hooked()(check) == (size, "resident")


@numpy_only
def test_numpys_out_of_memory_is_explained_in_the_log(box, hooked, capfd):
    def fail():
        kept = fill(np.empty(MiB, "u1"))
        for attempt in np.empty, np.zeros, lambda size, _: kept.resize(size, refcheck=False):
            with pytest.raises(MemoryError):
                attempt(9 * MiB, "u1")
        return has_pattern(kept)

    assert hooked(quota=8 * MiB, fresh=True)(fail)
    assert "cannot allocate 9 MiB on cpu0 (quota)" in capfd.readouterr().err


@numpy_only
def test_an_unforeseen_failure_in_a_thread_is_shown(hooked, capfd):
    def fail():
        with (
            mock.patch("memlease._internal.hooks.serving.serve", side_effect=OSError("unforeseen")),
            ThreadPoolExecutor(1) as thread,
        ):
            return isinstance(thread.submit(np.empty, 9 * MiB).exception(), MemoryError)

    assert hooked(fresh=True)(fail)
    assert "OSError: unforeseen" in capfd.readouterr().err


@numpy_only
def test_threads_that_numpy_runs_without_the_gil_keep_the_accounting_right(hooked):
    def work(seed):
        numbers = np.arange(seed, seed + 30_000)
        text = " ".join(map(str, numbers))
        for _ in range(10):
            parsed = np.fromstring(text, int, sep=" ")  # It reallocates without the GIL.
            strided = np.repeat(parsed[::-1], 2)[::2]
            strided.sort()  # Through a buffer.
            assert np.array_equal(strided, numbers) and not np.zeros(2 * MiB, "u1").any()

    def check():
        work(0)
        before = allocated("numpy")
        with hazards.in_background(ml.release_all), ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
        ml._internal.default.connector().heap("cpu").validate()
        return allocated("numpy") - before

    assert hooked()(check) == 0


@numpy_only
def test_large_zeros_are_zero_in_a_region_that_has_slept(hooked):
    def check():
        with ml.region("slept", "cpu") as region:
            ones = np.ones(33 * MiB, "u1")
        region.sleep()
        with region:
            was, ones = address(ones), None
            zeros = np.zeros(33 * MiB, "u1")
        return address(zeros) == was, zeros.any()

    assert hooked()(check) == (True, False)


@numpy_only
@pytest.mark.parametrize("size", [1, 100, 70_000, 33 * MiB + 5])
def test_zeros_are_zero_in_memory_that_was_used(hooked, size):
    def check():
        neighbours = np.full(64, 1, "u1"), np.full(size, 255, "u1"), np.full(64, 1, "u1")
        was, neighbours = address(neighbours[1]), neighbours[::2]
        zeros = np.zeros(size, "u1")
        return address(zeros) == was, zeros.any(), [each.min() for each in neighbours]

    assert hooked()(check) == (True, False, [1, 1])


@numpy_only
def test_resizing_keeps_the_contents_and_the_accounting(hooked):
    def check():
        base, array = allocated("numpy"), fill(np.empty(1000, "u1"))
        for size in 3000, 2 * MiB, 500, 900:
            array.resize(size, refcheck=False)
            assert allocated("numpy") - base == size
            assert array[:500].tobytes() == pattern(1000)[:500].tobytes()
        text = " ".join(map(str, range(20_000)))  # It is grown without the GIL.
        return np.fromstring(text, int, sep=" ").tolist() == list(range(20_000))

    assert hooked()(check)


@cupy_only
def test_pinned_memory_is_counted_and_its_lack_does_not_stop_an_upload(box, hooked):
    def check():
        import cupy
        import cupyx

        pinned = cupyx.empty_pinned(3 * MiB, "u1")
        assert ml.device.get_allocated_memory("cpu_pinned") >= 3 * MiB
        assert cupy.cuda.runtime.pointerGetAttributes(address(pinned)).type == 1
        assert cupyx.empty_pinned(0, "u1").size == cupy.empty(0).size == 0
        with pytest.warns(Warning, match="synchronous transfer"):
            return has_pattern(cupy.asarray(pattern(6 * MiB)))

    assert hooked(quota=8 * MiB)(check)


def test_a_region_catches_them_and_they_sleep(box, framework, hooked):
    def build():
        hold("outside", empty(framework, 100))
        with ml.region("model", DEVICES[framework]) as region:
            hold("small", empty(framework, 100))
            hold("large", empty(framework, 8 * MiB))
        hold("later", empty(framework, 100))
        for seed, key in enumerate(["outside", "later", "small", "large"]):
            fill(held(key), seed)
        assert region._heap.live_bytes == 8 * MiB + 100
        region.sleep()
        assert has_pattern(held("outside"), 0) and has_pattern(held("later"), 1)
        ml.release_all()

    worker = hooked()
    worker(build)
    assert box.used(DEVICES[framework]) <= 2 * MiB
    worker(lambda: ml.region("model").wake())
    assert worker(lambda: has_pattern(held("small"), 2) and has_pattern(held("large"), 3))


def test_the_hook_follows_the_default_client(box, framework, hooked):
    worker, daemon = hooked(), box.daemon.address
    worker(lambda: hold("old", fill(empty(framework, 1000))))
    worker(lambda: ml.connect(daemon, tenant="new") and hold("new", empty(framework, 2000)))
    assert worker(lambda: has_pattern(held("old")))
    assert sorted(each["liveBytes"] for each in box.daemon.stats()["leases"]) == [1000, 2000]
    worker(drop, "old")
    wait_until(lambda: [each["tenant"] for each in box.daemon.stats()["leases"]] == ["new"])


@cupy_only
@pytest.mark.standin
def test_another_stream_gets_a_block_only_when_its_work_is_done(hooked):
    def carelessly():
        with mock.patch("memlease_common.drivers.cuda.Gpu.wait_for_all"):
            return check()[0]

    def check():
        import cupy

        first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        with first:
            array = cupy.empty(2 * MiB, "u1")
            array.data.memset_async(1, array.size, first)  # It stays queued.
            was = address(array)
            del array
            assert address(cupy.empty(2 * MiB, "u1")) == was
        with second:
            array = fill(cupy.empty(2 * MiB, "u1"))
            second.synchronize()
            first.synchronize()
            return has_pattern(array), address(array) == was

    assert hooked(quota=2 * MiB)(check) == (True, True)
    assert not hooked(quota=2 * MiB)(carelessly)  # So a heap that got it wrong would be caught.


@cupy_only
@pytest.mark.standin
def test_cupys_own_pinned_memory_is_reused_with_no_wait(box, hooked):
    def addresses():
        import cupy

        return {cupy.cuda.alloc_pinned_memory(3 * MiB).ptr for _ in range(20)}

    worker = hooked(fresh=True)
    wait = box.gpus.fail("cuCtxSynchronize", 999, pid=worker.pid)
    assert (len(worker(addresses)), wait.hits) == (1, 0)


@cupy_only
def test_a_graphs_temporaries_stay_its_own_until_release_all(box, hooked):
    def capture():
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            used = {address(cupy.empty(8 * MiB, "u1")) for _ in range(3)}
            hold("graph", stream.end_capture())
        return used, address(cupy.empty(8 * MiB, "u1"))

    worker = hooked()
    used, later = worker(capture)
    assert len(used) == 1 and later not in used
    assert not box.worker()(lambda: ml.alloc(CAPACITY, "gpu0", failsafe=True))
    worker(lambda: drop() or ml.release_all())
    assert box.used("gpu0") == 0


@cupy_only
@pytest.mark.standin
@pytest.mark.parametrize("visible", ["3,1", "uuids", ""])
def test_memory_is_charged_to_the_gpu_that_it_is_on(box, hooked, visible):
    def allocate():
        import cupy

        for ordinal, size in enumerate([2 * MiB, 4 * MiB]):
            with cupy.cuda.Device(ordinal):
                hold(ordinal, cupy.empty(size, "u1"))

    uuids = f"{box.gpus.uuids[3]},{box.gpus.uuids[1]}"
    worker = hooked(env={"CUDA_VISIBLE_DEVICES": uuids if visible == "uuids" else visible})
    with contextlib.nullcontext() if visible else pytest.raises(Exception, match="NoDevice"):
        worker(allocate)
    used = [box.used(f"gpu{index}") // MiB for index in range(4)]
    assert used == ([0, 4, 0, 2] if visible else [0] * 4)


@cupy_only
@pytest.mark.standin
def test_linked_gpus_reach_each_others_arrays(hooked):
    def check():
        import cupy

        def make(ordinal):
            with cupy.cuda.Device(ordinal):
                return cupy.zeros(4 * MiB, "u1")

        arrays = make(2), make(3), make(2)
        with cupy.cuda.Device(3):
            for array in arrays:
                cupy.cuda.runtime.memset(address(array), 0, array.size)

    hooked()(check)


def test_threads_the_collector_and_pressure(box, framework, hooked):
    worker, neighbour = hooked(), box.worker()
    worker(lambda: hold("something", empty(framework, 1)))
    worker.start(lambda: hazards.churn(lambda size: empty(framework, size), address))
    hazards.press(neighbour, DEVICES[framework], until=worker)
    assert worker.result() > 0


def test_a_forked_child_leaves_its_parents_arrays_and_lease_alone(box, framework, hooked):
    def child():
        if framework == "numpy":
            assert has_pattern(held("array")) and has_pattern(fill(np.empty(MiB, "u1"), 1), 1)
            assert os.getpid() in [each["pid"] for each in ml.stats()["leases"]]
        else:
            with pytest.raises(RuntimeError):
                empty(framework, 100)
        drop()
        return True

    def fork():
        hold("array", fill(empty(framework, MiB)))
        with hazards.in_background(lambda: empty(framework, 3000)):
            return [in_child(child) for _ in range(3)]

    worker = hooked(fresh=True)
    assert worker(fork) == [0] * 3
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == MiB
    assert worker(lambda: has_pattern(held("array")))


def test_exit_while_threads_allocate(framework, hooked, capfd):
    worker = hooked(fresh=True)
    worker(lambda: hazards.until_exit(lambda size: empty(framework, size)))
    assert worker.exit() == 0
    assert capfd.readouterr().err == ""


def test_ctrl_c_during_growth_is_not_mistaken_for_a_lack_of_memory(box, framework, hooked):
    def grow():
        empty(framework, 32 * MiB)
        wait_until(lambda: False)

    worker = hooked()
    worker(lambda: empty(framework, 100).size)
    process = psutil.Process(worker.pid)
    before = {thread.id for thread in process.threads()}
    box.daemon.pause()
    worker.start(grow)
    wait_until(lambda: {thread.id for thread in process.threads()} - before, "the slow path")
    process.send_signal(signal.SIGINT)
    box.daemon.resume()
    with pytest.raises(KeyboardInterrupt):
        worker.result()
    assert worker(lambda: has_pattern(fill(empty(framework, 32 * MiB))))


def test_a_warm_hook_outlives_the_daemon(box, framework, hooked):
    box.serve()
    worker = hooked(env={"MEMLEASE_TIMEOUT": "0.5"})
    worker(lambda: hold("kept", empty(framework, 100)) or empty(framework, 4 * MiB).size)
    box.daemon.stop(9)
    assert worker(lambda: empty(framework, MiB).size) == MiB
    with pytest.raises(MemoryError if framework == "numpy" else ml.DaemonUnavailableError):
        worker(lambda: empty(framework, 64 * MiB).size)


@cupy_only
@pytest.mark.real_gpu
def test_cupys_kernels_and_graphs_give_the_same_results(hooked):
    def check():
        import cupy

        def compute():
            return cupy.sqrt(values * 2 + 1) - values

        values = cupy.arange(1 << 20, dtype="f4")
        expected = compute().get()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            result = compute()
            graph = stream.end_capture()
        other = cupy.ones_like(values)
        graph.launch()
        cupy.cuda.Device().synchronize()
        return np.array_equal(result.get(), expected) and bool((other == 1).all())

    assert hooked()(check)
