"""A lease's calls and its stream, which go on through a restart of the daemon.

When the stream ends, a thread waits for the next daemon, takes the lease up there, and settles the
books with it. Calls wait for that, and are then made again so that they take effect once.
"""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from google.protobuf.message import Message

from memlease._internal.lease.hold_table import COUNTER_PAGE, HoldRelease, HoldTable
from memlease._internal.lease.jobs import JobQueue
from memlease._internal.lease.lock_file import LockFile
from memlease_common import deadline
from memlease_common.deadline import Wait
from memlease_common.errors import (
    DaemonSilentError,
    DaemonUnavailableError,
    DataLossError,
    Error,
    InvalidArgumentError,
    NotFoundError,
)
from memlease_common.tasks import POLL_SECONDS, spawn
from memlease_common.transport import Check, Stream, Transport
from memlease_common.transport.local import LocalTransport
from memlease_common.v1.lease_pb2 import Hello, Reclaim, Statement, Welcome
from memlease_common.v1.memory_pb2 import CloseLeaseRequest, OpenLeaseRequest, ReleaseRequest
from memlease_common.wire import MAX_DESCRIPTORS, REVISION, close_all, has_receipt

BATCH = 1000  # Holds in one message, which then fits one packet.
_POLL = 0.005
_SLOWEST_POLL = 0.25
_RESTART_SECONDS = 2.0  # For whoever runs the daemon to start it again, before a client does.


class Dialler(Protocol):
    def dial(self) -> tuple[Transport, LocalTransport]:
        """Raises at once if no daemon listens."""

    def revive(self, check: Check) -> None:
        """Starts a daemon, if that is this client's to do, and waits for it."""


class _Run(NamedTuple):
    """The lease with one daemon."""

    transport: Transport
    local: LocalTransport
    stream: Stream
    token: str

    def close(self) -> None:
        self.stream.close()
        self.transport.close()


class _Restarted(Exception):
    """Nobody knows what became of a call."""


