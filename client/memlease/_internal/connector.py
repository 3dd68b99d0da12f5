"""The part of a client that opens its lease, resolves device names, and finds its heaps."""

import math
import os
from pathlib import Path

from memlease._internal.heap.growth import Heap
from memlease._internal.heap.kinds import new_heap
from memlease._internal.lease.endpoint import Endpoint
from memlease._internal.lease.session import Session
from memlease_common import runtime
from memlease_common.deadline import Wait, within
from memlease_common.devices import ByName, Kind, placement
from memlease_common.drivers import cuda, probe
from memlease_common.drivers.cuda import Gpu
from memlease_common.errors import (
    DaemonSilentError,
    DaemonUnavailableError,
    InvalidArgumentError,
    NotFoundError,
    explained,
    quote,
)
from memlease_common.quota import EVERY_DEVICE, Quota, is_wire_key, tightest
from memlease_common.users import own_label_or_tenant
from memlease_common.v1.lease_pb2 import Hello

_TRANSPORTS = ("auto", "local", "grpc")


class Connector:
    """Keeps a usable session. It opens a new lease after a fork, or when the lease is lost."""

    def __init__(
        self,
        address: runtime.Address | None,
        transport: str,
        tenant: str,
        priority: int,
        quota: Quota,
    ) -> None:
        if transport not in _TRANSPORTS:
            raise InvalidArgumentError(
                f"transport must be one of {_TRANSPORTS}, not {quote(transport)}"
            )
        if not -(2**31) <= priority < 2**31:
            raise InvalidArgumentError(f"priority must be a 32-bit integer, not {quote(priority)}")
        caps = by_uuid(quota)
        label = own_label_or_tenant(tenant)
        self._hello = Hello(
            tenant=label, priority=priority, quota_bytes=caps.pop(EVERY_DEVICE, None)
        )
        self._hello.device_quota_bytes.update(caps)
        self._given, self._transport = runtime.given_address(address), transport
        self.closed = False
        self.heaps: dict[object, Heap] = ByName()  # Keyed by the caller's name for the device.
        self._adopt(self._open())

    @property
    def address(self) -> Path:
        return self._session.address

    def current_session(self) -> Session:
        """Return the latest session without waiting. Its memory is valid even with no daemon."""
        return self._session

    def session(self) -> Session:
        """Return a session that is ready for calls. It waits for a daemon that is restarting."""
        if self.closed:
            raise InvalidArgumentError("this client is closed: make a new one")
        old = self._session
        try:
            old.channel.wait()
        except DaemonUnavailableError:
            if old.usable or self.closed:
                raise
        else:
            return old
        # A lock could deadlock a signal handler, so threads race here and the first one wins.
        new = self._open()
        old.successors.append(new)
        if old.successors[0] is new:
            self._adopt(new)
            _close(old)
        if old.successors[0] is not new or self.closed:
            _close(new)
        return old.successors[0]

    def close(self) -> None:
        self.closed = True
        self.heaps.clear()
        within(runtime.daemon_timeout(), lambda: _close(self._session))

    def require_open(self) -> None:
        """Raise if the client has been closed. Waits call this regularly, so `close` ends them."""
        if self.closed:
            raise DaemonUnavailableError("this client was closed during the call: make a new one")

    def place(self, device: object) -> tuple[Kind, Gpu | None]:
        """Resolve a device name to a kind of memory and, for a GPU, to that GPU."""
        name = placement.resolve(device)
        if name.kind not in (Kind.GPU, Kind.ANY):
            return name.kind, None
        served = self.session().devices
        if name.kind is Kind.ANY:
            first = cuda.gpus()[:1] if len(served) > 1 else ()
            if not any(gpu.uuid in served for gpu in first):
                return Kind.CPU, None
        gpu = cuda.find_gpu(name.uuid or name.ordinal)
        if gpu.uuid not in served:
            raise NotFoundError(
                f"the daemon does not serve {gpu.name} ({gpu.uuid}), only {', '.join(served)}: "
                "start `memlease serve` where that GPU is visible, and check its log"
            )
        return Kind.GPU, gpu

    def heap(self, device: object) -> Heap:
        session = self.session()
        heap = self.heaps.get(device)
        if heap is None or heap.session is not session:
            kind, gpu = key = self.place(device)
            heap = session.heaps.get(key) or session.heaps.setdefault(
                key, new_heap(session, kind, gpu)
            )
            self.heaps[device] = heap
        return heap

    def _adopt(self, session: Session) -> None:
        self._session = session
        self.heaps.clear()
        session.jobs.on_collect(Connector, self, session.close_when_unused)

    def _open(self) -> Session:
        endpoint = Endpoint(self._given, use_grpc=self._transport == "grpc")
        # All attempts share a key, so a retry replaces any lease whose Welcome was lost.
        hello = Hello(pid=os.getpid(), key=os.urandom(16))
        hello.MergeFrom(self._hello)

        def start_daemon() -> None:  # Starting a daemon is exempt from the call's timeout.
            within(math.inf, lambda: endpoint.ensure_daemon(self.require_open))

        start_daemon()
        wait = Wait(runtime.daemon_timeout(), self.require_open)
        while True:
            try:
                return Session(endpoint, hello)
            except DaemonUnavailableError as error:  # It may be starting, or restarting.
                if isinstance(error, DaemonSilentError) or not wait.pause(0.01):
                    raise
            start_daemon()


def _close(session: Session) -> None:
    session.jobs.finalisers.pop(Connector, None)
    session.close()


def by_uuid(quota: Quota) -> Quota:
    """Replace this process's GPU numbers in a quota with UUIDs, without initialising CUDA."""

    def identify(device: str) -> str:
        if device == EVERY_DEVICE or is_wire_key(device):
            return device
        with explained("list the GPUs"):
            uuids = {f"gpu{ordinal}": uuid for ordinal, (uuid, _) in enumerate(probe.cards())}
        if device not in uuids:
            raise InvalidArgumentError(
                f"the quota names {device}, but this process sees {len(uuids)} GPUs: "
                "number them from gpu0, or write gpu=SIZE to limit every GPU"
            )
        return uuids[device]

    return tightest(*({identify(device): size} for device, size in quota.items()))
