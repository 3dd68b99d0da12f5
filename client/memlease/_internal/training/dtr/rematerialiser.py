"""Dynamic tensor rematerialisation: evict what is cheapest to be without, and compute it again."""

import collections
import functools
import heapq
import math
import operator
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from memlease._internal.training.dtr.recipes import Recipe, Value, cost_without
from memlease._internal.training.storage.tracker import Cell, Keep, Kind, Ledger, nothing
from memlease_common.errors import DataLossError, Error
from memlease_common.units import MAX_SIZE

# Bytes recomputed, as a multiple of the step's own. Times would make the verdict vary.
_STRAINED = 3  # No more is evicted for the sake of memory that cannot be counted.
_THRASHING = 10

_SMALL = 64 << 10  # Arrays of this size take less time to compute than to choose among.
_SCORED_IF_SMALL, _SCORED = 16, 2048
_HISTORY = 4096  # Operators between looks at whether anyone still needs their recipes.


class RecomputeError(Error, RuntimeError):
    """A tensor or an array could not be computed again as it was."""


def mismatch(operator: object) -> RecomputeError:
    return RecomputeError(
        f"{operator} gave another result when it was recomputed, so nothing has used it. An input "
        "that is needed to recompute it was changed where memlease cannot see, or an operator that "
        "led to it is not deterministic. Change such inputs only after the backward pass, or use "
        "memlease.lms, which recomputes nothing"
    )


class Interest:
    """Whoever may fetch an array later holds this. With no holder, the history can go."""


class Holder(Protocol):
    def hand_over(self) -> Keep: ...