class LeaseChannel:
    def __init__(self, dialler: Dialler, hello: Hello) -> None:
        self.usable = True  # Not once it is closed or lost, nor in a forked child.
        self.holds = HoldTable()
        self._dialler = dialler
        self._hello = Hello(least_revision=REVISION, wants_lock_file=True)
        self._hello.MergeFrom(hello)
        self._closed = self._ended = False
        self._request_ids = itertools.count(1)
        self._pending: set[int] = set()
        self._unstated: deque[ReleaseRequest] = deque(maxlen=64)
        self._lost_at = 0.0
        self._run, self.welcome = self._open()
        self._settled: _Run | None = None
        self._use(self._run)
        self._bidden: _Run | None = None  # Goodbye.

    def listen(self, jobs: JobQueue, answer: Callable[[Reclaim, Stream], object]) -> None:
        self._jobs, self._answer = jobs, answer
        spawn(self._listen)

    # Calls

    def call(self, method: str, request: Message) -> Any:
        if has_receipt(method, request):
            return self.obtain(method, request, lambda response, _: response)
        return self._exchange(self.wait(), method, request, [], 0)

    def obtain(self, method: str, request: Any, accept: Callable[[Any, list[int]], Any]) -> Any:
        """A call that grants something. If it or `accept` is cut short, the grant is undone."""
        timeout = getattr(request, "timeout_seconds", 0)
        until = min(time.monotonic() + timeout, deadline.current())
        while True:
            run, request_id = self.wait(), next(self._request_ids)
            if timeout and (left := until - time.monotonic()) < timeout - POLL_SECONDS:
                request = type(request).FromString(request.SerializeToString())
                request.timeout_seconds = max(left, 0)
            fds: list[int] = []
            granted: list[int] | None = None
            try:
                self._pending.add(request_id)
                response = self._exchange(run, method, request, fds, request_id)
                granted = self.holds.enter(method, request, response, fds)
                if fds and self._run is not run:  # The new daemon may have gone without these.
                    raise _Restarted
                return accept(response, fds)
            except BaseException as error:
                undo = self._abandon(method, request_id, granted or [])
                lost = granted is not None and isinstance(error, DataLossError | NotFoundError)
                if not (isinstance(error, _Restarted) or (lost and self._run is not run)):
                    raise
            finally:
                self._pending.discard(request_id)
                close_all(fds)
            self.call("Release", undo)

    def release(self, holds: list[HoldRelease]) -> None:
        """Returns once they are off the books. With no daemon, they will be when one is back."""
        unheard = deque(self._releases(holds, if_held=True))
        try:
            while unheard and self._try("Release", unheard[0]):
                unheard.popleft()
        finally:
            for request in unheard:
                self._post(request)

    def release_soon(self, holds: list[HoldRelease]) -> None:
        """Never blocks."""
        for request in self._releases(holds, if_held=False):
            self._post(request)

    def wait(self, old: _Run | None = None, since: float | None = None) -> _Run:
        """For a daemon that has the lease, and is not the one that `old` was with."""
        if (run := self._settled) is not None and run is not old and self.usable:
            return run
        local, revived = self._run.local, False
        wait = Wait(local.timeout, self.require_usable)
        wait.since = since or wait.since
        while (run := self._settled) is None or run is old or not self.usable:
            if not wait.pause(_POLL):
                raise local.gone()
            now = time.monotonic()
            away = now - (wait.since if self._settled else self._lost_at)
            if not revived and away > min(_RESTART_SECONDS, local.timeout / 2):
                revived = True
                self._dialler.revive(self.require_usable)
                wait.since += time.monotonic() - now
        return run

    def require_usable(self) -> None:
        """Every wait calls this now and then, so all of them end with the lease."""
        if not self.usable:
            raise DaemonUnavailableError(
                "this lease has ended: if its client was closed, make a new one. If not, the "
                "daemon that has started does not know it: try again"
            )

    def has_daemon(self) -> bool:
        """For what can do without. It waits out a restart, but only once for each outage."""
        try:
            self.wait(since=self._lost_at)
        except DaemonUnavailableError:
            return False
        return True

    def _exchange(
        self, run: _Run, method: str, request: Message, fds: list[int], request_id: int
    ) -> Any:
        while True:
            try:
                return run.transport.call(
                    method, request, fds, run.token, request_id, self.require_usable
                )
            except DaemonSilentError:
                raise
            except DaemonUnavailableError:
                pass
            run = self.wait(run)
            if request_id and not has_receipt(method, request):
                raise _Restarted

    def _try(self, method: str, request: Message) -> bool:
        if (run := self._settled) is None or self._ended:
            return False
        try:
            run.transport.call(method, request, [], run.token)
        except DaemonUnavailableError:
            return False
        return True

    def _abandon(self, method: str, request_id: int, granted: list[int]) -> ReleaseRequest:
        # A hold that has its object by now will be released with that.
        watches = self._jobs.watches
        owned = [key for key in list(watches) if isinstance(key, int)][-BATCH:]
        self.holds.strike([hold_id for hold_id in granted if hold_id not in watches])
        undo = ReleaseRequest(abandoned_request_id=request_id, spared_hold_ids=owned)
        if method in ("CreateBuffer", "LendBlock"):  # No statement shows a draft, or what is sent.
            self._unstated.append(undo)
        self._post(undo)
        return undo

    def _releases(self, holds: list[HoldRelease], *, if_held: bool) -> Iterator[ReleaseRequest]:
        said = self.holds.give_up(holds)
        for start in range(0, len(said), BATCH):
            yield ReleaseRequest(holds=said[start : start + BATCH], if_held=if_held)

    def _post(self, release: ReleaseRequest) -> None:
        request = OpenLeaseRequest(release=release)
        if not self._ended and not self._run.stream.send(request, wait=False):
            self._jobs.submit(lambda: self._run.stream.send(request, wait=True))

    # The stream

    def _greet(self, fds: list[int]) -> tuple[_Run, Welcome]:
        transport, local = self._dialler.dial()
        with contextlib.ExitStack() as undo:
            undo.callback(transport.close)
            stream = transport.open_stream()
            undo.callback(stream.close)
            stream.send(OpenLeaseRequest(hello=self._hello), wait=True)
            # To give up on a slow daemon that has taken the lease up would be to end the lease.
            welcome = stream.receive(fds, patient=self._hello.resume).welcome
            undo.pop_all()
        return _Run(transport, local, stream, welcome.lease_token), welcome

    def _open(self) -> tuple[_Run, Welcome]:
        fds: list[int] = []
        try:
            run, welcome = self._greet(fds)
            self.holds.keep(COUNTER_PAGE, fds[0], essential=True)
            self.lock_file = LockFile(fds.pop() if fds[1:] else None)
        finally:
            close_all(fds)
        self._hello.resume = True
        return run, welcome

    def _use(self, run: _Run) -> None:
        """Calls can be made from now on, the native core's too."""
        self.holds.connect(os.fsencode(run.local.path), run.token, run.local.timeout)
        self._settled = run

    def _listen(self) -> None:
        while not self._ended:
            run = self._run
            try:
                while not self._ended:
                    self._hear(run, run.stream.receive([], patient=True))
            except Error:
                if self._settled:
                    self._lost_at, self._settled = time.monotonic(), None
            self.holds.disconnect()
            run.close()
            self._resume()

    def _hear(self, run: _Run, message: Any) -> None:
        if message.HasField("reclaim"):
            self._jobs.submit(lambda: self._answer(message.reclaim, run.stream))
        elif message.HasField("statement"):
            self._settle(run, message.statement)
        elif message.goodbye:
            self.end()

    def _resume(self) -> None:
        while not self._ended:
            try:
                # From here on releases go to the new daemon. The ledger has all the earlier ones.
                self._run, _ = self._greet([])
            except (NotFoundError, InvalidArgumentError):
                self.end()
            except Error:
                time.sleep(min(_POLL + (time.monotonic() - self._lost_at) / 50, _SLOWEST_POLL))
            else:
                if self._ended:
                    self._run.close()
                return

    def _settle(self, run: _Run, statement: Statement) -> None:
        answered = [hold for hold in statement.holds if hold.request_id not in self._pending]
        unheld = ReleaseRequest(holds=self.holds.corrections(answered))
        run.stream.send(OpenLeaseRequest(release=unheld), wait=True)
        wanted = [hold.id for hold in statement.holds if hold.descriptor_wanted]
        wanted += [COUNTER_PAGE] * statement.last
        for start in range(0, len(wanted), MAX_DESCRIPTORS):
            found = {i: self.holds.descriptor(i) for i in wanted[start : start + MAX_DESCRIPTORS]}
            fds = {hold_id: fd for hold_id, fd in found.items() if fd is not None}
            with contextlib.suppress(Error):  # If this daemon has died too, the stream will say so.
                run.local.give_back(run.token, fds)
            close_all(fds.values())
        if statement.last:
            for undo in list(self._unstated):
                run.stream.send(OpenLeaseRequest(release=undo), wait=True)
            run.stream.send(OpenLeaseRequest(settled=True), wait=True)
            self._use(run)
            if self._closed:
                self._try("CloseLease", CloseLeaseRequest())

    # Ending

    def close(self) -> None:
        """Takes the lease off the books. Its views go on holding until `hang_up`."""
        self._closed, self.usable = True, False
        self._try("CloseLease", CloseLeaseRequest())

    def hang_up(self) -> bool:
        """Repeat it until it is true. A daemon that died before it heard would keep the lease."""
        run = self._settled
        if run and run is not self._bidden and not self._ended:
            self._bidden = run
            run.stream.send(OpenLeaseRequest(goodbye=True), wait=True)
        return self._ended

    def drop(self) -> None:
        """In place of `listen`."""
        self.end()
        self._run.close()

    def end(self) -> None:
        self._ended, self.usable = True, False
        self.holds.end()
        self.holds.clear()
        self.lock_file.close()
