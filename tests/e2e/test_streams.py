"""Queued work, peer GPUs and graph captures: when memory may be reused or unmapped."""

import ctypes
import importlib
import threading

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import fill, has_pattern, held, hold, in_child, pattern
from memlease._internal import default, streams
from memlease_common.drivers.cuda import LEGACY_STREAM, CudaError, gpus

LIKE = ["cupy", pytest.param("torch", marks=pytest.mark.torch_cuda)]


def new_stream(like="cupy"):
    cuda = importlib.import_module(like).cuda
    return cuda.Stream(non_blocking=True) if like == "cupy" else cuda.Stream()


def handle_of(stream):
    return stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr


def address_of(array):
    return array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr


def upload(address, values, stream):
    gpus()[0].copy(address, values.ctypes.data, values.size, stream)
    gpus()[0].wait(stream)


def download(address, size, ordinal=0):
    values = pattern(size, seed=99).copy()
    gpus()[ordinal].copy(values.ctypes.data, address, size, LEGACY_STREAM)
    gpus()[ordinal].wait(LEGACY_STREAM)
    return values.tobytes()


# Streams


@pytest.mark.parametrize("quota", [None, 8 * MiB], ids=["it grows", "it must wait"])
@pytest.mark.parametrize("like", LIKE)
def test_a_third_stream_never_gets_a_block_that_a_second_still_uses(box, like, quota):
    def check():
        gpu, (owner, user, third) = gpus()[0], (new_stream(like) for _ in range(3))
        with owner:
            array = ml.empty(8 * MiB, "uint8", "gpu0", like=like)
        gpu.clear(address_of(array), 8 * MiB, handle_of(user))
        del array  # The program orders its owner after its user only later, before any reuse.
        with third:
            array = ml.empty(8 * MiB, "uint8", "gpu0", like=like)
        upload(address_of(array), pattern(8 * MiB), handle_of(third))
        gpu.order(handle_of(user), handle_of(owner))
        gpu.wait_for_all()
        return download(address_of(array), 8 * MiB) == pattern(8 * MiB).tobytes()

    assert box.worker(quota=quota)(check)


@pytest.mark.torch_cuda
def test_record_stream_keeps_a_block_from_its_own_stream(box):
    def check():
        gpu, owner, user = gpus()[0], new_stream("torch"), new_stream("torch")
        with owner:
            tensor = ml.empty(8 * MiB, "uint8", "gpu0", like="torch")
            gpu.clear(tensor.data_ptr(), 8 * MiB, handle_of(user))
            tensor[1:].record_stream(user)
            del tensor
            tensor = ml.empty(8 * MiB, "uint8", "gpu0", like="torch")
        upload(tensor.data_ptr(), pattern(8 * MiB), handle_of(owner))
        gpu.wait_for_all()
        return download(tensor.data_ptr(), 8 * MiB) == pattern(8 * MiB).tobytes()

    assert box.worker(quota=8 * MiB)(check)


@pytest.mark.torch_cuda
def test_a_programs_first_tensor_belongs_to_its_current_stream(box):
    def check():
        with new_stream("torch"):
            first = ml.empty(MiB, "uint8", "gpu0", like="torch").data_ptr()
            return ml.empty(MiB, "uint8", "gpu0", like="torch").data_ptr() == first

    assert box.worker(fresh=True)(check)


@pytest.mark.standin
def test_a_few_streams_that_take_turns_never_wait(box):
    def churn():
        for stream in [new_stream() for _ in range(4)] * 5:
            with stream:
                ml.zeros(8 * MiB, "uint8", "gpu0")

    worker = box.worker(fresh=True)
    wait = box.gpus.fail("cuCtxSynchronize", 999, pid=worker.pid)
    worker(churn)
    assert (wait.hits, box.used("gpu0")) == (0, 32 * MiB)


def test_short_lived_streams_do_not_grow_the_heap_without_bound(box):
    def churn():
        for _ in range(100):
            ml.alloc(16 * MiB, "gpu0")
            with new_stream():
                ml.alloc(16 * MiB, "gpu0")
        return len(ml.alloc(1, "gpu0")._owner.known_streams)

    box.serve(gpu_capacity=1024 * MiB)
    worker = box.worker()
    assert worker(churn) < 20
    assert box.used("gpu0") <= 288 * MiB


