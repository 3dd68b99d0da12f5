"""Making a lease's calls so that each takes effect exactly once, or not at all.

Every call has a request id, which is its idempotency key. If the daemon restarts during a call, the
call is repeated with the same id, and the new daemon makes sure that it takes effect once. If a
call is interrupted, the client cancels the id, and the daemon rolls back what the call granted.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from memlease._internal.lease.channel import Connection, LeaseChannel
from memlease._internal.lease.hold_table import HoldRelease
from memlease._internal.lease.jobs import JobQueue
from memlease_common import deadline
from memlease_common.errors import (
    DaemonSilentError,
    DaemonUnavailableError,
    DataLossError,
    NotFoundError,
    is_refusal,
)
from memlease_common.tasks import POLL_SECONDS
from memlease_common.v1.memory_pb2 import OpenLeaseRequest, ReleaseRequest
from memlease_common.wire import close_all

# Turns a response and its descriptors into the call's result. It pops any descriptor that it keeps.
Accept = Callable[[Any, list[int]], Any]

_WAITING = ("Allocate", "CreateBuffer", "OpenBuffer")  # The calls that have a timeout.
_RELEASE_BATCH = 1000  # This many holds fit into one packet.


class _StaleGrant(Exception):
    """The daemon restarted before the client had recorded the descriptors of a grant."""


class Calls:
    """Makes one lease's calls and releases, and records the holds that they grant."""

    def __init__(self, channel: LeaseChannel, jobs: JobQueue) -> None:
        self._channel, self._holds, self._jobs = channel, channel.holds, jobs
        self._request_ids = itertools.count(1)

    def call(self, method: str, request: Any, accept: Accept | None = None) -> Any:
        """Make a call, and return the response or what `accept` makes of it.

        If `accept` raises, the call is rolled back.
        """
        channel, holds, started = self._channel, self._holds, time.monotonic()
        while True:
            connection, request_id = channel.wait(), next(self._request_ids)
            fds: list[int] = []
            granted: list[int] | None = None
            try:
                holds.in_flight.add(request_id)
                connection, response = self._send(
                    connection, method, request, request_id, started, fds
                )
                granted = holds.record(method, request, response, fds)
                if fds and channel.latest is not connection:
                    raise _StaleGrant
                return accept(response, fds) if accept else response
            except BaseException as error:
                if granted is None and is_refusal(error):
                    raise
                cancellation = self._cancel(request_id, granted or [])
                # What one daemon granted may not have reached the next. Then the call starts again.
                lost = granted is not None and channel.latest is not connection
                if not (lost and isinstance(error, _StaleGrant | DataLossError | NotFoundError)):
                    raise
            finally:
                holds.in_flight.discard(request_id)
                if fds:
                    close_all(fds)
            self.call("Release", cancellation)

    def release(self, holds: list[HoldRelease]) -> None:
        """Wait until the daemon has released the holds. With no daemon, the next one will."""
        unsent = deque(self._releases(holds, if_held=True))
        try:
            while unsent and self._channel.try_call("Release", unsent[0]):
                unsent.popleft()
        finally:
            for request in unsent:
                self._post(request)

    def release_soon(self, holds: list[HoldRelease]) -> None:
        """Release the holds without blocking, so a finaliser may call it."""
        for request in self._releases(holds, if_held=False):
            self._post(request)

    def report_use(self, hold_id: int) -> None:
        self._post(ReleaseRequest(used_hold_ids=[hold_id]))

    def _send(
        self,
        connection: Connection,
        method: str,
        request: Any,
        request_id: int,
        started: float,
        fds: list[int],
    ) -> tuple[Connection, Any]:
        """Repeat the request until a daemon answers, and return that daemon's connection too."""
        channel, timeout = self._channel, request.timeout_seconds if method in _WAITING else 0
        while True:
            if timeout:
                left = min(started + timeout, deadline.current()) - time.monotonic()
                if left < timeout - POLL_SECONDS:  # Part of the timeout has gone on an outage.
                    request = type(request).FromString(request.SerializeToString())
                    request.timeout_seconds = max(left, 0)
            try:
                return connection, connection.transport.call(
                    method, request, fds, connection.token, request_id, channel.require_usable
                )
            except DaemonSilentError:
                raise
            except DaemonUnavailableError:
                close_all(fds.pop() for _ in range(len(fds)))
            connection = channel.wait(failed=connection)

    def _cancel(self, request_id: int, granted: list[int]) -> ReleaseRequest:
        # A hold that already has its object is spared, because that object will release it.
        spared = [hold_id for hold_id in granted if hold_id in self._jobs.finalisers]
        self._holds.forget(set(granted).difference(spared))
        cancellation = ReleaseRequest(abandoned_request_id=request_id, spared_hold_ids=spared)
        self._holds.cancellations.append(cancellation)
        self._post(cancellation)
        return cancellation

    def _releases(self, holds: list[HoldRelease], *, if_held: bool) -> Iterator[ReleaseRequest]:
        released = self._holds.release(holds)
        for start in range(0, len(released), _RELEASE_BATCH):
            yield ReleaseRequest(holds=released[start : start + _RELEASE_BATCH], if_held=if_held)

    def _post(self, release: ReleaseRequest) -> None:
        """Send a release on the lease's stream, which has no response."""
        channel, message = self._channel, OpenLeaseRequest(release=release)
        if not channel.ended and not channel.latest.stream.send(message, wait=False):
            self._jobs.submit(lambda: channel.latest.stream.send(message, wait=True))
