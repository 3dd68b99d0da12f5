"""What the core decides about its cache and under pressure, one event at a time."""

import math

import audit
import pytest
from simulation import GRANULE, Simulation, released

import memlease as ml
from memlease_common.policy import Policy, Strategy
from memlease_server.core import holds, leases, names, pressure, reclaim, regions
from memlease_server.core.model import BrokenInvariant, Caller, SegmentState, Tenant, advance


@pytest.fixture
def world():
    return Simulation(capacity=10)


def answer_all(world, giving=()):
    """Until nobody is asked any more."""
    while world.told:
        lease = next(iter(world.told))
        world.answer(lease, [h for h in giving if h.lease is lease and h.id in lease.holds])
        world.drain()


def test_a_freed_segment_is_reused_within_its_uid_only(world):
    ours, theirs = world.lease(uid=1), world.lease(uid=2)
    hold = world.heap(ours, 2)
    world.release(hold)
    assert (world.host.used, world.host.cached) == (0, 2 * GRANULE)
    assert world.heap(theirs, 2).segment is not hold.segment
    assert world.heap(world.lease(uid=1, label="other"), 2).segment is hold.segment


@pytest.mark.parametrize("ending", ["direct", "death"])
def test_a_segment_that_was_not_let_go_cleanly_is_destroyed(world, ending):
    hold = world.heap(world.lease(), 2)
    if ending == "direct":
        world.release(hold, direct=True)
    else:
        leases.end(world.node, hold.lease)
        world.drain()
    assert hold.segment.handle.destroyed
    assert world.host.cached == 0


@pytest.mark.parametrize("deleted_first", [False, True])
def test_a_segment_that_a_dead_reader_had_mapped_is_destroyed(world, deleted_first):
    buffer, reader = world.put(world.lease(), "x", 2), world.lease()
    memory = buffer.memory.handle
    world.release(world.view(reader, buffer).hold)  # The mapping stays.
    steps = [lambda: leases.end(world.node, reader), lambda: names.delete(world.node, buffer)]
    for step in reversed(steps) if deleted_first else steps:
        step()
        world.drain()
    assert (memory.destroyed, world.host.cached) == (True, 0)


def test_the_cache_gives_back_what_has_lain_too_long(world):
    world.release(world.heap(world.lease(), 2))
    world.drain(29)
    assert world.host.cached == 2 * GRANULE
    world.drain(2)
    assert world.host.cached == 0


def test_an_unpooled_policy_caches_nothing():
    world = Simulation(policy=Policy(Strategy.UNPOOLED))
    world.release(world.heap(world.lease(), 2))
    assert world.host.cached == 0


def test_the_round_policy_reuses_a_segment_for_a_nearby_size():
    world = Simulation(policy=Policy(Strategy.ROUND))
    lease = world.lease()
    first = world.put(lease, "a", 3)
    segment = first.memory
    names.delete(world.node, first)
    assert world.put(lease, "b", 4).memory is segment


def test_rounding_never_refuses_what_would_fit():
    world = Simulation(capacity=10, policy=Policy(Strategy.ROUND))
    assert world.put(world.lease(), "a", 9).memory.size == 9 * GRANULE


@pytest.mark.parametrize(("size", "cached"), [(5, 2), (6, 0), (8, 0)])
def test_the_reserve_empties_the_cache_and_refuses_nothing(size, cached):
    world = Simulation(capacity=10, policy=Policy(reserve=30))
    lease = world.lease()
    world.release(world.heap(lease, 2))
    world.heap(lease, size)
    assert world.host.cached == cached * GRANULE


def test_the_cache_goes_before_anyone_is_asked_and_only_as_far_as_needed(world):
    idle, lease = world.lease(), world.lease()
    world.heap(idle, 3, live=False)
    for hold in [world.heap(lease, 2), world.heap(lease, 3)]:
        world.release(hold)
    world.heap(lease, 4)
    assert not world.told
    assert world.host.cached == 3 * GRANULE


