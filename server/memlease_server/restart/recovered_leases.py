"""The leases of an earlier daemon, until their clients come back or their processes end."""

import logging

from memlease_common.errors import quote
from memlease_server.core import leases, recovery
from memlease_server.core.model import (
    Lease,
    Node,
    Peer,
    SegmentHold,
    SegmentState,
)
from memlease_server.engine import Engine
from memlease_server.restart.catalogue_writer import CatalogueWriter
from memlease_server.restart.exits import ExitWatch, has_exited
from memlease_server.restart.lock_files import LockFiles

log = logging.getLogger("memlease")

_WAIT_SECONDS = 2.0  # For which nothing is granted.
_GRACE_SECONDS = 60.0  # For a lease whose process cannot be watched, or that has nothing.
_POLL_SECONDS = 1.0
_NAMES_SHOWN = 1000


class RecoveredLeases:
    def __init__(
        self, engine: Engine, node: Node, writer: CatalogueWriter, lock_files: LockFiles
    ) -> None:
        self.lock_files = lock_files
        self._engine, self._node, self._writer = engine, node, writer
        self._unclaimed = {lease.key: lease for lease in node.leases.values()}
        self._awaited = {lease for lease in node.leases.values() if lease.holds or lease.buffers}
        self._watches: dict[Lease, ExitWatch] = {}
        self._unreconciled = len(node.leases)
        engine.recovering = True

    def __bool__(self) -> bool:
        return self._unreconciled > 0

    async def wait(self) -> None:
        """An operation, to start once the doors are open."""
        node, scheduler = self._node, self._node.scheduler
        self.lock_files.restore()
        for lease in list(self._unclaimed.values()):
            self._watch(lease)
        deadline = scheduler.now + _WAIT_SECONDS
        while self._awaited and scheduler.now < deadline:
            await scheduler.wait(self, deadline)
        self._end_those_gone(grace_is_over=False)
        for lease in self._awaited:
            log.warning("pid %d has not come back: what it has stays on the books", lease.pid)
        self._write_off()
        if node.leases or node.buffers:
            log.info("recovered %d leases and %d buffers", len(node.leases), len(node.buffers))
        self._engine.finish_recovering()
        deadline = scheduler.now + _GRACE_SECONDS
        while self._unclaimed:
            await scheduler.wait(None, scheduler.now + _POLL_SECONDS)
            self._end_those_gone(grace_is_over=scheduler.now >= deadline)

    def find(self, key: bytes, peer: Peer) -> Lease | None:
        lease = self._unclaimed.get(key)
        return lease if lease and lease.peer.uid == peer.uid else None

    def claim(self, lease: Lease) -> bool:
        """A stream looks after it from now on. Gives whether its process was being watched."""
        self._unclaimed.pop(lease.key, None)
        if watch := self._watches.pop(lease, None):
            watch.cancel()
        return watch is not None

    def take_back(self, lease: Lease, hold_id: int, fd: int) -> None:
        hold = lease.holds.get(hold_id)
        segment = hold.segment if isinstance(hold, SegmentHold) and lease.disconnected else None
        if not segment or segment.state is not SegmentState.USED:
            return
        # Nothing shows what a GPU's descriptor is of, so a reader could change another's buffer.
        trusted = not segment.pool.uuid or segment.tenant.uid == lease.tenant.uid
        if trusted and self._writer.adopt(segment, fd):
            self._engine.keep(segment, segment.handle)

    def reconciled(self, lease: Lease) -> None:
        if lease.disconnected:
            lease.disconnected = False
            self._unreconciled -= 1
            self._awaited.discard(lease)
            self._node.scheduler.notify(self)
            if not self._engine.recovering:
                self._write_off()

    def end(self, lease: Lease) -> None:
        """Of any lease."""
        if lease.disconnected:
            self.claim(lease)
        if lease.id in self._node.leases:
            self.lock_files.retire(lease)
        leases.end(self._node, lease)
        self.reconciled(lease)
        self._engine.commit()

    def _end_those_gone(self, *, grace_is_over: bool) -> None:
        """A process that has called exec keeps its pid, so only its lock file tells."""
        for lease in list(self._unclaimed.values()):
            lives = self.lock_files.process_lives(lease)
            watched = lives or lease in self._watches
            matters = watched and lease.open and (lease.holds or lease.buffers)
            if lives is False or (grace_is_over and not matters):
                self.end(lease)

    def _watch(self, lease: Lease) -> None:
        async def ended() -> None:
            self.end(lease)

        if self._writer.same_pids and lease.birth:  # Or else it has its grace.
            self._watches[lease] = ExitWatch(lease.pid, lambda: self._engine.spawn(ended()))
            if has_exited(lease.pid, lease.birth):
                self.end(lease)

    def _write_off(self) -> None:
        lost = recovery.write_off(self._node)
        for buffer in lost[:_NAMES_SHOWN]:
            log.warning("lost buffer %s of tenant %s", quote(buffer.name), buffer.tenant)
        if len(lost) > _NAMES_SHOWN:
            log.warning("lost %d more: see `memlease ls --lost`", len(lost) - _NAMES_SHOWN)
