"""A call's deadline, which limits every wait inside the call."""

import contextvars
import math
import time
from collections.abc import Callable
from typing import TypeVar

from memlease_common.tasks import POLL_SECONDS, this_thread

T = TypeVar("T")

# A daemon gets at least this long to restart or to show that it is alive, however near the deadline
# is. Otherwise a short timeout would fail on every busy machine.
_LEAST_SECONDS = 2.0

_deadline = contextvars.ContextVar("memlease_deadline", default=math.inf)
current = _deadline.get


def within(timeout: float, work: Callable[[], T]) -> T:
    """Run `work` with a deadline that is `timeout` seconds away. A timeout of 0 sets none."""
    if not timeout:
        return work()
    # The deadline is set in a copy of the context, so Ctrl-C cannot leave it set.
    context = contextvars.copy_context()
    context.run(_deadline.set, time.monotonic() + timeout)
    return context.run(work)


class Wait:
    """A wait that ends after `timeout` seconds, at the call's deadline, or on cancellation.

    `check` is called regularly, and may raise to end the wait. Another thread may poll the wait.
    """

    def __init__(self, timeout: float, check: Callable[[], object] | None = None) -> None:
        self.since = time.monotonic()  # Set this to a later time to extend the wait.
        self._timeout, self._check = timeout, check
        self._task, self._deadline = this_thread.task, _deadline.get()

    @property
    def seconds(self) -> float:
        """The longest that the wait may last."""
        return min(self._timeout, max(self._deadline - self.since, _LEAST_SECONDS))

    def next_slice(self) -> float:
        """Return how many seconds to block for next, or 0 if time is up. Raise if cancelled."""
        if self._task:
            self._task.raise_if_cancelled()
        if self._check:
            self._check()
        elapsed = time.monotonic() - self.since
        if elapsed < POLL_SECONDS and self._timeout >= _LEAST_SECONDS:
            return POLL_SECONDS  # Nearly every wait ends within its first slice.
        left = self.seconds - elapsed
        return POLL_SECONDS if left > POLL_SECONDS else max(left, 0)

    def pause(self, seconds: float) -> bool:
        """Sleep between two attempts. Return False if time is up."""
        if left := self.next_slice():
            time.sleep(min(seconds, left))
        return bool(left)
