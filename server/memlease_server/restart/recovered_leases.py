"""Tracks the leases restored from the catalogue until their clients reconnect or exit."""

import logging

from memlease_common.errors import quote
from memlease_server.core import leases, recovery
from memlease_server.core.model import Lease, Peer, SegmentHold, SegmentState
from memlease_server.core.node import Node
from memlease_server.engine import Engine
from memlease_server.restart.catalogue_writer import CatalogueWriter
from memlease_server.restart.exits import ExitWatch, has_exited
from memlease_server.restart.lock_files import LockFiles

log = logging.getLogger("memlease")

# How long the daemon waits for clients to reconnect before it grants memory again.
_WAIT_SECONDS = 2.0
# How long a lease is kept if its process cannot be watched, or if it holds nothing.
_GRACE_SECONDS = 60.0
_POLL_SECONDS = 1.0
_NAMES_SHOWN = 1000


class RecoveredLeases:
    """The leases of the previous daemon. The object is true while any is still disconnected.

    When a client reconnects, its lease stream calls `find` and `stop_watching`, then
    `restore_descriptor` for each descriptor that the client sends, and finally `reconciled`.
    """

    def __init__(
        self, engine: Engine, node: Node, writer: CatalogueWriter, lock_files: LockFiles
    ) -> None:
        self.lock_files = lock_files
        self._engine, self._node, self._writer = engine, node, writer
        self._unresumed = {lease.key: lease for lease in node.leases.values()}
        self._awaited = {lease for lease in node.leases.values() if lease.holds or lease.buffers}
        self._watches: dict[Lease, ExitWatch] = {}
        self._unreconciled = len(node.leases)
        engine.recovering = True

    def __bool__(self) -> bool:
        return self._unreconciled > 0

    async def wait(self) -> None:
        """Wait for the clients to reconnect, finish recovery, and end the leases of exited clients.

        Start this as an engine operation once the servers are listening.
        """
        node, scheduler = self._node, self._node.scheduler
        self.lock_files.restore()
        for lease in list(self._unresumed.values()):
            self._watch(lease)
        deadline = scheduler.now + _WAIT_SECONDS
        while self._awaited and scheduler.now < deadline:
            await scheduler.wait(self, deadline)
        self._end_dead_leases(grace_is_over=False)
        for lease in self._awaited:
            log.warning(
                "pid %d has not reconnected: its memory stays charged to its lease", lease.pid
            )
        self._mark_lost_buffers()
        if node.leases or node.buffers:
            log.info("recovered %d leases and %d buffers", len(node.leases), len(node.buffers))
        self._engine.finish_recovering()
        deadline = scheduler.now + _GRACE_SECONDS
        while self._unresumed:
            await scheduler.wait(None, scheduler.now + _POLL_SECONDS)
            self._end_dead_leases(grace_is_over=scheduler.now >= deadline)

    def find(self, key: bytes, peer: Peer) -> Lease | None:
        """Return the unresumed lease that has this key, if it belongs to the peer's user."""
        lease = self._unresumed.get(key)
        return lease if lease and lease.peer.uid == peer.uid else None

    def stop_watching(self, lease: Lease) -> bool:
        """Stop watching a lease that a stream now owns. Return whether its process was watched."""
        self._unresumed.pop(lease.key, None)
        if watch := self._watches.pop(lease, None):
            watch.cancel()
        return watch is not None

    def restore_descriptor(self, lease: Lease, hold_id: int, fd: int) -> None:
        """Recover the memory of a hold from a descriptor that the reconnecting client has sent."""
        hold = lease.holds.get(hold_id)
        segment = hold.segment if isinstance(hold, SegmentHold) and lease.disconnected else None
        if not segment or segment.state is not SegmentState.USED:
            return
        # The daemon cannot verify which memory a GPU descriptor refers to. It accepts one only from
        # the segment's own user, because another user could otherwise replace the contents.
        trusted = not segment.pool.uuid or segment.tenant.uid == lease.tenant.uid
        if trusted and self._writer.adopt(segment, fd):
            self._engine.store_descriptor(segment, segment.handle)

    def reconciled(self, lease: Lease) -> None:
        """Record that a recovered lease has finished reconnecting, or has ended."""
        if lease.disconnected:
            lease.disconnected = False
            self._unreconciled -= 1
            self._awaited.discard(lease)
            self._node.scheduler.notify(self)
            if not self._engine.recovering:
                self._mark_lost_buffers()

    def end(self, lease: Lease) -> None:
        """End a lease and commit the change. This is used for every lease, recovered or not."""
        if lease.disconnected and self.stop_watching(lease):
            leases.record_death(self._node, lease, "it ended before it could reconnect")
        if lease.id in self._node.leases:
            self.lock_files.retire(lease)
        leases.end(self._node, lease)
        self.reconciled(lease)
        self._engine.commit()

    def _end_dead_leases(self, *, grace_is_over: bool) -> None:
        """End the unresumed leases whose process is gone, or whose grace period is over.

        A process that has called exec keeps its pid, so only its lock file shows that it is gone.
        """
        for lease in list(self._unresumed.values()):
            lives = self.lock_files.process_lives(lease)
            watched = lives or lease in self._watches
            worth_keeping = watched and lease.open and (lease.holds or lease.buffers)
            if lives is False or (grace_is_over and not worth_keeping):
                self.end(lease)

    def _watch(self, lease: Lease) -> None:
        async def ended() -> None:
            self.end(lease)

        # If the process cannot be watched, the lease gets the grace period instead.
        if self._writer.same_pids and lease.birth:
            self._watches[lease] = ExitWatch(lease.pid, lambda: self._engine.spawn(ended()))
            if has_exited(lease.pid, lease.birth):
                self.end(lease)

    def _mark_lost_buffers(self) -> None:
        """Mark the buffers whose memory was not recovered as lost, and log their names."""
        lost = recovery.resolve_missing(self._node)
        for buffer in lost[:_NAMES_SHOWN]:
            log.warning("lost buffer %s of tenant %s", quote(buffer.name), buffer.tenant)
        if len(lost) > _NAMES_SHOWN:
            log.warning("lost %d more: see `memlease ls --lost`", len(lost) - _NAMES_SHOWN)