def test_a_full_device_reuses_even_a_small_block_of_another_stream(box):
    def check():
        with new_stream():
            kept, freed = ml.alloc(MiB, "gpu0"), ml.alloc(MiB, "gpu0").ptr
        return ml.alloc(MiB, "gpu0").ptr == freed != kept.ptr

    assert box.worker(quota=2 * MiB)(check)


# Pinned memory


def pinned_source(form, values):
    """What keeps the memory, and its address."""
    if form == "block":
        block = ml.alloc(values.size, "cpu_pinned")
        ctypes.memmove(block.ptr, values.ctypes.data, values.size)
        return block, block.ptr
    source = ml.empty(values.size, "uint8", "cpu_pinned", like=form)
    array = source.numpy() if form == "torch" else source
    array[:] = values
    return source, array.ctypes.data


@pytest.mark.parametrize("form", ["block", "numpy", LIKE[1]])
def test_pinned_memory_is_not_reused_while_a_copy_reads_it(box, form):
    def check():
        size, count, stream = 3 * MiB, 20, new_stream()
        target = ml.alloc(count * size, "gpu0")
        for index in range(count):
            source, address = pinned_source(form, pattern(size, index))
            gpus()[0].copy(target.ptr + index * size, address, size, stream.ptr)
            del source
        stream.synchronize()
        sent = b"".join(pattern(size, index).tobytes() for index in range(count))
        return download(target.ptr, count * size) == sent

    assert box.worker()(check)
    assert box.used("cpu") <= 20 * MiB


@pytest.mark.standin
@pytest.mark.parametrize("then", ["reuse", "release_all", "close"])
def test_pinned_memory_waits_for_a_copy_on_any_gpu(box, then):
    def copy_and_free():
        source, address = pinned_source("numpy", pattern(4 * MiB))
        hold("target", gpus()[1].allocate_legacy(4 * MiB)[0])
        gpus()[1].copy(held("target"), address, source.size, LEGACY_STREAM)

    worker = box.worker(fresh=True, quota=4 * MiB)
    worker(copy_and_free)
    if then == "reuse":
        worker(lambda: pinned_source("numpy", pattern(4 * MiB, seed=1)) and None)
    else:
        worker(ml.release_all if then == "release_all" else lambda: default.connector().close())
        box.wait_for_used(0, "cpu")
    assert worker(lambda: download(held("target"), 4 * MiB, 1) == pattern(4 * MiB).tobytes())


# Peers. Of the stand-in's GPUs, the third and the fourth are.


def far_memory(kind):
    if kind == "view":
        ml.put("name", pattern(MiB), device="gpu2")
        return ml.get("name")
    if kind == "block":
        return fill(ml.empty(MiB, "uint8", "gpu2"))
    with ml.region("model", "gpu2") as region:
        array = fill(ml.empty(MiB, "uint8", "gpu2"))
    region.sleep()
    region.wake()
    return array


def on_gpu2(function, *arguments):
    import cupy

    with cupy.cuda.Device(2):
        return function(*arguments)


@pytest.mark.standin
@pytest.mark.parametrize("kind", ["block", "view", "region"])
def test_a_peer_reads_memory_and_gets_no_context_for_it(box, kind):
    def make():
        from cuda.bindings import driver

        hold("array", on_gpu2(far_memory, kind))
        gpus()[2].wait_for_all()
        ml.release_all()
        return driver.cuDevicePrimaryCtxGetState(3)[2]

    worker = box.worker(fresh=True)
    assert not worker(make)
    assert worker(lambda: download(address_of(held("array")), MiB, 3) == pattern(MiB).tobytes())


@pytest.mark.standin
def test_a_read_only_view_is_read_only_for_a_peer(box):
    worker = box.worker(fresh=True)
    worker(lambda: hold("array", on_gpu2(far_memory, "view")))
    with pytest.raises(CudaError, match="INVALID_VALUE"):
        worker(lambda: gpus()[3].clear(address_of(held("array")), 1, LEGACY_STREAM))


@pytest.mark.standin
@pytest.mark.parametrize("kind", ["block", "view"])
def test_unmapping_waits_for_a_peers_work(box, kind):
    def copy_and_let_go():
        array = on_gpu2(far_memory, kind)
        hold("target", gpus()[3].allocate_legacy(MiB)[0])
        gpus()[3].copy(held("target"), address_of(array), MiB, LEGACY_STREAM)
        del array
        ml.delete("name") if kind == "view" else ml.release_all()

    worker = box.worker(fresh=True)
    worker(copy_and_let_go)
    box.wait_for_used(0, "gpu2")
    assert worker(lambda: download(held("target"), MiB, 3) == pattern(MiB).tobytes())


