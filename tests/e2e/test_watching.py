"""`watch`, versions, and a `put` that waits for room."""

import asyncio
import itertools

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, hold, on_host
from harness.tables import open_table


@pytest.mark.parametrize("size", [8, 2 * MiB], ids=["in a table", "large"])
def test_a_watcher_gets_the_current_value_and_then_always_the_newest(box, transport, size):
    writer, reader = box.client(), box.client()
    open_table(writer)

    def put(number):
        return writer.put("name", np.full(size, number, "u1"), replace=True).version

    updates, first = reader.watch("name", timeout=0.02), put(1)
    update = next(updates)
    assert (update.version, update.value[-1]) == (first, 1)
    with pytest.raises(ml.NotFoundError, match="no newer version"):
        next(updates)
    versions = [put(2), put(3), writer.delete("name") or put(4)]
    assert [first, *versions] == sorted({first, *versions})
    version, value = next(updates)
    assert (version, value[0], update.value[0]) == (versions[-1], 4, 1)


def test_a_watcher_waits_without_polling_and_through_a_restart(box):
    daemon, reader = box.serve(supervise=True), box.worker()
    before = daemon.stats()["requestCount"]
    reader.start(lambda: [each.value for each in itertools.islice(ml.watch("name"), 2)])
    wait_until(lambda: daemon.stats()["requestCount"] == before + 1)
    for _ in range(50):
        assert daemon.stats()["requestCount"] == before + 1
    client = box.client()
    for number in range(1, 10**6):
        client.put("name", number, replace=True)
        if reader.done:
            break
        if number == 1:
            daemon.restart()
    first, second = reader.result()
    assert 1 <= first < second


async def test_aio_watch_goes_on_after_a_cancelled_step(box):
    client = box.client()
    updates = ml.aio.watch("name", client=client)
    for number in range(3):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(updates), 0.02)
        version = client.put("name", {"step": number}, replace=True).version
        async for update in updates:
            assert update == (version, {"step": number})
            break


def test_put_waits_for_room_for_as_long_as_it_is_told(box, device):
    hog, writer = box.worker(), box.worker()
    hog(lambda: hold("block", ml.alloc(100 * MiB, device)))

    def put(timeout):
        return ml.put("name", bytes(50 * MiB), device=device, timeout=timeout).size

    with pytest.raises(ml.OutOfMemoryError):
        writer(put, 0.1)
    before = box.daemon.stats()["requestCount"]
    writer.start(put, 100)
    wait_until(lambda: box.daemon.stats()["requestCount"] > before)
    hog(drop)
    assert writer.result() == 50 * MiB


@pytest.mark.gpu_first
def test_a_trainer_and_two_readers_run_in_the_room_of_three_copies(box, device):
    size, steps = 10 * MiB, 40
    room = {"cpu_capacity": 3 * size + MiB} if device == "cpu" else {"gpu_capacity": 3 * size}
    daemon = box.serve(**room)

    def read(work):
        seen = []
        for update in ml.watch("weights", timeout=60):
            for _ in range(work):
                copy = on_host(update.value["weights"])
                assert copy.min() == copy.max() == update.value["step"]
            seen.append(update.version)
            if update.value["step"] == steps:
                return seen == sorted(set(seen))
        return False

    def train():
        for step in range(steps + 1):
            value = {"weights": np.full(size - 4096, step, "u1"), "step": step}
            ml.put("weights", value, device=device, replace=True, timeout=60)

    readers = [box.worker().start(read, work) for work in (2, 7)]
    box.worker()(train)
    assert all(reader.result() for reader in readers)
    assert not [each for each in daemon.stats()["eventTotals"] if "SWAPPED" in each["kind"]]
