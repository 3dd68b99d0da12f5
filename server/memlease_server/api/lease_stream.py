"""One lease's stream, through either door. The lease ends with the stream or with the process."""

import asyncio
import logging
import mmap
import os
import secrets
from collections.abc import Callable

from memlease._errors import Error, InvalidArgumentError, explained
from memlease._wire import COUNTER_PAGE_BYTES
from memlease.v1.lease_pb2 import Hello
from memlease.v1.memory_pb2 import OpenLeaseRequest, OpenLeaseResponse
from memlease_server.api.service import Reply, Service, as_error
from memlease_server.backends.host import create_memfd
from memlease_server.core import asks, holds, leases
from memlease_server.core.actions import Tell
from memlease_server.core.model import Lease, Node, Peer
from memlease_server.core.scheduler import Operation

log = logging.getLogger("memlease")


class LeaseStream:
    def __init__(
        self,
        service: Service,
        node: Node,
        peer: Peer,
        send: Reply,
        on_end: Callable[["LeaseStream"], None],
    ) -> None:
        self.token = secrets.token_urlsafe(12)
        self._service, self._engine, self._node = service, service.engine, node
        self._peer, self._send, self._on_end = peer, send, on_end
        self._lease: Lease | None = None
        self._greeted = self._ended = False
        self._pid: int | None = None
        self._pidfd: int | None = None

    def receive(self, body: bytes) -> None:
        self._service.requests += 1
        self._submit(self._receive(body))

    def identify(self, pid: int, pidfd: int | None) -> None:
        """Says which process this is, as the kernel tells it. It takes `pidfd` over."""
        self._pid, self._pidfd = pid, pidfd
        if self._lease:
            self._lease.pid = pid
        if pidfd is not None:
            # A forked child can keep a dead parent's socket open.
            asyncio.get_running_loop().add_reader(pidfd, self.end)

    @property
    def identified(self) -> bool:
        return self._pid is not None

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._pidfd is not None:
            asyncio.get_running_loop().remove_reader(self._pidfd)
            os.close(self._pidfd)
        self._submit(self._end())
        self._on_end(self)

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
        if kind == "hello" and not self._greeted:
            self._greeted = True
            await self._open(request.hello)
        elif kind == "release" and lease:
            release = request.release
            holds.release(self._node, lease, [e for e in release.holds if e.id in lease.holds])
            leases.abandon(
                self._node, lease, release.abandoned_request_id, {*release.spared_hold_ids}
            )
        elif kind == "answered_reclaim_id" and lease:
            asks.answer(self._node, lease, request.answered_reclaim_id)
        else:
            raise InvalidArgumentError("send one Hello, wait for the Welcome, and then the rest")

    async def _open(self, hello: Hello) -> None:
        tenant = self._service.access.tenant(self._peer, hello.tenant)
        quota = hello.quota_bytes if hello.HasField("quota_bytes") else None
        pid = hello.pid if self._pid is None else self._pid
        lease = await leases.open_lease(self._node, tenant, pid, hello.priority, quota, self._peer)
        self._lease = self._service.leases[self.token] = lease
        self._engine.listeners[lease] = self._tell
        if self._ended:
            await self._end()
            return

        page = create_memfd(COUNTER_PAGE_BYTES, "memlease-counters")
        try:
            with explained("map a counter page"):
                counters = mmap.mmap(page.fd, page.size, prot=mmap.PROT_READ)
        except BaseException:
            os.close(page.fd)
            raise
        lease.counters = memoryview(counters).cast("q")
        response = OpenLeaseResponse()
        response.welcome.lease_id, response.welcome.lease_token = lease.id, self.token
        for pool in self._node.devices.values():
            response.welcome.devices.add(
                id=pool.id, capacity_bytes=pool.capacity, granule_bytes=pool.granule
            )
        self._send(response, [page.fd])

    async def _end(self) -> None:
        if lease := self._lease:
            del self._service.leases[self.token], self._engine.listeners[lease]
            self._lease, lease.counters = None, ()
            leases.end(self._node, lease)

    def _tell(self, tell: Tell) -> None:
        response = OpenLeaseResponse()
        response.reclaim.id = tell.ask_id
        response.reclaim.heap_bytes.update({p.id: size for p, size in tell.heap_bytes.items()})
        response.reclaim.hold_ids.extend(tell.hold_ids)
        self._send(response, [])
