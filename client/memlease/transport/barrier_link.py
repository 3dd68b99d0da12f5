"""`group_barrier` over gRPC. Importing this starts gRPC: see `claim_grpc`.

A call of its own can wait for a server that is late. A message on an open stream costs half as
much, so barriers in quick succession share one. It closes soon after the last, which leaves nothing
in flight when the process forks.
"""

import contextlib
import math
import queue
import threading
import time

from memlease._errors import DaemonUnavailableError
from memlease._shield import this_thread
from memlease._wire import BARRIER_GRACE
from memlease.transport.rpc import TcpChannel
from memlease.v1.barrier_pb2 import WaitAgainRequest, WaitRequest

_QUICK = 0.25  # Seconds between two barriers, and between two looks at a stream.


class BarrierLink(TcpChannel):
    def __init__(self, target: str) -> None:
        super().__init__(target)
        self.open_streams: set[_Stream] = set()  # So that a forked child finalises none.
        self.idle_streams: list[_Stream] = []
        self.last_release = -math.inf

    def wait(self, size: int, rank: int, seconds: float) -> None:
        request = WaitRequest(size=size, rank=rank, timeout_seconds=seconds)
        limit = seconds + BARRIER_GRACE
        try:
            if stream := self._take_stream():
                stream.wait(request, limit)
                self.idle_streams.append(stream)
            else:
                timeout = None if limit == math.inf else limit
                self.call("Wait", request, timeout=timeout, wait_for_ready=True)
        except BaseException:
            self.last_release = -math.inf
            raise
        self.last_release = time.monotonic()

    def _take_stream(self) -> "_Stream | None":
        if time.monotonic() - self.last_release > _QUICK:
            return None
        try:
            stream = self.idle_streams.pop()
        except IndexError:
            return _Stream(self)
        return None if stream.call.done() else stream  # Its server may be starting again.


class _Stream:
    """Whoever removes it from the link's idle streams has it to itself."""

    def __init__(self, link: BarrierLink) -> None:
        self._link = link
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._deadline = math.inf
        link.open_streams.add(self)
        self.call = link.open("WaitAgain", iter(self._outbox.get, None))
        threading.Thread(target=self._watch, name="memlease-barrier", daemon=True).start()

    def wait(self, request: WaitRequest, limit: float) -> None:
        try:
            self._deadline = time.monotonic() + limit - _QUICK
            self._outbox.put(WaitAgainRequest(wait=request).SerializeToString())
            interruption = this_thread.interruption
            with interruption.by(self.call.cancel) if interruption else contextlib.nullcontext():
                if self._link.read(self.call) is None:
                    raise DaemonUnavailableError("its server has stopped")
            self._deadline = math.inf
        except BaseException:
            self.call.cancel()
            raise

    def _watch(self) -> None:
        """gRPC has no deadline for one message."""
        link = self._link
        while not self.call.done() and time.monotonic() < self._deadline:
            time.sleep(_QUICK)
            if time.monotonic() - link.last_release > _QUICK:
                with contextlib.suppress(ValueError):
                    link.idle_streams.remove(self)
                    break
        self.call.cancel()
        self._outbox.put(None)
        link.open_streams.discard(self)
