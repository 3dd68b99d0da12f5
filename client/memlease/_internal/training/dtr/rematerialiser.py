"""The DTR policy: it evicts the array that is cheapest to restore, and recomputes on demand."""

import collections
import functools
import heapq
import math
import operator
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from memlease._internal.training.dtr.recipes import Recipe, Value, eviction_cost
from memlease._internal.training.storage.backend import HOST, Backend
from memlease._internal.training.storage.handles import Entry, Handle, dead_ref
from memlease._internal.training.storage.tracker import Tracker
from memlease_common.errors import DataLossError, Error
from memlease_common.units import MAX_SIZE

# These are multiples of the bytes that the step itself computes. Times would vary between runs.
_HEAVY_RECOMPUTATION = 3  # Above this, nothing is evicted to make room for uncounted memory.
_THRASHING = 10  # Above this, the limit is too small.

_SMALL = 64 << 10  # Arrays of this size take less time to compute than to choose among.
_SAMPLE_IF_SMALL, _SAMPLE = 16, 2048  # How many candidates are compared for one eviction.
_PRUNE_INTERVAL = 4096  # A list is pruned of dead references after this many additions.


class RecomputeError(Error, RuntimeError):
    """Recomputing a tensor or an array did not reproduce its original contents."""


def mismatch_error(operator: object) -> RecomputeError:
    return RecomputeError(
        f"{operator} gave another result when it was recomputed, so the result was not used. "
        "Either an input that is needed to recompute it was changed in a way that memlease cannot "
        "detect, or an operator that led to it is not deterministic. Change such inputs only after "
        "the backward pass, or use memlease.lms, which recomputes nothing"
    )


class HistoryRef:
    """Keeps the recipes alive. Every object that may later fetch an array refers to it."""


class Deferred(Protocol):
    """Refers to an array directly, until `hand_over` leaves the array to a handle."""

    def hand_over(self) -> Handle: ...


