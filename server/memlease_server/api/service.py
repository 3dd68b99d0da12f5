"""What both doors do with a call: find who makes it, run its handler, and name its error."""

import logging
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError, Message

from memlease_common.errors import DaemonUnavailableError, Error, InvalidArgumentError, quote
from memlease_common.wire import METHODS, close_all, has_receipt
from memlease_server.api.access import Access
from memlease_server.core import leases
from memlease_server.core.model import NOBODY, Caller, Lease, Node, Peer, Tenant
from memlease_server.core.scheduler import Cancelled, Task
from memlease_server.engine import Engine

log = logging.getLogger("memlease")

_MEMORY = "memlease.v1.MemoryService"

# Takes a response with its descriptors, which it must close, or an error.
Reply = Callable[[Message | Error, list[int]], None]


class Service:
    open_to_all = ("memlease.v1.StatsService",)

    def __init__(
        self, engine: Engine, access: Access | None = None, node: Node | None = None
    ) -> None:
        self.node = node
        self.engine, self.access = engine, access or Access()
        self.leases: dict[str, Lease] = {}  # By token.
        self.requests = 0
        self._handlers: dict[str, Any] = {}

    def add(self, *groups: object) -> None:
        """Each has a method for each call that it serves, under the call's own name."""
        for group in groups:
            self._handlers |= {
                name: getattr(group, name) for name in METHODS if hasattr(group, name)
            }

    def call(
        self,
        method: str,
        body: bytes,
        peer: Peer,
        token: str,
        label: str,
        request_id: int,
        reply: Reply,
    ) -> Task:
        descriptors: list[int] = []

        async def operation() -> Any:
            if method not in self._handlers:
                raise InvalidArgumentError(
                    f"this daemon has no call {quote(method)}: is it older than its client?"
                )
            self.requests += 1
            if self.engine.recovering:
                await self.engine.until_recovered()
            if self.engine.stopping and METHODS[method].service == _MEMORY and method != "Stop":
                await self.engine.until_resumed()
            if token:
                lease = self.lease(token)
                caller = Caller(lease.tenant, lease, request_id, descriptors, lease.peer)
            elif peer is NOBODY and METHODS[method].service in self.open_to_all:
                caller = Caller(Tenant(peer.uid))
            else:
                caller = Caller(self.access.tenant(peer, label), None, 0, descriptors, peer)
            request = METHODS[method].request.FromString(body)
            if caller.lease and request_id and has_receipt(method, request):
                return await self._once(method, caller, caller.lease, request)
            return await self._handlers[method](caller, request)

        def done(response: Message, error: Exception | None) -> None:
            self.engine.commit()
            if error is None:
                reply(response, descriptors)
            else:
                close_all(descriptors)
                reply(as_error(error), [])

        return self.engine.submit(operation(), done)

    async def _once(self, method: str, caller: Caller, lease: Lease, request: Message) -> Any:
        if lease.recovered:
            for saved in lease.saved_responses:
                if saved.request_id == caller.request_id:
                    return METHODS[method].response.FromString(saved.response)
        response = await self._handlers[method](caller, request)
        if self.node and lease.key and lease.id in self.node.leases:
            leases.save_response(self.node, lease, caller.request_id, response.SerializeToString())
        return response

    def lease(self, token: str) -> Lease:
        if token not in self.leases:
            raise DaemonUnavailableError("this lease has ended, or the daemon has restarted")
        return self.leases[token]


def as_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, DecodeError):
        return InvalidArgumentError(f"the request is cut off, or is not this call's: {error}")
    if isinstance(error, Cancelled):
        return DaemonUnavailableError("the caller gave this call up")
    log.error("a call failed", exc_info=error)
    return Error(f"the daemon failed with {type(error).__name__}: see its log")
