"""A heap's slow paths: growing with memory from the daemon, and releasing idle memory.

`take`, which is native, allocates from the heap's idle memory. When it fails, `allocate_on_stream`
first tries to grow with memory that the daemon has free, and then lets the daemon reclaim memory
from others. Each growth claims unbacked addresses, calls Allocate, maps the granted segments, and
commits them to the native heap. No lock is held during the call.
"""

import contextlib
import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from memlease._internal import native, streams
from memlease._internal.heap.backings import Backing
from memlease._internal.heap.block import Block
from memlease._internal.heap.plans import GrowthPlan, plans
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
    """A framework's memory pools, which allocate blocks from a heap and cache them."""

    def empty(self) -> None:
        """Free the blocks that are idle."""

    def close(self) -> None:
        """Release the pools, because the heap's lease is ending."""


class Heap(native.Heap[Block]):
    """One lease's heap on one device: the native allocator, with its slow paths in Python."""

    def __init__(self, session: Session, device_id: str, backing: Backing) -> None:
        device = session.devices[device_id]
        self.session, self.device_id = session, device_id
        self.device, self.gpu = backing.device, backing.gpu
        self.backing = backing
        self._granule = device.granule_bytes
        self._forks_when_mapped: dict[int, int] = {}  # By the hold of each shared host segment.
        self._policy = policy = (
            workers_policy(backing.policy_name, os.environ) if backing.policy_name else None
        )
        self.plan = plans.get(backing.kind) or GrowthPlan()
        self._reservation = 0  # The size that `apply_plan` last reserved.
        self._retired = False
        self.pools: Pools | None = None
        # The temporaries of CuPy's graphs, by stream and size. See memlease/cupy.py.
        self.graph_blocks: dict[tuple[int, int], list[Block]] = {}
        super().__init__(
            backing.release_unit,
            backing.alignment,
            self._granule,
            session.counter(device_id),
            backing.slot,
            _rounding(policy),
            Block,
        )
        self._set_capacity(device.capacity_bytes)
        session.jobs.on_collect(backing, self, backing.unmap_all, backing.sync_gpu)

    def take_on_current_stream(self, like: str | None, size: object) -> Block | None:
        """Call `take` with the current stream of the framework that `like` names."""
        return self.take(size)

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        """Allocate a block on the current stream of the framework that `like` names."""
        return self.allocate_on_stream(native.IDLE, size, timeout)

    def allocate_on_stream(
        self, stream: int, size: int, timeout: float, collect: bool = False
    ) -> Block:
        """Allocate a block, and grow the heap if necessary.

        With `collect`, it collects garbage before it reclaims memory, as CuPy's own pool does.
        """
        if not size:
            return Block._over(self, 0, 0, not self.gpu, False)
        without_reclaim = functools.partial(self._allocate_without_reclaim, size, stream)
        with_reclaim = functools.partial(self._allocate_with_reclaim, size, timeout, stream)
        try:
            if (footprint := self.footprint(min(size, MAX_SIZE))) > self._capacity:
                self._recheck_capacity(self._request(size, footprint, timeout=0))
            if not collect:
                return _run_in_log_scope(lambda: without_reclaim() or with_reclaim())
            if (block := _run_in_log_scope(without_reclaim)) is None:
                gc.collect()  # This must run on the program's thread, because it calls finalisers.
                block = self.take(size, stream)
            return block or _run_in_log_scope(with_reclaim)
        except OutOfMemoryError as error:
            error.requested_bytes = size
            raise

    def capacity_and_free(self) -> tuple[int, int]:
        """Ask the daemon for the device's capacity, and for how many bytes of it are free."""
        devices = self.session.call("GetStats", GetStatsRequest()).devices
        (device,) = (each for each in devices if self.device_id in (each.uuid, each.name))
        return device.capacity_bytes, max(device.capacity_bytes - device.used_bytes, 0)

    def apply_plan(self) -> None:
        """Apply any change in the plan: start or stop pooling, and reserve memory."""
        was_pooled = self.is_pooled
        self.is_pooled = self.plan.pooled and (self._policy is None or self._policy.caches)
        if was_pooled and not self.is_pooled:
            self.session.jobs.submit(_ReleaseIdleJob(self))
        wanted, before = self.plan.reservation(self._capacity), self._reservation
        self._reservation = wanted
        if wanted != before and wanted > self.backed_bytes:
            self._add_segment(wanted - self.backed_bytes, 0, native.IDLE, timeout=0)

    def retire(self) -> None:
        """End the heap's use when its lease ends. The hooks keep it while they have blocks."""

        def release_from_hooks() -> None:
            if not self.release_from_hooks():
                raise RetryLater
            self.update_backing()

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
        """Unmap idle memory, and return its holds for the caller to release."""
        backing = self.backing
        if self.pools and not self.inherited:
            self.pools.empty()
        if self.inherited or self.backed_bytes - self.live_bytes < self._granule:
            return []
        with streams.blocking_captures(users := backing.gpus_with_access()) as blocked:
            clock = self.clock()
            idle = self.take_idle(min(wanted, MAX_SIZE), around, whole) if blocked else []
            try:
                # Wait after `take_idle`, so that no thread can queue more work on this memory.
                for gpu in users if idle else ():
                    gpu.wait_for_all()
            except BaseException:
                for segment in idle:
                    self.commit([segment], 0, native.MANY)
                raise
        if idle:
            self.mark_idle(None, clock)
        self.update_backing()

        holds = []
        for address, size, hold in idle:
            backing.unmap(address, size)
            self.mark_unbacked(address)
            # A child that was forked since the segment was mapped may still have it mapped.
            forks = self.session.forks
            forked = self._forks_when_mapped.pop(hold, forks) != forks
            direct = forked or around is not None or not self.is_pooled
            part = size if backing.is_budget else 0
            holds.append(HoldRelease(hold, part, direct))
        return holds

    def release_idle(self, around: int | None = None, *, whole: bool = False) -> None:
        """Release all idle memory to the daemon, or only the free range `around` an address."""
        self.session.release(self.trim(around=around, whole=whole))

    def update_backing(self) -> None:
        """Tell the backing about the ranges that native code has reserved and mapped."""
        self.backing.track(*self.take_additions())

    def _allocate_without_reclaim(self, size: int, stream: int) -> Block | None:
        """Allocate from the heap's idle memory or the daemon's free memory, or return None."""
        self.apply_plan()
        block = self._reuse(size, stream)
        if block is None:
            self._keep_reserve_free(size)
            with contextlib.suppress(OutOfMemoryError):
                block = self._grow_from_free_memory(size, stream)
        return block

    def _allocate_with_reclaim(self, size: int, timeout: float, stream: int) -> Block:
        """Release the lease's idle memory, and then grow even if others must give memory up."""
        self.session.release(self.session.trim(self.device_id))
        block = self.take(size, stream)
        if block is None:
            block = self._grow(size, stream, timeout, extend=True)
        while block is None:  # Another thread took the free space that the growth counted on.
            block = self._grow(size, stream, timeout, extend=False)
        return block

    def _reuse(self, size: int, stream: int) -> Block | None:
        return self.take(size, stream)

    def _keep_reserve_free(self, size: int) -> None:
        """Release idle memory if growing would leave less free than MXNet's reserve setting."""
        if self._policy and self._policy.reserve:
            capacity, free = self.capacity_and_free()
            if free - self.footprint(size) < capacity * self._policy.reserve // 100:
                self.release_idle()

    def _grow_from_free_memory(self, size: int, stream: int) -> Block | None:
        if (prealloc := self.plan.prealloc) and self.is_pooled:
            segment_size = prealloc.size_for(self.footprint(size), self.backed_bytes)
            return self._add_segment(segment_size, size, stream, None)
        return self._grow(size, stream, None, extend=True)

    def _grow(self, size: int, stream: int, timeout: float | None, *, extend: bool) -> Block | None:
        """Grow the heap and allocate. If `timeout` is None, the daemon reclaims nothing."""
        step = max(self.backing.min_growth, self.growth_step())
        if self.plan.prealloc or not self.is_pooled:
            step = 0
        address, needed, claimed = self._claim(size, step, stream, extend)
        request = self._request(size, needed, timeout)
        request.preferred_size_bytes = claimed
        return self._map_and_commit(address, request, size, stream)

    def _add_segment(
        self, segment_size: int, size: int, stream: int, timeout: float | None
    ) -> Block | None:
        """Grow the heap by exactly one segment, and allocate a block unless `size` is 0."""
        if segment_size > self._capacity:
            self._recheck_capacity(self._request(segment_size, segment_size, timeout))
        address, needed, _ = self._claim(segment_size, 0, stream, extend=False)
        request = self._request(size, needed, timeout)
        request.segment_sizes.extend([needed] if self.gpu else [])
        return self._map_and_commit(address, request, size, stream)

    def _recheck_capacity(self, request: AllocateRequest) -> None:
        """Send an oversized request, which raises unless a restart has increased the capacity."""

        def release(response: AllocateResponse, _: list[int]) -> None:
            self.session.release([HoldRelease(each.hold_id) for each in response.segments])

        self.session.call("Allocate", request, release)
        self._set_capacity(self.capacity_and_free()[0])

    def _set_capacity(self, capacity: int) -> None:
        self._capacity = capacity
        peers = [peer.ordinal for peer in self.gpu.peers] if self.gpu else []
        self.set_source(self.session.channel.holds, self.device_id, capacity, peers)

    def _claim(self, size: int, step: int, stream: int, extend: bool) -> tuple[int, int, int]:
        """Claim unbacked addresses, and return their start, needed size and claimed size."""
        while (claim := self.claim(size, step, stream, extend)) is None:
            if not self.reserve(self.footprint(size)):
                raise OutOfMemoryError(
                    f"this process cannot reserve addresses for {format_size(size)}: check "
                    "`ulimit -v`, vm.max_map_count and vm.overcommit_memory",
                    requested_bytes=size,
                )
            self.update_backing()
        return claim

    def _map_and_commit(
        self, address: int, request: AllocateRequest, size: int, stream: int
    ) -> Block | None:
        """Send `request`, map the granted segments at the claimed address, and allocate."""

        def map_all(response: AllocateResponse, fds: list[int]) -> list[tuple[int, int, int]]:
            segments, start = [], address
            with contextlib.ExitStack() as undo:
                for index, segment in enumerate(response.segments):
                    self.backing.map(start, segment.size_bytes, fds[index] if fds else -1)
                    undo.callback(self.backing.unmap, start, segment.size_bytes)
                    segments.append((start, segment.size_bytes, segment.hold_id))
                    start += segment.size_bytes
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


class _ReleaseIdleJob:
    """Regularly releases an unpooled heap's idle memory, since a block's finaliser cannot block."""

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
                heap.release_idle()
        raise RetryLater


def _rounding(policy: Policy | None) -> tuple[int, int, bool]:
    """Convert a policy to the native heap's `Rounding`: page size, large size and doubling."""
    if policy is None or not policy.caches:
        return 0, 1, False
    if policy.strategy is Strategy.ROUND:
        return policy.page_size, 1 << policy.linear_cutoff, True
    return policy.page_size, policy.large_round_size, False


def _run_in_log_scope(work: Callable[[], T]) -> T:
    """Run `work` off the main thread, under the calling thread's profiler scope."""
    scope = native.log_scope()

    def run() -> T:
        native.set_log_scope(scope)
        return work()

    return run_off_main_thread(run)
