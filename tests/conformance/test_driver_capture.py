"""What a background thread may do while another thread captures a graph."""

from cuda.bindings import driver as cu

from . import gpu
from .gpu import OK, Status, check, status
from .isolation import isolated, observe

Mode = cu.CUstreamCaptureMode
INVALIDATED = Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED


def capture_while(disturb, *, relaxed):
    """The status of `disturb(stream)` in another thread, and then that of the capture."""
    context = gpu.start()
    stream = gpu.new_stream()

    def background():
        check(cu.cuCtxSetCurrent(context))
        if relaxed:
            check(cu.cuThreadExchangeStreamCaptureMode(Mode.CU_STREAM_CAPTURE_MODE_RELAXED))
        return status(disturb(stream))

    check(cu.cuStreamBeginCapture(stream, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    disturbance = gpu.in_new_thread(background)
    outcome, graph = cu.cuStreamEndCapture(stream)
    if outcome == OK:
        check(cu.cuGraphDestroy(graph))
    return disturbance, outcome


@isolated
def test_a_relaxed_thread_may_look_at_a_capture_and_wait_for_other_work():
    gpu.start()
    other = gpu.new_stream()
    event = gpu.record_event(other)

    def look(stream):
        capturing = check(cu.cuStreamIsCapturing(stream))
        assert capturing == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        check(cu.cuEventSynchronize(event))
        return cu.cuStreamSynchronize(other)

    assert capture_while(look, relaxed=True) == (OK, OK)

    _, outcome = capture_while(lambda _: cu.cuEventQuery(event), relaxed=False)
    observe("capture after an event query, not relaxed", outcome, standin=INVALIDATED)


@isolated
def test_waiting_for_a_capturing_stream_fails_even_in_a_relaxed_thread():
    waits = {
        "context sync": lambda _: cu.cuCtxSynchronize(),
        "stream sync": cu.cuStreamSynchronize,
        "stream query": cu.cuStreamQuery,
    }
    for name, wait in waits.items():
        code, outcome = capture_while(wait, relaxed=True)
        assert code != OK
        observe(name, code, standin=Status.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        observe(f"capture after a {name}", outcome, standin=INVALIDATED)
    gpu.synchronize()  # none of it is sticky


@isolated
def test_a_relaxed_thread_may_grow_a_heap_during_a_capture():
    gpu.start()
    size = gpu.granularity()
    fd, pages = gpu.export(gpu.create(size)), gpu.memfd_pages(size)

    def grow(_):
        handle = gpu.import_and_close(fd)
        gpu.map_handle(handle, size)
        gpu.release(handle)
        gpu.pin(pages)
        return cu.cuDevicePrimaryCtxGetState(0)

    assert capture_while(grow, relaxed=True) == (OK, OK)


@isolated
def test_the_legacy_stream_tells_of_a_capture_on_a_blocking_stream_and_does_not_ruin_it():
    gpu.start()
    stream = gpu.new_stream(blocking=True)
    check(cu.cuStreamBeginCapture(stream, Mode.CU_STREAM_CAPTURE_MODE_RELAXED))
    assert status(cu.cuStreamIsCapturing(1)) == Status.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    assert status(cu.cuStreamEndCapture(stream)) == OK
