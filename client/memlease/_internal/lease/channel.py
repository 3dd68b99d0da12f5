"""A lease's connection to its daemon, which is replaced when the daemon restarts.

A helper thread reads the lease's stream. When the stream ends, that thread waits for the next
daemon, resumes the lease there, and reconciles the client's holds with the daemon's catalogue.
"""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import Message

from memlease._internal.lease import process
from memlease._internal.lease.endpoint import Endpoint
from memlease._internal.lease.hold_table import COUNTER_PAGE, HoldTable
from memlease._internal.lease.lock_file import LockFile
from memlease_common.deadline import Wait
from memlease_common.errors import (
    DaemonUnavailableError,
    Error,
    InvalidArgumentError,
    NotFoundError,
)
from memlease_common.tasks import spawn
from memlease_common.transport import Stream, Transport
from memlease_common.transport.local import LocalTransport
from memlease_common.v1.lease_pb2 import Hello, Reclaim, Statement, Welcome
from memlease_common.v1.memory_pb2 import CloseLeaseRequest, OpenLeaseRequest
from memlease_common.v1.region_pb2 import Regions
from memlease_common.wire import MAX_DESCRIPTORS, REVISION, close_all

_POLL_SECONDS = 0.005
_SLOWEST_POLL_SECONDS = 0.25
_RESTART_SECONDS = 2.0  # How long a supervisor has to restart the daemon before a client does.


class Connection(NamedTuple):
    """The lease's connection to one run of the daemon."""

    transport: Transport
    local: LocalTransport
    stream: Stream
    token: str

    def close(self) -> None:
        self.stream.close()
        self.transport.close()


