"""Counting one device's arrays, and holding them to a limit. Subclasses choose what leaves."""

import abc
import collections
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from memlease._internal.training.storage.host import Footprint
from memlease._internal.training.storage.tier import Frame, Move, Tier
from memlease_common.errors import Error, OutOfMemoryError
from memlease_common.units import MAX_SIZE, format_size, round_up

T = TypeVar("T")

_UNSEEN_SHARE = 2  # No more than this part of a limit is set aside for memory that is not counted.
_MARGIN_SHARE = 32  # This part is always set aside on the host, for kernels' workspaces.
_HUGE_PAGE = 2 << 20
_LARGE_LIMIT = 32 << 20  # Nothing is set aside from a smaller limit.
_HEADROOM_SHARE = 8  # Left free by an automatic limit, and added to a limit that is suggested.
_POLLED = 64  # Uncounted arrays that are looked at in one go.


def automatic_limit(free: int) -> int:
    return free - free // _HEADROOM_SHARE


def nothing() -> Any:
    """Stands in for a weak reference to something that has gone."""


@dataclass
class Report:
    """What a step did. `peak_bytes` is that of the tracked arrays on the fullest device."""

    peak_bytes: int = 0
    evictions: int = 0
    recomputations: int = 0
    swap_outs: int = 0
    swap_ins: int = 0
    prefetches: int = 0
    planned: bool = False
    limit_bytes: int = 0


class Kind(Frame, Protocol):
    """What the cores need of a framework, on one device."""

    def has_users(self, data: Any) -> bool:
        """Whether the framework has an array over it."""

    def is_exposed(self, data: Any) -> bool:
        """Whether something may have written to it unseen since `watch`, or may do so."""

    def watch(self, data: Any) -> None:
        """Nobody else has its address now."""

    def fingerprint(self, data: Any) -> Any: ...

    def matches(self, data: Any, fingerprint: Any) -> bool: ...

    def size(self, data: Any) -> int: ...

    def clone(self, data: Any) -> Any: ...


class Cell(weakref.ref[Any]):
    """An array's entry in the books, for as long as the array lives."""

    __slots__ = ("idle", "keeper", "key", "size", "snapshot", "value", "version")
    key: int
    size: int  # As counted, which is 0 for an array that was there before.
    keeper: Callable[[], "Keep | None"]
    snapshot: Callable[[], "Keep | None"]
    value: Any  # How it was computed, if that is known.
    version: int  # The framework's count of writes, when the snapshot was taken.
    idle: bool


class Pin:
    """An array stays where it is for as long as this lives."""


class Fetched(list[Any]):
    """Arrays that stay for as long as this list lives."""

    pins: list[Pin]


class Keep:
    """The one strong reference to an array that will be needed again, shared by all who will."""

    __slots__ = (
        "__weakref__",
        "aids",
        "arrival",
        "cell",
        "copy",
        "data",
        "kind",
        "listed",
        "name",
        "pinned",
        "size",
        "value",
    )

    def __init__(self, kind: Kind, data: Any, size: int) -> None:
        self.kind, self.data, self.size = kind, data, size
        self.cell: Cell | None = None
        self.copy: Move | None = None  # The move that gives its copy in a tier.
        self.arrival: Move | None = None
        self.value: Any = None
        self.name: int | None = None
        self.listed = False
        self.pinned: Callable[[], Pin | None] = nothing
        self.aids: list[Keep] = []  # What would make it cheaper to recompute.

    @property
    def is_idle(self) -> bool:
        """Whether it is here, and nothing is known to be using it."""
        return not (self.data is None or self.pinned() or self.kind.has_users(self.data))

    def pin(self) -> Pin:
        pin = self.pinned()
        if pin is None:
            self.pinned = weakref.ref(pin := Pin())
        return pin