def test_idle_heaps_go_before_buffers(world):
    idle, lease = world.lease(), world.lease()
    hold, buffer = world.heap(idle, 4, live=False), world.put(idle, "a", 4)
    request = world.start(world.allocating(lease, 5))
    assert world.told[idle].heap_bytes == {world.host: 3 * GRANULE}
    answer_all(world, [hold])
    assert request.result and buffer.resident


def test_buffers_go_by_priority_then_age_and_no_more_than_needed(world):
    low, high = world.lease(priority=0), world.lease(priority=1)
    precious = world.put(high, "precious", 2)
    old, middle, young = (world.put(low, name, 2) for name in ("old", "middle", "young"))
    world.heap(low, 5)
    assert [b.resident for b in (precious, old, middle, young)] == [True, False, False, True]
    assert world.host.swapped == world.disk.used == 4 * GRANULE


def test_a_small_buffer_stays_if_a_large_one_has_to_go_anyway(world):
    lease = world.lease()
    small, large = world.put(lease, "small", 1), world.put(lease, "large", 8)
    world.heap(lease, 5)
    assert small.resident and not large.resident


def test_nothing_moves_for_a_request_that_cannot_fit(world):
    lease, reader = world.lease(), world.lease()
    world.heap(reader, 1, live=False)
    world.put(lease, "idle", 3)
    world.view(reader, world.put(lease, "in use", 6))
    for size in 11, 5:
        request = world.start(world.allocating(lease, size))
        answer_all(world)
        assert isinstance(request.error, ml.OutOfMemoryError)
    assert not world.copies


def test_a_silent_lease_costs_one_second_once_and_is_named(world):
    silent, lease = world.lease(), world.lease()
    world.heap(silent, 8, live=False)
    request = world.start(world.allocating(lease, 5))
    world.run(0.99)
    assert not request.done
    world.run(0.02)
    assert request.error.silent_pids == [silent.pid]
    assert f"No answer from pid {silent.pid}" in str(request.error)
    assert world.start(world.allocating(lease, 5)).error.silent_pids == [silent.pid]
    assert world.host.used == 8 * GRANULE


def test_a_holder_that_dies_while_it_is_asked_makes_room_at_once(world):
    dying, lease = world.lease(), world.lease()
    world.heap(dying, 8)
    request = world.start(world.allocating(lease, 5))
    leases.end(world.node, dying)
    world.drain()
    assert request.result


def test_waiters_are_served_in_order_and_small_requests_cannot_starve_them(ten):
    world = ten
    holder, large, later, hasty = (world.lease() for _ in range(4))
    held = [world.heap(holder, 4), world.heap(holder, 4)]
    first = world.start(world.allocating(large, 7, timeout=60))
    second = world.start(world.allocating(later, 1, timeout=60))
    answer_all(world)
    assert not first.done and not second.done

    world.heap(hasty, 2)  # It was free when the line formed.
    world.release(held[0])
    refused = world.start(world.allocating(hasty, 2))
    answer_all(world)
    assert "earlier requests wait" in str(refused.error)

    world.release(held[1])
    answer_all(world)
    world.drain(0.1)
    assert first.result and second.result


def test_a_request_is_served_if_the_queue_clears_while_it_asks_around(world):
    holder, large, hasty = (world.lease() for _ in range(3))
    world.heap(holder, 6)
    waiting = world.start(world.allocating(large, 7, timeout=60))
    answer_all(world)
    world.release(world.heap(hasty, 4, budget=True))  # That uses up what may go ahead.
    request = world.start(world.allocating(hasty, 4))
    world.scheduler.cancel(waiting.task)
    world.run()
    answer_all(world)
    assert request.result


def test_a_heap_gets_no_spare_beyond_its_quota(world):
    lease = world.lease(quota=3 * GRANULE)
    assert world.heap(lease, 1, preferred=4 * GRANULE).segment.size == GRANULE


def test_a_waiter_at_its_own_quota_holds_up_nobody(world):
    capped, other = world.lease(quota=6 * GRANULE), world.lease()
    world.heap(capped, 4)
    waiting = world.start(world.allocating(capped, 4, timeout=60))
    answer_all(world)
    assert world.heap(other, 6, timeout=60)
    assert not waiting.done


