"""The DTR paper's heuristic, with its union-find approximation, on memlease's own core.

It evicts the tensor with the least cost for each byte and each second unused. The cost is the
tensor's own, and that of each connected group of evicted tensors beside it. Kirisame et al.,
"Dynamic Tensor Rematerialization", ICLR 2021, section 4.1.
"""

import weakref
from collections.abc import Iterator
from typing import Any

from memlease._internal.training.dtr.recipes import Value
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.storage.tracker import Cell, Keep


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
    def __init__(self, limit: int | None, minimum: int) -> None:
        super().__init__(limit, minimum)
        self._groups: weakref.WeakKeyDictionary[Value, _Group] = weakref.WeakKeyDictionary()

    def fetch(self, keep: Keep) -> Any:
        data = super().fetch(keep)
        keep.value.used_at = self._now
        return data

    def _choose(self, keeps: list[Keep]) -> tuple[Keep, bool] | None:
        def score(keep: Keep) -> float:
            value = keep.value
            cost = value.recipe.cost + sum(group.cost for group in self._beside(value))
            return float(cost / (keep.size * (self._now - value.used_at + 1e-9)))

        candidates = [keep for keep in keeps if keep.is_idle and keep.value.recipe]
        return (min(candidates, key=score), False) if candidates else None

    def _forget(self, cell: Cell) -> None:
        super()._forget(cell)
        if (value := cell.value) and value.recipe:
            self._groups[value] = merged = _Group(value.recipe.cost)
            for group in self._beside(value):
                merged.cost, group.parent = merged.cost + group.cost, merged

    def _adopt(self, keep: Keep, data: Any) -> Cell:
        """A group is never split, as in the paper."""
        if group := self._groups.pop(keep.value, None):
            group.root().cost -= keep.value.recipe.cost
        keep.value.used_at = self._now
        return super()._adopt(keep, data)

    def _beside(self, value: Value) -> list[_Group]:
        groups = filter(None, map(self._groups.get, _neighbours(value)))
        return list(dict.fromkeys(group.root() for group in groups))


def _neighbours(value: Value) -> Iterator[Value]:
    yield from value.recipe.inputs if value.recipe else ()
    for consumer in value.consumers:
        yield from recipe.results() if (recipe := consumer()) else ()
