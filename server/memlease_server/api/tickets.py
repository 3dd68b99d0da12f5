"""Tickets, with which a gRPC caller fetches a response's descriptors from the local socket."""

import asyncio
import secrets
from collections import Counter
from typing import NamedTuple

from memlease_common.errors import NotFoundError, OutOfMemoryError
from memlease_common.wire import close_all
from memlease_server.api.lease_stream import LeaseStream
from memlease_server.core.segments import tally

_SECONDS = 30


class _Ticket(NamedTuple):
    stream: LeaseStream
    descriptors: list[int]
    expiry: asyncio.TimerHandle


class Tickets:
    def __init__(self, limit: int, *, shared: bool) -> None:
        self._limit, self._shared = limit, shared  # Of descriptors, in all tickets together.
        self._held: Counter[int] = Counter()  # By uid.
        self._tickets: dict[str, _Ticket] = {}

    def issue(self, stream: LeaseStream, descriptors: list[int]) -> str:
        own, left = self._held[stream.peer.uid], self._limit - self._held.total()
        # On a shared daemon, no user may hold more than are left.
        if own and left <= (own if self._shared else 0):
            close_all(descriptors)
            raise OutOfMemoryError(
                f"{own} descriptors wait to be fetched: redeem each ticket at once",
                "descriptors",
            )
        name = secrets.token_urlsafe(12)
        expiry = asyncio.get_running_loop().call_later(_SECONDS, self._discard, name)
        self._tickets[name] = _Ticket(stream, descriptors, expiry)
        tally(self._held, stream.peer.uid, len(descriptors))
        return name

    def redeem(self, name: str) -> tuple[LeaseStream, list[int]]:
        if name not in self._tickets:
            raise NotFoundError(f"no such ticket: a ticket works once, within {_SECONDS} seconds")
        stream, descriptors, expiry = self._tickets.pop(name)
        expiry.cancel()
        tally(self._held, stream.peer.uid, -len(descriptors))
        return stream, descriptors

    def discard_all(self, stream: LeaseStream) -> None:
        """Close a lease's unfetched descriptors, which would otherwise keep its memory alive."""
        for name in [name for name, ticket in self._tickets.items() if ticket.stream is stream]:
            self._discard(name)

    def _discard(self, name: str) -> None:
        close_all(self.redeem(name)[1])
