"""A call's deadline, which holds for every wait that the call meets on its way."""

import contextvars
import math
import time
from collections.abc import Callable
from typing import TypeVar

from memlease_common.tasks import POLL_SECONDS, this_thread

T = TypeVar("T")

# However near the deadline, a daemon has this long to restart or to show that it is alive. Or a
# short timeout would fail on every busy machine.
_LEAST_SECONDS = 2.0

_deadline = contextvars.ContextVar("memlease_deadline", default=math.inf)
current = _deadline.get


def within(timeout: float, work: Callable[[], T]) -> T:
    """Runs a call that was given this timeout. One of 0, the default, sets no deadline."""
    if not timeout:
        return work()
    # In a context of its own, which ends with the call wherever Ctrl-C strikes.
    context = contextvars.copy_context()
    context.run(_deadline.set, time.monotonic() + timeout)
    return context.run(work)


class Wait:
    """One wait of this thread's, for `timeout` seconds or until its call's deadline.

    `check` may raise to end it. Any thread may look at it.
    """

    def __init__(self, timeout: float, check: Callable[[], object] | None = None) -> None:
        self.since = time.monotonic()  # Move this on to wait longer.
        self._timeout, self._check = timeout, check
        self._task, self._deadline = this_thread.task, _deadline.get()

    @property
    def seconds(self) -> float:
        """How long it may last."""
        return min(self._timeout, max(self._deadline - self.since, _LEAST_SECONDS))

    def next_slice(self) -> float:
        """Seconds to block for before asking again, or 0 if time is up. Raises if cancelled."""
        if self._task:
            self._task.raise_if_cancelled()
        if self._check:
            self._check()
        left = self.since + self.seconds - time.monotonic()
        return POLL_SECONDS if left > POLL_SECONDS else max(left, 0)

    def pause(self, seconds: float) -> bool:
        """Between two attempts. False if time is up."""
        if left := self.next_slice():
            time.sleep(min(seconds, left))
        return bool(left)
