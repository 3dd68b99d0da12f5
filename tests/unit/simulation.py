"""The daemon's core with imaginary memory, where a test decides when and how each action ends."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import audit

from memlease_common.policy import Policy, Strategy
from memlease_server.core import buffers, holds, leases, reclaim, records, recovery
from memlease_server.core.actions import (
    CheckRoom,
    Clear,
    Copy,
    Create,
    Destroy,
    Read,
    SendReclaim,
    Write,
)
from memlease_server.core.model import MISSING, Buffer, Caller, Pool, PoolKind, Tenant
from memlease_server.core.node import Node
from memlease_server.core.scheduler import Scheduler

GRANULE = 4096


@dataclass(eq=False)
class Memory:
    """Its first byte stands for all of its contents."""

    data: bytes = b"?"
    destroyed: bool = False


@dataclass(eq=False)
class Outcome:
    task: object = None
    done: bool = False
    result: object = None
    error: Exception | None = None
    then: object = field(default=lambda result: None)


def released(hold, kept_bytes=0, direct=False):
    return SimpleNamespace(id=hold.id, kept_bytes=kept_bytes, direct=direct)


class Simulation:
    def __init__(self, capacity=16, tier=16, policy=None, descriptors=1000):
        """Capacities are in granules."""
        self.store_is_full = False
        policy = policy or Policy(reserve=0)
        self.host = Pool(PoolKind.HOST, "cpu0", capacity * GRANULE, GRANULE, policy)
        self.gpu = Pool(PoolKind.GPU, "gpu0", capacity * GRANULE, GRANULE, policy, "GPU-0")
        self.pinned = Pool(PoolKind.PINNED, "pinned_host", tier * GRANULE, GRANULE, policy)
        self.disk = Pool(PoolKind.DISK, "disk", tier * GRANULE, GRANULE, Policy(Strategy.UNPOOLED))
        self.unheard_failures, self.memories, self.pending, self.copies = [], [], [], []
        self.told, self.catalogue = {}, {}
        self.scheduler = Scheduler(self.unheard_failures.append)
        pools = [self.host, self.gpu, self.pinned, self.disk]
        self.node = Node(
            self.scheduler, pools, descriptor_limit=descriptors, cache_seconds=30, first_id=1 << 20
        )

    # Events

    def start(self, operation, then=lambda result: None):
        outcome = Outcome()

        def done(result, error):
            outcome.done, outcome.result, outcome.error = True, result, error
            if error is None:
                then(result)

        outcome.task = self.scheduler.start(operation, done)
        self.run()
        return outcome

    def run(self, seconds=0):
        self.scheduler.run(self.scheduler.now + seconds)
        while self.scheduler.actions:
            task, action = self.scheduler.actions.popleft()
            if isinstance(action, SendReclaim):
                self.told[action.lease] = action
                self.scheduler.finish(task, None, None)
                self.scheduler.run(self.scheduler.now)
            else:
                self.pending.append((task, action))
        audit.validate(self.node)
        assert not self.unheard_failures
        for thing in filter(None, self.node.changed):
            self.catalogue[thing.id] = self.record(thing)
        self.node.changed.clear()

    def record(self, thing):
        found = records.record(self.node, thing, lambda segment: "", 0)
        return found and found._replace(fields=json.loads(json.dumps(found.fields)))

    def successor(self, survives):
        """The next daemon after a crash now. It has each segment that `survives` says it has."""
        sizes = self.host.capacity // GRANULE, self.disk.capacity // GRANULE
        world = Simulation(*sizes, self.host.policy, self.node.descriptor_limit)
        world.scheduler.now = self.scheduler.now
        restorer = recovery.Restorer(world.node, 0)
        restorer.restore(list(filter(None, self.catalogue.values())))
        recovery.raise_limits(world.node)
        for segment in restorer.descriptions:
            if segment.handle is MISSING and survives(segment):
                old = self.node.segments[segment.id].handle
                assert not old.destroyed
                segment.handle = Memory(old.data)
                world.memories.append(segment.handle)
        world.run()
        return world

    def finish(self, index=0, error=None):
        task, action = self.pending.pop(index)
        self.scheduler.finish(task, None if error else self._perform(action), error)
        self.run()

    def drain(self, seconds=0):
        self.run(seconds)
        while self.pending:
            self.finish()

    def answer(self, lease, giving=()):
        holds.release(self.node, lease, [released(hold) for hold in giving])
        reclaim.answer(self.node, lease, self.told.pop(lease).reclaim_id)
        self.run()

    def _perform(self, action):
        if isinstance(action, Create):
            zero = action.pool is self.host
            if self.store_is_full and action.pool is not self.disk:
                for segment in action.segments:
                    segment.stored = segment.reusable = False
            self.memories += [Memory(b"\0" if zero else b"?") for _ in action.sizes]
            return self.memories[-len(action.sizes) :]
        if isinstance(action, CheckRoom):
            return None
        if isinstance(action, Copy):
            ends = action.source, action.target
            source, target = (end[0].segment if isinstance(end, list) else end for end in ends)
            assert not source.handle.destroyed and not target.handle.destroyed
            target.handle.data = source.handle.data
            self.copies.append(action)
            return None
        memory = action.segment.handle
        if memory is MISSING and isinstance(action, Destroy):
            return None
        assert not memory.destroyed
        if isinstance(action, Destroy):
            memory.destroyed = True
        elif isinstance(action, Clear | Write):
            memory.data = getattr(action, "data", b"\0")
        return memory.data if isinstance(action, Read) else b""

    # Whole calls, for tests that do not care about the steps

    def call(self, operation):
        outcome = self.start(operation)
        self.drain()
        assert outcome.done
        if outcome.error:
            raise outcome.error
        return outcome.result

    def lease(self, uid=1000, priority=0, quota=None, label=""):
        tenant = Tenant(uid, label)
        lease = self.call(leases.open_lease(self.node, tenant, 1, priority, quota))
        lease.pid, lease.counters = 100 + lease.id, [0, 0]
        return lease

    def allocating(self, lease, granules, pool=None, **how):
        caller = Caller(lease.tenant, lease)
        return leases.allocate(self.node, caller, pool or self.host, granules * GRANULE, **how)

    def heap(self, lease, granules, live=True, **how):
        (hold,) = self.call(self.allocating(lease, granules, **how))
        lease.counters[0] += granules * GRANULE * live
        return hold

    def release(self, hold, **how):
        holds.release(self.node, hold.lease, [released(hold, **how)])
        self.drain()

    def put(self, lease, name, granules, pool=None):
        draft = Buffer(
            next(self.node.ids), lease.tenant, name, granules * GRANULE, pool or self.host
        )
        draft.priority = lease.priority
        self.call(buffers.create(self.node, Caller(lease.tenant, lease), draft, publish=True))
        self.run(0.001)
        return draft

    def view(self, lease, buffer):
        caller = Caller(lease.tenant, lease)
        return self.call(buffers.open_buffer(self.node, caller, buffer, writable=False))