class LeaseChannel:
    """A lease's connection. Creating it opens the lease, so call `listen` or `abort` next."""

    def __init__(self, endpoint: Endpoint, hello: Hello) -> None:
        self.usable = True  # False once the lease is closed or lost, and in a forked child.
        self.ended = False  # True once nothing more can be sent, not even a release.
        self.holds = HoldTable()
        self._endpoint = endpoint
        self._hello = Hello(
            least_revision=REVISION, wants_lock_file=True, command=process.command()
        )
        self._hello.MergeFrom(hello)
        self._closed = False
        self._regions: OpenLeaseRequest | None = None
        self._disconnected_at = 0.0
        self._ready: Connection | None = None  # The latest connection, once it is reconciled.
        self._goodbye_sent_to: Connection | None = None

        fds: list[int] = []
        try:
            self.latest, self.welcome = self._connect(fds)
            self.holds.keep(COUNTER_PAGE, fds[0], essential=True)
            self.lock_file = LockFile(fds.pop() if fds[1:] else None)
        finally:
            close_all(fds)
        self._hello.resume = True
        self._make_ready(self.latest)

    @property
    def ready(self) -> Connection | None:
        """The connection, if calls can use it now."""
        return self._ready if self.usable else None

    def listen(self, on_reclaim: Callable[[Reclaim, Stream], object]) -> None:
        """Start the thread that reads the stream. `on_reclaim` must not block."""
        spawn(lambda: self._listen(on_reclaim))

    def wait(self, failed: Connection | None = None, since: float | None = None) -> Connection:
        """Return a connection that is ready for calls, and wait for one during a restart.

        `failed` is a connection that the caller has found broken. The timeout counts from `since`.
        """
        if (ready := self._ready) is not None and ready is not failed and self.usable:
            return ready
        local, started_daemon = self.latest.local, False
        wait = Wait(local.timeout, self.require_usable)
        wait.since = since or wait.since
        while (ready := self._ready) is None or ready is failed or not self.usable:
            if not wait.pause(_POLL_SECONDS):
                raise local.gone()
            now = time.monotonic()
            outage = now - (wait.since if self._ready else self._disconnected_at)
            if not started_daemon and outage > min(_RESTART_SECONDS, local.timeout / 2):
                started_daemon = True
                self._endpoint.ensure_daemon(self.require_usable)
                wait.since += time.monotonic() - now
        return ready

    def require_usable(self) -> None:
        """Raise if the lease has ended. Every wait calls this regularly, and so ends with it."""
        if not self.usable:
            raise DaemonUnavailableError(
                "this lease has ended: if its client was closed, make a new one. Otherwise the "
                "daemon has restarted and could not recover the lease: try again"
            )

    def has_daemon(self) -> bool:
        """Return whether a daemon is connected. It waits for a restart only once per outage."""
        try:
            self.wait(since=self._disconnected_at)
        except DaemonUnavailableError:
            return False
        return True

    def try_call(self, method: str, request: Message) -> bool:
        """Make a call that is safe to repeat. Return False at once if there is no daemon."""
        if (ready := self._ready) is None or self.ended:
            return False
        try:
            ready.transport.call(method, request, [], ready.token)
        except DaemonUnavailableError:
            return False
        return True

    def report_regions(self, regions: Regions) -> None:
        """Tell this daemon and every later one about the lease's regions. It may block."""
        self._regions = OpenLeaseRequest(regions=regions)
        if not self.ended:
            self.latest.stream.send(self._regions, wait=True)

    # Reconnecting

    def _connect(self, fds: list[int]) -> tuple[Connection, Welcome]:
        transport, local = self._endpoint.connect()
        with contextlib.ExitStack() as undo:
            undo.callback(transport.close)
            stream = transport.open_stream()
            undo.callback(stream.close)
            stream.send(OpenLeaseRequest(hello=self._hello), wait=True)
            # A slow daemon may have resumed the lease already, and a timeout would then end it.
            welcome = stream.receive(fds, forever=self._hello.resume).welcome
            undo.pop_all()
        return Connection(transport, local, stream, welcome.lease_token), welcome

    def _make_ready(self, connection: Connection) -> None:
        """Let calls use the connection, including the calls that native code makes."""
        local = connection.local
        self.holds.connect(os.fsencode(local.path), connection.token, local.timeout)
        self._ready = connection

    def _listen(self, on_reclaim: Callable[[Reclaim, Stream], object]) -> None:
        while not self.ended:
            connection = self.latest
            try:
                while not self.ended:
                    message = connection.stream.receive([], forever=True)
                    if message.HasField("reclaim"):
                        on_reclaim(message.reclaim, connection.stream)
                    elif message.HasField("statement"):
                        self._reconcile(connection, message.statement)
                    elif message.goodbye:
                        self.end()
            except Error:
                if self._ready:
                    self._disconnected_at, self._ready = time.monotonic(), None
            self.holds.disconnect()
            connection.close()
            self._reconnect()

    def _reconnect(self) -> None:
        while not self.ended:
            try:
                # Later releases go to the new daemon. Reconciling covers all the earlier ones.
                self.latest, _ = self._connect([])
            except (NotFoundError, InvalidArgumentError):  # The daemon does not know the lease.
                self.end()
            except Error:
                outage = time.monotonic() - self._disconnected_at
                time.sleep(min(_POLL_SECONDS + outage / 50, _SLOWEST_POLL_SECONDS))
            else:
                if self.ended:
                    self.latest.close()
                return

    def _reconcile(self, connection: Connection, statement: Statement) -> None:
        """Answer one part of the new daemon's list of this lease's holds."""
        for release in self.holds.missed_releases(statement):
            connection.stream.send(OpenLeaseRequest(release=release), wait=True)
        wanted = [hold.id for hold in statement.holds if hold.descriptor_wanted]
        wanted += [COUNTER_PAGE] * statement.last
        for start in range(0, len(wanted), MAX_DESCRIPTORS):
            found = {i: self.holds.descriptor(i) for i in wanted[start : start + MAX_DESCRIPTORS]}
            fds = {hold_id: fd for hold_id, fd in found.items() if fd is not None}
            with contextlib.suppress(Error):  # If this daemon has died too, the stream will end.
                connection.local.return_descriptors(connection.token, fds)
            close_all(fds.values())
        if statement.last:
            if self._regions:
                connection.stream.send(self._regions, wait=True)
            connection.stream.send(OpenLeaseRequest(settled=True), wait=True)
            self._make_ready(connection)
            if self._closed:
                self.try_call("CloseLease", CloseLeaseRequest())

    # Ending

    def close(self) -> None:
        """Close the lease. Its views keep holding their buffers until `say_goodbye`."""
        self._closed, self.usable = True, False
        self.try_call("CloseLease", CloseLeaseRequest())

    def say_goodbye(self) -> bool:
        """Ask the daemon to end the lease, and return whether it has confirmed that.

        Repeat it until it returns True: the daemon may die first, and the next would keep the
        lease.
        """
        ready = self._ready
        if ready and ready is not self._goodbye_sent_to and not self.ended:
            self._goodbye_sent_to = ready
            ready.stream.send(OpenLeaseRequest(goodbye=True), wait=True)
        return self.ended

    def abort(self) -> None:
        """End a lease for which `listen` was never called."""
        self.end()
        self.latest.close()

    def end(self) -> None:
        """Stop using the lease, without telling the daemon."""
        self.ended, self.usable = True, False
        self.holds.end()
        self.holds.clear()
        self.lock_file.close()
