"""Counting one device's arrays, and keeping their total size within a limit."""

import collections
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from memlease._internal.training.storage.backend import HOST, Backend
from memlease._internal.training.storage.handles import (
    Entry,
    EvictionGuard,
    GuardedArrays,
    Handle,
    dead_ref,
)
from memlease._internal.training.storage.host import HostMemory
from memlease._internal.training.storage.limits import automatic_limit, free_memory
from memlease._internal.training.storage.tier import Move, Tier
from memlease_common.errors import Error, OutOfMemoryError
from memlease_common.units import MAX_SIZE, format_size, round_up

T = TypeVar("T")
AnyTracker = TypeVar("AnyTracker", bound="Tracker")

_OVERHEAD_DIVISOR = 2  # At most half of a limit is reserved for memory that is not counted.
_MARGIN_DIVISOR = 32  # On the host, 1/32 of a limit is reserved for kernels' workspaces.
_SUGGESTION_DIVISOR = 8  # A suggested budget is an eighth larger than the step needed.
_HUGE_PAGE = 2 << 20
_LARGE_LIMIT = 32 << 20  # No host memory is reserved from a smaller limit.
_MAX_POLLED = 64  # How many uncounted arrays are checked for idleness at a time.


@dataclass
class Report:
    """Describes a step. `peak_bytes` is the peak of the tracked arrays on the fullest device."""

    peak_bytes: int = 0
    evictions: int = 0
    recomputations: int = 0
    swap_outs: int = 0
    swap_ins: int = 0
    prefetches: int = 0
    planned: bool = False
    limit_bytes: int = 0


class TrackerScope(Protocol[AnyTracker]):
    """Gives an adapter the trackers of a step, by device. `Scope` implements it."""

    active: bool
    trackers: weakref.WeakValueDictionary[int, AnyTracker]

    def tracker(self, device: int) -> AnyTracker | None: ...


