"""What the core decides about names, and about who sees which bytes."""

import math

import pytest
from simulation import GRANULE, Simulation

import memlease as ml
from memlease_server.core import buffers, leases, names
from memlease_server.core.actions import Clear
from memlease_server.core.model import Buffer, Caller, Readers


@pytest.fixture
def world():
    return Simulation()


def create(world, lease, size, **how):
    draft = Buffer(next(world.node.ids), lease.tenant, "x", size, world.host)
    world.call(buffers.create(world.node, Caller(lease.tenant, lease), draft, **how))
    return draft


def get(world, lease, owner, writable=False):
    caller, key = Caller(lease.tenant, lease), (owner.tenant, "x")
    return buffers.open_named(world.node, caller, key, math.inf, claim=False, writable=writable)


def test_publishing_wakes_whoever_waits_for_the_name(world):
    lease = world.lease()
    waiting = world.start(get(world, lease, lease))
    draft = create(world, lease, 1)
    assert not waiting.done
    names.publish(world.node, draft)
    world.drain()
    assert waiting.result.buffer is draft


def test_a_draft_ends_with_its_creator(world):
    lease = world.lease()
    create(world, lease, 1)
    leases.end(world.node, lease)
    world.drain()
    assert (world.host.used, world.node.reserved) == (0, {})


def test_a_recycled_segment_is_cleared(world):
    lease = world.lease()
    first = create(world, lease, GRANULE, data=b"old", publish=True)
    memory = first.memory.handle
    names.delete(world.node, first)
    world.drain()
    assert create(world, lease, GRANULE).memory.handle is memory
    assert memory.data == b"\0"


def test_another_uid_may_only_read_and_sees_nothing_past_the_buffers_end(world):
    owner, reader = world.lease(uid=1), world.lease(uid=2)
    buffer = create(world, owner, 100, publish=True)
    names.share(world.node, buffer, Readers(everyone=True))
    with pytest.raises(ml.PermissionDeniedError, match="read-only"):
        world.call(get(world, reader, owner, writable=True))
    world.start(get(world, reader, owner))
    ((_, clear),) = world.pending
    assert clear == Clear(buffer.memory, 100)
