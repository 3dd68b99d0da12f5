"""One lease: its calls, what it keeps, and answering the daemon when that asks for memory."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from memlease._internal.lease import inheritance
from memlease._internal.lease.channel import Dialler, LeaseChannel
from memlease._internal.lease.hold_table import COUNTER_PAGE, HoldRelease, HoldTable
from memlease._internal.lease.jobs import JobQueue, RetryLater
from memlease_common import fork
from memlease_common.devices import HOST
from memlease_common.drivers import pages
from memlease_common.quota import EVERY_GPU
from memlease_common.registry import Registry
from memlease_common.tasks import deferring_cancellation
from memlease_common.transport import Stream
from memlease_common.units import MAX_SIZE
from memlease_common.v1.lease_pb2 import Hello, Reclaim
from memlease_common.v1.memory_pb2 import OpenLeaseRequest
from memlease_common.wire import COUNTER_PAGE_BYTES, out_of_descriptors

_MAX_KEPT = 4096  # Idle mappings and views. Linux allows a process 65,530 mappings by default.
_MAX_UNWANTED = 4096

sessions: "Registry[Session]" = Registry()


class Cache(Protocol):
    """A framework's own cache, for which a lease pays."""

    def refresh(self) -> None:
        """Brings the count of live bytes up to date."""

    def empty(self, device_id: str | None) -> None:
        """Frees what is idle, and releases its budget."""

    def close(self) -> None:
        """The lease is ending."""


