"""The client's object for one lease: its heaps, its cached holds, and its answers to the daemon."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from memlease._internal import native
from memlease._internal.lease import inheritance, process
from memlease._internal.lease.calls import Accept, Calls
from memlease._internal.lease.channel import LeaseChannel
from memlease._internal.lease.endpoint import Endpoint
from memlease._internal.lease.hold_table import COUNTER_PAGE, HoldRelease, HoldTable
from memlease._internal.lease.jobs import JobQueue, RetryLater
from memlease_common import fork
from memlease_common.devices import HOST
from memlease_common.drivers import pages
from memlease_common.errors import explained
from memlease_common.quota import smallest_cap
from memlease_common.registry import Registry
from memlease_common.tasks import deferring_cancellation
from memlease_common.transport import Stream
from memlease_common.units import MAX_SIZE
from memlease_common.v1.lease_pb2 import Hello, Reclaim
from memlease_common.v1.memory_pb2 import OpenLeaseRequest
from memlease_common.v1.region_pb2 import Regions, RegionSummary
from memlease_common.wire import (
    COUNTER_PAGE_BYTES,
    EXIT_NOTE_BYTES,
    MAX_REGIONS,
    out_of_descriptors,
)

_MAX_CACHED = 4096  # Idle mappings and views. Linux allows a process 65,530 mappings by default.
_MAX_RECLAIMED = 4096

sessions: "Registry[Session]" = Registry()


class FrameworkCache(Protocol):
    """The cache of a framework's own allocator, which is charged to a lease."""

    def refresh(self) -> None:
        """Bring the count of live bytes up to date."""

    def empty(self, device_id: str | None) -> None:
        """Free the idle memory, and release its budget."""

    def close(self) -> None:
        """Stop charging the cache to this lease, which is ending."""


