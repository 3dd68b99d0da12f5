"""Shares the weights that `from_pretrained` loads, and limits the memory of a `Trainer`."""

import contextlib
import functools
import re
import sys
import weakref
from typing import Any

from memlease import dtr
from memlease._internal.imports import when_imported
from memlease._internal.lease.jobs import warn

__all__ = ["install", "set_budget"]
__dir__ = __all__.copy

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

# For each library, the module to patch, and the first and last release whose loader is known.
_LIBRARIES = {
    "transformers": ("transformers.modeling_utils", (5, 17), (5, 27)),
    "diffusers": ("diffusers.models.modeling_utils", (0, 43), (0, 44)),
}
_installed: set[str] = set()


def install() -> None:
    """Make `from_pretrained` load each model's weights once on this node, and then attach to them.

    It covers transformers, sentence-transformers and diffusers, and imports none of them. A model
    that cannot be shared loads as usual, and a warning says why. It cannot be undone.
    """
    for library in _LIBRARIES.keys() - _installed:
        _installed.add(library)
        when_imported(_LIBRARIES[library][0], functools.partial(_patch, library))


def _patch(library: str, module: Any) -> None:
    version, (_, first, last) = sys.modules[library].__version__, _LIBRARIES[library]
    if first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        from memlease.huggingface import _loaders  # This imports PyTorch.

        getattr(_loaders, f"patch_{library}")(module)
    else:
        warn(
            f"memlease: the models of {library} {version} are not shared, because memlease knows "
            f"only its releases {first[0]}.{first[1]} to {last[0]}.{last[1]}"
        )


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
