"""A heap's slow paths: growing from the daemon, and giving idle memory back."""

import contextlib
import gc
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from memlease._internal import native, streams
from memlease._internal.heap.backings import Backing
from memlease._internal.heap.block import Block
from memlease._internal.heap.plans import Plan, plans
from memlease._internal.lease.hold_table import HoldRelease
from memlease._internal.lease.jobs import RetryLater
from memlease._internal.lease.session import Session
from memlease_common.errors import DaemonUnavailableError, OutOfMemoryError
from memlease_common.policy import Policy, Strategy, workers_policy
from memlease_common.tasks import run_off_main_thread
from memlease_common.units import MAX_SIZE, format_size
from memlease_common.v1.memory_pb2 import AllocateRequest, AllocateResponse, ExportSegmentsRequest
from memlease_common.v1.stats_pb2 import GetStatsRequest

T = TypeVar("T")


class Pools(Protocol):
    """A framework's pools, which take blocks of a heap and cache them."""

    def empty(self) -> None:
        """Frees the blocks that are idle."""

    def close(self) -> None:
        """The heap is retired."""


class Heap(native.Heap[Block]):
    def __init__(self, session: Session, device_id: str, backing: Backing) -> None:
        device = session.devices[device_id]
        self.session, self.device_id = session, device_id
        self.device, self.gpu = backing.device, backing.gpu
        self.backing = backing
        self._granule = device.granule_bytes
        self._forks_when_mapped: dict[int, int] = {}  # Of shared host segments, by hold.
        self._policy = policy = (
            workers_policy(backing.policy_name, os.environ) if backing.policy_name else None
        )
        self.plan = plans.get(backing.kind) or Plan()
        self._reservation = 0  # What the plan asked for when it was last followed.
        self._retired = False
        self.pools: Pools | None = None
        # The temporaries of CuPy's graphs, by stream and size. See memlease/cupy.py.
        self.graph_blocks: dict[tuple[int, int], list[Block]] = {}
        super().__init__(
            backing.shape,
            backing.alignment,
            self._granule,
            session.counter(device_id),
            backing.slot,
            _rounding(policy),
            Block,
        )
        self._set_capacity(device.capacity_bytes)
        session.jobs.on_collect(backing, self, backing.dismantle, backing.busy_gpu)

    def take_for(self, like: str | None, size: object) -> Block | None:
        """As `take`, on the current stream of one framework."""
        return self.take(size)

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        return self.allocate_on(native.IDLE, size, timeout)

    def allocate_on(self, stream: int, size: int, timeout: float, collect: bool = False) -> Block:
        """With `collect`, garbage goes before anyone else's memory, as CuPy's programs expect."""
        if not size:
            return Block._over(self, 0, 0, not self.gpu, False)
        if (taken := self.footprint(min(size, MAX_SIZE))) > self._capacity:
            self._ask_beyond_capacity(self._request(size, taken, timeout=0))
        scope = native.log_scope()

        def run(step: Callable[[], T]) -> T:
            def in_scope() -> T:
                native.set_log_scope(scope)  # This may be another thread.
                return step()

            return run_off_main_thread(in_scope)

        if not collect:
            return run(
                lambda: self._take_free(size, stream) or self._make_room(size, timeout, stream)
            )
        if (block := run(lambda: self._take_free(size, stream))) is None:
            gc.collect()  # On the program's own thread, where its finalisers belong.
            block = self.take(size, stream)
        return block or run(lambda: self._make_room(size, timeout, stream))

    def status(self) -> tuple[int, int]:
        """The device's capacity, and what the daemon has free of it."""
        devices = self.session.call("GetStats", GetStatsRequest()).devices
        (device,) = (each for each in devices if self.device_id in (each.uuid, each.name))
        return device.capacity_bytes, max(device.capacity_bytes - device.used_bytes, 0)

    def follow_plan(self) -> None:
        """Acts on any change of plan."""
        was_pooled = self.is_pooled
        self.is_pooled = self.plan.pooled and (self._policy is None or self._policy.caches)
        if was_pooled and not self.is_pooled:
            self.session.jobs.submit(_Drain(self))
        wanted, before = self.plan.reservation(self._capacity), self._reservation
        self._reservation = wanted
        if wanted != before and wanted > self.backed_bytes:
            self._add_chunk(wanted - self.backed_bytes, 0, native.IDLE, timeout=0)

    def retire(self) -> None:
        """Its lease has ended. The hooks let go of it with their last block."""

        def release_from_hooks() -> None:
            if not self.release_from_hooks():
                raise RetryLater
            self.catch_up()

        self._retired = True
        self.graph_blocks.clear()
        if self.pools:
            self.pools.close()
        native.reset_routes()
        if self.is_routed:
            self.session.jobs.submit(release_from_hooks)

    def trim(
        self, wanted: int = MAX_SIZE, around: int | None = None, *, whole: bool = False
    ) -> list[HoldRelease]:
        """Unmaps idle memory, and gives the holds on it for the caller to release."""
        backing = self.backing
        if self.pools and not self.inherited:
            self.pools.empty()
        if self.inherited or self.backed_bytes - self.live_bytes < self._granule:
            return []
        with streams.no_capture(users := backing.users()) as clear:
            clock = self.clock()
            idle = self.take_idle(min(wanted, MAX_SIZE), around, whole) if clear else []
            try:
                # Only now, when no thread can take these bytes, is it known who used them last.
                for gpu in users if idle else ():
                    gpu.wait_for_all()
            except BaseException:
                for segment in idle:
                    self.commit([segment], 0, native.MANY)
                raise
        if idle:
            self.mark_idle(None, clock)
        self.catch_up()

        holds = []
        for address, size, hold in idle:
            backing.unmap(address, size)
            self.mark_unbacked(address)
            # A child that was forked meanwhile may map it still.
            forks = self.session.forks
            forked = self._forks_when_mapped.pop(hold, forks) != forks
            direct = forked or around is not None or not self.is_pooled
            part = size if backing.is_budget else 0
            holds.append(HoldRelease(hold, part, direct))
        return holds

    def catch_up(self) -> None:
        """Tells the backing what the native core has reserved and mapped."""
        self.backing.adopt(*self.take_additions())

    def give_back(self, address: int | None = None) -> None:
        """Releases all idle memory, or sends that around an address on to the system."""
        if self.session.usable:
            run_off_main_thread(lambda: self.session.release(self.trim(around=address)))

    def _take_free(self, size: int, stream: int) -> Block | None:
        """From what the heap or the daemon has free."""
        self.follow_plan()
        block = self._take_or_wait(size, stream)
        if block is None:
            self._keep_reserve_free(size)
            with contextlib.suppress(OutOfMemoryError):
                block = self._grow_ahead(size, stream)
        return block

    def _make_room(self, size: int, timeout: float, stream: int) -> Block:
        self.session.release(self.session.trim(self.device_id))
        block = self.take(size, stream)
        if block is None:
            block = self._grow(size, stream, timeout, extend=True)
        while block is None:  # Another thread took the free space that the growth counted on.
            block = self._grow(size, stream, timeout, extend=False)
        return block

    def _take_or_wait(self, size: int, stream: int) -> Block | None:
        return self.take(size, stream)

    def _keep_reserve_free(self, size: int) -> None:
        """MXNet's rule: a miss that would cut into the reserve first empties the pool."""
        if self._policy and self._policy.reserve:
            capacity, free = self.status()
            if free - self.footprint(size) < capacity * self._policy.reserve // 100:
                self.session.release(self.trim())

    def _grow_ahead(self, size: int, stream: int) -> Block | None:
        if (chunks := self.plan.chunks) and self.is_pooled:
            chunk = chunks.size_for(self.footprint(size), self.backed_bytes)
            return self._add_chunk(chunk, size, stream, None)
        return self._grow(size, stream, None, extend=True)

    def _grow(self, size: int, stream: int, timeout: float | None, *, extend: bool) -> Block | None:
        """With no timeout, it takes only what the daemon has free."""
        step = max(self.backing.least_step, self.growth_step())
        if self.plan.chunks or not self.is_pooled:
            step = 0
        address, needed, claimed = self._claim(size, step, stream, extend)
        request = self._request(size, needed, timeout)
        request.preferred_size_bytes = claimed
        return self._back(address, request, size, stream)

    def _add_chunk(self, chunk: int, size: int, stream: int, timeout: float | None) -> Block | None:
        """Grows by one segment of just that size."""
        if chunk > self._capacity:
            self._ask_beyond_capacity(self._request(chunk, chunk, timeout))
        address, needed, _ = self._claim(chunk, 0, stream, extend=False)
        request = self._request(size, needed, timeout)
        request.segment_sizes.extend([needed] if self.gpu else [])
        return self._back(address, request, size, stream)

    def _ask_beyond_capacity(self, request: AllocateRequest) -> None:
        """Before addresses are reserved. The daemon refuses, unless a restart has given it more."""

        def release(response: AllocateResponse, _: list[int]) -> None:
            self.session.release([HoldRelease(each.hold_id) for each in response.segments])

        self.session.call("Allocate", request, release)
        self._set_capacity(self.status()[0])

    def _set_capacity(self, capacity: int) -> None:
        self._capacity = capacity
        peers = [peer.ordinal for peer in self.gpu.peers] if self.gpu else []
        self.set_source(self.session.channel.holds, self.device_id, capacity, peers)

    def _claim(self, size: int, step: int, stream: int, extend: bool) -> tuple[int, int, int]:
        while (claim := self.claim(size, step, stream, extend)) is None:
            if not self.reserve(self.footprint(size)):
                raise OutOfMemoryError(
                    f"there are no addresses left for {format_size(size)}: check `ulimit -v`, "
                    "vm.max_map_count and vm.overcommit_memory",
                    requested_bytes=size,
                )
            self.catch_up()
        return claim

    def _back(self, address: int, request: AllocateRequest, size: int, stream: int) -> Block | None:
        """Ends the claim at `address`, and allocates."""

        def map_all(response: AllocateResponse, fds: list[int]) -> list[tuple[int, int, int]]:
            with contextlib.ExitStack() as undo:
                segments = list(_side_by_side(address, response))
                for index, (start, length, _) in enumerate(segments):
                    self.backing.map(start, length, fds[index] if fds else -1)
                    undo.callback(self.backing.unmap, start, length)
                undo.pop_all()
            return segments

        def accept(response: AllocateResponse, fds: list[int]) -> object:
            if not request.segment_sizes:
                return map_all(response, fds)
            export = ExportSegmentsRequest(hold_ids=[response.segments[0].hold_id])
            return self.session.call(
                "ExportSegments", export, lambda _, fds: map_all(response, fds)
            )

        forks = self.session.forks
        try:
            segments = self.session.call("Allocate", request, accept)
        except BaseException:
            self.mark_unbacked(address)
            raise
        if not self.gpu and not self.backing.is_budget:
            self._forks_when_mapped |= {hold: forks for _, _, hold in segments}
        return self.commit(segments, size, stream)

    def _request(self, size: int, needed: int, timeout: float | None) -> AllocateRequest:
        return AllocateRequest(
            device=self.device_id,
            size_bytes=min(needed, MAX_SIZE),
            block_size_bytes=min(size, MAX_SIZE),
            budget=self.backing.is_budget,
            only_if_free=timeout is None,
            timeout_seconds=timeout or 0,
        )


class _Drain:
    """The agent's job for a heap that is not pooled. A free may not block, so cannot do it."""

    def __init__(self, heap: Heap) -> None:
        self._heap, self._clock = weakref.ref(heap), -1

    def __call__(self) -> None:
        heap = self._heap()
        if heap is None or heap.is_pooled or heap._retired:
            return
        clock = heap.clock()
        if clock != self._clock and heap.session.usable and not heap.backing.is_capturing():
            self._clock = clock
            with contextlib.suppress(DaemonUnavailableError):
                heap.session.release(heap.trim())
        raise RetryLater


def _rounding(policy: Policy | None) -> tuple[int, int, bool]:
    """`Policy.round`, in the native core's terms."""
    if policy is None or not policy.caches:
        return 0, 1, False
    if policy.strategy is Strategy.ROUND:
        return policy.page_size, 1 << policy.linear_cutoff, True
    return policy.page_size, policy.large_round_size, False


def _side_by_side(address: int, response: AllocateResponse) -> Iterator[tuple[int, int, int]]:
    for segment in response.segments:
        yield address, segment.size_bytes, segment.hold_id
        address += segment.size_bytes
