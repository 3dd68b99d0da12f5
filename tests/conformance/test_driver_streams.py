"""The order of work on streams.

Work may run early on a real driver, so that it has *not* run yet can only be observed.
"""

from cuda.bindings import driver as cu

from . import gpu
from .gpu import LEGACY_STREAM, MIB, OK, PER_THREAD_STREAM, Status, check, status
from .isolation import is_real, isolated, observe

NOT_READY = Status.CUDA_ERROR_NOT_READY
SIZE = 2 * MIB


def start_with_memory():
    """A device address and pinned pages, both full of zeros."""
    gpu.start()
    address = gpu.map_new(SIZE)
    gpu.write(address, bytes(SIZE))
    return address, gpu.pin(gpu.memfd_pages(SIZE))


def queue_fill(address, value, stream):
    check(cu.cuMemsetD8Async(address, value, SIZE, stream))


def queue_download(pages, address, stream):
    check(cu.cuMemcpyDtoHAsync(gpu.address_of(pages), address, SIZE, stream))


def holds_only(pages, value):
    return pages[:] == bytes([value]) * SIZE


@isolated
def test_a_stream_runs_its_work_in_order_by_the_time_it_is_synchronized():
    address, pages = start_with_memory()
    stream = gpu.new_stream()
    queue_fill(address, 1, stream)
    queue_fill(address, 2, stream)
    queue_download(pages, address, stream)
    observe("query before a sync", status(cu.cuStreamQuery(stream)), standin=NOT_READY)
    observe("stale bytes before a sync", not holds_only(pages, 2), standin=True)

    check(cu.cuStreamSynchronize(stream))
    assert holds_only(pages, 2)
    assert status(cu.cuStreamQuery(stream)) == OK

    queue_fill(address, 3, stream)
    queue_download(pages, address, stream)
    check(cu.cuStreamDestroy(stream))
    gpu.synchronize()
    assert holds_only(pages, 3)


@isolated
def test_events_order_one_stream_after_another():
    address, pages = start_with_memory()
    producer, consumer, bystander = (gpu.new_stream() for _ in range(3))
    assert status(cu.cuEventQuery(check(cu.cuEventCreate(0)))) == OK  # never recorded

    queue_fill(gpu.map_new(SIZE), 9, bystander)
    queue_fill(address, 1, producer)
    filled = gpu.record_event(producer)
    observe("event before a sync", status(cu.cuEventQuery(filled)), standin=NOT_READY)

    check(cu.cuStreamWaitEvent(consumer, filled, 0))
    queue_download(pages, address, consumer)
    check(cu.cuEventSynchronize(gpu.record_event(consumer)))
    assert holds_only(pages, 1)
    assert status(cu.cuEventQuery(filled)) == OK
    observe("an unrelated stream", status(cu.cuStreamQuery(bystander)), standin=NOT_READY)


@isolated
def test_the_legacy_stream_orders_with_blocking_streams_only():
    address, pages = start_with_memory()
    for value, stream in enumerate([gpu.new_stream(blocking=True), PER_THREAD_STREAM], start=1):
        queue_fill(address, value, stream)
        queue_download(pages, address, LEGACY_STREAM)
        check(cu.cuStreamSynchronize(LEGACY_STREAM))
        assert holds_only(pages, value)

        queue_fill(address, value + 10, LEGACY_STREAM)
        queue_download(pages, address, stream)
        check(cu.cuStreamSynchronize(stream))
        assert holds_only(pages, value + 10)

    queue_fill(address, 99, gpu.new_stream())
    overtaken = gpu.read(address + SIZE - 1, 1) != bytes([99])
    observe("the legacy stream overtook a non-blocking one", overtaken, standin=True)
    gpu.synchronize()


@isolated
def test_a_pageable_upload_takes_its_bytes_at_once_but_may_land_later():
    address, pages = start_with_memory()
    source = bytearray([1]) * SIZE
    check(cu.cuMemcpyHtoD(address, source, SIZE))
    source[:] = bytes([2]) * SIZE

    unordered = gpu.new_stream()
    queue_download(pages, address, unordered)
    check(cu.cuStreamSynchronize(unordered))
    observe("it had landed on return", holds_only(pages, 1), standin=False)
    assert gpu.read(address, SIZE) == bytes([1]) * SIZE


@isolated
def test_unified_copies_find_their_own_direction():
    address, pages = start_with_memory()
    other, host, stream = gpu.allocate(SIZE), gpu.address_of(pages), gpu.new_stream()
    pages[:4] = b"trip"
    for to, source in ((address, host), (other, address), (host + 4, other)):
        check(cu.cuMemcpyAsync(to, source, 4, stream))
    check(cu.cuStreamSynchronize(stream))
    assert pages[:8] == b"triptrip"


@isolated
def test_a_stream_that_only_waits_for_an_event_and_a_wait_for_the_whole_context():
    size = 256 * MIB
    gpu.start()
    address, busy, waiting = gpu.map_new(size), gpu.new_stream(), gpu.new_stream()
    for _ in range(500 if is_real() else 1):  # Some tens of milliseconds.
        check(cu.cuMemsetD8Async(address, 0, size, busy))
    event = gpu.record_event(busy)
    check(cu.cuStreamWaitEvent(waiting, event, 0))
    answer = status(cu.cuStreamQuery(waiting))
    observe("query of a stream that only waits", answer, standin=NOT_READY)
    observe("its event meanwhile", status(cu.cuEventQuery(event)), standin=NOT_READY)

    # This wait alone is what lets a block go to another stream.
    check(cu.cuStreamDestroy(busy))
    gpu.synchronize()
    assert (status(cu.cuEventQuery(event)), status(cu.cuStreamQuery(waiting))) == (OK, OK)