class Rematerialiser(Ledger):
    def __init__(self, limit: int | None, minimum: int, *, strict: bool = True) -> None:
        super().__init__(limit, minimum, strict=strict)
        self.sqrt_sampling = False
        self._candidates: list[weakref.ref[Keep]] = []
        self._holders: collections.deque[weakref.ref[Holder]] = collections.deque()
        self._random = random.Random(0)
        self._interest: Callable[[], Interest | None] = nothing
        self._wanted: collections.Counter[Value] = collections.Counter()  # By recipes in the queue.
        self._serial = 0
        self._now = 0.0  # The operators' time so far.
        self._work = self._rework = 0
        self._tolerated = 0  # The rework when the limit was last raised.
        self._lapses: list[object] = []

    def interest(self) -> Interest:
        interest = self._interest()
        if interest is None:
            self._interest = weakref.ref(interest := Interest(), self._lapses.append)
        return interest

    def defer(self, holder: Holder) -> None:
        """It goes on holding its array until something has to leave, or the step ends."""
        self._holders.append(weakref.ref(holder))
        if not len(self._holders) % _HISTORY:
            self._holders = collections.deque(each for each in self._holders if each())

    def keep(self, cell: Cell, kind: Kind) -> Keep:
        keep = super().keep(cell, kind)
        if keep.value is None:
            keep.value = cell.value or Value(cell.size, None, cell(), self._now)
            keep.value.keeper = cell.keeper
        cell.value = keep.value
        self._list(keep)
        return keep

    def snapshot(self, cell: Cell, kind: Kind) -> Keep:
        """A copy for recipes to use, of an array that could change without our knowing."""
        keep = cell.snapshot()
        if keep is None:
            keep = self._clone(cell(), kind)
            cell.snapshot = weakref.ref(keep)
        return keep

    def record(
        self, recipe: Recipe | None, outputs: Sequence[Cell], cost: float, size: int
    ) -> None:
        """Notes that an operator has just run for the first time, and written `size` bytes."""
        if self._lapses:  # So this is a new step, even where nobody marks them.
            self._lapses.clear()
            self._work = self._rework = self._tolerated = 0
            self._hope()
        self._work += size
        self._now = now = self._now + cost
        if recipe is None:
            return
        self._serial += 1
        recipe.cost, recipe.serial, recipe.size = cost, self._serial, 0
        consumer = weakref.ref(recipe)
        for value in recipe.inputs:
            value.used_at = now
            value.consumers.append(consumer)
            if not len(value.consumers) % _HISTORY:
                value.consumers = [each for each in value.consumers if each()]
        for cell in outputs:
            cell.value = value = Value(cell.size, recipe, cell(), now)
            recipe.outputs.append(weakref.ref(value))
            recipe.size += cell.size
            if keep := cell.keeper():
                keep.value, value.keeper = value, cell.keeper
        if not self._serial % _HISTORY:
            self._tidy()

    def will_write(self, cell: Cell) -> None:
        super().will_write(cell)
        self.retire(cell)

    def retire(self, cell: Cell) -> None:
        """Its bytes are about to change, or may at any time. Recipes go on with the old ones."""
        cell.snapshot = nothing
        if cell() is None:
            return
        if cell.value and cell.value.recipe is None and cell.keeper() and not self._interest():
            self._tidy()
        keep = cell.keeper()
        old = keep.value if keep else cell.value
        if old is None:
            return
        if keep and old.recipe is None:
            self._spare_consumers(old, keep)
        else:
            old.data = old.keeper = nothing
        cell.value = None
        if keep:
            keep.value, keep.aids = Value(cell.size, None, cell(), self._now), []
            keep.value.keeper, cell.value = cell.keeper, keep.value

    def fetch(self, keep: Keep) -> Any:
        if keep.data is None and keep.copy is None:
            try:
                self._recompute(keep.value)
            finally:
                self._wanted.clear()
        data = super().fetch(keep)
        if not self._wanted:  # Otherwise it is only an input for recomputing.
            keep.value.used_at = self._now
            self._check(keep.value, keep.kind, data)
        self._list(keep)
        return data

    def end(self, *, completed: bool) -> None:
        """Writes will go unseen from now on, so recipes stop relying on what others can reach."""
        self._collect()
        self._tidy()
        reachable = [
            cell
            for cell in list(self.cells.values())
            if cell.size and cell.value and not ((keep := cell.keeper()) and keep.is_idle)
        ]
        strict, self.strict = self.strict, False
        try:
            for cell in sorted(reachable, key=lambda cell: cell.value.recipe is None):
                self.retire(cell)
        finally:
            self.strict = strict
        super().end(completed=completed)

    def _collect(self) -> None:
        while self._holders:
            if holder := self._holders.popleft()():
                holder.hand_over()

    def _tidy(self) -> None:
        self._candidates = [each for each in self._candidates if each()]
        if self._interest() is None:
            for cell in list(self.cells.values()):
                if cell.value and cell.value.recipe:
                    cell.value.data = nothing
                cell.value = None

    def _clone(self, data: Any, kind: Kind) -> Keep:
        size = kind.size(data)
        self.make_room(size)
        copy = self.attempt(size, lambda: kind.clone(data))
        return self.keep(self.track(copy, size), kind)

    def _spare_consumers(self, old: Value, keep: Keep) -> None:
        """They get a copy of their input, or their results are kept: whichever is smaller."""
        consumers = list(dict.fromkeys(recipe for each in old.consumers if (recipe := each())))
        _pin = keep.pin()
        if sum(recipe.size for recipe in consumers) < keep.kind.size(keep.data):
            for recipe in consumers:
                self._keep_results(recipe)
        elif consumers:
            copy = self._clone(keep.data, keep.kind)
            old.size, old.data, old.keeper = copy.size, copy.value.data, copy.value.keeper
            assert copy.cell
            copy.value = copy.cell.value = old
            for recipe in consumers:
                recipe.roots = [copy if root is keep else root for root in recipe.roots]

    def _keep_results(self, recipe: Recipe) -> None:
        for value in list(recipe.results()):
            keep = self._keep_value(value, recipe.kind)
            self.fetch(keep)
            for consumer in filter(None, (each() for each in value.consumers)):
                consumer.roots.append(keep)
            value.recipe, keep.aids = None, []

    def _check(self, value: Value, kind: Kind, data: Any) -> None:
        operator, fingerprint = value.recomputed_by, value.fingerprint
        due = operator and fingerprint is not None
        if due and not self.attempt(0, lambda: kind.matches(data, fingerprint)):
            raise mismatch(operator)
        value.recomputed_by = None

    def _distrust(self, value: Value, kind: Kind) -> bool:
        """An array that has been lent out may no longer be what its recipe gives."""
        data = value.data() if value.recipe else None
        if data is not None and kind.is_exposed(data) and (cell := self.find(data)):
            self.will_write(cell)
            return True
        return False

    def _count(self, keep: Keep, cell: Cell) -> None:
        super()._count(keep, cell)
        keep.value.size = keep.size
        self._list(keep)

    def _adopt(self, keep: Keep, data: Any) -> Cell:
        cell = super()._adopt(keep, data)
        cell.value, keep.value.data = keep.value, weakref.ref(data)
        return cell

    # Recomputing

    def _recompute(self, target: Value) -> None:
        """Runs recipes in their first order, from a queue: a chain may be of any length."""
        queue: list[tuple[int, Recipe]] = []
        needs: dict[Recipe, list[Keep]] = {}
        self._enqueue(target, queue, needs)
        while queue:
            recipe = queue[0][1]
            if lost := [value for value in recipe.inputs if value.is_lost]:
                for value in lost:  # They have been evicted since.
                    self._enqueue(value, queue, needs)
            else:
                self._run(recipe, needs[recipe])
                heapq.heappop(queue)
                del needs[recipe]
                self._wanted.subtract(recipe.inputs)

    def _enqueue(
        self, value: Value, queue: list[tuple[int, Recipe]], needs: dict[Recipe, list[Keep]]
    ) -> None:
        stack = [value]
        while stack:
            recipe = stack.pop().recipe
            if recipe is None:
                raise DataLossError("an array was lost when a step was interrupted: run it again")
            if recipe not in needs:
                needs[recipe] = [self._keep_value(each, recipe.kind) for each in recipe.inputs]
                heapq.heappush(queue, (recipe.serial, recipe))
                self._wanted.update(recipe.inputs)
                stack += [each for each in recipe.inputs if each.is_lost]

    def _keep_value(self, value: Value, kind: Kind) -> Keep:
        self._distrust(value, kind)
        if keep := value.keeper():
            return keep
        if (data := value.data()) is not None and (cell := self.find(data)):
            return self.keep(cell, kind)
        keep = Keep(kind, None, value.size)
        keep.value, value.keeper, value.data = value, weakref.ref(keep), nothing
        return keep

    def _run(self, recipe: Recipe, keeps: list[Keep]) -> None:
        allowed = self._work * (1 if self.overrun else _THRASHING)
        if self._rework - self._tolerated > allowed and self.strict:
            verdict = f"would mean computing the step more than {_THRASHING} times over"
            self._exceed(self.limit + max(recipe.size, self.limit // 4), verdict)
            self._tolerated = self._rework
        arguments = self.fetch_all(keeps)
        # An old version that nothing else is waiting for is overwritten where it is.
        old = {at: recipe.inputs[at] for at in recipe.overwrites}
        taken = [at for at, value in old.items() if value.recipe and self._wanted[value] == 1]
        size = recipe.size - sum(keeps[at].size for at in taken)
        self.make_room(size, recipe.spare)
        self.report.peak_bytes = max(self.report.peak_bytes, self.used + size)
        for at in recipe.overwrites:
            if at in taken:
                self._give_up(keeps[at])
            else:
                clone = functools.partial(recipe.kind.clone, arguments[at])
                arguments[at] = self.attempt(size, clone)
        results = self.attempt(size, lambda: recipe.run(arguments))
        self._rework += recipe.size
        self._now += recipe.cost
        self.report.recomputations += 1
        for output, data in zip(recipe.outputs, results, strict=True):
            if (value := output()) and (keep := value.keeper()) and keep.data is keep.copy is None:
                value.recomputed_by, keep.data = recipe.run, data
                self._adopt(keep, data)
                self._list(keep)
                self._offer(keep)

    def _give_up(self, keep: Keep) -> None:
        cell = self.find(keep.data)
        keep.value.data, keep.data, keep.copy = nothing, None, None
        if cell:
            self._forget(self.cells.pop(cell.key))

    def _offer(self, keep: Keep) -> None:
        """What was only a stepping stone stays, evictably, for the others that are made from it."""
        for consumer in keep.value.consumers:
            for result in recipe.results() if (recipe := consumer()) else ():
                other = result.keeper()
                if other and not self._wanted.get(result) and keep not in other.aids:
                    other.aids.append(keep)

    # Evicting

    def _free_memory(self, size: int, spare: int) -> None:
        super()._free_memory(size, spare if self._rework <= _STRAINED * self._work else 0)

    def _room(self) -> int:
        if self._rework <= _STRAINED * self._work:
            return super()._room()
        gives_way = not self.strict and self._rework > _THRASHING * self._work
        return self._ceiling if gives_way else min(self.limit, self._ceiling)

    def _list(self, keep: Keep) -> None:
        if not keep.listed and keep.size > self.minimum:
            self._candidates.append(weakref.ref(keep))
            keep.listed = True

    def _evict(self) -> bool:
        self._collect()
        listed = len(self._candidates)
        count = _SCORED if self.used >= _SMALL * listed else _SCORED_IF_SMALL
        count = math.isqrt(listed) if self.sqrt_sampling else count
        choice = self._choose(self._sample(count)) or self._choose(self._sample(MAX_SIZE))
        if choice is None:
            return False
        keep, by_swapping = choice
        if self._distrust(value := keep.value, keep.kind):
            return True
        if by_swapping:
            self._finish_out(keep, self._start_out(keep))
            return True
        if value.fingerprint is None and not (value.recomputed_by or value.recipe.checks_itself):
            value.fingerprint = keep.kind.fingerprint(keep.data)
        if self._drop(keep):
            keep.copy = None
        return True

    def _sample(self, count: int) -> list[Keep]:
        """Uniformly. Those that have left are taken off the list when they are met."""
        listed, found = self._candidates, list[Keep]()
        whole = count >= len(listed)
        while len(found) < min(count, len(listed)):
            at = len(found) if whole else self._random.randrange(len(listed))
            keep = listed[at]()
            if keep and keep.data is not None:
                found.append(keep)
                continue
            if keep:
                keep.listed = False
            listed[at] = listed[-1]
            listed.pop()
        return found

    def _choose(self, keeps: list[Keep]) -> tuple[Keep, bool] | None:
        """The least cost for each byte, less as it goes unused, and whether that is by swapping."""
        # What a recipe in the queue is waiting for would have to come straight back.
        if self._wanted and (choice := self._cheapest(keeps, spared=self._wanted)):
            return choice
        return self._cheapest(keeps, spared=collections.Counter())

    def _cheapest(
        self, keeps: list[Keep], spared: collections.Counter[Value]
    ) -> tuple[Keep, bool] | None:
        ranked = []
        for keep in keeps:
            if keep.is_idle and keep.size > self.minimum and not spared.get(keep.value):
                value, swapping = keep.value, math.inf
                gain = keep.size * (self._now - value.used_at + 1e-9)
                if self.tier and (keep.copy or self._can_swap(keep)):
                    swapping = self.tier.seconds(keep.size) * (1 if keep.copy else 2)
                    if self._rework > _STRAINED * self._work:
                        swapping *= 1e-9  # Recomputing has cost more than it seemed to.
                at_least = min(swapping, value.recipe.cost if value.recipe else math.inf)
                ranked.append((at_least / gain, gain, swapping, keep))
        best, choice = math.inf, None
        for at_least, gain, swapping, keep in sorted(ranked, key=operator.itemgetter(0)):
            if at_least >= best:
                break
            enough = min(best * gain, swapping)
            recomputing = cost_without(keep.value, enough) if keep.value.recipe else math.inf
            if min(recomputing, swapping) < best * gain:
                best, choice = min(recomputing, swapping) / gain, (keep, swapping <= recomputing)
        return choice
