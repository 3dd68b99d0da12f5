"""How arrays were computed, and what it would cost to be without one.

References run towards the inputs, and are weak the other way. So the history of an array goes when
nothing needs it, by Python's own counting.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memlease._internal.training.storage.tracker import Keep, Kind, nothing

# A lost value further on may be needed only after others that make it cheap again.
_SHARE_BELOW = 0.5
_REACH = 256  # Recipes. Past so many, a value is a poor choice whatever the rest cost.


class Value:
    """One version of one array's bytes, whether they are here or not."""

    __slots__ = (
        *("__weakref__", "consumers", "data", "fingerprint", "keeper", "recipe"),
        *("recomputed_by", "size", "used_at"),
    )

    def __init__(self, size: int, recipe: "Recipe | None", data: Any, now: float) -> None:
        self.size, self.recipe, self.used_at = size, recipe, now
        self.data: Callable[[], Any] = weakref.ref(data)
        self.keeper: Callable[[], Keep | None] = nothing
        self.consumers: list[weakref.ref[Recipe]] = []
        self.fingerprint: Any = None  # Of the bytes that it had when it was first evicted.
        self.recomputed_by: object = None  # What recomputed it, until it has been checked.

    @property
    def is_lost(self) -> bool:
        """Whether only its recipe can bring it back."""
        return self.data() is None and ((keep := self.keeper()) is None or keep.copy is None)


class Recipe:
    """One call of an operator, which gives the same bits whenever it is run."""

    __slots__ = (
        *("__weakref__", "cost", "inputs", "kind", "outputs", "overwrites", "roots", "run"),
        *("checks_itself", "serial", "size", "spare"),
    )
    cost: float
    serial: int
    size: int  # Of all its outputs.

    def __init__(
        self,
        run: Callable[[list[Any]], Sequence[Any]],
        kind: Kind,
        inputs: list[Value],
        roots: list[Keep],
        overwrites: Sequence[int] = (),
        spare: int = 0,
    ) -> None:
        """`run` goes from the inputs' data to the outputs', of which the first are the inputs that
        it `overwrites`. `roots` keeps those inputs that have no recipe.
        """
        self.run, self.kind, self.inputs, self.roots = run, kind, inputs, roots
        self.overwrites, self.spare = overwrites, spare
        self.checks_itself = False  # If so, its outputs need no fingerprints.
        self.outputs: list[Callable[[], Value | None]] = []

    def results(self) -> Iterator[Value]:
        return (value for output in self.outputs if (value := output()))


def cost_without(value: Value, enough: float) -> float:
    """Of bringing it back, and a share of that of the lost values which are computed from it.

    It stops counting at `enough`.
    """
    assert value.recipe
    cost, seen, above = value.recipe.cost, {value.recipe}, [value.recipe]
    while above and cost < enough and len(seen) < _REACH:
        for each in above.pop().inputs:
            if (recipe := each.recipe) and recipe not in seen and each.is_lost:
                seen.add(recipe)
                above.append(recipe)
                cost += recipe.cost
    below, extra, matters = [value], 0.0, False
    while below and cost + matters * extra < enough and len(seen) < _REACH:
        for consumer in below.pop().consumers:
            if (recipe := consumer()) and recipe not in seen:
                seen.add(recipe)
                if lost := [each for each in recipe.results() if each.is_lost]:
                    below += lost
                    extra += _SHARE_BELOW * recipe.cost
                    matters = matters or any(each.keeper() for each in lost)
    return cost + matters * extra