class Tracker:
    """Counts one device's arrays and enforces a limit. A subclass chooses which arrays to evict.

    Callers must hold `lock`. Ctrl-C may leave the totals wrong, so `begin` recounts them. It never
    loses data, because an array is dropped only once it can be restored.
    """

    limit: int
    _slack: int  # How many more bytes can be allocated without checking the limit.

    def __init__(self, limit: int | None, min_size: int, device: int = HOST) -> None:
        self.set_limit(limit)
        self.min_size, self.device = min_size, device  # Only larger arrays are evicted.
        self.strict = True  # Whether a limit that cannot be met is an error.
        self.is_automatic = False  # Whether each step's limit follows the device's free memory.
        self.lock = threading.RLock()
        self.report = Report()
        self.host: HostMemory | None = None
        self.tier: Tier | None = None
        self.start_tier: Callable[[Tracker], None] | None = None  # Sets `tier` as a last resort.
        self.may_overrun = False  # Whether the step may exceed its limit, to learn what it needs.
        self.overrun: tuple[int, str] | None = None  # The limit that was exceeded, and the reason.
        self.used = 0
        self.entries: dict[int, Entry] = {}
        # The peak memory in use besides the counted arrays, in this step and in the previous step.
        self.overhead = self.previous_overhead = 0
        # An array may be collected on any thread at any time, and a deque's append is atomic.
        self._dead: collections.deque[Entry] = collections.deque()
        self._on_collected = self._dead.append
        self._oom_limit = MAX_SIZE  # The usage at which the device or the quota ran out.
        self._tier_failure = ""
        self._uncounted: collections.deque[weakref.ref[Handle]] = collections.deque()
        self._still_referenced: list[EvictionGuard] = []  # Guards the arrays that failed to drop.

    def begin(self, report: Report) -> None:
        """Start a step. An array from an earlier step still counts only if it has a handle."""
        self._recount()
        self.report = report
        report.peak_bytes = max(report.peak_bytes, self.used)
        if self.is_automatic:
            self.set_limit(self.used + automatic_limit(self.device))
        report.limit_bytes = max(report.limit_bytes, self.limit % MAX_SIZE)  # 0 means no limit.
        self.overhead = 0
        if self.host:
            self.host.reset_baseline(self.used)

    def end(self, *, completed: bool) -> None:
        if self.overrun:
            self.set_limit(self.overrun[0])
        self.may_overrun, self.overrun = False, None
        self._recount()
        if self.host:
            self.host.shrink(self.used)

    def overrun_error(self) -> OutOfMemoryError | None:
        """Return the error to raise if the step has exceeded its limit."""
        if not self.overrun:
            return None
        enough = self.limit + self.limit // _SUGGESTION_DIVISOR
        enough = round_up(enough, 1 << 20 if enough > _LARGE_LIMIT else 1 << 10)
        remedy = f"A budget of {format_size(enough)} ({enough} bytes) would do. Otherwise"
        need = f"when it ran above the budget, the step used {format_size(self.limit)}"
        return self._budget_error(self.overrun[1], need, remedy, enough)

    def find(self, data: Any) -> Entry | None:
        entry = self.entries.get(id(data))
        return entry if entry is not None and entry() is data else None

    def track(self, data: Any, size: int) -> Entry:
        if self._dead:
            self._remove_dead()
        entry = Entry(data, self._on_collected)
        entry.key, entry.size, entry.handle = id(data), size, dead_ref
        entry.value, entry.private_copy, entry.version, entry.idle = None, dead_ref, 0, False
        self.entries[entry.key] = entry
        self.used += size
        if self.used > self.report.peak_bytes:
            self.report.peak_bytes = self.used
        return entry

    def resize(self, entry: Entry, size: int) -> None:
        self.used, entry.size = self.used + size - entry.size, size
        self._remove_dead()
        self.report.peak_bytes = max(self.report.peak_bytes, self.used)
        if handle := entry.handle():
            handle.size = size
        self._slack = -1

    def handle_for(self, entry: Entry, backend: Backend) -> Handle:
        handle = entry.handle()
        if handle is None:
            handle = Handle(backend, entry(), entry.size)
            entry.handle, handle.entry = weakref.ref(handle), entry
        return handle

    def count_when_idle(self, handle: Handle) -> None:
        """Count an array of unknown origin as the step's own once only its handle refers to it."""
        Tracker.make_room(self, 0)  # LMS's override would add a tick to its recording.
        self._uncounted.appendleft(weakref.ref(handle))

    def will_write(self, entry: Entry) -> None:
        if handle := entry.handle():
            handle.swap_out = None

    def fetch(self, handle: Handle) -> Any:
        """Return the array, restored if necessary. The next call may evict it unless guarded."""
        if handle.data is None:
            swap_in = handle.swap_in or self._start_swap_in(handle)
            try:
                data = swap_in.result()
            except Error:
                handle.swap_in = None  # The next fetch tries again.
                raise
            handle.data, handle.swap_in = data, None
        return handle.data

    def fetch_all(self, handles: list[Handle]) -> list[Any]:
        """Return the arrays, and guard them so that restoring one does not evict another."""
        arrays = GuardedArrays()
        arrays.guards = [handle.prevent_eviction() for handle in handles]
        arrays.extend(map(self.fetch, handles))
        return arrays

    def make_room(self, size: int, workspace: int = 0) -> None:
        """Make room for `size` more bytes and, if possible, for a kernel's `workspace` too."""
        if self._uncounted:
            self._count_idle()
        self._slack -= size
        if self._slack < workspace:
            self.enforce_limit(size, workspace)

    def enforce_limit(self, size: int = 0, workspace: int = 0) -> None:
        """Evict arrays until `size` more bytes fit. This is the slow path of `make_room`."""
        self._slack = -1
        self._evict_down_to(self._usable_limit() - size - workspace)
        if self.host and _LARGE_LIMIT <= self.limit < MAX_SIZE:
            self._reserve_host_overhead(self.host, size + workspace)
        if self.strict and self.used + size > self.limit:
            self._swap_as_last_resort(self._usable_limit() - size - workspace)
        if self.strict and self.used + size > self.limit:
            self._exceed_limit(self.used + size, "cannot be met")
        charged = MAX_SIZE
        if host := self.host:
            charged = self.retry_on_oom(size, lambda: host.charge(self.used + size))
        self._slack = min(charged, self._usable_limit()) - self.used - size

    def fits(self, size: int) -> bool:
        return self.used + size <= self._usable_limit()

    def set_limit(self, limit: int | None) -> None:
        self.limit, self._slack = MAX_SIZE if limit is None else limit, -1

    def retry_on_oom(self, size: int, work: Callable[[], T]) -> T:
        """Run `work`, and run it again after evictions each time that it runs out of memory."""
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                if not self.evict_after_oom(error, size):
                    raise

    def evict_after_oom(self, error: Exception, size: int) -> bool:
        """Evict arrays if `error` means that memory ran out. Return whether any was evicted."""
        words = "out of memory", "can't allocate memory"
        if not isinstance(error, MemoryError) and not any(each in str(error) for each in words):
            return False
        self._remove_dead()
        before = self.used
        self._oom_limit = min(self._oom_limit, before + size - max(size // 2, before // 16, 1))
        self._evict_down_to(self._oom_limit - size)
        self._slack = -1
        return self.used < before

    def _evict(self) -> bool:
        """Take one step towards freeing memory, or return False if no step is possible."""
        return False

    def _drop(self, handle: Handle) -> bool:
        """Free the array and return True, unless another reference keeps the array alive."""
        reference = weakref.ref(handle.data)
        handle.data = None
        handle.data = reference()
        if handle.data is None:
            self.report.evictions += 1
        else:
            self._still_referenced.append(handle.prevent_eviction())
        return handle.data is None

    def _count_idle(self) -> None:
        """Count the uncounted arrays that are now idle, which compiled code has allocated."""
        found = 0
        for _ in range(min(len(self._uncounted), _MAX_POLLED)):
            handle = self._uncounted.popleft()()
            if handle and handle.is_idle and handle.entry:
                self._count(handle, handle.entry)
                found += handle.size
            elif handle and not handle.size:
                self._uncounted.append(weakref.ref(handle))
        self.overhead = max(self.overhead, found)  # The next compiled graph may need as much.

    def _count(self, handle: Handle, entry: Entry) -> None:
        self.resize(entry, handle.backend.size(handle.data))

    def _uncount(self, entry: Entry) -> None:
        self.used -= entry.size

    def _recount(self) -> None:
        self._remove_dead()
        self.entries = {key: entry for key, entry in self.entries.items() if entry.handle()}
        self.used = sum(entry.size for entry in self.entries.values())
        self._forget_failures()

    def _forget_failures(self) -> None:
        """Forget that the device or the tier was full, because it may have room in a new step."""
        self._oom_limit, self._slack, self._tier_failure = MAX_SIZE, -1, ""

    def _remove_dead(self) -> None:
        while self._dead:
            entry = self._dead.popleft()
            if self.entries.get(entry.key) is entry:
                del self.entries[entry.key]
                self._uncount(entry)
            entry.value = None  # This may free the inputs that only the array's recipe needed.

    def _evict_down_to(self, target: int) -> None:
        self._still_referenced.clear()
        self._remove_dead()
        while self.used > target and self._evict():
            self._remove_dead()

    def _usable_limit(self) -> int:
        overhead = min(max(self.overhead, self.previous_overhead), self.limit // _OVERHEAD_DIVISOR)
        return min(self.limit - overhead, self._oom_limit)

    def _reserve_host_overhead(self, host: HostMemory, size: int) -> None:
        """Reserve the most memory that has been resident in this step besides counted arrays."""
        while True:
            overhead = host.overhead(self.used) + self.limit // _MARGIN_DIVISOR + _HUGE_PAGE
            if overhead <= self.overhead:
                return
            self.overhead = overhead
            self._evict_down_to(self._usable_limit() - size)

    def _swap_as_last_resort(self, target: int) -> None:
        handles = filter(None, (entry.handle() for entry in list(self.entries.values())))
        if self.start_tier and any(each.is_idle and each.size >= Tier.MIN_SIZE for each in handles):
            start_tier, self.start_tier = self.start_tier, None
            start_tier(self)
            self._evict_down_to(target)

    def _exceed_limit(self, needed: int, reason: str) -> None:
        """Lift the limit to `needed` for the rest of the step, or raise `OutOfMemoryError`."""
        allowed = self.may_overrun or self.is_automatic
        if not allowed or needed - self.used > free_memory(self.device):
            remedy = "Raise the budget,"
            if self.is_automatic:
                remedy = "That budget is what the device or the quota has free. Make more room,"
            need = f"the step needs at least {format_size(needed)} ({needed} bytes)"
            raise self._budget_error(reason, need, remedy, needed)
        if not self.is_automatic:
            self.overrun = self.overrun or (self.limit, reason)
        self.set_limit(needed)

    def _budget_error(self, reason: str, need: str, remedy: str, size: int) -> OutOfMemoryError:
        limit = self.overrun[0] if self.overrun else self.limit
        return OutOfMemoryError(
            f"a budget of {format_size(limit)} {reason}: {need}, for the "
            f"tensors that are in use at once or cannot be evicted{self._tier_failure}. {remedy} "
            "use a smaller batch, or drop references to tensors that are no longer needed",
            "quota",
            size,
            max(limit - self.used, 0),
        )

    # Swapping

    def _can_swap(self, handle: Handle) -> bool:
        if self.tier is None or self._tier_failure:
            return False
        # The program may have shrunk the array unnoticed, and the tier would read past its end.
        return Tier.MIN_SIZE <= handle.size <= handle.backend.size(handle.data)

    def _start_swap_out(self, handle: Handle) -> Move:
        assert self.tier
        if handle.swap_out is None or handle.backend.is_exposed(handle.data):
            handle.backend.watch(handle.data)
            handle.swap_out = self.tier.store(handle.backend, handle.data, handle.size)
            self.report.swap_outs += 1
        return handle.swap_out

    def _finish_swap_out(self, handle: Handle, move: Move) -> None:
        """Wait for the copy and drop the array, unless the array is in use or has changed."""
        try:
            move.result()
        except Error as error:
            handle.swap_out, self._tier_failure = None, f" (swapping failed: {error})"
        is_copied = handle.swap_out is move
        if is_copied and handle.is_idle and not handle.backend.is_exposed(handle.data):
            self._drop(handle)

    def _start_swap_in(self, handle: Handle, workspace: int = 0) -> Move:
        assert handle.swap_out
        copy = handle.swap_out.result()
        Tracker.make_room(self, handle.size, workspace)  # LMS's override would add a tick.
        data = self.retry_on_oom(handle.size, lambda: handle.backend.empty(handle.size))
        self._track_restored(handle, data)
        swap_in: Move = copy.load(handle.backend, data)
        handle.swap_in = swap_in
        self.report.swap_ins += 1
        return swap_in

    def _track_restored(self, handle: Handle, data: Any) -> Entry:
        entry = self.track(data, handle.size)
        entry.handle, handle.entry = weakref.ref(handle), entry
        handle.backend.watch(data)
        return entry