@pytest.fixture(params=["capacity", "quota"])
def ten(request):
    """A world where ten granules is the limit, of either kind."""
    world = Simulation(capacity=10 if request.param == "capacity" else 100)
    if request.param == "quota":
        world.host.quotas[Tenant(1000)] = 10 * GRANULE
    return world


def test_waiters_that_need_each_others_memory_are_told_so(ten):
    world = ten
    leases_ = [world.lease(), world.lease()]
    held = [world.heap(lease, 4) for lease in leases_]
    first, last = (world.start(world.allocating(each, 4, timeout=math.inf)) for each in leases_)
    for _ in range(25):
        answer_all(world)
        world.drain(0.05)
    assert "deadlock: pid 101 and this process" in str(last.error)
    assert not first.done
    world.release(held[1])
    answer_all(world)
    assert first.result


def test_a_holder_is_not_kept_waiting_behind_one_who_needs_its_memory(ten):
    world = ten
    holder, large = world.lease(), world.lease()
    world.heap(holder, 5)
    waiting = world.start(world.allocating(large, 8, timeout=math.inf))
    answer_all(world)
    for _ in range(3):
        world.heap(holder, 1, timeout=math.inf)
    assert not waiting.done


def park(world, lease, granules):
    hold = world.heap(lease, granules)
    how = {"parked": True, "replaces": 0}
    caller = Caller(lease.tenant, lease)
    mark, _ = regions.mark(world.node, caller, world.host, granules * GRANULE, **how)
    world.drain(0.001)
    return hold, mark


def test_a_parked_region_takes_its_place_among_the_buffers_and_may_take_long(world):
    owner, lease = world.lease(), world.lease()
    hold, mark = park(world, owner, 4)
    buffer = world.put(lease, "younger", 4)
    request = world.start(world.allocating(lease, 5))
    for _ in range(50):
        answer_all(world)
        world.drain(0.1)
    assert mark.wanted and not request.done
    world.release(hold, direct=True)
    world.release(mark)
    assert request.result and buffer.resident


def test_a_region_whose_owner_stops_half_way_is_given_up_on(world):
    owner, lease = world.lease(), world.lease()
    park(world, owner, 8)
    request = world.start(world.allocating(lease, 5))
    answer_all(world)
    for _ in range(12):
        world.drain(0.1)
    assert request.error.silent_pids == [owner.pid]


def take_turn(world, lease, mark):
    how = {"parked": False, "replaces": mark.id}
    return regions.mark(world.node, Caller(lease.tenant, lease), world.host, mark.size, **how)


def test_a_parked_region_gives_way_to_one_who_waits(ten):
    owner, other = ten.lease(), ten.lease()
    mark, give_way = take_turn(ten, owner, park(ten, owner, 6)[1])
    assert not give_way
    ten.start(ten.allocating(other, 6, timeout=60))
    answer_all(ten)
    how = {"parked": True, "replaces": mark.id}
    parked, _ = regions.mark(ten.node, Caller(owner.tenant, owner), ten.host, 6 * GRANULE, **how)
    assert take_turn(ten, owner, parked)[1]
    ten.drain()


def test_a_region_in_its_turn_may_use_all_that_is_free(world):
    owner, hog, other = world.lease(), world.lease(), world.lease()
    take_turn(world, owner, park(world, owner, 4)[1])
    world.heap(hog, 4)
    world.start(world.allocating(other, 4, timeout=60))
    answer_all(world)
    for _ in range(5):
        world.release(world.heap(owner, 2, budget=True))


def test_what_no_tier_can_take_is_passed_over():
    world = Simulation(capacity=10, tier=3)
    lease = world.lease()
    large, small = world.put(lease, "large", 6), world.put(lease, "small", 3)
    world.heap(lease, 3)
    assert large.resident and not small.resident


def test_nothing_moves_under_a_quota_if_the_capacity_would_refuse_anyway(world):
    lease = world.lease(label="a")
    world.host.quotas[lease.tenant] = 6 * GRANULE
    world.put(lease, "idle", 3)
    world.heap(world.lease(), 6)
    request = world.start(world.allocating(lease, 5))
    answer_all(world)
    assert request.error and not world.copies and not world.pending


