"""The DTR paper's heuristic, with its union-find approximation, in memlease's `Rematerialiser`.

It evicts the tensor with the least cost per byte and per second unused. The cost is the tensor's
own, plus that of each adjacent group of evicted tensors. See Kirisame et al., "Dynamic Tensor
Rematerialization", ICLR 2021, section 4.1.
"""

import weakref
from collections.abc import Iterator
from typing import Any

from memlease._internal.training.dtr.recipes import Value
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.storage.handles import Entry, Handle


class _Group:
    def __init__(self, cost: float) -> None:
        self.cost, self.parent = cost, self

    def root(self) -> "_Group":
        group = self
        while group.parent is not group:
            group.parent = group.parent.parent
            group = group.parent
        return group


class PapersHeuristic(Rematerialiser):
    def __init__(self, limit: int | None, min_size: int) -> None:
        super().__init__(limit, min_size)
        self._groups: weakref.WeakKeyDictionary[Value, _Group] = weakref.WeakKeyDictionary()

    def fetch(self, handle: Handle) -> Any:
        data = super().fetch(handle)
        handle.value.used_at = self._now
        return data

    def _choose(self, handles: list[Handle]) -> tuple[Handle, bool] | None:
        def score(handle: Handle) -> float:
            value = handle.value
            cost = value.recipe.cost + sum(group.cost for group in self._adjacent_groups(value))
            return float(cost / (handle.size * (self._now - value.used_at + 1e-9)))

        candidates = [handle for handle in handles if handle.is_idle and handle.value.recipe]
        return (min(candidates, key=score), False) if candidates else None

    def _uncount(self, entry: Entry) -> None:
        super()._uncount(entry)
        if (value := entry.value) and value.recipe:
            self._groups[value] = merged = _Group(value.recipe.cost)
            for group in self._adjacent_groups(value):
                merged.cost, group.parent = merged.cost + group.cost, merged

    def _track_restored(self, handle: Handle, data: Any) -> Entry:
        """Take the array's cost out of its group. As in the paper, the group is not split."""
        if group := self._groups.pop(handle.value, None):
            group.root().cost -= handle.value.recipe.cost
        handle.value.used_at = self._now
        return super()._track_restored(handle, data)

    def _adjacent_groups(self, value: Value) -> list[_Group]:
        groups = filter(None, map(self._groups.get, _neighbours(value)))
        return list(dict.fromkeys(group.root() for group in groups))


def _neighbours(value: Value) -> Iterator[Value]:
    yield from value.recipe.inputs if value.recipe else ()
    for consumer in value.consumers:
        yield from recipe.results() if (recipe := consumer()) else ()
