"""The handlers that read and add to the history of events."""

import functools
import sqlite3

from memlease_common.errors import Error, PermissionDeniedError
from memlease_common.v1 import stats_pb2 as pb
from memlease_common.wire import check_name
from memlease_server import history
from memlease_server.api.access import AccessRules
from memlease_server.core.events import Kind
from memlease_server.core.model import NOBODY, REMOTE, Caller
from memlease_server.core.node import Node

_WAIT_SECONDS = 10.0


class HistoryHandlers:
    def __init__(self, node: Node, access: AccessRules, stored: history.History) -> None:
        self._node, self._access, self._history = node, access, stored

    async def ListEvents(
        self, caller: Caller, request: pb.ListEventsRequest
    ) -> pb.ListEventsResponse:
        peer, scheduler = caller.peer, self._node.scheduler
        tenant = self._access.named(peer, request.tenant) if request.tenant else None
        uid = None if peer.admin else peer.uid
        read = functools.partial(history.read, self._history.path, request, uid, tenant)
        deadline = scheduler.now + _WAIT_SECONDS * request.wait
        while True:
            reading, seen = self._history.after_writes(read), self._history.writes
            while not reading.done():
                await scheduler.wait(None, scheduler.now + 0.002)
            try:
                response = reading.result()
            except (OSError, sqlite3.Error) as error:
                raise Error(f"cannot read the history of events: {error}. See the log") from None
            while not response.events and self._history.writes == seen and scheduler.now < deadline:
                await scheduler.wait(None, scheduler.now + 0.1)
            if response.events or scheduler.now >= deadline:
                return response

    async def ReportBarrier(
        self, caller: Caller, request: pb.ReportBarrierRequest
    ) -> pb.ReportBarrierResponse:
        if caller.peer in (NOBODY, REMOTE):
            raise PermissionDeniedError("only a user of this machine may report a barrier")
        name, message = check_name(request.name, "group's name", least=0), request.message[:2000]
        self._node.events.note(Kind.BARRIER_BROKEN, caller.tenant, name=name, message=message)
        return pb.ReportBarrierResponse()