def test_a_tenants_priority_adds_to_its_leases(world):
    older, younger = world.lease(label="a"), world.lease(label="b")
    spared, moved = world.put(older, "x", 4), world.put(younger, "x", 4)
    world.host.priorities[older.tenant] = 1
    world.heap(world.lease(), 5)
    assert spared.resident and not moved.resident


def test_lowering_a_quota_takes_what_is_idle_of_that_tenant_alone(world):
    ours, theirs = world.lease(label="a"), world.lease(label="b")
    world.heap(ours, 3)
    idle, other = world.put(ours, "x", 2), world.put(theirs, "x", 2)
    lowering = world.start(pressure.set_quota(world.node, world.host, ours.tenant, GRANULE))
    answer_all(world)
    assert lowering.done and not idle.resident and other.resident
    assert world.host.by_tenant[ours.tenant] == 3 * GRANULE


def test_a_request_waits_for_a_move_that_another_has_begun(world):
    first, second = world.lease(), world.lease()
    world.put(first, "large", 9)
    requests = [world.start(world.allocating(lease, 4)) for lease in (first, second)]
    world.drain()
    assert all(request.result for request in requests)


def test_running_out_of_descriptors_empties_the_cache_and_then_says_so():
    world = Simulation(descriptors=leases.DESCRIPTORS_PER_LEASE + 2)
    lease = world.lease()
    world.release(world.heap(lease, 3))
    world.heap(lease, 1), world.heap(lease, 2)
    with pytest.raises(ml.OutOfMemoryError) as caught:
        world.heap(lease, 1)
    assert caught.value.cause == "descriptors"
    assert world.heap(lease, 1, budget=True)


def test_a_wrong_release_changes_nothing(world):
    lease = world.lease()
    segment, budget = world.heap(lease, 1), world.heap(lease, 2, budget=True)
    for wrong in [
        [released(segment), released(segment)],
        [released(segment, GRANULE)],
        [released(budget), released(budget, GRANULE)],
        [released(segment), released(budget, -1)],
    ]:
        with pytest.raises(ml.Error):
            holds.release(world.node, lease, wrong)
    assert world.host.used == 3 * GRANULE


def test_releasing_part_of_a_budget_can_be_repeated_and_never_grows_it(world):
    budget = world.heap(world.lease(), 4, budget=True)
    for kept in 3, 3, 4:
        world.release(budget, kept_bytes=kept * GRANULE)
        assert world.host.used == 3 * GRANULE


def test_what_is_wanted_of_a_stopped_client_is_gathered_into_one_ask(world):
    lease, reader = world.lease(), world.lease()
    views = [world.view(reader, world.put(lease, name, 1)) for name in "abc"]
    for view in views:
        names.delete(world.node, view.buffer)
    world.run()
    assert world.told[reader].hold_ids == [views[0].hold.id]
    world.answer(reader)
    assert world.told[reader].hold_ids == [view.hold.id for view in views[1:]]
    with pytest.raises(ValueError, match="Reclaim"):
        reclaim.answer(world.node, reader, 99)


def test_the_audit_and_the_transition_table_can_fail(world):
    segment = world.heap(world.lease(), 1).segment
    with pytest.raises(BrokenInvariant):
        advance(segment, SegmentState.USED)
    world.host.used += 1
    with pytest.raises(BrokenInvariant, match="used bytes"):
        audit.validate(world.node)


def test_no_uid_takes_more_buffers_than_it_leaves(monkeypatch):
    monkeypatch.setattr("memlease_server.core.buffers.MAX_BUFFERS", 8)
    world = Simulation()
    world.node.shared = True
    greedy, other = world.lease(uid=1), world.lease(uid=2)
    for name in "abcd":
        world.put(greedy, name, 1)
    with pytest.raises(ml.OutOfMemoryError, match="share is used up"):
        world.put(greedy, "e", 1)
    world.put(other, "a", 1)
