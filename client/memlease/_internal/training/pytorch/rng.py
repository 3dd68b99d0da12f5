"""Running a random operator so that it can draw the same numbers again."""

import threading
from typing import Any

import torch

from memlease._internal.training.pytorch.backend import Storages
from memlease._internal.training.pytorch.operators import Operator


def can_draw_again(operator: Operator, storages: Storages) -> bool:
    """An operator that takes no generator needs the global one, and needs it to itself."""
    return bool(operator.with_generator or storages.home or threading.active_count() == 1)


class Draw:
    """It draws from a private generator, so that no other thread can take some of its numbers."""

    def __init__(self, operator: Operator, storages: Storages, args: Any, kwargs: Any) -> None:
        self._operator, self._place = operator, storages.place
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
        if given:
            self._shared = given[0]
        elif storages.home:
            self._shared = torch.cuda.default_generators[storages.place.index]
        else:
            self._shared = torch.default_generator
        self._state = self._shared.get_state()

    def first(self, args: Any, kwargs: Any) -> Any:
        """Leaves the program's generator where the plain call would."""
        if not self._operator.with_generator:
            self._state = self._shared.get_state()
            return self._operator.call(*args, **kwargs)
        result, private = self._privately(args, kwargs)
        if torch.equal(self._shared.get_state(), self._state):
            self._shared.set_state(private.get_state())
            return result
        # Another thread has drawn the same numbers meanwhile, so this call takes new ones.
        del result
        seed = torch.randint(1 << 62, (), generator=self._shared, device=self._place)
        self._state = private.manual_seed(int(seed)).get_state()
        return self.again(args, kwargs)

    def again(self, args: Any, kwargs: Any) -> Any:
        if self._operator.with_generator:
            return self._privately(args, kwargs)[0]
        present = self._shared.get_state()
        try:
            self._shared.set_state(self._state)
            return self._operator.call(*args, **kwargs)
        finally:
            self._shared.set_state(present)

    def _privately(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        private = torch.Generator(self._place).set_state(self._state)
        assert self._operator.with_generator
        function, at = self._operator.with_generator
        if at < len(args):
            return function(*args[:at], private, *args[at + 1 :], **kwargs), private
        return function(*args, **kwargs | {"generator": private}), private
