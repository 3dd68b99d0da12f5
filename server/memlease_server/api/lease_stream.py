"""A lease's stream, on either transport. The lease ends with its stream or its process."""

import contextlib
import logging
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

from memlease_common.errors import Error, InvalidArgumentError, NotFoundError, explained
from memlease_common.v1.lease_pb2 import Hello
from memlease_common.v1.memory_pb2 import OpenLeaseRequest, OpenLeaseResponse
from memlease_common.v1.region_pb2 import Regions
from memlease_common.wire import (
    COUNTER_PAGE_BYTES,
    EXIT_NOTE_BYTES,
    MAX_COMMAND,
    MAX_NAME,
    MAX_REGIONS,
    REVISION,
)
from memlease_server.api.service import Reply, Service, as_error
from memlease_server.backends.host import check_memfd, create_memfd
from memlease_server.core import holds, leases, reclaim
from memlease_server.core.actions import SendReclaim
from memlease_server.core.model import MISSING, Lease, Peer, ReferenceHold, SegmentHold
from memlease_server.core.node import Node
from memlease_server.core.scheduler import Operation
from memlease_server.restart.exits import ExitWatch, birth_of
from memlease_server.restart.recovered_leases import RecoveredLeases

log = logging.getLogger("memlease")

_HOLDS_PER_STATEMENT = 1000
_EXIT_NOTE_REVISION = 2  # Before it, an orderly exit looks the same as a death.


class StreamContext:
    """The objects that all lease streams use."""

    def __init__(self, service: Service, node: Node, recovered: RecoveredLeases) -> None:
        self.service, self.node, self.recovered = service, node, recovered

    def restore_descriptors(self, token: str, hold_ids: Sequence[int], fds: Sequence[int]) -> None:
        """Accept the descriptors that a resumed client returns. The caller must close them."""
        lease = self.service.lease(token)
        for hold_id, fd in zip(hold_ids, fds, strict=False):
            if hold_id:
                self.recovered.restore_descriptor(lease, hold_id, fd)
            elif lease.disconnected:
                with contextlib.suppress(Error, OSError):
                    _read_counters(lease, check_memfd(fd, COUNTER_PAGE_BYTES))


