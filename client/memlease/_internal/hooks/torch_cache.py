"""Charging and reclaiming the GPU and pinned memory that PyTorch caches.

client/native/budget.hpp charges each of PyTorch's allocations to the default client's lease.
PyTorch's allocator cannot call Python, so a thread here reconnects to the daemon on its behalf, and
reports how much of the cache is idle.
"""

import atexit
import contextlib
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from memlease._internal import default, native, streams
from memlease._internal.connector import Connector
from memlease._internal.hooks import serving
from memlease._internal.lease.jobs import warn
from memlease._internal.lease.session import Session
from memlease_common import fork
from memlease_common.devices import HOST
from memlease_common.drivers import cuda, probe
from memlease_common.errors import DaemonUnavailableError, Error
from memlease_common.tasks import spawn

_GPU_SLOTS = range(native.FIRST_GPU, native.SLOTS)
_REFRESH_MILLISECONDS = 250
_GRANT_SECONDS = 0.005  # A request that takes longer is probably waiting for memory.

_empty_cache = getattr(torch._C, "_cuda_emptyCache", None)  # The original, before it is wrapped.


class _Cache:
    """The accounting for PyTorch's caches in this process. A forked child starts a new one."""

    def __init__(self) -> None:
        self.devices: dict[int, str] = {}  # For each slot that is charged, its device's id.
        self.exiting = False
        self.emptying = threading.RLock()
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._watched = False

    def add(self, devices: dict[int, str], session: Session) -> None:
        """Start to charge for these devices, and move all existing charges to this lease."""
        with self._lock:
            new = {slot: device for slot, device in devices.items() if slot not in self.devices}
            self.devices = self.devices | new
            if session is not self._session:
                if self._session:
                    self._session.framework_cache = None
                self._session, session.framework_cache, new = session, self, self.devices
            for slot, device in new.items():
                _move_budget(slot, device, session)
            self.watch()

    def watch(self) -> None:
        with self._lock:
            if not self._watched:
                wake = os.eventfd(0, os.EFD_CLOEXEC)
                native.set_wake_fd(wake)
                self._watched = True
                spawn(lambda: self._watch(wake))

    def close(self) -> None:
        """Detach from a lease that is ending. Its quota still applies until there is a new one."""
        with self._lock:
            if session := self._session:
                self._session = session.framework_cache = None
                for slot, device in self.devices.items():
                    native.move_budget(slot, None, device, 1, 0, session.quota_on(device))

    def refresh(self) -> None:
        """Recount the idle bytes, unless the allocator is locked while it waits for the daemon."""
        for slot in self.devices:
            if slot == native.PINNED:
                # Some PyTorch versions never count pinned frees, so all of it may be idle.
                native.set_budget_idle(slot, native.budget_size(slot))
            elif not native.torch_is_waiting():
                native.set_budget_idle(slot, idle_bytes(slot - native.FIRST_GPU))

    def empty(self, device_id: str | None) -> None:
        for slot, device in self.devices.items():
            if device_id not in (None, device) or not native.budget_size(slot):
                continue
            if slot != native.PINNED:
                empty_gpu(slot - native.FIRST_GPU)
            elif _empty(torch._C._host_emptyCache):
                self.refresh()

    def _watch(self, wake: int) -> None:
        """Recount the idle bytes regularly, and reconnect when native code signals `wake`."""
        poll, needs_lease = select.poll(), False
        poll.register(wake, select.POLLIN)
        while not self.exiting:
            if poll.poll(_REFRESH_MILLISECONDS):
                needs_lease = bool(os.eventfd_read(wake))
            with contextlib.suppress(Error):
                # C++ code can initialise CUDA without running PyTorch's Python callbacks.
                uses_gpus = needs_lease and any(map(native.budget_size, _GPU_SLOTS))
                if uses_gpus or (needs_lease and native.budget_size(native.PINNED)):
                    self.add(_gpus() if uses_gpus else {}, _default_session())
                needs_lease = False
                for slot in self.devices:
                    native.charge_credit(slot)
                self.refresh()


_cache = _Cache()


def library(name: str) -> str:
    return str(Path(torch.__file__).parent / "lib" / f"lib{name}.so")


