"""Evicting when everything is full, what that costs, and who waits for whom."""

import pytest
from simulation import GRANULE, Simulation

import memlease as ml
from memlease_server.core import buffers, eviction, moves, names, reclaim, regions
from memlease_server.core.actions import Copy, Create
from memlease_server.core.model import Buffer, Caller


def fill(world, lease, sizes, pool=None):
    return [world.put(lease, str(number), size, pool) for number, size in enumerate(sizes)]


def reading(world, lease, buffer):
    return buffers.read(world.node, Caller(lease.tenant, lease), buffer, 0, 1)


def getting(world, lease, name, timeout):
    caller, deadline = Caller(lease.tenant, lease), world.scheduler.now + timeout
    key = lease.tenant, name
    return buffers.open_named(world.node, caller, key, deadline, claim=False, writable=False)


@pytest.mark.parametrize("device", ["host", "gpu"])
def test_all_that_was_accepted_can_be_read_and_no_more_is_accepted(device):
    world = Simulation(capacity=10, tier=4)
    lease, pool = world.lease(), getattr(world, device)
    stored = fill(world, lease, [1, 3] * (2 if device == "gpu" else 1) + [9, 1], pool)
    accepted = sum(each.size for each in stored)
    for buffer in stored * 2:
        world.call(reading(world, lease, buffer))
        with pytest.raises(ml.OutOfMemoryError, match="tier"):
            world.put(lease, "more", 1, pool)
        assert pool.free >= 0
        assert sum(each.used for each in world.node.pools) == accepted


def test_a_disk_that_is_really_full_strands_nothing_either():
    world = Simulation(capacity=4, tier=100)
    lease = world.lease()
    stored = fill(world, lease, [2] * 4)
    for buffer in stored * 2:
        outcome = world.start(reading(world, lease, buffer))
        while world.pending:
            action = world.pending[0][1]
            is_full = isinstance(action, Create) and world.disk.used > 4 * GRANULE
            world.finish(
                0, ml.OutOfMemoryError("full") if is_full and action.pool is world.disk else None
            )
        assert outcome.done and not outcome.error
        assert world.host.used <= 6 * GRANULE


def test_a_swap_in_makes_room_if_the_kernel_has_no_pages_for_it():
    world = Simulation(capacity=8, tier=100)
    lease = world.lease()
    wanted, idle = fill(world, lease, [2, 2])
    world.call(buffers.swap_out(world.node, wanted))
    outcome = world.start(reading(world, lease, wanted))
    refused = []
    while world.pending:
        action = world.pending[0][1]
        if isinstance(action, Copy) and action.target.sparse:
            refused.append(action.target.handle)
        allocates = isinstance(action, Create) and not action.segments[0].sparse
        is_full = (allocates and action.pool is world.host) or (
            isinstance(action, Copy) and action.target.sparse
        )
        world.finish(0, ml.OutOfMemoryError("full") if is_full and idle.resident else None)
    assert outcome.done and not outcome.error and wanted.resident and not idle.resident
    assert refused and all(memory.destroyed for memory in refused)


def test_a_region_wakes_though_the_device_and_the_tier_are_full():
    world = Simulation(capacity=4, tier=4)
    lease = world.lease()
    heap = world.heap(lease, 4, live=False, budget=True)
    copy = world.call(
        regions.store(world.node, Caller(lease.tenant, lease), world.host, heap.segment.size, [])
    )
    world.release(heap)
    idle = world.put(world.lease(), "idle", 4)
    growing = world.start(world.allocating(lease, 4, budget=True))
    world.answer(lease)
    assert "no tier has room" in str(growing.error)
    waking = world.start(world.allocating(lease, 4, budget=True, copy_id=copy.id))
    world.answer(lease)
    world.drain()
    assert waking.result and not idle.resident


@pytest.mark.parametrize("tier", [0, 1000])
def test_an_eviction_looks_at_few_of_the_buffers(monkeypatch, tier):
    world = Simulation(capacity=200, tier=tier)
    lease = world.lease()
    fill(world, lease, [1] * 200)
    seen, rank = set(), eviction._rank
    monkeypatch.setattr(eviction, "_rank", lambda pool, each: seen.add(each) or rank(pool, each))
    monkeypatch.setattr(moves, "blocking_holds", lambda buffer: seen.add(buffer) or [])
    draft = Buffer(next(world.node.ids), lease.tenant, "more", GRANULE, world.host)
    outcome = world.start(buffers.create(world.node, Caller(lease.tenant, lease), draft))
    world.drain()
    assert outcome.done and bool(outcome.error) == (not tier)
    assert 0 < len(seen) <= 3


@pytest.fixture
def crowded():
    """A buffer is on disk, and a heap has its place."""
    world = Simulation(capacity=4)
    buffer = world.put(world.lease(), "x", 3)
    heap = world.heap(hog := world.lease(), 3)
    waiter = world.start(getting(world, world.lease(), "x", 60))
    for _ in range(2):
        world.answer(hog)
    world.drain(reclaim.ANSWER_SECONDS)
    assert not waiter.done and not buffer.resident
    return world, buffer, heap, waiter


def test_a_get_does_not_wait_behind_another(crowded):
    world, buffer, heap, waiter = crowded
    hasty, patient = (world.start(getting(world, world.lease(), "x", t)) for t in (0, 60))
    while heap.lease in world.told:
        world.answer(heap.lease)
    world.drain(reclaim.ANSWER_SECONDS)
    assert isinstance(hasty.error, ml.OutOfMemoryError) and not waiter.done

    world.release(heap)
    for _ in range(3):
        world.drain(reclaim.ANSWER_SECONDS)
    assert waiter.result.buffer is patient.result.buffer is buffer
    assert world.host.used == 3 * GRANULE


def test_a_waiting_get_follows_its_name(crowded):
    world, buffer, _, waiter = crowded
    names.delete(world.node, buffer)
    small = world.put(world.lease(), "x", 1)
    world.drain(reclaim.ANSWER_SECONDS)
    assert waiter.result.buffer is small


def test_the_daemons_own_stall_is_not_held_against_a_client():
    world = Simulation(capacity=4)
    idle = world.heap(world.lease(), 4, live=False)
    request = world.start(world.allocating(world.lease(), 4))
    world.scheduler.stalled += 5
    world.drain(5.5)
    assert not request.done
    world.answer(idle.lease, [idle])
    world.drain()
    assert request.result