class LeaseStream:
    """Handles the messages on one stream: opens or resumes its lease, and ends the lease."""

    def __init__(
        self,
        streams: StreamContext,
        peer: Peer,
        send: Reply,
        on_end: Callable[["LeaseStream"], None],
    ) -> None:
        self.token = secrets.token_urlsafe(12)
        self._service, self._engine = streams.service, streams.service.engine
        self._node, self._recovered = streams.node, streams.recovered
        self.peer, self._send, self._on_end = peer, send, on_end
        self._lease: Lease | None = None
        self._hello_received = self._ended = self._notes_its_exit = False
        self._pid: int | None = None
        self._watch: ExitWatch | None = None

    def receive(self, body: bytes) -> None:
        self._submit(self._receive(body))

    def identify(self, pid: int, pidfd: int | None) -> None:
        """Record the client's process, as the kernel reports it, and take ownership of `pidfd`."""
        self._pid = pid
        # A forked child can keep a dead parent's socket open.
        self._watch = ExitWatch(pid, self.end, pidfd)
        self._record_process()

    @property
    def identified(self) -> bool:
        return self._pid is not None

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._watch:
            self._watch.cancel()
        self._submit(self._end())
        self._on_end(self)

    def _record_process(self) -> None:
        if self._lease and self._pid is not None:
            self._lease.pid, self._lease.birth = self._pid, birth_of(self._pid)
            self._node.mark_changed(self._lease)
            self._engine.commit()

    def _submit(self, operation: Operation[None]) -> None:
        def done(_: None, error: Exception | None) -> None:
            if error:
                self._fail(as_error(error))

        self._engine.submit(operation, done)

    def _fail(self, error: Error) -> None:
        if not self._ended:
            log.warning("ending the stream of pid %s: %s", self._pid, error)
            self._send(error, [])
            self.end()

    async def _receive(self, body: bytes) -> None:
        request = OpenLeaseRequest.FromString(body)
        kind, lease = request.WhichOneof("message"), self._lease
        self._service.requests += kind not in ("goodbye", "regions")
        if kind == "hello" and not self._hello_received:
            self._hello_received = True
            await self._handle_hello(request.hello)
        elif kind == "release" and lease:
            release = request.release
            holds.release(self._node, lease, release.holds, if_held=True)
            holds.note_use(self._node, lease, release.used_hold_ids)
            leases.cancel(
                self._node, lease, release.abandoned_request_id, {*release.spared_hold_ids}
            )
        elif kind == "answered_reclaim_id" and lease:
            reclaim.answer(self._node, lease, request.answered_reclaim_id)
        elif kind == "settled" and lease:
            self._recovered.reconciled(lease)
        elif kind == "regions" and lease:
            self._note_regions(lease, request.regions)
        elif kind == "goodbye":
            await self._end(is_orderly=True)
            self._send(OpenLeaseResponse(goodbye=True), [])
        else:
            raise InvalidArgumentError(
                "send one Hello, and wait for the Welcome before sending more"
            )

    async def _handle_hello(self, hello: Hello) -> None:
        if hello.least_revision > REVISION:
            raise InvalidArgumentError(
                f"this client needs revision {hello.least_revision} of the API, and the daemon has "
                f"{REVISION}: upgrade the daemon. Its workers keep running while it restarts"
            )
        if hello.key and not 16 <= len(hello.key) <= 64:
            raise InvalidArgumentError("a lease's key is 16 to 64 bytes")
        self._notes_its_exit = hello.least_revision >= _EXIT_NOTE_REVISION
        earlier = self._recovered.find(hello.key, self.peer)
        if hello.resume and not self._ended:
            if not earlier:
                raise NotFoundError("the daemon has no such lease to resume: open a new one")
            self._resume(earlier)
            return
        if earlier:  # Its client never saw the Welcome.
            self._recovered.end(earlier)
        await self._engine.until_recovered()
        await self._open(hello)

    async def _open(self, hello: Hello) -> None:
        tenant = self._service.access.tenant(self.peer, hello.tenant)
        quota = hello.quota_bytes if hello.HasField("quota_bytes") else None
        pid = hello.pid if self._pid is None else self._pid
        lease = await leases.open_lease(
            self._node, tenant, pid, hello.priority, quota, self.peer, hello.device_quota_bytes
        )
        lease.key, lease.command = hello.key, hello.command[:MAX_COMMAND]
        self._attach(lease)
        if self._ended:
            await self._end(is_orderly=True)
            return
        page = create_memfd(COUNTER_PAGE_BYTES, "memlease-counters")
        try:
            _read_counters(lease, page.fd)
        except BaseException:
            os.close(page.fd)
            raise
        lock_file = self._recovered.lock_files.create(lease) if hello.wants_lock_file else []
        self._welcome(lease, [page.fd, *lock_file])

    def _resume(self, lease: Lease) -> None:
        lease.peer = self.peer
        if self._recovered.stop_watching(lease) and not self.identified:
            self.identify(lease.pid, None)
        self._attach(lease)
        self._welcome(lease, [])
        # A hold for a message in transit is not the sender's to release.
        sent = {hold for hold in lease.holds_of(ReferenceHold) if hold.in_transit}
        stated = [hold for hold in lease.holds.values() if hold not in sent]
        for start in range(0, len(stated) or 1, _HOLDS_PER_STATEMENT):
            response = OpenLeaseResponse()
            response.statement.last = start + _HOLDS_PER_STATEMENT >= len(stated)
            for hold in stated[start : start + _HOLDS_PER_STATEMENT]:
                response.statement.holds.add(
                    id=hold.id,
                    request_id=hold.request_id,
                    size_bytes=holds.budget_size(hold),
                    descriptor_wanted=isinstance(hold, SegmentHold)
                    and hold.segment.handle is MISSING,
                )
            self._send(response, [])
        reclaim.resend(self._node, lease)

    def _attach(self, lease: Lease) -> None:
        self._lease = self._service.leases[self.token] = lease
        self._engine.listeners[lease] = self._send_reclaim
        self._record_process()

    def _welcome(self, lease: Lease, descriptors: list[int]) -> None:
        response = OpenLeaseResponse()
        welcome = response.welcome
        welcome.lease_id, welcome.lease_token, welcome.revision = lease.id, self.token, REVISION
        if self._node.shared:
            welcome.uid = self.peer.uid
        for pool in self._node.devices.values():
            welcome.devices.add(
                id=pool.id, capacity_bytes=pool.capacity, granule_bytes=pool.granule
            )
        self._engine.commit()
        self._send(response, descriptors)

    def _note_regions(self, lease: Lease, given: Regions) -> None:
        lease.regions = [
            (each.name[:MAX_NAME], pool, each.state[:16])
            for each in given.regions[:MAX_REGIONS]
            if (pool := self._node.devices.get(each.device))
        ]

    async def _end(self, *, is_orderly: bool = False) -> None:
        if lease := self._lease:
            if not is_orderly and self._notes_its_exit and (how := _cause_of_death(lease)):
                leases.record_death(self._node, lease, how)
            del self._service.leases[self.token], self._engine.listeners[lease]
            self._lease, lease.counters = None, ()
            self._recovered.end(lease)

    def _send_reclaim(self, action: SendReclaim) -> None:
        response = OpenLeaseResponse()
        response.reclaim.id = action.reclaim_id
        response.reclaim.heap_bytes.update({p.id: size for p, size in action.heap_bytes.items()})
        response.reclaim.hold_ids.extend(action.hold_ids)
        self._send(response, [])


def _cause_of_death(lease: Lease) -> str:
    """Return nothing if the process has left word that it is exiting without an error."""
    page = lease.counters
    note = page.tobytes()[-EXIT_NOTE_BYTES:] if isinstance(page, memoryview) else b""
    if not note.startswith(b"\1"):
        return "it was killed, crashed or ended without saying so"
    error = note[1:].partition(b"\0")[0].decode(errors="replace")
    return error and f"it exited with {error}"


def _read_counters(lease: Lease, fd: int) -> None:
    with explained("map a counter page"):
        page = mmap.mmap(fd, COUNTER_PAGE_BYTES, prot=mmap.PROT_READ)
    lease.counters = memoryview(page).cast("q")
