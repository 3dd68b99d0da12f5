"""Running work on a helper thread, and cancelling it.

Every thread of the client starts here, so that the collector runs no finaliser of the program's on
it: see common/native/finalisers.cpp. To cancel is to set a flag, which every wait looks at.
"""

import _thread
import contextlib
import contextvars
import gc
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from memlease_common import finalisers
from memlease_common.signals import raise_if_from_handler

T = TypeVar("T")

POLL_SECONDS = 0.1  # The longest that a wait goes without looking at the flag.
_CLEANUP_SECONDS = 1.0


class _Thread(threading.local):
    task: "Task[Any] | None" = None


this_thread = _Thread()


def under_gevent() -> bool:
    """Whether it has patched this process. A wait in native code then stops every greenlet."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_anything_patched())


def spawn(work: Callable[[], object], context: contextvars.Context | None = None) -> None:
    """Starts a helper thread, unknown to `threading`: a program may join all that it lists."""
    if finalisers.on_collection not in gc.callbacks:
        gc.callbacks.append(finalisers.on_collection)
    context = contextvars.Context() if context is None else context
    _thread.start_new_thread(context.run, (finalisers.run_as_helper, work))


class Task(Generic[T]):
    """Work for a helper thread, under its starter's deadline.

    Not a future, which would keep a view alive, and its buffer in place, after its user is done.
    """

    def __init__(self, work: Callable[[], T], done: Callable[[], object] = lambda: None) -> None:
        self.grace = 0.0  # For how long its waits go on once it is cancelled.
        self._work, self._done = work, done
        self._cancelled_at = math.inf
        self._begun = self._over = False
        self._finished = _thread.allocate_lock()
        self._finished.acquire()
        self._results: list[T] = []
        self._errors: list[BaseException] = []

    def start(self) -> bool:
        """False if the interpreter is exiting, or can have no more threads."""
        try:
            spawn(self._run, contextvars.copy_context())
        except RuntimeError:
            raise_if_from_handler()
            return False
        return True

    def result(self) -> T:
        """Waits for it, and gives its outcome, once."""
        self._join()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def cancel(self) -> None:
        """Its waits raise `InterruptedError`, and it cleans up as after any error."""
        self._cancelled_at = min(self._cancelled_at, time.monotonic())

    def abort(self) -> None:
        """Cancels it, waits for it to end, and drops its outcome."""
        self.cancel()
        if self._begun:
            self._join()
        self._results.clear()
        self._errors.clear()

    def check(self) -> None:
        if time.monotonic() >= self._cancelled_at + self.grace:
            raise InterruptedError("the wait was cancelled")

    def _join(self) -> None:
        while not self._over:  # The lock alone would not do: Ctrl-C may strike as it is acquired.
            self._finished.acquire(timeout=POLL_SECONDS)

    def _run(self) -> None:
        self._begun, this_thread.task = True, self
        try:
            self.check()
            self._results.append(self._work())
        except BaseException as error:
            self._errors.append(error)
        del self._work  # Another thread may still refer to the task, and must not keep its arrays.
        self._over, this_thread.task = True, None
        self._finished.release()
        self._done()


def raise_if_cancelled() -> None:
    """Raises if this thread's task has been cancelled."""
    if task := this_thread.task:
        task.check()


@contextlib.contextmanager
def deferring_cancellation() -> Iterator[None]:
    """For calls that clean up. If the task is cancelled, they still get a second to finish."""
    if (task := this_thread.task) is None:
        yield
        return
    before, task.grace = task.grace, _CLEANUP_SECONDS
    try:
        yield
    finally:
        task.grace = before


def run_off_main_thread(work: Callable[[], T]) -> T:
    """Runs `work` on a helper thread, so that a signal handler's exception cannot stop it half way.

    Such an exception cancels it, and is raised once it has cleaned up. Only the main thread gets
    them. Under gevent a helper would be a greenlet of the main thread, and so no help.
    """
    on_main = threading.get_ident() == threading.main_thread().ident
    if not on_main or sys.is_finalizing() or under_gevent():
        return work()
    task = Task(work)
    try:
        return task.result() if task.start() else work()
    except BaseException:
        task.abort()
        raise
