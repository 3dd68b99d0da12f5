"""Regions: named heaps that sleep and wake at the same addresses."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Self

from memlease import _core
from memlease._agent import warn
from memlease._connection import Connection
from memlease._errors import Error, InUseError, InvalidArgumentError, quote
from memlease._shield import Interruption, shielded
from memlease._units import parse_seconds
from memlease.heap.growth import Heap
from memlease.heap.sleep import Sleep
from memlease.v1.memory_pb2 import MarkRegionRequest, MarkRegionResponse
from memlease.v1.region_pb2 import REGION_USE_IN_TURN, REGION_USE_PARKED, RegionUse

_TURN_SECONDS = 300.0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[Region] = []  # Innermost last.
        self.awake = 0


this_thread = _Thread()


class Region:
    """Memory that can leave its device and come back at the same addresses. See `region`.

    Inside `with region:`, what this thread allocates on the region's device lands in it. Touching
    it while it sleeps is a fatal fault, and while it is parked it may be put to sleep at any time.
    """

    def __init__(self, connection: Connection, name: str, heap: Heap) -> None:
        self._connection, self._name, self._heap = connection, name, heap
        self._session = heap.session
        self._lock = threading.RLock()
        self._changing = False
        self._sleep: Sleep | None = None
        self._mark = 0  # A hold: of being parked or, while it has users, of its turn.
        self._users = 0

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        return self._heap.device

    @property
    def state(self) -> str:
        """One of "awake", "parked" and "asleep"."""
        return "asleep" if self._sleep else "parked" if self._mark and not self._users else "awake"

    def sleep(self, discard: bool = False) -> None:
        """Moves its live blocks to a tier or, with `discard`, forgets them: they wake as zeros."""

        def change() -> None:
            self._require_unused("sleep")
            self._fall_asleep(discard)
            self._unmark()

        self._apply(change)

    def wake(self, *, timeout: float = 0) -> None:
        """Brings it back, to stay. It waits up to `timeout` seconds for room."""
        seconds = parse_seconds(timeout)
        self._apply(lambda: self._wake_to_stay(seconds))

    def park(self) -> None:
        """Lets it be put to sleep if someone needs the room. One that sleeps goes on sleeping."""

        def change() -> None:
            self._require_unused("be parked")
            if not self._mark:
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
        depth, entered = this_thread.awake, False

        def enter() -> None:
            nonlocal entered
            if self.state != "awake":
                self._take_turn(seconds)
            self._users += 1
            entered = True

        try:
            self._apply(enter)  # Ctrl-C may be raised here even though that has succeeded.
            this_thread.awake = depth + 1
            yield self
        finally:
            this_thread.awake = depth
            if entered:
                self._leave()

    def __enter__(self) -> Self:
        with self._change():
            if self.state != "awake":
                shielded(lambda: self._wake_to_stay(0))
            self._users += 1
        this_thread.entered.append(self)
        _core.set_in_region(True)
        return self

    def __exit__(self, *_: object) -> None:
        entered = this_thread.entered
        if self in entered:
            del entered[len(entered) - 1 - entered[::-1].index(self)]
        _core.set_in_region(bool(entered))
        self._leave()

    def __repr__(self) -> str:
        return f"<memlease.Region {self._name!r} on {self.device}, {self.state}>"

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        if self._session.inherited or self._connection.closed:
            whose = "the parent process's" if self._session.inherited else "a closed client's"
            raise InvalidArgumentError(f"region {quote(self._name)} is {whose}: make a new one")
        with self._lock:
            if self._changing:  # A signal handler or a finaliser has interrupted this thread.
                raise InUseError(f"region {quote(self._name)} is being moved: try again")
            self._changing = True
            try:
                yield
            finally:
                self._changing = False

    def _apply(self, change: Callable[[], None]) -> None:
        with self._change():
            shielded(change)

    def _require_unused(self, what: str) -> None:
        if self._users:
            raise InUseError(
                f"region {quote(self._name)} cannot {what} while a thread is inside it: "
                "leave its `with` blocks first"
            )

    def _leave(self) -> None:
        if self._session.inherited or self._connection.closed:
            return
        with self._change():
            self._users -= 1
            if self._mark and not self._users:
                shielded(self._park)

    def _fall_asleep(self, discard: bool) -> None:
        if self._sleep is None:
            self._sleep = Sleep(self._heap, discard=discard)
        elif discard:
            self._sleep.discard()
        self._sleep.let_go()

    def _wake_up(self, seconds: float, turn_id: int) -> None:
        if sleep := self._sleep:
            sleep.end(seconds, turn_id)
            self._sleep = None
            sleep.drop_copy()

    def _wake_to_stay(self, seconds: float) -> None:
        self._wake_up(seconds, 0)
        self._unmark()

    def _take_turn(self, seconds: float | None) -> None:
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
        if self._sleep or not self._session.usable:
            self._unmark()
            return
        self._session.release(self._heap.trim())
        mark = self._set_mark(REGION_USE_PARKED, self._heap.backed_bytes).hold_id
        # The agent must go on answering while the region is copied.
        mover = threading.Thread(target=self._give_way, args=(mark,), daemon=True)
        self._session.when_asked(mark, mover.start)

    def _give_way(self, mark: int) -> None:
        with contextlib.suppress(Error), self._change():
            if self._mark != mark:
                return
            try:
                self._fall_asleep(discard=False)
            except Error as error:
                warn(f"region {quote(self._name)} stays where it is: {error}")
            finally:
                self._park()  # With a new mark or with none, which is what the daemon waits for.

    def _set_mark(self, use: RegionUse, size: int) -> MarkRegionResponse:
        request = MarkRegionRequest(
            device=self._heap.device_id, size_bytes=size, use=use, replaces_hold_id=self._mark
        )
        with Interruption():  # One that never fires, so that both sides agree on the mark.
            response: MarkRegionResponse = self._session.call("MarkRegion", request)
        self._session.on_ask.pop(self._mark, None)
        self._mark = response.hold_id
        return response

    def _unmark(self) -> None:
        mark, self._mark = self._mark, 0
        if mark:
            self._session.on_ask.pop(mark, None)
            self._session.release_soon(mark)


def innermost(heap: Heap) -> Heap:
    """Where this thread's allocations go, that would otherwise go to `heap`."""
    for region in reversed(this_thread.entered):
        if region._session is heap.session and region.device == heap.device:
            return region._heap
    return heap
