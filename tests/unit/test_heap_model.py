"""The native heap against a model that knows the state of every 64 bytes."""

import ctypes
from itertools import groupby

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from memlease._internal import native

UNIT, GRANULE, BASE, SPAN = 64, 256, 1 << 40, 1 << 15
UNBACKED, LIVE = "unbacked", "live"  # Any other unit is free, and is the stream that freed it.


def units(address, size):
    return range((address - BASE) // UNIT, -(-(address - BASE + size) // UNIT))


def new_heap(backing=native.ReleaseUnit.PAGES, span=SPAN):
    counter = ctypes.c_int64()
    heap = native.Heap(
        backing,
        UNIT,
        GRANULE,
        ctypes.addressof(counter),
        native.FIRST_GPU,
        (0, 1, False),
        native.Block,
    )
    heap.add_range(BASE, span)
    return heap, counter


class HeapMachine(RuleBasedStateMachine):
    @initialize(backing=st.sampled_from(list(native.ReleaseUnit)))
    def start(self, backing):
        self.backing = backing
        self.heap, self.counter = new_heap(backing)
        self.model = [UNBACKED] * (SPAN // UNIT)
        self.blocks, self.segments = [], {}

    def mark(self, address, size, state):
        for unit in units(address, size):
            self.model[unit] = state

    def free_runs(self):
        runs = groupby(enumerate(self.model), lambda unit: unit[1] not in (UNBACKED, LIVE))
        return [[index for index, _ in run] for free, run in runs if free]

    @rule(size=st.integers(1, 1500), stream=st.integers(1, 3), spare=st.integers(0, 1024))
    def allocate(self, size, stream, spare):
        stream = stream if self.backing is native.ReleaseUnit.SEGMENTS else native.IDLE
        block = self.heap.take(size, stream)
        if self.backing is native.ReleaseUnit.PAGES:
            fitting = [run for run in self.free_runs() if len(run) * UNIT >= size]
            best = BASE + min(fitting, key=len)[0] * UNIT if fitting else None
            assert (block and block.ptr) == best
        if block is None and (claim := self.heap.claim(size, spare, stream, True)):
            block = self.commit(*claim, size, stream)
        if block:
            assert {self.model[unit] for unit in units(block.ptr, size)} <= {stream, native.IDLE}
            if self.backing is native.ReleaseUnit.SEPARATE_SEGMENTS:
                start, length, _ = self.heap.segment_at(block.ptr)
                assert block.ptr + size <= start + length
            self.mark(block.ptr, size, LIVE)
            self.blocks.append(block)

    def commit(self, address, needed, claimed, size, stream):
        assert {self.model[unit] for unit in units(address, claimed)} == {UNBACKED}
        granted = needed if size % 2 else claimed
        piece = GRANULE if self.backing is native.ReleaseUnit.SEGMENTS else granted
        segments = [(start, piece, start) for start in range(address, address + granted, piece)]
        self.segments |= {start: length for start, length, _ in segments}
        self.mark(address, granted, native.IDLE)
        block = self.heap.commit(segments, size, stream)
        assert block is not None
        return block

    @rule(size=st.integers(1, 1500))
    def be_refused(self, size):
        if claim := self.heap.claim(size, 0, native.IDLE, True):
            self.heap.mark_unbacked(claim[0])

    @precondition(lambda self: self.blocks)
    @rule(data=st.data())
    def free(self, data):
        block = self.blocks.pop(data.draw(st.integers(0, len(self.blocks) - 1)))
        self.mark(block.ptr, block.size, block._stream)
        assert block._free()

    @rule(stream=st.integers(1, 3))
    def mark_idle(self, stream):
        self.heap.mark_idle(stream, self.heap.clock())
        self.model = [native.IDLE if state == stream else state for state in self.model]

    @rule(wanted=st.integers(1, SPAN))
    def trim(self, wanted):
        taken = self.heap.take_idle(wanted)
        for address, size, hold in taken:
            assert not {self.model[unit] for unit in units(address, size)} & {LIVE, UNBACKED}
            assert self.backing is native.ReleaseUnit.PAGES or self.segments.pop(address) == size
            assert hold <= address
            self.mark(address, size, UNBACKED)
            self.heap.mark_unbacked(address)
        if sum(size for _, size, _ in taken) < wanted:
            pieces = self.segments
            if self.backing is native.ReleaseUnit.PAGES:
                pieces = dict.fromkeys(range(BASE, BASE + SPAN, GRANULE), GRANULE)
            for address, size in pieces.items():
                assert {self.model[unit] for unit in units(address, size)} & {LIVE, UNBACKED}

    @rule()
    def sleep_and_wake(self):
        segments, live = self.heap.suspend(GRANULE)
        assert self.counter.value == 0
        assert self.heap.take(1) is None and not self.heap.take_idle(SPAN)
        per_granule = GRANULE // UNIT
        in_use = {unit // per_granule for unit, state in enumerate(self.model) if state == LIVE}
        assert [
            unit // per_granule for run in live for unit in units(*run)[::per_granule]
        ] == sorted(in_use)
        assert sum(size for _, size, _ in segments) == self.heap.backed_bytes
        self.heap.resume([hold for _, _, hold in segments])

    @invariant()
    def totals_agree(self):
        self.heap.validate()
        assert self.heap.backed_bytes == UNIT * sum(state != UNBACKED for state in self.model)
        assert self.counter.value == self.heap.live_bytes == sum(b.size for b in self.blocks)

    def teardown(self):
        if hasattr(self, "heap"):
            for block in self.blocks:
                self.mark(block.ptr, block.size, block._stream)
                block._free()
            self.trim(2 * SPAN)
            assert self.heap.claim(SPAN, 0, native.IDLE, False) == (BASE, SPAN, SPAN)


TestHeap = HeapMachine.TestCase
TestHeap.settings = settings(max_examples=100, stateful_step_count=60)


def test_sizes_beyond_32_bits():
    heap, counter = new_heap(span=1 << 45)
    size = (1 << 44) + 1
    address, needed, _ = heap.claim(size, 0, native.IDLE, True)
    block = heap.commit([(address, needed, 1)], size, native.IDLE)
    assert block.size == counter.value == size
    del block


def test_settling_spares_what_was_freed_after_the_clock_was_read():
    heap, _counter = new_heap(native.ReleaseUnit.SEGMENTS)
    address, needed, _ = heap.claim(GRANULE, 0, 1, True)
    block = heap.commit([(address, needed, 1)], GRANULE, 1)
    clock = heap.clock()
    del block
    heap.mark_idle(1, clock)
    assert heap.take(GRANULE, 2) is None
    heap.mark_idle(1, heap.clock())
    assert heap.take(GRANULE, 2).ptr == address


def heap_of_blocks(*sizes):
    """A full GPU heap, whose blocks are stream 1's and lie in this order."""
    heap, counter = new_heap(native.ReleaseUnit.SEGMENTS)
    address, needed, _ = heap.claim(sum(sizes), 0, 1, True)
    starts = range(address, address + needed, GRANULE)
    heap.commit([(start, GRANULE, start) for start in starts], 0, 1)
    return heap, counter, [heap.take(size, 1) for size in sizes]


@pytest.mark.parametrize(
    ("idle", "own", "best"), [(4096, 4160, "idle"), (4160, 4096, "own"), (4096, 4096, "own")]
)
def test_the_best_fit_is_among_idle_blocks_and_the_streams_own(idle, own, best):
    heap, _counter, blocks = heap_of_blocks(idle, UNIT, own, UNIT)
    addresses = {"idle": blocks[0].ptr, "own": blocks[2].ptr}
    blocks[0]._free()
    heap.mark_idle(1, heap.clock())
    blocks[2]._free()
    assert heap.take(4096, 1).ptr == addresses[best]
    blocks.clear()


@pytest.mark.parametrize("first", [0, 1])
def test_joined_blocks_wait_for_the_later_free(first):
    heap, _counter, blocks = heap_of_blocks(GRANULE, GRANULE)
    blocks[first]._free()
    clock = heap.clock()
    blocks[1 - first]._free()
    heap.mark_idle(1, clock)
    assert heap.take(2 * GRANULE, 2) is None


def test_what_a_trim_leaves_keeps_its_stream():
    heap, _counter, blocks = heap_of_blocks(UNIT, GRANULE, GRANULE - 2 * UNIT, UNIT)
    blocks[1]._stream = 2
    blocks[0]._free()
    blocks[1]._free()
    assert [segment[:2] for segment in heap.take_idle(GRANULE)] == [(BASE, GRANULE)]
    assert heap.take(UNIT, 1) is None
    assert heap.take(UNIT, 2).ptr == BASE + GRANULE
    blocks.clear()


def test_an_unknown_claim_is_refused():
    heap, _counter = new_heap()
    with pytest.raises(ValueError, match="no claim"):
        heap.mark_unbacked(BASE)
