"""Limits the memory of training with Hugging Face's `Trainer`."""

import contextlib
import functools
import weakref
from typing import Any

from memlease import dtr

__all__ = ["set_budget"]
__dir__ = __all__.copy

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def set_budget(trainer: Any, budget: int | str | contextlib.AbstractContextManager[Any]) -> None:
    """Limit the memory of each forward and backward pass of a transformers `Trainer`.

    `budget` is a size or "auto", as for `memlease.dtr.budget`, or a budget or scheduler that you
    have made.
    """
    if not hasattr(trainer, "training_step"):
        raise TypeError(f"expected a transformers Trainer, not {type(trainer).__name__}")
    step = budget if isinstance(budget, contextlib.AbstractContextManager) else dtr.budget(budget)
    training_step = trainer.training_step
    if training_step in _wrappers:  # This call replaces an earlier one.
        training_step = training_step.__wrapped__

    @functools.wraps(training_step)
    def within_budget(*args: Any, **kwargs: Any) -> Any:
        with step:
            return training_step(*args, **kwargs)

    _wrappers.add(within_budget)
    trainer.training_step = within_budget