def charge_gpus() -> None:
    """Start to charge for GPU memory. The client connects when PyTorch initialises CUDA."""

    def connect() -> None:
        try:
            _cache.add(_gpus(), _default_session())
        except DaemonUnavailableError as error:
            warn(f"PyTorch continues within its quota, and is charged once a daemon runs: {error}")

    for slot in _GPU_SLOTS:
        native.move_budget(slot, None, "", 1, 0, serving.quota_on_gpus())
    _cache.watch()
    torch.cuda._lazy_call(connect)


def charge_pinned() -> None:
    _cache.add({native.PINNED: HOST}, _default_session())


@contextlib.contextmanager
def yielding_gil() -> Iterator[None]:
    """Make this thread release the GIL whenever it waits for the lock of PyTorch's allocator."""
    before = native.yield_gil_to_allocator(True)
    try:
        yield
    finally:
        native.yield_gil_to_allocator(before)


def idle_bytes(ordinal: int) -> int:
    # Other backends are charged for each tensor, so nothing that is charged is idle.
    if torch.cuda.get_allocator_backend() != "native":
        return 0
    with yielding_gil():
        stats = torch._C._cuda_memoryStats(ordinal)
    reserved, allocated = (stats[key]["all"] for key in ("reserved_bytes", "allocated_bytes"))
    return int(reserved["current"] - allocated["current"])


def trim_budgets() -> None:
    for slot in _cache.devices if not native.torch_is_waiting() else ():
        native.trim_budget(slot)


def is_allocator_free() -> bool:
    """Return whether it is safe to call PyTorch's allocator.

    It is not safe while a thread holds the allocator's lock and waits for the daemon, because the
    daemon may in turn be waiting for the caller.
    """
    deadline = time.monotonic() + _GRANT_SECONDS
    while native.torch_is_waiting() and time.monotonic() < deadline:
        time.sleep(_GRANT_SECONDS / 20)
    return not native.torch_is_waiting()


def empty_gpu(ordinal: int) -> None:
    """Empty PyTorch's cache on this GPU. PyTorch also empties it on every other GPU."""

    def empty() -> None:
        # Without a current device, freeing would create a context on the first GPU.
        with torch.cuda.device(ordinal):
            _empty_cache()  # type: ignore[misc]

    if _empty(empty):
        _cache.refresh()


def _empty(empty: Callable[[], None]) -> bool:
    """Call `empty` if it is safe now, and return whether it was called.

    Freeing waits for the GPU, which would invalidate a graph capture that is in progress.
    """
    in_use = [gpu for gpu in cuda.gpus() if gpu.has_context()]
    with _cache.emptying, streams.blocking_captures(in_use) as blocked:
        if not (blocked and cuda.gpus()) or _cache.exiting or not is_allocator_free():
            return False
        empty()
    trim_budgets()
    return True


def _gpus() -> dict[int, str]:
    return {slot: uuid for slot, (uuid, _) in zip(_GPU_SLOTS, probe.cards(), strict=False)}


def _default_session() -> Session:
    return default.connector().session()


def _move_budget(slot: int, device: str, session: Session) -> None:
    limit = session.quota_on(device)
    if served := session.devices.get(device):
        limit = min(limit, served.capacity_bytes)
        counter = session.counter(device)
        native.move_budget(
            slot, session.channel.holds, device, served.granule_bytes, counter, limit
        )
        native.charge_credit(slot)
    else:
        native.move_budget(slot, None, device, 1, 0, limit)
        warn(
            f"the daemon does not serve gpu{slot - native.FIRST_GPU}, so PyTorch's memory there is "
            "not charged, and only this process's own quota caps it: run `memlease doctor`"
        )


def _follow_default(connector: Connector) -> None:
    if _cache.devices:
        _cache.add({}, connector.session())


def _stop() -> None:
    """Stop calling PyTorch at exit, since it aborts if a call returns while Python shuts down."""
    with _cache.emptying:
        _cache.exiting = True


def _reset_after_fork() -> None:
    global _cache
    _cache = _Cache()


default.listeners.append(_follow_default)
atexit.register(_stop)
fork.register(fork.InChild.RESET_TORCH_CACHE, _reset_after_fork)
