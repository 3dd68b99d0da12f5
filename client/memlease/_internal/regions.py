"""Regions: named heaps that sleep and wake at the same addresses."""

import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Self

from memlease._internal import native
from memlease._internal.connector import Connector
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.plans import GrowthPlan
from memlease._internal.heap.sleep import SleepingHeap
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
        self.entered: list[tuple[Region, _Use]] = []  # The innermost region is last.
        self.turn_depth = 0  # How many `awake` blocks the thread is in.


this_thread = _Thread()
listeners: list[Callable[[], None]] = []  # Called on a thread that has entered or left a region.


class Region:
    """A named heap that can leave its device and return to the same addresses. See `region`.

    Inside `with region:`, this thread's allocations on the region's device come from the region.
    Reading or writing a sleeping region is a fatal fault, and a parked region may be put to sleep
    at any time.
    """

    def __init__(self, connector: Connector, name: str, heap: Heap) -> None:
        self._connector, self._name, self._heap = connector, name, heap
        self._session = heap.session
        heap.plan, heap.is_region = GrowthPlan(), True  # A region reserves nothing in advance.
        if heap.gpu:
            _disable_nccl_graph_registration()
        self._lock = threading.RLock()
        self._changing = False
        self._sleep: SleepingHeap | None = None
        self._mark = 0  # The hold that tells the daemon that the region is parked or in its turn.
        self._parked = False
        self._users = 0
        # The block, address and size of each range of pages that `sleep` saves in any case.
        self._never_discarded: list[tuple[Callable[[], object], int, int]] = []
        self._model_calls: dict[int, int] = {}  # By thread, the depth of an adopted model's calls.
        self._report()

    @property
    def name(self) -> str:
        """The region's name, which is unique within its client."""
        return self._name

    @property
    def device(self) -> str:
        """The region's device: "cpu", or "gpuN" for this process's GPU N."""
        return self._heap.device

    @property
    def state(self) -> str:
        """The region's state: "awake", "parked" or "asleep"."""
        return "asleep" if self._sleep else "parked" if self._parked else "awake"

    def sleep(self, discard: bool = False) -> None:
        """Move the region's live blocks to a tier, and free its memory on the device.

        With `discard`, the contents are not copied, and the blocks are filled with zeros on waking.
        """
        self._clear_model_calls()

        def change() -> None:
            self._require_unused("sleep")
            self._move_to_tier(discard)
            self._unmark()

        self._apply(change)

    def wake(self, *, timeout: float = 0) -> None:
        """Move the region back to its device, and keep it there until `sleep` or `park`.

        It waits up to `timeout` seconds for memory.
        """
        seconds = parse_seconds(timeout)
        self._apply(lambda: self._wake_and_unmark(seconds), seconds)

    def park(self) -> None:
        """Let the region be put to sleep when its memory is needed. A sleeping one stays asleep."""
        self._clear_model_calls()

        def change() -> None:
            self._require_unused("be parked")
            if not self._parked:
                self._park()

        self._apply(change)

    @contextlib.contextmanager
    def awake(self, *, timeout: float | None = None) -> Iterator[Self]:
        """Wake the region, and keep it on its device until the `with` block ends.

        If the region was parked or asleep, it is parked afterwards. Without a `timeout`, the call
        waits for memory only while another region is taking its turn, and for up to 300 seconds.
        """
        seconds = None if timeout is None else parse_seconds(timeout)
        if seconds is None and this_thread.turn_depth:
            seconds = 0  # The turn that it would wait for could be this thread's own.
        depth, in_a_call = this_thread.turn_depth, threading.get_ident() in self._model_calls
        lock_seconds = _TURN_SECONDS if seconds is None else seconds
        with self._in_use(lambda: self._take_turn(seconds), lock_seconds):
            try:
                this_thread.turn_depth = depth + 1
                yield self
            finally:
                this_thread.turn_depth = depth
                if not in_a_call:
                    self._clear_model_calls()

    def __enter__(self) -> Self:
        use = self._in_use(lambda: self._wake_and_unmark(0), 0)
        use.__enter__()
        this_thread.entered.append((self, use))
        try:
            _notify_hooks()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        entered = this_thread.entered
        use = entered.pop(max(at for at, each in enumerate(entered) if each[0] is self))[1]
        try:
            _notify_hooks()
        finally:
            use.__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<memlease.Region {self._name!r} on {self.device}, {self.state}>"

    def _apply(self, change: Callable[[], None], seconds: float = math.inf) -> None:
        """Run `change` under the region's lock and off the main thread, away from Ctrl-C.

        `seconds` is the call's timeout. Even with 0, it waits for another thread's copy to finish.
        """
        if self._session.inherited or self._connector.closed:
            owner = "the parent process" if self._session.inherited else "a closed client"
            raise InvalidArgumentError(f"{self!r} belongs to {owner}: make a new region")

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
                self._report()
                self._lock.release()

        within(seconds, lambda: run_off_main_thread(locked))

    def _report(self) -> None:
        self._session.report_region(self._name, self._heap.device_id, self.state)

    def _wait_for_lock(self, seconds: float) -> None:
        wait = Wait(math.inf, self._connector.require_open)
        while not self._lock.acquire(timeout=(left := wait.next_slice())):
            if not left:
                raise InUseError(f"{self!r} is being moved by another thread: try again")
            overdue = time.monotonic() - wait.since >= seconds
            if overdue and (sleep := self._sleep) and sleep.waits_for_memory:
                raise InUseError(f"{self!r} is waiting for memory in another thread: try again")

    def _require_unused(self, what: str) -> None:
        if self._users or self._model_calls:
            raise InUseError(
                f"region {quote(self._name)} cannot {what} while a thread is inside it: "
                "wait until its `with` blocks and the calls of its model have ended"
            )

    @contextlib.contextmanager
    def _in_use(self, wake: Callable[[], None], seconds: float) -> Iterator[None]:
        """Keep the region on its device during the block. It calls `wake` first if necessary."""
        inside = False

        def enter() -> None:
            nonlocal inside
            if self.state != "awake":
                wake()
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

        # Ctrl-C can interrupt any `finally`. This finaliser then runs `finish` once the frame is
        # gone.
        fallback = weakref.finalize(enter, spawn, finish)
        fallback.atexit = False
        try:
            self._apply(enter, seconds)
            yield
        finally:
            try:
                finish()
            except BaseException as error:
                if not isinstance(error, Error):  # A signal handler has raised it.
                    finish()
                raise
            fallback.detach()

    def _begin_model_call(self) -> None:
        """Keep the region awake for a call of an adopted model. The usual case takes no lock."""
        thread = threading.get_ident()
        self._model_calls[thread] = self._model_calls.get(thread, 0) + 1
        if self._sleep or ((self._parked or self._changing) and self._session.channel.has_daemon()):
            try:
                self._apply(lambda: None if self._users else self._wake_and_unmark(0))
            except BaseException:
                self._clear_model_calls()
                raise

    def _end_model_call(self) -> None:
        thread = threading.get_ident()
        if self._model_calls.get(thread, 0) > 1:
            self._model_calls[thread] -= 1
        else:
            self._clear_model_calls()

    def _clear_model_calls(self) -> None:
        """Reset this thread's count, which is too high if Ctrl-C has skipped a model's hooks."""
        self._model_calls.pop(threading.get_ident(), None)

    def _move_to_tier(self, discard: bool) -> None:
        if self._sleep is None:
            self._never_discarded = [
                each for each in self._never_discarded if each[0]() is not None
            ]
            kept = sorted(each[1:] for each in self._never_discarded)
            self._sleep = SleepingHeap(self._heap, self._name, kept, discard=discard)
        elif discard:
            self._sleep.discard()
        self._sleep.free_device()

    def _move_to_device(self, seconds: float, turn_id: int) -> None:
        if sleep := self._sleep:
            sleep.wake(seconds, turn_id)
            self._sleep = None
            sleep.drop_copy()

    def _wake_and_unmark(self, seconds: float) -> None:
        self._move_to_device(seconds, 0)
        self._unmark()

    def _take_turn(self, seconds: float | None) -> None:
        if not (self._sleep or self._session.channel.has_daemon()):  # Nothing can reclaim it.
            self._unmark()
            return
        size = self._sleep.size if self._sleep else self._heap.backed_bytes
        give_way = self._set_mark(REGION_USE_IN_TURN, size).give_way
        try:
            if give_way and seconds != 0:
                with contextlib.suppress(Error):  # If it cannot sleep, it stays on the device.
                    self._move_to_tier(discard=False)
            self._move_to_device(
                *((_TURN_SECONDS, self._mark) if seconds is None else (seconds, 0))
            )
        except BaseException:
            self._park()
            raise

    def _park(self) -> None:
        if self._sleep or not self._session.channel.has_daemon():
            self._unmark()
            return
        self._heap.release_idle()
        mark = self._set_mark(REGION_USE_PARKED, self._heap.backed_bytes).hold_id
        # The copy runs on a new thread, so that the job queue can keep answering the daemon.
        sleep = functools.partial(self._sleep_on_reclaim, mark)
        self._session.when_reclaimed(mark, lambda: spawn(sleep))

    def _sleep_on_reclaim(self, mark: int) -> None:
        def change() -> None:
            if self._mark != mark:
                return
            if self._model_calls:
                self._unmark()
                return
            try:
                self._move_to_tier(discard=False)
            except Error as error:
                warn(f"region {quote(self._name)} cannot sleep, so it stays on its device: {error}")
            finally:
                self._park()  # The daemon waits until the old mark is replaced or released.

        with contextlib.suppress(Error):
            self._apply(change)

    def _set_mark(self, use: RegionUse, size: int) -> MarkRegionResponse:
        request = MarkRegionRequest(
            device=self._heap.device_id, size_bytes=size, use=use, replaces_hold_id=self._mark
        )
        with deferring_cancellation():  # The client and the daemon must agree on the mark.
            response: MarkRegionResponse = self._session.call("MarkRegion", request)
        self._session.on_reclaim.pop(self._mark, None)
        self._mark, self._parked = response.hold_id, use == REGION_USE_PARKED
        return response

    def _unmark(self) -> None:
        mark, self._mark, self._parked = self._mark, 0, False
        if mark:
            self._session.on_reclaim.pop(mark, None)
            self._session.release_soon(mark)


@functools.cache
def _disable_nccl_graph_registration() -> None:
    """Stop NCCL from registering a captured collective's memory, which waking would not renew.

    NCCL reads the variable once, at the latest when the process first captures a collective.
    """
    variable = "NCCL_GRAPH_REGISTER"
    os.environ[variable] = value = os.environ.get(variable) or "0"
    if value != "0":
        warn(
            f"{variable} is {value}, so once a region has slept, a captured collective over its "
            "memory gives wrong results, and keeps that memory from being freed: set it to 0"
        )


def _notify_hooks() -> None:
    native.set_in_region(bool(this_thread.entered))
    for listener in listeners:
        listener()


def innermost(slot: int, skip: int = 0) -> Heap | None:
    """Return the heap of this thread's innermost region on a device, whatever its client.

    It ignores the outermost `skip` regions that the thread has entered.
    """
    for region, _ in reversed(this_thread.entered[skip:]):
        heap = region._heap
        if heap.backing.slot == slot and not (heap.inherited or region._connector.closed):
            return heap
    return None
