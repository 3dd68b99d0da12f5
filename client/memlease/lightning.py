"""Limits the memory of training with Lightning."""

import contextlib
import importlib
import sys
from typing import Any

from memlease import dtr
from memlease._internal.training.storage.limits import parse_budget

__all__ = ["BudgetCallback"]
__dir__ = __all__.copy

# Lightning is installed under either name, and the two packages' classes cannot be mixed.
_old_name = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
_Callback: Any = importlib.import_module(
    "pytorch_lightning" if _old_name else "lightning.pytorch"
).Callback


class BudgetCallback(_Callback):  # type: ignore[misc]
    """Limits the memory of each training batch's forward and backward pass.

    `budget` is a size or "auto", as for `memlease.dtr.budget`, or a budget or scheduler that you
    have made.
    """

    def __init__(self, budget: int | str | contextlib.AbstractContextManager[Any]) -> None:
        if not isinstance(budget, contextlib.AbstractContextManager):
            parse_budget(budget)
        self._budget = budget  # A size is kept as it is, because `ddp_spawn` pickles the callback.
        self._step: contextlib.AbstractContextManager[Any] | None = None
        self._training_step: Any = None  # The strategy's own method, while it is replaced.

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._finish(trainer)
        self._training_step = inner = trainer.strategy.training_step

        def training_step(*args: Any, **kwargs: Any) -> Any:
            """Open a step for each pass. LBFGS makes several per batch, with no hook between."""
            self._open()
            return inner(*args, **kwargs)

        trainer.strategy.training_step = training_step

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if module.automatic_optimization:  # With manual optimization, another pass may follow.
            self._close()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._finish(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: Any) -> None:
        self._finish(trainer)  # A module can end the epoch without ending the batch.

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._finish(trainer, exception)

    def _open(self) -> None:
        self._close()
        step = self._budget
        if not isinstance(step, contextlib.AbstractContextManager):
            step = dtr.budget(step)
        step.__enter__()
        self._step = step

    def _finish(self, trainer: Any, error: BaseException | None = None) -> None:
        if self._training_step:
            trainer.strategy.training_step, self._training_step = self._training_step, None
        self._close(error)

    def _close(self, error: BaseException | None = None) -> None:
        step, self._step = self._step, None
        if step:
            step.__exit__(type(error) if error else None, error, None)
