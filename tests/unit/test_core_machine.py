"""Random events in random orders, with any action failing, and the totals checked after each."""

import itertools
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from simulation import GRANULE, Simulation, released

import memlease as ml
from memlease_common.policy import Policy, Strategy
from memlease_server.core import (
    buffers,
    holds,
    leases,
    names,
    pressure,
    records,
    recovery,
    regions,
    transit,
)
from memlease_server.core.actions import Destroy
from memlease_server.core.model import (
    UNKNOWN,
    Backing,
    Buffer,
    BufferState,
    Caller,
    CopyHold,
    HeapHold,
    Hold,
    MappingHold,
    Receivers,
    RegionMark,
    Tenant,
)
from memlease_server.core.scheduler import Cancelled

index = st.integers(0, 1000)
flag = st.booleans()
granules = st.sampled_from([1, 1, 2, 2, 3, 5, 9, 13])
name = st.sampled_from("abcd")
timeout = st.sampled_from([0, 0, 0.3, 5])
with_leases = precondition(lambda self: self.node.leases)
with_buffers = precondition(lambda self: self.node.leases and self.known())


def pick(things, which):
    things = list(things)
    return things[which % len(things)]


class CoreMachine(RuleBasedStateMachine):
    @initialize(
        strategy=st.sampled_from(list(Strategy)), descriptors=st.sampled_from([20, 1000]), slow=flag
    )
    def start(self, strategy, descriptors, slow):
        self.world = Simulation(12, 8, Policy(strategy), descriptors)
        self.node, self.slow = self.world.node, slow
        self.calls, self.contents, self.views = [], {}, []
        self.numbers = itertools.count(1)
        self.open_lease(0, None, 0)
        self.open_lease(0, None, 1)

    def call(self, operation, then=lambda result: None):
        self.calls.append(self.world.start(operation, then))
        if not self.slow:
            self.world.drain()

    def attempt(self, function, *arguments):
        async def operation():
            return function(self.node, *arguments)

        self.call(operation())

    def caller(self, who):
        lease = pick(self.node.leases.values(), who)
        return Caller(lease.tenant, lease, next(self.numbers))

    def known(self):
        return [buffer for buffer in self.node.buffers.values() if buffer in self.contents]

    def see(self, view):
        if isinstance(view, buffers.View):
            self.views.append((view.hold, view.buffer, view.buffer.memory.handle))

    # Leases and heaps

    @precondition(lambda self: len(self.node.leases) < 4)
    @rule(uid=st.sampled_from([0, 0, 1]), quota=st.sampled_from([None, None, 6]), priority=index)
    def open_lease(self, uid, quota, priority):
        limit = quota and quota * GRANULE
        self.call(leases.open_lease(self.node, Tenant(uid), 1, priority % 2, limit))

    @with_leases
    @rule(who=index, die=flag)
    def leave(self, who, die):
        lease = self.caller(who).lease
        self.world.told.pop(lease, None) if die else None
        self.attempt(leases.end if die else leases.close, lease)

    @with_leases
    @rule(who=index, size=granules, gpu=flag, budget=flag, timeout=timeout)
    def allocate(self, who, size, gpu, budget, timeout):
        pool, size = self.world.gpu if gpu else self.world.host, size * GRANULE
        how = {"budget": budget, "timeout": timeout, "preferred": size + GRANULE}
        self.call(leases.allocate(self.node, self.caller(who), pool, size, **how))

    @with_leases
    @rule(who=index, which=index, part=flag, direct=flag)
    def release(self, who, which, part, direct):
        lease = self.caller(who).lease
        if lease.holds:
            hold = pick(lease.holds.values(), which)
            kept = hold.segment.size - GRANULE if part and isinstance(hold, HeapHold) else 0
            self.attempt(holds.release, lease, [released(hold, kept, direct)])

    @with_leases
    @rule(who=index, back=st.integers(1, 4))
    def cancel(self, who, back):
        caller = self.caller(who)
        self.attempt(leases.cancel, caller.lease, max(caller.request_id - back, 1))

    @with_leases
    @rule(who=index, which=index)
    def lend(self, who, which):
        caller = self.caller(who)
        if caller.lease.holds:
            self.attempt(buffers.lend, caller, pick(caller.lease.holds, which), 0, 64, UNKNOWN)

    @precondition(lambda self: self.node.in_transit)
    @rule(which=index)
    def lose_the_receivers(self, which):
        self.attempt(transit.abandon, pick(self.node.in_transit, which))

    # Buffers

    @with_leases
    @rule(who=index, name=name, size=granules, gpu=flag, how=st.integers(0, 63))
    def create(self, who, name, size, gpu, how):
        caller, pool = self.caller(who), self.world.gpu if gpu else self.world.host
        draft = Buffer(next(self.node.ids), caller.tenant, name, size * GRANULE, pool)
        draft.persistent, draft.replace = how % 4 > 0, how % 3 == 0
        draft.ttl, draft.priority = 2 if how % 7 == 6 else None, caller.lease.priority
        draft.backing = Backing.LEGACY if gpu and how % 11 == 10 else Backing.SHARED
        data, publish = bytes([1 + draft.id % 200]) if how % 5 else b"", how < 48
        claim = self.node.reserved.get(draft.key)

        def created(view):
            self.contents[draft] = data or b"\0"
            self.see(view)

        self.call(
            buffers.create(
                self.node,
                caller,
                draft,
                claim_id=claim.id if isinstance(claim, Hold) else 0,
                data=data,
                publish=publish,
                view=not publish,
            ),
            created,
        )

    @with_leases
    @rule(who=index, name=name, timeout=timeout, claim=flag)
    def get(self, who, name, timeout, claim):
        deadline = self.world.scheduler.now + timeout
        how = {"claim": claim, "writable": False}
        caller = self.caller(who)
        key = caller.tenant, name
        self.call(buffers.open_named(self.node, caller, key, deadline, **how), self.see)

    @with_buffers
    @rule(
        who=index,
        which=index,
        verb=st.sampled_from(["publish", "delete", "keep", "send", "release_name"]),
    )
    def manage(self, who, which, verb):
        buffer = pick(self.known(), which)
        if verb == "keep":
            self.attempt(buffers.keep, self.caller(who), buffer)
        elif verb == "publish":
            self.call(buffers.publish(self.node, buffer))
        elif verb == "send":
            self.attempt(
                transit.send, self.caller(who), buffer, Receivers(("pipe:[1]",), ((1, 2),))
            )
        elif verb != "release_name" or buffer.state is BufferState.DRAFT:
            self.attempt(getattr(names, verb), buffer)

    @with_buffers
    @rule(which=index, overdraw=flag)
    def save(self, which, overdraw):
        self.call(buffers.save(self.node, pick(self.known(), which), overdraw=overdraw))

    @with_buffers
    @rule(which=index)
    def swap_out(self, which):
        self.call(buffers.swap_out(self.node, pick(self.known(), which)))

    @with_buffers
    @rule(who=index, which=index)
    def read(self, who, which):
        buffer = pick(self.known(), which)

        def check(data):
            assert data == self.contents[buffer]

        self.call(buffers.read(self.node, self.caller(who), buffer, 0, 1), check)

    # Regions and quotas

    def own(self, caller, kind, which):
        found = caller.lease.holds_of(kind)
        return pick(found, which) if found else None

    @with_leases
    @rule(who=index, which=index, gpu=flag, parked=flag, size=granules)
    def mark(self, who, which, gpu, parked, size):
        caller, pool = self.caller(who), self.world.gpu if gpu else self.world.host
        old = self.own(caller, RegionMark, which)
        size = min(size * GRANULE, caller.lease.heap[pool])
        how = {"parked": parked, "replaces": old.id if old else 0}
        self.attempt(lambda node: regions.mark(node, caller, pool, size, **how))

    @with_leases
    @rule(who=index, which=index, gpu=flag, size=granules)
    def wait_for_a_turn(self, who, which, gpu, size):
        caller, pool = self.caller(who), self.world.gpu if gpu else self.world.host
        if mark := self.own(caller, RegionMark, which):
            how = {"exactly": [GRANULE] * size, "timeout": 20, "turn_id": mark.id}
            self.call(leases.allocate(self.node, caller, pool, 0, **how))

    @with_leases
    @rule(who=index, which=index, back=flag)
    def copy_a_region(self, who, which, back):
        caller = self.caller(who)
        heap, copy = self.own(caller, HeapHold, which), self.own(caller, CopyHold, which)
        if heap:
            parts = [SimpleNamespace(hold_id=heap.id, offset_bytes=0, size_bytes=GRANULE)]
            if back and copy:
                self.call(regions.load(self.node, caller, copy.id, parts))
            else:
                self.call(regions.store(self.node, caller, heap.segment.pool, GRANULE, parts))

    @rule(uid=st.sampled_from([0, 1]), gpu=flag, size=st.none() | granules)
    def set_quota(self, uid, gpu, size):
        pool = self.world.gpu if gpu else self.world.host
        self.call(pressure.set_quota(self.node, pool, Tenant(uid), size and size * GRANULE))

    # The world

    @precondition(lambda self: self.world.pending)
    @rule(which=index, fault=st.sampled_from([None] * 6 + [ml.Error, ml.OutOfMemoryError]))
    def finish(self, which, fault):
        which %= len(self.world.pending)
        can_fail = not isinstance(self.world.pending[which][1], Destroy)
        self.world.finish(which, fault("injected") if fault and can_fail else None)

    @rule(full=flag)
    def fill_the_descriptor_store(self, full):
        self.world.store_is_full = full

    @precondition(lambda self: self.world.pending)
    @rule()
    def finish_all(self):
        self.world.drain()

    @precondition(lambda self: self.world.told)
    @rule(which=index, obliging=flag)
    def answer(self, which, obliging):
        lease = pick(self.world.told, which)
        if lease.id not in self.node.leases:
            del self.world.told[lease]
            return
        tell = self.world.told[lease]
        giving = [
            hold
            for hold in lease.holds.values()
            if hold.id in tell.hold_ids
            or (isinstance(hold, HeapHold) and tell.heap_bytes.get(hold.segment.pool))
        ]
        self.world.answer(lease, giving if obliging else [])

    @rule(seconds=st.sampled_from([0.06, 0.06, 1.1, 31]))
    def wait(self, seconds):
        self.world.run(seconds)

    @precondition(lambda self: self.calls)
    @rule(which=index)
    def hang_up(self, which):
        self.world.scheduler.cancel(pick(self.calls, which).task)
        self.world.run()

    @rule(luck=index)
    def crash(self, luck):
        """A daemon that started now would have the same state, and could free everything."""
        for thing in records.everything(self.node):
            being_made = isinstance(thing, Buffer) and thing not in self.contents and thing.name
            if not being_made and not isinstance(thing, MappingHold):
                assert self.world.catalogue[thing.id] == self.world.record(thing)

        def survives(segment):
            return (luck >> segment.id % 10) % 2 == 0

        world = self.world.successor(survives)
        node = world.node
        assert node.published.keys() == self.node.published.keys()
        for lease in self.node.leases.values():
            assert node.leases[lease.id].holds.keys() == lease.holds.keys()
            assert sorted(node.leases[lease.id].heap.values()) == sorted(lease.heap.values())
            node.leases[lease.id].disconnected = False
        recovery.resolve_missing(node)
        world.run()
        for key, buffer in self.node.published.items():
            if buffer.snapshot and survives(buffer.snapshot):
                assert key not in node.lost
            if key not in node.lost and key in node.published and buffer in self.contents:
                assert node.published[key].memory.handle.data == self.contents[buffer]
        for lease in list(node.leases.values()):
            leases.end(node, lease)
        for buffer in list(node.published.values()):
            names.delete(node, buffer)
        for buffer in list(node.in_transit):
            transit.abandon(node, buffer)
        world.drain()
        world.drain(names.LOSS_SECONDS + 1)
        assert not (node.buffers or node.segments or node.reserved or node.lost)
        assert all(memory.destroyed for memory in world.memories)

    @invariant()
    def every_error_is_one_of_ours(self):
        for call in self.calls:
            if not isinstance(call.error, ml.Error | Cancelled | None):
                raise call.error
        self.calls = [call for call in self.calls if not call.done]

    @invariant()
    def every_byte_is_right(self):
        for buffer in self.known():
            assert buffer.memory.handle.data == self.contents[buffer]
            assert not buffer.memory.handle.destroyed
            assert not buffer.snapshot or buffer.snapshot.handle.data == self.contents[buffer]
        self.views = [view for view in self.views if view[0].id in view[0].lease.holds]
        for _, buffer, memory in self.views:
            assert buffer.memory.handle is memory

    def teardown(self):
        """Once everyone has gone and time has passed, nothing may be left."""
        if not hasattr(self, "world"):
            return
        for _ in range(4):
            for lease in list(self.node.leases.values()):
                self.attempt(leases.end, lease)
            for buffer in list(self.node.published.values()):
                self.attempt(names.delete, buffer)
            for buffer in list(self.node.in_transit):
                self.attempt(transit.abandon, buffer)
            self.world.drain(40)
        self.every_error_is_one_of_ours()
        assert not (self.calls or self.node.buffers or self.node.segments or self.node.reserved)
        assert all(memory.destroyed for memory in self.world.memories)
        assert all(buffer.state is BufferState.GONE for buffer in self.contents)
        assert not any(pool.queue for pool in self.node.pools)


TestCore = CoreMachine.TestCase
TestCore.settings = settings(max_examples=150, stateful_step_count=80)
