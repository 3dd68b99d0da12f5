"""BarrierService."""

import contextlib

from google.protobuf.message import DecodeError

from memlease._units import parse_seconds
from memlease._wire import BARRIER_GRACE, BARRIER_SECONDS
from memlease.v1 import barrier_pb2
from memlease_server.core.barriers import Barriers
from memlease_server.core.model import Caller


class BarrierHandlers:
    def __init__(self, barriers: Barriers) -> None:
        self._barriers = barriers

    async def Wait(self, _: Caller, request: barrier_pb2.WaitRequest) -> barrier_pb2.WaitResponse:
        name, timeout = request.name, _timeout(request)
        generation = await self._barriers.wait(name, request.size, request.rank, timeout)
        return barrier_pb2.WaitResponse(generation=generation)


def within_deadline(body: bytes, remaining: float | None) -> bytes:
    """The request, less the time that its caller has spent waiting for this server to start."""
    with contextlib.suppress(DecodeError):
        request = barrier_pb2.WaitRequest.FromString(body)
        if remaining is not None:
            request.timeout_seconds = min(_timeout(request), max(remaining - BARRIER_GRACE, 0))
            return request.SerializeToString()
    return body


def _timeout(request: barrier_pb2.WaitRequest) -> float:
    given = request.HasField("timeout_seconds")
    return parse_seconds(request.timeout_seconds) if given else BARRIER_SECONDS
