"""Running a random operator so that a recomputation draws the same numbers."""

import threading
from typing import Any

import torch

from memlease._internal.training.pytorch.backend import TorchBackend
from memlease._internal.training.pytorch.operators import Operator


def can_repeat(operator: Operator, backend: TorchBackend) -> bool:
    """Return whether the operator's random numbers can be reproduced.

    An operator that takes no generator uses the global one, which another thread might use too.
    """
    return bool(operator.with_generator or backend.stream or threading.active_count() == 1)


class RandomCall:
    """Runs one call with a private generator, so that no other thread can take its numbers."""

    def __init__(self, operator: Operator, backend: TorchBackend, args: Any, kwargs: Any) -> None:
        self._operator, self._device = operator, backend.device
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        if given:
            self._shared = given[0]
        elif backend.stream:
            self._shared = torch.cuda.default_generators[backend.device.index]
        else:
            self._shared = torch.default_generator
        self._state = self._shared.get_state()

    def run(self, args: Any, kwargs: Any) -> Any:
        """Run the call for the first time, and advance the program's generator as usual."""
        if not self._operator.with_generator:
            self._state = self._shared.get_state()
            return self._operator.call(*args, **kwargs)
        result, private = self._run_privately(args, kwargs)
        if torch.equal(self._shared.get_state(), self._state):
            self._shared.set_state(private.get_state())
            return result
        # Another thread has drawn the same numbers meanwhile, so this call takes new ones.
        del result
        seed = torch.randint(1 << 62, (), generator=self._shared, device=self._device)
        self._state = private.manual_seed(int(seed)).get_state()
        return self.repeat(args, kwargs)

    def repeat(self, args: Any, kwargs: Any) -> Any:
        if self._operator.with_generator:
            return self._run_privately(args, kwargs)[0]
        current = self._shared.get_state()
        try:
            self._shared.set_state(self._state)
            return self._operator.call(*args, **kwargs)
        finally:
            self._shared.set_state(current)

    def _run_privately(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        private = torch.Generator(self._device).set_state(self._state)
        assert self._operator.with_generator
        function, at = self._operator.with_generator
        if at < len(args):
            return function(*args[:at], private, *args[at + 1 :], **kwargs), private
        return function(*args, **kwargs | {"generator": private}), private