class Rematerialiser(Tracker):
    """Records how each array is computed, and evicts by recomputing or swapping."""

    def __init__(self, limit: int | None, min_size: int, device: int = HOST) -> None:
        super().__init__(limit, min_size, device)
        self.sqrt_sampling = False
        self._candidates: list[weakref.ref[Handle]] = []
        self._deferred: collections.deque[weakref.ref[Deferred]] = collections.deque()
        self._random = random.Random(0)
        self._history: Callable[[], HistoryRef | None] = dead_ref
        self._needed = collections.Counter[Value]()  # How many queued recipes need each value.
        self._serial = 0
        self._now = 0.0  # The total time of the operators so far.
        self._computed = self._recomputed = 0  # The bytes computed, and recomputed, in this step.
        self._excused = 0  # The bytes that had been recomputed when the limit was last lifted.
        self._history_freed: list[object] = []  # Gains an item when a `HistoryRef` is collected.

    def keep_history(self) -> HistoryRef:
        history = self._history()
        if history is None:
            self._history = weakref.ref(history := HistoryRef(), self._history_freed.append)
        return history

    def defer(self, deferred: Deferred) -> None:
        """Postpone `deferred.hand_over` until an eviction is needed or the step ends."""
        self._deferred.append(weakref.ref(deferred))
        if not len(self._deferred) % _PRUNE_INTERVAL:
            self._deferred = collections.deque(each for each in self._deferred if each())

    def handle_for(self, entry: Entry, backend: Backend) -> Handle:
        handle = super().handle_for(entry, backend)
        if handle.value is None:
            handle.value = entry.value or Value(entry.size, None, entry(), self._now)
            handle.value.handle = entry.handle
        entry.value = handle.value
        self._add_candidate(handle)
        return handle

    def private_copy(self, entry: Entry, backend: Backend) -> Handle:
        """Return a private copy, for recipes to read, of an array that could change unnoticed."""
        handle = entry.private_copy()
        if handle is None:
            handle = self._clone(entry(), backend)
            entry.private_copy = weakref.ref(handle)
        return handle

    def record(
        self, recipe: Recipe | None, outputs: Sequence[Entry], cost: float, size: int
    ) -> None:
        """Record an operator that has just run for the first time and written `size` bytes."""
        if self._history_freed:  # The graph was freed, so a new step has begun.
            self._history_freed.clear()
            self._computed = self._recomputed = self._excused = 0
            self._forget_failures()
        self._computed += size
        self._now = now = self._now + cost
        if recipe is None:
            return
        self._serial += 1
        recipe.cost, recipe.serial, recipe.size = cost, self._serial, 0
        consumer = weakref.ref(recipe)
        for value in recipe.inputs:
            value.used_at = now
            value.consumers.append(consumer)
            if not len(value.consumers) % _PRUNE_INTERVAL:
                value.consumers = [each for each in value.consumers if each()]
        for entry in outputs:
            entry.value = value = Value(entry.size, recipe, entry(), now)
            recipe.outputs.append(weakref.ref(value))
            recipe.size += entry.size
            if handle := entry.handle():
                handle.value, value.handle = value, entry.handle
        if not self._serial % _PRUNE_INTERVAL:
            self._prune()

    def will_write(self, entry: Entry) -> None:
        super().will_write(entry)
        self._new_version(entry)

    def _new_version(self, entry: Entry) -> None:
        """Start a new version of an array that may change. Existing recipes keep the old one."""
        entry.private_copy = dead_ref
        if entry() is None:
            return
        if entry.value and entry.value.recipe is None and entry.handle() and not self._history():
            self._prune()
        handle = entry.handle()
        old = handle.value if handle else entry.value
        if old is None:
            return
        if handle and old.recipe is None:
            self._detach_consumers(old, handle)
        else:
            old.data = old.handle = dead_ref
        entry.value = None
        if handle:
            handle.value, handle.intermediates = Value(entry.size, None, entry(), self._now), []
            handle.value.handle, entry.value = entry.handle, handle.value

    def fetch(self, handle: Handle) -> Any:
        if handle.data is None and handle.swap_out is None:
            try:
                self._recompute(handle.value)
            finally:
                self._needed.clear()
        data = super().fetch(handle)
        if not self._needed:  # The program wants the array, rather than a queued recipe.
            handle.value.used_at = self._now
            self._verify(handle.value, handle.backend, data)
        self._add_candidate(handle)
        return data

    def end(self, *, completed: bool) -> None:
        """Detach recipes from arrays that the program can reach, as writes now go unnoticed."""
        self._take_over_deferred()
        self._prune()
        reachable = [
            entry
            for entry in list(self.entries.values())
            if entry.size and entry.value and not ((handle := entry.handle()) and handle.is_idle)
        ]
        strict, self.strict = self.strict, False
        try:
            for entry in sorted(reachable, key=lambda entry: entry.value.recipe is None):
                self._new_version(entry)
        finally:
            self.strict = strict
        super().end(completed=completed)

    def _take_over_deferred(self) -> None:
        while self._deferred:
            if deferred := self._deferred.popleft()():
                deferred.hand_over()

    def _prune(self) -> None:
        self._candidates = [each for each in self._candidates if each()]
        if self._history() is None:
            for entry in list(self.entries.values()):
                if entry.value and entry.value.recipe:
                    entry.value.data = dead_ref
                entry.value = None

    def _clone(self, data: Any, backend: Backend) -> Handle:
        size = backend.size(data)
        self.make_room(size)
        copy = self.retry_on_oom(size, lambda: backend.clone(data))
        return self.handle_for(self.track(copy, size), backend)

    def _detach_consumers(self, old: Value, handle: Handle) -> None:
        """Give the recipes that read `old` a copy of it, or keep their results if smaller."""
        consumers = list(dict.fromkeys(recipe for each in old.consumers if (recipe := each())))
        _guard = handle.prevent_eviction()
        if sum(recipe.size for recipe in consumers) < handle.backend.size(handle.data):
            for recipe in consumers:
                self._keep_results(recipe)
        elif consumers:
            copy = self._clone(handle.data, handle.backend)
            old.size, old.data, old.handle = copy.size, copy.value.data, copy.value.handle
            assert copy.entry
            copy.value = copy.entry.value = old
            for recipe in consumers:
                recipe.roots = [copy if root is handle else root for root in recipe.roots]

    def _keep_results(self, recipe: Recipe) -> None:
        for value in list(recipe.results()):
            handle = self._handle_for_value(value, recipe.backend)
            self.fetch(handle)
            for consumer in filter(None, (each() for each in value.consumers)):
                consumer.roots.append(handle)
            value.recipe, handle.intermediates = None, []

    def _verify(self, value: Value, backend: Backend, data: Any) -> None:
        operator, fingerprint = value.recomputed_by, value.fingerprint
        due = operator and fingerprint is not None
        if due and not self.retry_on_oom(0, lambda: backend.matches(data, fingerprint)):
            raise mismatch_error(operator)
        value.recomputed_by = None

    def _invalidate_if_exposed(self, value: Value, backend: Backend) -> bool:
        """Discard the recipe of an array that other code may have written. Return True if so."""
        data = value.data() if value.recipe else None
        if data is not None and backend.is_exposed(data) and (entry := self.find(data)):
            self.will_write(entry)
            return True
        return False

    def _count(self, handle: Handle, entry: Entry) -> None:
        super()._count(handle, entry)
        handle.value.size = handle.size
        self._add_candidate(handle)

    def _track_restored(self, handle: Handle, data: Any) -> Entry:
        entry = super()._track_restored(handle, data)
        entry.value, handle.value.data = handle.value, weakref.ref(data)
        return entry

    # Recomputing

    def _recompute(self, target: Value) -> None:
        """Run the needed recipes in their original order. A queue allows chains of any length."""
        queue: list[tuple[int, Recipe]] = []
        needs: dict[Recipe, list[Handle]] = {}
        self._enqueue(target, queue, needs)
        while queue:
            recipe = queue[0][1]
            if missing := [value for value in recipe.inputs if value.is_missing]:
                for value in missing:  # These were evicted after the recipe was queued.
                    self._enqueue(value, queue, needs)
            else:
                self._run(recipe, needs[recipe])
                heapq.heappop(queue)
                del needs[recipe]
                self._needed.subtract(recipe.inputs)

    def _enqueue(
        self, value: Value, queue: list[tuple[int, Recipe]], needs: dict[Recipe, list[Handle]]
    ) -> None:
        stack = [value]
        while stack:
            recipe = stack.pop().recipe
            if recipe is None:
                raise DataLossError("an array was lost in an interrupted step: run the step again")
            if recipe not in needs:
                needs[recipe] = [
                    self._handle_for_value(each, recipe.backend) for each in recipe.inputs
                ]
                heapq.heappush(queue, (recipe.serial, recipe))
                self._needed.update(recipe.inputs)
                stack += [each for each in recipe.inputs if each.is_missing]

    def _handle_for_value(self, value: Value, backend: Backend) -> Handle:
        self._invalidate_if_exposed(value, backend)
        if handle := value.handle():
            return handle
        if (data := value.data()) is not None and (entry := self.find(data)):
            return self.handle_for(entry, backend)
        handle = Handle(backend, None, value.size)
        handle.value, value.handle, value.data = value, weakref.ref(handle), dead_ref
        return handle

    def _run(self, recipe: Recipe, handles: list[Handle]) -> None:
        allowed = self._computed * (1 if self.overrun else _THRASHING)
        if self._recomputed - self._excused > allowed and self.strict:
            reason = f"would mean computing the step more than {_THRASHING} times over"
            self._exceed_limit(self.limit + max(recipe.size, self.limit // 4), reason)
            self._excused = self._recomputed
        arguments = self.fetch_all(handles)
        # An input is overwritten in place if no other queued recipe needs its old version.
        old = {at: recipe.inputs[at] for at in recipe.overwrites}
        in_place = [at for at, value in old.items() if value.recipe and self._needed[value] == 1]
        size = recipe.size - sum(handles[at].size for at in in_place)
        self.make_room(size, recipe.workspace)
        self.report.peak_bytes = max(self.report.peak_bytes, self.used + size)
        for at in recipe.overwrites:
            if at in in_place:
                self._untrack(handles[at])
            else:
                clone = functools.partial(recipe.backend.clone, arguments[at])
                arguments[at] = self.retry_on_oom(size, clone)
        results = self.retry_on_oom(size, lambda: recipe.run(arguments))
        self._recomputed += recipe.size
        self._now += recipe.cost
        self.report.recomputations += 1
        for output, data in zip(recipe.outputs, results, strict=True):
            if (
                (value := output())
                and (handle := value.handle())
                and handle.data is handle.swap_out is None
            ):
                value.recomputed_by, handle.data = recipe.run, data
                self._track_restored(handle, data)
                self._add_candidate(handle)
                self._keep_intermediate(handle)

    def _untrack(self, handle: Handle) -> None:
        entry = self.find(handle.data)
        handle.value.data, handle.data, handle.swap_out = dead_ref, None, None
        if entry:
            self._uncount(self.entries.pop(entry.key))

    def _keep_intermediate(self, handle: Handle) -> None:
        """Keep a recomputed intermediate, still evictable, for other arrays that depend on it."""
        for consumer in handle.value.consumers:
            for result in recipe.results() if (recipe := consumer()) else ():
                other = result.handle()
                if other and not self._needed.get(result) and handle not in other.intermediates:
                    other.intermediates.append(handle)

    # Evicting

    def enforce_limit(self, size: int = 0, workspace: int = 0) -> None:
        is_light = self._recomputed <= _HEAVY_RECOMPUTATION * self._computed
        super().enforce_limit(size, workspace if is_light else 0)

    def _usable_limit(self) -> int:
        if self._recomputed <= _HEAVY_RECOMPUTATION * self._computed:
            return super()._usable_limit()
        ignores_limit = not self.strict and self._recomputed > _THRASHING * self._computed
        return self._oom_limit if ignores_limit else min(self.limit, self._oom_limit)

    def _add_candidate(self, handle: Handle) -> None:
        if not handle.is_candidate and handle.size > self.min_size:
            self._candidates.append(weakref.ref(handle))
            handle.is_candidate = True

    def _evict(self) -> bool:
        self._take_over_deferred()
        total = len(self._candidates)
        count = _SAMPLE if self.used >= _SMALL * total else _SAMPLE_IF_SMALL
        count = math.isqrt(total) if self.sqrt_sampling else count
        choice = self._choose(self._sample(count)) or self._choose(self._sample(MAX_SIZE))
        if choice is None:
            return False
        handle, by_swapping = choice
        if self._invalidate_if_exposed(value := handle.value, handle.backend):
            return True
        if by_swapping:
            self._finish_swap_out(handle, self._start_swap_out(handle))
            return True
        if value.fingerprint is None and not (value.recomputed_by or value.recipe.checks_itself):
            value.fingerprint = handle.backend.fingerprint(handle.data)
        if self._drop(handle):
            handle.swap_out = None
        return True

    def _sample(self, count: int) -> list[Handle]:
        """Sample the candidates uniformly, and remove any that turn out to have been evicted."""
        candidates, found = self._candidates, list[Handle]()
        whole = count >= len(candidates)
        while len(found) < min(count, len(candidates)):
            at = len(found) if whole else self._random.randrange(len(candidates))
            handle = candidates[at]()
            if handle and handle.data is not None:
                found.append(handle)
                continue
            if handle:
                handle.is_candidate = False
            candidates[at] = candidates[-1]
            candidates.pop()
        return found

    def _choose(self, handles: list[Handle]) -> tuple[Handle, bool] | None:
        """Return the array with the least cost / (size * idle time), and whether to swap it."""
        # An input of a queued recipe would have to be restored at once, so it is the last choice.
        if self._needed and (choice := self._cheapest(handles, excluded=self._needed)):
            return choice
        return self._cheapest(handles, excluded=collections.Counter())

    def _cheapest(
        self, handles: list[Handle], excluded: collections.Counter[Value]
    ) -> tuple[Handle, bool] | None:
        ranked = []
        for handle in handles:
            if handle.is_idle and handle.size > self.min_size and not excluded.get(handle.value):
                value, swapping = handle.value, math.inf
                gain = handle.size * (self._now - value.used_at + 1e-9)
                if self.tier and (handle.swap_out or self._can_swap(handle)):
                    swapping = self.tier.seconds(handle.size) * (1 if handle.swap_out else 2)
                    if self._recomputed > _HEAVY_RECOMPUTATION * self._computed:
                        swapping *= 1e-9  # Recomputing has proved costlier than estimated.
                at_least = min(swapping, value.recipe.cost if value.recipe else math.inf)
                ranked.append((at_least / gain, gain, swapping, handle))
        best, choice = math.inf, None
        for at_least, gain, swapping, handle in sorted(ranked, key=operator.itemgetter(0)):
            if at_least >= best:
                break
            enough = min(best * gain, swapping)
            recomputing = eviction_cost(handle.value, enough) if handle.value.recipe else math.inf
            if min(recomputing, swapping) < best * gain:
                best, choice = min(recomputing, swapping) / gain, (handle, swapping <= recomputing)
        return choice