class Session:
    def __init__(self, address: Path, dialler: Dialler, hello: Hello) -> None:
        self.address = address
        self.inherited = False
        self.forks = 0
        self.successors: list[Session] = []
        self.heaps: dict[object, Any] = {}
        self.cache: Cache | None = None
        self.mappings: Registry[Any] = Registry()
        self.views: Registry[Any] = Registry()
        self.handles: Registry[object] = Registry()  # What keeps a `Buffer` that has no name.
        self.kept: dict[int, object] = {}  # By hold, until the daemon asks or there are too many.
        self.on_reclaim: dict[int, Callable[[], object]] = {}  # By hold.

        self._hello = hello
        self._closed = False
        self._unwanted: dict[int, None] = {}
        self.channel = channel = LeaseChannel(dialler, hello)
        self.call = channel.call
        try:
            self._counters = _map_counters(channel)
        except BaseException:
            channel.drop()
            raise
        self.devices = {device.id: device for device in channel.welcome.devices}
        self.jobs = JobQueue()
        channel.listen(self.jobs, self._answer)
        sessions[id(self)] = self

    @property
    def usable(self) -> bool:
        return self.channel.usable

    def counter(self, device_id: str) -> int:
        """The address where the daemon reads this device's live bytes."""
        return self._counters + 8 * list(self.devices).index(device_id)

    def quota_on(self, device_id: str) -> int:
        """The lease's own, without its tenant's."""
        hello, keys = self._hello, (device_id, EVERY_GPU * (device_id != HOST))
        caps = [cap for key, cap in hello.device_quota_bytes.items() if key in keys]
        return min([hello.quota_bytes if hello.HasField("quota_bytes") else MAX_SIZE, *caps])

    def obtain(self, method: str, request: Any, accept: Callable[[Any, list[int]], Any]) -> Any:
        """A call that grants something. If it or `accept` is cut short, the grant is undone."""
        if HoldTable.is_short_of_descriptors():
            _evict_for_descriptors()
        return self.channel.obtain(method, request, accept)

    def release(self, holds: list[HoldRelease]) -> None:
        """Returns once they are off the books."""
        with deferring_cancellation():  # This memory is unmapped already.
            self.channel.release(holds)

    def release_soon(self, hold_id: int, direct: bool = False) -> None:
        """Never blocks."""
        self.channel.release_soon([HoldRelease(hold_id, direct=direct)])

    # Holds

    def when_reclaimed(self, hold_id: int, action: Callable[[], object]) -> None:
        """`action` must not block."""
        self.on_reclaim[hold_id] = action
        self._catch_up(hold_id)

    def _catch_up(self, hold_id: int) -> None:
        """A Reclaim can overtake the response that granted the hold."""
        if hold_id in self._unwanted or self._closed:
            self._give_up(hold_id)

    def _give_up(self, hold_id: int) -> None:
        self.kept.pop(hold_id, None)
        if action := self.on_reclaim.pop(hold_id, None):
            action()

    def keep(self, hold_id: int, thing: object) -> None:
        self.kept[hold_id] = thing
        self._catch_up(hold_id)
        if len(self.kept) > _MAX_KEPT:
            for oldest in list(self.kept)[: _MAX_KEPT // 8]:
                self.kept.pop(oldest, None)

    def trim(self, device_id: str | None, wanted: int = 2**63) -> list[HoldRelease]:
        """Unmaps idle heap memory. It is the caller's to release."""
        inheritance.release_dropped()
        holds: list[HoldRelease] = []
        for heap in list(self.heaps.values()):
            if wanted > 0 and device_id in (None, heap.device_id):
                before = heap.backed_bytes
                holds += heap.trim(wanted)
                wanted -= max(before - heap.backed_bytes, 0)
        if wanted > 0 and (cache := self.cache):
            cache.empty(device_id)
        return holds

    def release_idle(self, device_id: str | None) -> None:
        """A GPU's memory goes on to the driver, since it may be meant for any program."""
        for device in self.devices if device_id is None else [device_id]:
            holds = self.trim(device)
            self.release(holds if device == HOST else [h._replace(direct=True) for h in holds])

    def _answer(self, reclaim: Reclaim, stream: Stream) -> None:
        try:
            inheritance.release_dropped()
            self._let_go(reclaim.hold_ids)
            self.jobs.catch_up()
            if cache := self.cache:
                cache.refresh()
            for device_id, wanted in reclaim.heap_bytes.items():
                self.channel.release_soon(self.trim(device_id, wanted))
        finally:
            # As a job, so that it follows those that letting go has just submitted.
            answer = OpenLeaseRequest(answered_reclaim_id=reclaim.id)
            self.jobs.submit(lambda: stream.send(answer, wait=True))

    def _let_go(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            self._unwanted[hold_id] = None
            self._give_up(hold_id)
        for oldest in list(self._unwanted)[:-_MAX_UNWANTED]:
            del self._unwanted[oldest]

    # Ending

    def close(self) -> None:
        """Ends the lease now. Arrays that are alive stay valid, and views go on holding."""
        if self._closed or self.inherited:
            return
        self._closed = True
        self.channel.usable = False
        self.kept.clear()
        try:
            self.release(self.trim(None))
            self.channel.close()
        finally:
            if cache := self.cache:
                cache.close()
            for heap in list(self.heaps.values()):
                heap.retire()
            self.heaps.clear()
            self.on_reclaim.clear()
            self.jobs.submit(self._hang_up)

    def close_when_unused(self) -> None:
        """Its client has been collected. Never blocks."""

        def close() -> None:
            self.kept.clear()
            if self.views or any(heap.live_bytes for heap in list(self.heaps.values())):
                raise RetryLater
            self.close()

        if not self._closed and not self.inherited:
            self.jobs.submit(close)

    def _hang_up(self) -> None:
        self.jobs.catch_up()
        if self.jobs.watches or not self.channel.hang_up():
            raise RetryLater
        pages.unmap(self._counters, COUNTER_PAGE_BYTES)
        self.jobs.stop()


def _map_counters(channel: LeaseChannel) -> int:
    if (fd := channel.holds.descriptor(COUNTER_PAGE)) is None:
        raise out_of_descriptors()
    try:
        return pages.map_shared(fd, COUNTER_PAGE_BYTES, writable=True)
    finally:
        os.close(fd)


def _evict_for_descriptors() -> None:
    """Drops idle mappings, oldest first, so that memory in use can have its descriptor saved."""
    for session in sessions.alive():
        for hold_id in list(session.kept):
            if not HoldTable.is_short_of_descriptors():
                return
            session.kept.pop(hold_id, None)


def _count_fork() -> None:
    for session in sessions.alive():
        session.forks += 1


def _keep_for_child() -> None:
    inheritance.keep_for_child(thing for session in sessions.alive() for thing in _shared(session))


def _shared(session: Session) -> list[object]:
    """What a forked child shares with its parent, and does not copy."""
    views = [view for view in session.views.alive() if not view.gpu and view.live_block()]
    heaps = [heap for heap in list(session.heaps.values()) if heap.device == "cpu_shared"]
    blocks = [block for heap in heaps for block in heap.blocks()]
    for block in blocks:
        if not block._freed:
            block._export()  # So that `free` waits for the last reference too.
    if any(view.is_lent for view in views):
        session.channel.lock_file.lock_for_children()  # In case this process ends before they do.
    return [*views, *blocks, *session.handles.alive()]


def _disown() -> None:
    for session in sessions.alive():
        session.inherited = True
        session.channel.end()
        session.successors = []
        # Or the child would pin memory that it has no use for.
        session.kept.clear()
        session.on_reclaim.clear()


fork.register(fork.Before.COUNT_FORK, _count_fork)
fork.register(fork.Before.KEEP_FOR_CHILD, _keep_for_child)
fork.register(fork.InChild.DISOWN_LEASES, _disown)
