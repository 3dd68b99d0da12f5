"""One lease: its calls, what it keeps, and answering the daemon when that asks for memory."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from memlease import _pages
from memlease._agent import Agent, Later
from memlease._errors import DaemonUnavailableError, Error
from memlease._registry import Registry
from memlease._shield import Interruption
from memlease._wire import COUNTER_PAGE_BYTES, close_all
from memlease.transport import Link
from memlease.v1.lease_pb2 import Hello, Reclaim, ReleasedHold
from memlease.v1.memory_pb2 import CloseLeaseRequest, OpenLeaseRequest, ReleaseRequest

_MAX_KEPT = 4096  # Idle mappings and views. Linux allows a process 65,530 mappings by default.
_MAX_UNWANTED = 4096
_BATCH = 1000  # Holds in one message, which then fits one packet.

sessions: "Registry[Session]" = Registry()


class Session:
    def __init__(self, address: Path, link: Link, hello: Hello) -> None:
        self.address = address
        self.usable = True  # False once it is closed, the daemon has gone, or in a forked child.
        self.inherited = False
        self.forks = 0
        self.successors: list[Session] = []
        self.heaps: dict[object, Any] = {}
        self.mappings: Registry[Any] = Registry()
        self.views: Registry[Any] = Registry()
        self.kept: dict[int, object] = {}  # By hold, until the daemon asks or there are too many.
        self.on_ask: dict[int, Callable[[], object]] = {}  # By hold.

        self._link = link
        self._closed = False
        self._unwanted: dict[int, None] = {}
        self._request_ids = itertools.count(1)
        self._stream = link.open_stream()
        fds: list[int] = []
        try:
            self._stream.send(OpenLeaseRequest(hello=hello), wait=True)
            welcome = self._stream.receive(fds, patient=False).welcome
            self._counters = _pages.map_shared(fds[0], COUNTER_PAGE_BYTES, writable=True)
        except BaseException:
            self._stream.close()
            link.close()
            raise
        finally:
            close_all(fds)
        self._token = welcome.lease_token
        self.devices = {device.id: device for device in welcome.devices}
        self.agent = Agent()
        threading.Thread(target=self._listen, name="memlease-listener", daemon=True).start()
        sessions[id(self)] = self

    def counter(self, device_id: str) -> int:
        """The address where the daemon reads this device's live bytes."""
        return self._counters + 8 * list(self.devices).index(device_id)

    # Calls

    def call(self, method: str, request: Message) -> Any:
        return self._link.call(method, request, [], self._token)

    def obtain(self, method: str, request: Message, accept: Callable[[Any, list[int]], Any]) -> Any:
        """A call that grants something. If it or `accept` is cut short, the grant is undone."""
        request_id = next(self._request_ids)
        fds: list[int] = []
        try:
            return accept(self._link.call(method, request, fds, self._token, request_id), fds)
        except BaseException:
            # A hold that has its object by now will be released with that.
            owned = [key for key in list(self.agent.watches) if isinstance(key, int)][-_BATCH:]
            undo = ReleaseRequest(abandoned_request_id=request_id, spared_hold_ids=owned)
            self._post(OpenLeaseRequest(release=undo))
            raise
        finally:
            close_all(fds)

    def release(self, holds: list[ReleasedHold]) -> None:
        """Returns once they are off the books."""
        with Interruption():  # One that never fires: this memory is unmapped already.
            for release in _batches(holds):
                self.call("Release", release)

    def release_soon(self, hold_id: int, direct: bool = False) -> None:
        """Never blocks."""
        request = OpenLeaseRequest()
        request.release.holds.add(id=hold_id, direct=direct)
        self._post(request)

    def _post(self, request: OpenLeaseRequest) -> None:
        if not self.inherited and not self._stream.send(request, wait=False):
            self.agent.submit(lambda: self._stream.send(request, wait=True))

    # Holds

    def when_asked(self, hold_id: int, action: Callable[[], object]) -> None:
        """`action` must not block."""
        self.on_ask[hold_id] = action
        self._catch_up(hold_id)

    def _catch_up(self, hold_id: int) -> None:
        """A Reclaim can overtake the response that granted the hold."""
        if hold_id in self._unwanted or self._closed:
            self._give_up(hold_id)

    def _give_up(self, hold_id: int) -> None:
        self.kept.pop(hold_id, None)
        if action := self.on_ask.pop(hold_id, None):
            action()

    def keep(self, hold_id: int, thing: object) -> None:
        self.kept[hold_id] = thing
        self._catch_up(hold_id)
        if len(self.kept) > _MAX_KEPT:
            for oldest in list(self.kept)[: _MAX_KEPT // 8]:
                self.kept.pop(oldest, None)

    def trim(self, device_id: str | None, wanted: int = 2**63) -> list[ReleasedHold]:
        """Unmaps idle heap memory. It is the caller's to release."""
        holds: list[ReleasedHold] = []
        for heap in list(self.heaps.values()):
            if wanted > 0 and device_id in (None, heap.device_id):
                before = heap.backed_bytes
                holds += heap.trim(wanted)
                wanted -= max(before - heap.backed_bytes, 0)
        return holds

    def _listen(self) -> None:
        try:
            while True:
                reclaim = self._stream.receive([], patient=True).reclaim
                self.agent.submit(functools.partial(self._answer, reclaim))
        except Error:
            self.usable = False

    def _answer(self, reclaim: Reclaim) -> None:
        try:
            self._let_go(reclaim.hold_ids)
            self.agent.catch_up()
            for device_id, wanted in reclaim.heap_bytes.items():
                for release in _batches(self.trim(device_id, wanted)):
                    self._stream.send(OpenLeaseRequest(release=release), wait=True)
        finally:
            # As a job, so that it follows those that letting go has just submitted.
            answer = OpenLeaseRequest(answered_reclaim_id=reclaim.id)
            self.agent.submit(lambda: self._stream.send(answer, wait=True))

    def _let_go(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            self._unwanted[hold_id] = None
            self._give_up(hold_id)
        for oldest in list(self._unwanted)[:-_MAX_UNWANTED]:
            del self._unwanted[oldest]

    # Ending

    def close(self) -> None:
        """Ends the lease now. Arrays that are alive stay valid, and views go on holding."""
        if self._closed or self.inherited:
            return
        self._closed = True
        was_usable, self.usable = self.usable, False
        self.kept.clear()
        try:
            holds = self.trim(None)
            if was_usable:
                with contextlib.suppress(DaemonUnavailableError):
                    self.release(holds)
                    self.call("CloseLease", CloseLeaseRequest())
        finally:
            for heap in list(self.heaps.values()):
                heap.retire()
            self.heaps.clear()
            self.on_ask.clear()
            self.agent.submit(self._hang_up)

    def close_when_unused(self) -> None:
        """Its client has been collected. Never blocks."""

        def close() -> None:
            self.kept.clear()
            if self.views or any(heap.live_bytes for heap in list(self.heaps.values())):
                raise Later
            self.close()

        if not self._closed and not self.inherited:
            self.agent.submit(close)

    def _hang_up(self) -> None:
        self.agent.catch_up()
        if self.agent.watches:
            raise Later
        self._stream.close()
        self._link.close()
        _pages.unmap(self._counters, COUNTER_PAGE_BYTES)
        self.agent.stop()


def _batches(holds: list[ReleasedHold]) -> list[ReleaseRequest]:
    return [ReleaseRequest(holds=holds[i : i + _BATCH]) for i in range(0, len(holds), _BATCH)]


def _count_fork() -> None:
    for session in sessions.alive():
        session.forks += 1


def _disinherit() -> None:
    for session in sessions.alive():
        session.usable, session.inherited = False, True
        session.successors = []
        session.kept.clear()  # Or the child would pin memory that it has no use for.


os.register_at_fork(before=_count_fork, after_in_child=_disinherit)