class Ledger(abc.ABC):
    """Its methods need `lock`. An interruption may spoil the totals, which `begin` works out anew,
    but never the data: an array is dropped only once it can be had again.
    """

    limit: int
    _slack: int  # So many more bytes need no second look.

    def __init__(self, limit: int | None, minimum: int, *, strict: bool = True) -> None:
        self.set_limit(limit)
        self.minimum = minimum  # An array must be larger than this to leave.
        self.strict = strict
        self.lock = threading.RLock()
        self.report = Report()
        self.tier: Tier | None = None
        self.footprint: Footprint | None = None  # On the host.
        self.free_memory: Callable[[], int] = lambda: 0
        self.is_automatic = False
        # A step may go on above its limit, to learn what it needs. `shortfall` then says so.
        self.may_overrun = False
        self.overrun: tuple[int, str] | None = None  # The limit that was given, and why it failed.
        self.last_resort: Callable[[Ledger], None] | None = None  # It may give it a tier.
        self.used = 0
        self.cells: dict[int, Cell] = {}
        # Arrays die on any thread and at any time, and this append is native and atomic.
        self._dead: collections.deque[Cell] = collections.deque()
        self._bury = self._dead.append
        self._ceiling = MAX_SIZE  # Where the device or the quota was found to run out.
        # The most that has been in use besides the counted arrays, in this step and in the last.
        self.unseen = self.unseen_before = 0
        self._tier_failure = ""
        self._uncounted: collections.deque[weakref.ref[Keep]] = collections.deque()
        self._survivors: list[Pin] = []  # Of arrays that did not go when they were dropped.

    def begin(self, report: Report) -> None:
        """Starts a step. Of the earlier ones' arrays, only those that are kept go on counting."""
        self._recount()
        self.report = report
        report.peak_bytes = max(report.peak_bytes, self.used)
        if self.is_automatic:
            self.set_limit(self.used + automatic_limit(self.free_memory()))
        report.limit_bytes = max(report.limit_bytes, self.limit % MAX_SIZE)
        self.unseen = 0
        if self.footprint:
            self.footprint.restart(self.used)

    def end(self, *, completed: bool) -> None:
        if self.overrun:
            self.set_limit(self.overrun[0])
        self.may_overrun, self.overrun = False, None
        self._recount()
        if self.footprint:
            self.footprint.shrink(self.used)

    def shortfall(self) -> OutOfMemoryError | None:
        """The error of a step that has gone on above its limit."""
        if not self.overrun:
            return None
        limit, verdict = self.overrun
        enough = self.limit + self.limit // _HEADROOM_SHARE
        enough = round_up(enough, 1 << 20 if enough > _LARGE_LIMIT else 1 << 10)
        remedy = f"A budget of {format_size(enough)} ({enough} bytes) would do. Or"
        return self._too_small(
            limit, verdict, f"at least {format_size(self.limit)}", remedy, enough
        )

    def find(self, data: Any) -> Cell | None:
        cell = self.cells.get(id(data))
        return cell if cell is not None and cell() is data else None

    def track(self, data: Any, size: int) -> Cell:
        if self._dead:
            self._sweep()
        cell = Cell(data, self._bury)
        cell.key, cell.size, cell.keeper = id(data), size, nothing
        cell.value, cell.snapshot, cell.version, cell.idle = None, nothing, 0, False
        self.cells[cell.key] = cell
        self.used += size
        if self.used > self.report.peak_bytes:
            self.report.peak_bytes = self.used
        return cell

    def resize(self, cell: Cell, size: int) -> None:
        self.used, cell.size = self.used + size - cell.size, size
        self._sweep()
        self.report.peak_bytes = max(self.report.peak_bytes, self.used)
        if keep := cell.keeper():
            keep.size = size
        self._slack = -1

    def keep(self, cell: Cell, kind: Kind) -> Keep:
        keep = cell.keeper()
        if keep is None:
            keep = Keep(kind, cell(), cell.size)
            cell.keeper, keep.cell = weakref.ref(keep), cell
        return keep

    def count_when_idle(self, keep: Keep) -> None:
        """For an array that nobody saw made. If only we come to hold it, it is the step's own."""
        Ledger.make_room(self, 0)
        self._uncounted.appendleft(weakref.ref(keep))

    def count_idle(self) -> None:
        """As much again is set aside, for the compiled region that comes next."""
        found = 0
        for _ in range(min(len(self._uncounted), _POLLED)):
            keep = self._uncounted.popleft()()
            if keep and keep.is_idle and keep.cell:
                self._count(keep, keep.cell)
                found += keep.size
            elif keep and not keep.size:
                self._uncounted.append(weakref.ref(keep))
        self.unseen = max(self.unseen, found)

    def will_write(self, cell: Cell) -> None:
        if keep := cell.keeper():
            keep.copy = None

    def fetch(self, keep: Keep) -> Any:
        """The array. To hold it across another call, pin it."""
        if keep.data is None:
            arrival = keep.arrival or self._start_in(keep)
            try:
                data = arrival.result()
            except Error:
                keep.arrival = None  # So that it can be tried again.
                raise
            keep.data, keep.arrival = data, None
        return keep.data

    def fetch_all(self, keeps: list[Keep]) -> list[Any]:
        fetched = Fetched()
        fetched.pins = [keep.pin() for keep in keeps]  # Bringing one back must not evict another.
        fetched.extend(map(self.fetch, keeps))
        return fetched

    def make_room(self, size: int, spare: int = 0) -> None:
        """For `size` more bytes and, as far as evictions allow, for a kernel's `spare` ones."""
        if self._uncounted:
            self.count_idle()
        self._slack -= size
        if self._slack < spare:
            self._free_memory(size, spare)

    def fits(self, size: int) -> bool:
        return self.used + size <= self._room()

    def set_limit(self, limit: int | None) -> None:
        self.limit, self._slack = MAX_SIZE if limit is None else limit, -1

    def recheck(self) -> None:
        """After more was allocated than room had been made for."""
        self._free_memory(0, 0)

    def attempt(self, size: int, work: Callable[[], T]) -> T:
        """Runs it again, after evictions, for as long as it runs out of memory."""
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not self.recover(error, size):
                    raise

    def recover(self, error: Exception, size: int) -> bool:
        """Whether this was the device or the quota running out, and something has now left."""
        words = "out of memory", "can't allocate memory"
        if not isinstance(error, MemoryError) and not any(each in str(error) for each in words):
            return False
        self._sweep()
        before = self.used
        self._ceiling = min(self._ceiling, before + size - max(size // 2, before // 16, 1))
        self._shed(self._ceiling - size)
        self._slack = -1
        return self.used < before

    @abc.abstractmethod
    def _evict(self) -> bool:
        """Takes a step towards freeing memory, or says that none is left to take."""

    def _drop(self, keep: Keep) -> bool:
        """Gives whether it has gone. One that something else still refers to is taken back."""
        remains = weakref.ref(keep.data)
        keep.data = None
        keep.data = remains()
        if keep.data is None:
            self.report.evictions += 1
        else:
            self._survivors.append(keep.pin())
        return keep.data is None

    def _count(self, keep: Keep, cell: Cell) -> None:
        self.resize(cell, keep.kind.size(keep.data))

    def _forget(self, cell: Cell) -> None:
        self.used -= cell.size

    def _recount(self) -> None:
        self._sweep()
        self.cells = {key: cell for key, cell in self.cells.items() if cell.keeper()}
        self.used = sum(cell.size for cell in self.cells.values())
        self._hope()

    def _hope(self) -> None:
        """The device or the tier that was full in the last step may not be now."""
        self._ceiling, self._slack, self._tier_failure = MAX_SIZE, -1, ""

    def _sweep(self) -> None:
        while self._dead:
            cell = self._dead.popleft()
            if self.cells.get(cell.key) is cell:
                del self.cells[cell.key]
                self._forget(cell)
            cell.value = None  # More may die with its history.

    def _shed(self, target: int) -> None:
        self._survivors.clear()
        self._sweep()
        while self.used > target and self._evict():
            self._sweep()

    def _room(self) -> int:
        unseen = min(max(self.unseen, self.unseen_before), self.limit // _UNSEEN_SHARE)
        return min(self.limit - unseen, self._ceiling)

    def _free_memory(self, size: int, spare: int) -> None:
        self._slack = -1
        self._shed(self._room() - size - spare)
        if self.footprint and _LARGE_LIMIT <= self.limit < MAX_SIZE:
            self._fit_resident(self.footprint, size + spare)
        if self.strict and self.used + size > self.limit:
            self._shed_to_last_resort(self._room() - size - spare)
        if self.strict and self.used + size > self.limit:
            self._exceed(self.used + size, "cannot be met")
        charged = MAX_SIZE
        if footprint := self.footprint:
            charged = self.attempt(size, lambda: footprint.charge(self.used + size))
        self._slack = min(charged, self._room()) - self.used - size

    def _fit_resident(self, footprint: Footprint, size: int) -> None:
        """Sets aside the most that has been resident in this step besides the counted arrays."""
        while True:
            unseen = footprint.excess(self.used) + self.limit // _MARGIN_SHARE + _HUGE_PAGE
            if unseen <= self.unseen:
                return
            self.unseen = unseen
            self._shed(self._room() - size)

    def _shed_to_last_resort(self, target: int) -> None:
        keeps = filter(None, (cell.keeper() for cell in list(self.cells.values())))
        if self.last_resort and any(keep.is_idle and keep.size >= Tier.least for keep in keeps):
            find_tier, self.last_resort = self.last_resort, None
            find_tier(self)
            self._shed(target)

    def _exceed(self, floor: int, verdict: str) -> None:
        """Raises the limit to `floor` for the rest of the step, or else raises the error."""
        allowed = self.may_overrun or self.is_automatic
        if not allowed or floor - self.used > self.free_memory():
            limit = self.overrun[0] if self.overrun else self.limit
            known = f"at least {format_size(floor)} ({floor} bytes)"
            remedy = "Raise the budget,"
            if self.is_automatic:
                remedy = "That budget is what the device or the quota has free. Make more room,"
            raise self._too_small(limit, verdict, known, remedy, floor)
        if not self.is_automatic:
            self.overrun = self.overrun or (self.limit, verdict)
        self.set_limit(floor)

    def _too_small(
        self, limit: int, verdict: str, floor: str, remedy: str, requested: int
    ) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"a budget of {format_size(limit)} {verdict}: the floor is {floor}, for what is in use "
            f"at once or cannot leave{self._tier_failure}. {remedy} use a smaller batch, or drop "
            "references to tensors that are no longer needed",
            "quota",
            requested,
            max(limit - self.used, 0),
        )

    # Swapping

    def _can_swap(self, keep: Keep) -> bool:
        if self.tier is None or self._tier_failure:
            return False
        # A framework may let a program shrink an array unseen, and the tier would read past it.
        return self.tier.least <= keep.size <= keep.kind.size(keep.data)

    def _start_out(self, keep: Keep) -> Move:
        assert self.tier
        if keep.copy is None or keep.kind.is_exposed(keep.data):
            keep.kind.watch(keep.data)
            keep.copy = self.tier.store(keep.kind, keep.data, keep.size)
            self.report.swap_outs += 1
        return keep.copy

    def _finish_out(self, keep: Keep, move: Move) -> None:
        """Drops the array once it has been copied, unless it has been wanted or changed since."""
        try:
            move.result()
        except Error as error:
            keep.copy, self._tier_failure = None, f" (swapping failed: {error})"
        if keep.copy is move and keep.is_idle and not keep.kind.is_exposed(keep.data):
            self._drop(keep)

    def _start_in(self, keep: Keep, spare: int = 0) -> Move:
        assert keep.copy
        copy = keep.copy.result()
        Ledger.make_room(self, keep.size, spare)  # Not a step of the program's own.
        data = self.attempt(keep.size, lambda: keep.kind.empty(keep.size))
        self._adopt(keep, data)
        arrival: Move = copy.load(keep.kind, data)
        keep.arrival = arrival
        self.report.swap_ins += 1
        return arrival

    def _adopt(self, keep: Keep, data: Any) -> Cell:
        cell = self.track(data, keep.size)
        cell.keeper, keep.cell = weakref.ref(keep), cell
        keep.kind.watch(data)
        return cell


class Unlimited(Ledger):
    """Nothing ever leaves it."""

    def __init__(self) -> None:
        super().__init__(None, 0)

    def _evict(self) -> bool:
        return False
