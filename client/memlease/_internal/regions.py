"""Regions: named heaps that sleep and wake at the same addresses."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Self

from memlease._internal import native
from memlease._internal.connector import Connector
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.nccl import turn_off_graph_registration
from memlease._internal.heap.plans import Plan
from memlease._internal.heap.sleep import Sleep
from memlease._internal.lease.jobs import warn
from memlease_common.deadline import Wait, within
from memlease_common.errors import Error, InUseError, InvalidArgumentError, quote
from memlease_common.tasks import deferring_cancellation, run_off_main_thread, spawn
from memlease_common.units import parse_seconds
from memlease_common.v1.memory_pb2 import MarkRegionRequest, MarkRegionResponse
from memlease_common.v1.region_pb2 import REGION_USE_IN_TURN, REGION_USE_PARKED, RegionUse

_TURN_SECONDS = 300.0

_Use = contextlib.AbstractContextManager[None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[tuple[Region, _Use]] = []  # Innermost last.
        self.awake = 0


this_thread = _Thread()
listeners: list[Callable[[], None]] = []  # Called on a thread that has entered or left a region.


class Region:
    """Memory that can leave its device and come back at the same addresses. See `region`.

    Inside `with region:`, what this thread allocates on the region's device lands in it. Touching
    it while it sleeps is a fatal fault, and while it is parked it may be put to sleep at any time.
    """

    def __init__(self, connector: Connector, name: str, heap: Heap) -> None:
        self._connector, self._name, self._heap = connector, name, heap
        self._session = heap.session
        heap.plan, heap.is_region = Plan(), True  # It reserves nothing ahead.
        if heap.gpu:
            turn_off_graph_registration()
        self._lock = threading.RLock()
        self._changing = False
        self._sleep: Sleep | None = None
        self._mark = 0  # A hold: of being parked, or of its turn.
        self._parked = False
        self._users = 0
        self._calls: dict[int, int] = {}  # How deep each thread is in an adopted model.

    @property
    def name(self) -> str:
        """Unique within its client."""
        return self._name

    @property
    def device(self) -> str:
        """Either "cpu", or "gpu" and this process's ordinal."""
        return self._heap.device

    @property
    def state(self) -> str:
        """One of "awake", "parked" and "asleep"."""
        return "asleep" if self._sleep else "parked" if self._parked else "awake"

    def sleep(self, discard: bool = False) -> None:
        """Moves its live blocks to a tier or, with `discard`, forgets them: they wake as zeros."""
        self._forget_own_calls()

        def change() -> None:
            self._require_unused("sleep")
            self._fall_asleep(discard)
            self._unmark()

        self._apply(change)

    def wake(self, *, timeout: float = 0) -> None:
        """Brings it back, to stay. It waits up to `timeout` seconds for room."""
        seconds = parse_seconds(timeout)
        self._apply(lambda: self._wake_to_stay(seconds), seconds)

    def park(self) -> None:
        """Lets it be put to sleep if someone needs the room. One that sleeps goes on sleeping."""
        self._forget_own_calls()

        def change() -> None:
            self._require_unused("be parked")
            if not self._parked:
                self._park()

        self._apply(change)

    @contextlib.contextmanager
    def awake(self, *, timeout: float | None = None) -> Iterator[Self]:
        """Brings it back and holds it. Afterwards it is parked, if it was parked or asleep.

        By default it waits for room while another region has its turn, for up to 300 seconds.
        """
        seconds = None if timeout is None else parse_seconds(timeout)
        if seconds is None and this_thread.awake:
            seconds = 0  # The turn that it would wait for could be this thread's own.
        depth, in_a_call = this_thread.awake, threading.get_ident() in self._calls
        patience = _TURN_SECONDS if seconds is None else seconds
        with self._in_use(lambda: self._take_turn(seconds), patience):
            try:
                this_thread.awake = depth + 1
                yield self
            finally:
                this_thread.awake = depth
                if not in_a_call:
                    self._forget_own_calls()

    def __enter__(self) -> Self:
        use = self._in_use(lambda: self._wake_to_stay(0), 0)
        use.__enter__()
        this_thread.entered.append((self, use))
        try:
            _announce()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        entered = this_thread.entered
        use = entered.pop(max(at for at, each in enumerate(entered) if each[0] is self))[1]
        try:
            _announce()
        finally:
            use.__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<memlease.Region {self._name!r} on {self.device}, {self.state}>"

    def _apply(self, change: Callable[[], None], seconds: float = math.inf) -> None:
        """Makes one change at a time, out of Ctrl-C's reach.

        `seconds` is the call's timeout. With 0 it still waits for another thread's copy.
        """
        if self._session.inherited or self._connector.closed:
            whose = "the parent process's" if self._session.inherited else "a closed client's"
            raise InvalidArgumentError(f"region {quote(self._name)} is {whose}: make a new one")

        def locked() -> None:
            if not self._lock.acquire(blocking=False):
                self._wait_for_lock(seconds)
            nested, self._changing = self._changing, True
            try:
                if nested:  # A finaliser has interrupted this thread.
                    raise InUseError(f"{self!r} is being moved: try again")
                change()
            finally:
                self._changing = nested
                self._lock.release()

        within(seconds, lambda: run_off_main_thread(locked))

    def _wait_for_lock(self, seconds: float) -> None:
        wait = Wait(math.inf, self._connector.require_open)
        while not self._lock.acquire(timeout=(left := wait.next_slice())):
            if not left:
                raise InUseError(f"{self!r} is being moved by another thread: try again")
            overdue = time.monotonic() - wait.since >= seconds
            if overdue and (sleep := self._sleep) and sleep.awaits_room:
                raise InUseError(f"{self!r} is waiting for room in another thread: try again")

    def _require_unused(self, what: str) -> None:
        if self._users or self._calls:
            raise InUseError(
                f"region {quote(self._name)} cannot {what} while a thread is inside it: "
                "leave its `with` blocks, and let calls of its model end, first"
            )

    @contextlib.contextmanager
    def _in_use(self, bring_back: Callable[[], None], seconds: float) -> Iterator[None]:
        inside = False

        def enter() -> None:
            nonlocal inside
            if self.state != "awake":
                bring_back()
            self._users, inside = self._users + 1, True

        def leave() -> None:
            nonlocal inside
            if inside:
                self._users, inside = self._users - 1, False
            if self._mark and not self._parked and not self._users:
                self._park()

        def finish() -> None:
            if inside and not (self._session.inherited or self._connector.closed):
                self._apply(leave)

        # Ctrl-C can strike inside any `finally`. Then this finishes once the frame has gone.
        net = weakref.finalize(enter, spawn, finish)
        net.atexit = False
        try:
            self._apply(enter, seconds)
            yield
        finally:
            try:
                finish()
            except BaseException as error:
                if not isinstance(error, Error):  # A signal handler's.
                    finish()
                raise
            net.detach()

    def _begin_call(self) -> None:
        """Holds it for one call of an adopted model. With nothing to do, this takes no lock."""
        thread = threading.get_ident()
        self._calls[thread] = self._calls.get(thread, 0) + 1
        if self._sleep or ((self._parked or self._changing) and self._session.channel.has_daemon()):
            try:
                self._apply(lambda: None if self._users else self._wake_to_stay(0))
            except BaseException:
                self._forget_own_calls()
                raise

    def _end_call(self) -> None:
        thread = threading.get_ident()
        if self._calls.get(thread, 0) > 1:
            self._calls[thread] -= 1
        else:
            self._forget_own_calls()

    def _forget_own_calls(self) -> None:
        """Ctrl-C leaves a model without running its hooks."""
        self._calls.pop(threading.get_ident(), None)

    def _fall_asleep(self, discard: bool) -> None:
        if self._sleep is None:
            self._sleep = Sleep(self._heap, self._name, discard=discard)
        elif discard:
            self._sleep.discard()
        self._sleep.free_device()

    def _wake_up(self, seconds: float, turn_id: int) -> None:
        if sleep := self._sleep:
            sleep.end(seconds, turn_id)
            self._sleep = None
            sleep.drop_copy()

    def _wake_to_stay(self, seconds: float) -> None:
        self._wake_up(seconds, 0)
        self._unmark()

    def _take_turn(self, seconds: float | None) -> None:
        if not (self._sleep or self._session.channel.has_daemon()):  # Then nobody can take it.
            self._unmark()
            return
        size = self._sleep.size if self._sleep else self._heap.backed_bytes
        give_way = self._set_mark(REGION_USE_IN_TURN, size).give_way
        try:
            if give_way and seconds != 0:
                with contextlib.suppress(Error):  # Then it simply keeps its place.
                    self._fall_asleep(discard=False)
            self._wake_up(*((_TURN_SECONDS, self._mark) if seconds is None else (seconds, 0)))
        except BaseException:
            self._park()
            raise

    def _park(self) -> None:
        if self._sleep or not self._session.channel.has_daemon():
            self._unmark()
            return
        self._session.release(self._heap.trim())
        mark = self._set_mark(REGION_USE_PARKED, self._heap.backed_bytes).hold_id
        # The agent must go on answering while the region is copied.
        give_way = functools.partial(self._give_way, mark)
        self._session.when_reclaimed(mark, lambda: spawn(give_way))

    def _give_way(self, mark: int) -> None:
        def change() -> None:
            if self._mark != mark:
                return
            if self._calls:
                self._unmark()
                return
            try:
                self._fall_asleep(discard=False)
            except Error as error:
                warn(f"region {quote(self._name)} stays where it is: {error}")
            finally:
                self._park()  # With a new mark or with none, which is what the daemon waits for.

        with contextlib.suppress(Error):
            self._apply(change)

    def _set_mark(self, use: RegionUse, size: int) -> MarkRegionResponse:
        request = MarkRegionRequest(
            device=self._heap.device_id, size_bytes=size, use=use, replaces_hold_id=self._mark
        )
        with deferring_cancellation():  # So that both sides agree on the mark.
            response: MarkRegionResponse = self._session.call("MarkRegion", request)
        self._session.on_reclaim.pop(self._mark, None)
        self._mark, self._parked = response.hold_id, use == REGION_USE_PARKED
        return response

    def _unmark(self) -> None:
        mark, self._mark, self._parked = self._mark, 0, False
        if mark:
            self._session.on_reclaim.pop(mark, None)
            self._session.release_soon(mark)


def _announce() -> None:
    native.set_in_region(bool(this_thread.entered))
    for listener in listeners:
        listener()


def innermost(slot: int, beyond: int = 0) -> Heap | None:
    """The heap of the region that takes this thread's allocations on a device, of any client.

    The first `beyond` regions that it has entered are left out.
    """
    for region, _ in reversed(this_thread.entered[beyond:]):
        heap = region._heap
        if heap.backing.slot == slot and not (heap.inherited or region._connector.closed):
            return heap
    return None
