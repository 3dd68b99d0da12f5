"""Dispatches a call from either transport: identifies the caller, runs the handler, and replies."""

import logging
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError, Message

from memlease_common.errors import DaemonUnavailableError, Error, InvalidArgumentError, quote
from memlease_common.wire import METHODS, close_all
from memlease_server.api.access import AccessRules
from memlease_server.core import leases
from memlease_server.core.model import NOBODY, Caller, Lease, Peer, Tenant
from memlease_server.core.node import Node
from memlease_server.core.scheduler import Cancelled, Task
from memlease_server.engine import Engine

log = logging.getLogger("memlease")

MEMORY = "memlease.v1.MemoryService"
BARRIER = "memlease.v1.BarrierService"
STATS = "memlease.v1.StatsService"

# Takes a response with its descriptors, which it must close, or an error.
Reply = Callable[[Message | Error, list[int]], None]


class Service:
    """Runs each call as an operation, and commits its changes to the catalogue before replying."""

    def __init__(
        self, engine: Engine, access: AccessRules | None = None, node: Node | None = None
    ) -> None:
        self.node = node
        self.engine, self.access = engine, access or AccessRules()
        self.leases: dict[str, Lease] = {}  # By token.
        self.requests = 0
        self.before_reply: Callable[[], None] = lambda: None  # Runs after each call's commit.
        self._handlers: dict[str, Any] = {}

    def add(self, *groups: object) -> None:
        """Register handlers. Each object has a method named after each RPC that it serves."""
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
            if self.engine.stopping and METHODS[method].service == MEMORY and method != "Stop":
                await self.engine.until_resumed()
            if token:
                lease = self.lease(token)
                caller = Caller(lease.tenant, lease, request_id, descriptors, lease.peer)
            elif peer is NOBODY and METHODS[method].service == STATS:
                caller = Caller(Tenant(peer.uid))
            else:
                caller = Caller(self.access.tenant(peer, label), None, 0, descriptors, peer)
            request = METHODS[method].request.FromString(body)
            if token and request_id and (lease.recovered or _is_irreversible(method, request)):
                return await self._once(method, caller, lease, request)
            return await self._handlers[method](caller, request)

        def done(response: Message, error: Exception | None) -> None:
            self.engine.commit()
            self.before_reply()
            if error is None:
                reply(response, descriptors)
            else:
                close_all(descriptors)
                reply(as_error(error), [])

        return self.engine.submit(operation(), done)

    async def _once(self, method: str, caller: Caller, lease: Lease, request: Message) -> Any:
        """Run a call so that it takes effect once, even if a restart makes the client repeat it.

        The request id is the idempotency key. Whatever the earlier daemon granted to the call is
        rolled back first. If the call cannot be rolled back, its saved response is returned.
        """
        assert self.node, "only a daemon with a node has leases"
        if (key := caller.request_id) in lease.recovered_requests:
            for saved in lease.saved_responses:
                if saved.request_id == key:
                    return METHODS[method].response.FromString(saved.response)
            lease.recovered_requests.remove(key)
            leases.roll_back(self.node, lease, key)
        response = await self._handlers[method](caller, request)
        if _is_irreversible(method, request) and lease.key and lease.id in self.node.leases:
            leases.save_response(self.node, lease, key, response.SerializeToString())
        return response

    def lease(self, token: str) -> Lease:
        if token not in self.leases:
            raise DaemonUnavailableError("this lease has ended, or the daemon has restarted")
        return self.leases[token]


def _is_irreversible(method: str, request: Any) -> bool:
    if method == "CreateBuffer":
        return bool(request.publish)
    if method == "GetBuffer":
        return bool(request.keep)
    return method in ("PublishBuffer", "DeleteBuffer", "LendBlock", "MarkRegion")


def as_error(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, DecodeError):
        return InvalidArgumentError(f"the request is cut off or has the wrong type: {error}")
    if isinstance(error, Cancelled):
        return DaemonUnavailableError("the caller cancelled this call")
    log.error("a call failed", exc_info=error)
    return Error(f"the daemon failed with {type(error).__name__}: see its log")
