"""The span of a program in which arrays are watched, and a ledger for each device meanwhile."""

import contextlib
import copy
import importlib
import sys
import threading
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Generic, TypeVar

from memlease._internal import native
from memlease._internal.connector import Connector
from memlease._internal.heap.growth import Heap
from memlease._internal.training.storage.tracker import Ledger, Report
from memlease_common import fork
from memlease_common.errors import InUseError, OutOfMemoryError

L = TypeVar("L", bound=Ledger)

HOST = -1  # Devices go by ordinal here, as they do in the frameworks.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope[Ledger]] = []  # Innermost last. Only that one watches.


this_thread = _Thread()


class Scope(Generic[L]):
    """Between steps a ledger lives only as long as some array that it may have to bring back."""

    def __init__(self, new_ledger: Callable[[int], L | None], *, recomputes: bool = True) -> None:
        self.recomputes = recomputes
        self.report = Report()
        self.watching = False
        self.ledgers: weakref.WeakValueDictionary[int, L] = weakref.WeakValueDictionary()
        self._new_ledger = new_ledger
        self._in_step: dict[int, L | None] = {}
        self._exits: contextlib.ExitStack | None = None
        self._unseen: dict[int, int] = {}  # What each device's ledger set aside in the last step.
        self._shortfall: OutOfMemoryError | None = None
        _torch_adapter()

    @property
    def is_open(self) -> bool:
        return self._exits is not None

    def ledger(self, device: int) -> L | None:
        """None for a device that is not managed."""
        try:
            return self._in_step[device]
        except KeyError:
            ledger = self.ledgers.get(device) or self._new_ledger(device)
        if ledger:
            self.ledgers[device] = ledger
        if self.watching:
            if ledger:
                with ledger.lock:
                    ledger.unseen_before = self._unseen.get(device, 0)
                    ledger.begin(self.report)
            self._in_step[device] = ledger
        return ledger

    def open(self) -> None:
        if self.is_open:
            raise InUseError(
                "this step has begun already: end it first, or make one for each thread"
            )
        self.report, scopes = Report(), this_thread.scopes
        self._shortfall = None
        with contextlib.ExitStack() as exits:
            exits.callback(native.set_in_step, bool(scopes))
            native.set_in_step(True)
            if scopes:
                exits.callback(scopes[-1]._resume)
                scopes[-1]._pause(completed=False)
            exits.callback(scopes.remove, self)  # type: ignore[arg-type]
            scopes.append(self)  # type: ignore[arg-type]
            if adapter := _torch_adapter():
                adapter.watch(self, exits)
            self._resume()
            self._exits = exits.pop_all()

    def close(self, *, completed: bool) -> None:
        if self._exits is None:
            return
        if this_thread.scopes[-1:] != [self]:
            raise InUseError("end a step on the thread that began it, and the innermost first")
        exits, self._exits = self._exits, None
        with exits:
            self._pause(completed=completed)
        if completed and self._shortfall:
            raise copy.copy(self._shortfall)  # A traceback on the original would keep its frames.

    def _resume(self) -> None:
        self.watching = True
        for device in list(self.ledgers):
            self.ledger(device)

    def _pause(self, *, completed: bool) -> None:
        self.watching, ledgers, self._in_step = False, self._in_step, {}
        for device, ledger in ledgers.items():
            if ledger is None:
                continue
            with ledger.lock:
                self._unseen[device] = ledger.unseen
                self._shortfall = self._shortfall or ledger.shortfall()
                if adapter := _torch_adapter():
                    adapter.unwatch(ledger)
                ledger.end(completed=completed and not ledger.overrun)


def _torch_adapter() -> ModuleType | None:
    loaded = "torch" in sys.modules
    return importlib.import_module("memlease._internal.training.pytorch.mode") if loaded else None


def heap_of(connector: Connector, device: int) -> Heap:
    return connector.heap("cpu" if device == HOST else f"gpu{device}")


def _stop_watching() -> None:
    """A forked child, such as a DataLoader's worker, has no lease and no tier's thread."""
    for scope in this_thread.scopes:
        scope.watching = False
    native.set_in_step(False)


fork.register(fork.InChild.STOP_TRAINING_SCOPES, _stop_watching)
