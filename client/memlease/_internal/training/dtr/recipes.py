"""The graph of how arrays were computed, and the cost of recomputing an array.

References are strong towards the inputs, and weak towards the outputs. Python's reference counting
therefore frees an array's history as soon as nothing needs it.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memlease._internal.training.storage.backend import Backend
from memlease._internal.training.storage.handles import Handle, dead_ref

# A descendant counts for half, as its inputs may have been restored by the time it is needed.
_DESCENDANT_WEIGHT = 0.5
_MAX_RECIPES = 256  # A value that involves more recipes is a poor choice, whatever they cost.


class Value:
    """Represents one version of an array's contents, whether or not they are in memory."""

    __slots__ = (
        *("__weakref__", "consumers", "data", "fingerprint", "handle", "recipe"),
        *("recomputed_by", "size", "used_at"),
    )

    def __init__(self, size: int, recipe: "Recipe | None", data: Any, now: float) -> None:
        self.size, self.recipe, self.used_at = size, recipe, now
        self.data: Callable[[], Any] = weakref.ref(data)
        self.handle: Callable[[], Handle | None] = dead_ref
        self.consumers: list[weakref.ref[Recipe]] = []
        self.fingerprint: Any = None  # Taken when the value is first evicted.
        self.recomputed_by: object = None  # The call that recomputed it, until it is verified.

    @property
    def is_missing(self) -> bool:
        """Return whether the value is neither in memory nor in a tier, so must be recomputed."""
        return self.data() is None and (
            (handle := self.handle()) is None or handle.swap_out is None
        )


class Recipe:
    """Records one call of an operator, which gives the same bits whenever it is run.

    `run` takes the inputs' arrays and returns the outputs' arrays. The first outputs are the inputs
    that it `overwrites`. `roots` keeps alive the inputs that have no recipe of their own.
    """

    __slots__ = (
        *("__weakref__", "cost", "inputs", "backend", "outputs", "overwrites", "roots", "run"),
        *("checks_itself", "serial", "size", "workspace"),
    )
    cost: float
    serial: int
    size: int  # The total size of the outputs.

    def __init__(
        self,
        run: Callable[[list[Any]], Sequence[Any]],
        backend: Backend,
        inputs: list[Value],
        roots: list[Handle],
        overwrites: Sequence[int] = (),
        workspace: int = 0,
    ) -> None:
        self.run, self.backend, self.inputs, self.roots = run, backend, inputs, roots
        self.overwrites, self.workspace = overwrites, workspace
        self.checks_itself = False  # Whether `run` verifies the outputs, in place of fingerprints.
        self.outputs: list[Callable[[], Value | None]] = []

    def results(self) -> Iterator[Value]:
        return (value for output in self.outputs if (value := output()))


def eviction_cost(value: Value, enough: float) -> float:
    """Return the cost of recomputing a value, with its missing ancestors and descendants.

    It stops adding once the cost reaches `enough`.
    """
    assert value.recipe
    cost, seen, ancestors = value.recipe.cost, {value.recipe}, [value.recipe]
    while ancestors and cost < enough and len(seen) < _MAX_RECIPES:
        for each in ancestors.pop().inputs:
            if (recipe := each.recipe) and recipe not in seen and each.is_missing:
                seen.add(recipe)
                ancestors.append(recipe)
                cost += recipe.cost
    descendants, extra, needed = [value], 0.0, False
    while descendants and cost + needed * extra < enough and len(seen) < _MAX_RECIPES:
        for consumer in descendants.pop().consumers:
            if (recipe := consumer()) and recipe not in seen:
                seen.add(recipe)
                if missing := [each for each in recipe.results() if each.is_missing]:
                    descendants += missing
                    extra += _DESCENDANT_WEIGHT * recipe.cost
                    needed = needed or any(each.handle() for each in missing)
    return cost + needed * extra