@pytest.mark.standin
def test_a_peer_that_is_refused_access_does_not_stop_an_allocation(box):
    worker = box.worker(fresh=True)
    refusal = box.gpus.fail("cuMemSetAccess", 711, skip=1, pid=worker.pid)  # Too many peers.
    assert worker(on_gpu2, lambda: has_pattern(far_memory("block")))
    assert refusal.hits == 1


# Captures


def begin_capture(like):
    """On a stream that has no block."""
    stream = new_stream(like)
    hold("stream", stream)
    if like == "cupy":
        stream.begin_capture()
        return
    hold("graph", importlib.import_module(like).cuda.CUDAGraph())
    with stream:
        held("graph").capture_begin(capture_error_mode="relaxed")


def end_capture(like):
    """It raises if the capture was ruined."""
    with held("stream") as stream:
        stream.end_capture() if like == "cupy" else held("graph").capture_end()


def use_memlease(like, how):
    if how == "view":
        ml.put("name", b"bytes", device="gpu0")
        hold("array", ml.get("name", like=like))
    else:
        hold("block", ml.alloc(1, "gpu0"))
        hold("array", importlib.import_module(like).from_dlpack(held("block")))


@pytest.mark.parametrize("how", ["view", "block"])
@pytest.mark.parametrize("like", LIKE)
def test_a_capture_is_seen_on_any_stream_of_a_framework(box, like, how):
    worker = box.worker(fresh=True)
    worker(use_memlease, like, how)
    worker(begin_capture, like)
    with pytest.raises(ml.InUseError, match="captured"):
        worker(lambda: ml.create("other", 1, "gpu0").publish())
    worker(end_capture, like)
    assert worker(lambda: streams.try_synchronize(gpus()[0].users()))


@pytest.mark.standin
@pytest.mark.parametrize("like", LIKE)
def test_a_capture_that_begins_just_as_a_wait_does_comes_after_it(box, like):
    def start(name, function, *arguments):
        hold(name, threading.Thread(target=function, args=arguments))
        held(name).start()

    def has_begun_or_is_held_up():
        return not held("capture").is_alive() or bool(streams._capture_changes)

    worker = box.worker(fresh=True)
    worker(use_memlease, like, "block")
    with box.gpus.stall("cuCtxSynchronize", pid=worker.pid) as stall:
        worker(start, "wait", lambda: streams.try_synchronize(gpus()[0].users()))
        stall.wait_until_entered()
        worker(start, "capture", begin_capture, like)
        wait_until(lambda: worker(has_begun_or_is_held_up))
    worker(lambda: held("wait").join() or held("capture").join())
    worker(end_capture, like)


@pytest.mark.standin
def test_keeping_captures_out_nests_and_concerns_only_its_own_gpus_and_process(box):
    def check():
        first, second = gpus()[:2]
        use_memlease("cupy", "block")
        capture = threading.Thread(target=begin_capture, args=["cupy"])
        with streams.blocking_captures([first]) as outer:
            capture.start()
            wait_until(lambda: streams._capture_changes)
            with streams.blocking_captures([first]) as inner:
                assert outer and inner and in_child(lambda: not streams._waits) == 0
            assert capture.is_alive()
        capture.join()
        assert [streams.try_synchronize(gpu.users()) for gpu in (first, second)] == [False, True]
        end_capture("cupy")
        with streams.blocking_captures([second]):
            capture = threading.Thread(target=begin_capture, args=["cupy"])
            capture.start()
            capture.join()
        end_capture("cupy")

    box.worker(fresh=True)(check)


def test_an_external_stream_is_forgotten_when_its_capture_ends(box):
    def check():
        import cupy

        use_memlease("cupy", "block")
        with gpus()[0].own_stream() as handle:
            stream = cupy.cuda.ExternalStream(handle)
            stream.begin_capture()
            during = streams.try_synchronize(gpus()[0].users())
            stream.end_capture()
        return during, streams.try_synchronize(gpus()[0].users())

    assert box.worker(fresh=True)(check) == (False, True)