class Session:
    """One open lease. It makes the calls, owns the heaps, and answers reclaim requests."""

    def __init__(self, endpoint: Endpoint, hello: Hello) -> None:
        self.address = endpoint.directory
        self.inherited = False  # True in a forked child, where the lease is still the parent's.
        self.forks = 0
        self.successors: list[Session] = []  # The first takes over if this lease is lost.
        self.heaps: dict[object, Any] = {}
        self.framework_cache: FrameworkCache | None = None
        self.table: Any = None  # The tenant's table of small values, once it is known to have one.
        self.mappings: Registry[Any] = Registry()
        self.views: Registry[Any] = Registry()
        self.handles: Registry[object] = Registry()  # What keeps each unpublished buffer alive.
        self.cached: dict[int, object] = {}  # Idle mappings and views, by hold id.
        self.on_reclaim: dict[int, Callable[[], object]] = {}  # By hold id.

        self._regions: dict[str, RegionSummary] = {}
        self._hello = hello
        self._closed = False
        self._reclaimed: dict[int, None] = {}  # The holds that the daemon has lately asked for.
        self.channel = LeaseChannel(endpoint, hello)
        try:
            self._counters = _map_counters(self.channel.holds)
        except BaseException:
            self.channel.abort()
            raise
        self.devices = {device.id: device for device in self.channel.welcome.devices}
        self.jobs = JobQueue()
        self._calls = Calls(self.channel, self.jobs)
        self.channel.listen(lambda *message: self.jobs.submit(lambda: self._reclaim(*message)))
        sessions[id(self)] = self
        process.at_exit(_note_exit)
        process.when_terminated(_exit_notes())

    @property
    def usable(self) -> bool:
        return self.channel.usable

    @functools.cached_property
    def daemon_uid(self) -> int:
        with explained("find out whose the daemon is"):
            return self.address.stat().st_uid

    def counter(self, device_id: str) -> int:
        """Return the address from which the daemon reads the live bytes on this device."""
        return self._counters + 8 * list(self.devices).index(device_id)

    def quota_on(self, device_id: str) -> int:
        """Return the lease's own quota, without regard to its tenant's."""
        overall = self._hello.quota_bytes if self._hello.HasField("quota_bytes") else None
        cap = smallest_cap(overall, self._hello.device_quota_bytes, device_id)
        return MAX_SIZE if cap is None else cap

    def call(self, method: str, request: Any, accept: Accept | None = None) -> Any:
        """Make a call on the lease. See `Calls.call`."""
        if accept and HoldTable.is_short_of_descriptors():
            _free_descriptors()
        return self._calls.call(method, request, accept)

    def release(self, holds: list[HoldRelease]) -> None:
        """Release holds whose memory is unmapped already, and wait for the daemon."""
        with deferring_cancellation():
            self._calls.release(holds)

    def release_soon(self, hold_id: int, direct: bool = False) -> None:
        """Release a hold without blocking."""
        self._calls.release_soon([HoldRelease(hold_id, direct=direct)])

    def report_use(self, hold_id: int) -> None:
        """Tell the daemon that a view has just been used, without blocking."""
        self._calls.report_use(hold_id)

    def report_region(self, name: str, device_id: str, state: str) -> None:
        """Tell the daemon a region's state for its statistics, without blocking."""
        summary = RegionSummary(name=name, device=device_id, state=state)
        has_room = name in self._regions or len(self._regions) < MAX_REGIONS
        if has_room and summary != self._regions.get(name):
            self._regions[name] = summary
            regions = Regions(regions=list(self._regions.values()))
            self.jobs.submit(lambda: self.channel.report_regions(regions))

    # Giving memory back

    def cache(self, hold_id: int, thing: object) -> None:
        """Keep a hold's object alive until the daemon reclaims it, or too many are cached."""
        self.cached[hold_id] = thing
        self._drop_if_reclaimed(hold_id)
        if len(self.cached) > _MAX_CACHED:
            for oldest in list(self.cached)[: _MAX_CACHED // 8]:
                self.cached.pop(oldest, None)

    def when_reclaimed(self, hold_id: int, action: Callable[[], object]) -> None:
        """Run `action`, which must not block, when the daemon asks for the hold."""
        self.on_reclaim[hold_id] = action
        self._drop_if_reclaimed(hold_id)

    def trim(self, device_id: str | None, wanted: int = 2**63) -> list[HoldRelease]:
        """Unmap idle heap memory, and return its holds for the caller to release."""
        inheritance.release_dropped()
        holds: list[HoldRelease] = []
        for heap in list(self.heaps.values()):
            if wanted > 0 and device_id in (None, heap.device_id):
                before = heap.backed_bytes
                holds += heap.trim(wanted)
                wanted -= max(before - heap.backed_bytes, 0)
        if wanted > 0 and (cache := self.framework_cache):
            cache.empty(device_id)
        return holds

    def release_idle(self, device_id: str | None) -> None:
        """Release idle heap memory. A GPU's goes back to the driver, for any program to use."""
        for device in self.devices if device_id is None else [device_id]:
            holds = self.trim(device)
            self.release(holds if device == HOST else [h._replace(direct=True) for h in holds])

    def _reclaim(self, reclaim: Reclaim, stream: Stream) -> None:
        """Release what the daemon has asked for, as far as it is idle, and then answer."""
        try:
            inheritance.release_dropped()
            self._drop_all(reclaim.hold_ids)
            self.jobs.finish_finalisers()
            if cache := self.framework_cache:
                cache.refresh()
            for device_id, wanted in reclaim.heap_bytes.items():
                self._calls.release_soon(self.trim(device_id, wanted))
        finally:
            # The answer is queued, so that it follows the releases that were queued above.
            answer = OpenLeaseRequest(answered_reclaim_id=reclaim.id)
            self.jobs.submit(lambda: stream.send(answer, wait=True))

    def _drop_all(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            self._reclaimed[hold_id] = None
            self._drop(hold_id)
        for oldest in list(self._reclaimed)[:-_MAX_RECLAIMED]:
            del self._reclaimed[oldest]

    def _drop_if_reclaimed(self, hold_id: int) -> None:
        """Handle a reclaim request that arrived before the response that granted its hold."""
        if hold_id in self._reclaimed or self._closed:
            self._drop(hold_id)

    def _drop(self, hold_id: int) -> None:
        self.cached.pop(hold_id, None)
        if action := self.on_reclaim.pop(hold_id, None):
            action()

    # Ending

    def close(self) -> None:
        """Close the lease. Live arrays stay valid, and live views keep holding their buffers."""
        if self._closed or self.inherited:
            return
        self._closed = True
        process.when_terminated(_exit_notes())
        self.channel.usable = False
        self.cached.clear()
        try:
            self.release(self.trim(None))
            self.channel.close()
        finally:
            if cache := self.framework_cache:
                cache.close()
            for heap in list(self.heaps.values()):
                heap.retire()
            self.heaps.clear()
            self.on_reclaim.clear()
            self.jobs.submit(self._end_after_last_hold)

    def close_when_unused(self) -> None:
        """Close the lease once it has no live block or view. It does not block."""

        def close() -> None:
            self.cached.clear()
            has_pins = any(pin.session is self for pin in native.live_pins())
            if self.views or has_pins or any(heap.live_bytes for heap in list(self.heaps.values())):
                raise RetryLater
            self.close()

        if not self._closed and not self.inherited:
            self.jobs.submit(close)

    def _end_after_last_hold(self) -> None:
        self.jobs.finish_finalisers()
        if self.jobs.finalisers or not self.channel.say_goodbye():
            raise RetryLater
        pages.unmap(self._counters, COUNTER_PAGE_BYTES)
        self.jobs.stop()


def _map_counters(holds: HoldTable) -> int:
    if (fd := holds.descriptor(COUNTER_PAGE)) is None:
        raise out_of_descriptors()
    try:
        return pages.map_shared(fd, COUNTER_PAGE_BYTES, writable=True)
    finally:
        os.close(fd)


def _free_descriptors() -> None:
    """Drop idle mappings, oldest first, so that the descriptor of memory in use can be saved."""
    for session in sessions.alive():
        for hold_id in list(session.cached):
            if not HoldTable.is_short_of_descriptors():
                return
            session.cached.pop(hold_id, None)


def _note_exit(error: str) -> None:
    """Tell the daemon that the leases are about to end, so that it does not record a death."""
    note = (b"\1" + error.encode(errors="replace"))[:EXIT_NOTE_BYTES]
    for address in _exit_notes():
        pages.window(address, len(note))[:] = note


def _exit_notes() -> list[int]:
    return [
        session._counters + COUNTER_PAGE_BYTES - EXIT_NOTE_BYTES
        for session in sessions.alive()
        if not (session.inherited or session._closed)
    ]


def _count_fork() -> None:
    for session in sessions.alive():
        session.forks += 1


def _keep_for_child() -> None:
    pins = native.live_pins()
    shared = [thing for session in sessions.alive() for thing in _shared(session, pins)]
    inheritance.keep_for_child([*shared, *pins])


def _shared(session: Session, pins: list[native.Pin]) -> list[object]:
    """Return the objects whose memory a forked child shares with its parent, and does not copy."""
    views = [view for view in session.views.alive() if not view.gpu and view.live_block()]
    heaps = [heap for heap in list(session.heaps.values()) if heap.device == "cpu_shared"]
    blocks = [block for heap in heaps for block in heap.blocks()]
    for block in blocks:
        if not block._freed:
            block._export()  # From now on `free` waits for the last reference to the block.
    slabs = {pin.holds.hold_id for pin in pins if pin.session is session}
    if inherited := {view.hold_id for view in views} | slabs:  # This process may end first.
        held = {view.hold_id for view in session.views.alive()} | slabs
        session.channel.lock_file.lock_for_children(inherited, held)
    return [*views, *blocks, *session.handles.alive()]


def _disown() -> None:
    for session in sessions.alive():
        session.inherited = True
        session.channel.end()
        session.successors = []
        # The child has no use for the cached mappings, which would keep their memory allocated.
        session.cached.clear()
        session.on_reclaim.clear()


fork.register(fork.Before.COUNT_FORK, _count_fork)
fork.register(fork.Before.KEEP_FOR_CHILD, _keep_for_child)
fork.register(fork.InChild.DISOWN_LEASES, _disown)
