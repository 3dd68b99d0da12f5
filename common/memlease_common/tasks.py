"""Running work on a helper thread, and cancelling it.

In a worker, every Python helper thread starts in `spawn`, which keeps the garbage collector from
running the program's finalisers on it (see common/native/finalisers.cpp). A `Task` is work whose
result someone waits for. Cancelling a task sets a flag, which every wait checks at least once in
`POLL_SECONDS`.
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

POLL_SECONDS = 0.1
_CLEANUP_SECONDS = 1.0


class _Thread(threading.local):
    task: "Task[Any] | None" = None


this_thread = _Thread()


def under_gevent() -> bool:
    """Return whether gevent has patched this process. A native wait then stops every greenlet."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_anything_patched())


def spawn(work: Callable[[], object], context: contextvars.Context | None = None) -> None:
    """Start a helper thread. `threading` does not list it, as a program may join all of those."""
    if finalisers.on_collection not in gc.callbacks:
        gc.callbacks.append(finalisers.on_collection)
    context = contextvars.Context() if context is None else context
    _thread.start_new_thread(context.run, (finalisers.run_as_helper, work))


class Task(Generic[T]):
    """Work for a helper thread, which can be waited for and cancelled.

    A `concurrent.futures.Future` will not do: Ctrl-C can leave its lock held, and it keeps its
    result alive. A result may be a view, which stops its buffer from moving.
    """

    def __init__(self, work: Callable[[], T], on_done: Callable[[], object] = lambda: None) -> None:
        self.done = False
        self.grace = 0.0  # For how many seconds its waits continue after it is cancelled.
        self._work, self._on_done = work, on_done
        self._cancelled_at = math.inf
        self._begun = False
        self._finished = _thread.allocate_lock()
        self._finished.acquire()
        self._results: list[T] = []
        self._errors: list[BaseException] = []

    def start(self) -> bool:
        """Run it on a new thread, under the caller's deadline. False if no thread can start."""
        try:
            spawn(self.run, contextvars.copy_context())
        except RuntimeError:
            raise_if_from_handler()
            return False
        return True

    def run(self) -> None:
        """Run it on the calling thread."""
        self._begun, outer, this_thread.task = True, this_thread.task, self
        try:
            self.raise_if_cancelled()
            self._results.append(self._work())
        except BaseException as error:
            self._errors.append(error)
        del self._work  # Another thread may still refer to the task, and must not keep its arrays.
        self.done, this_thread.task = True, outer
        self._finished.release()
        self._on_done()

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait until it is done or the time is up, and return whether it is done."""
        deadline = time.monotonic() + seconds
        # The lock alone would not do, because Ctrl-C may arrive just as it is acquired.
        while not self.done and (left := deadline - time.monotonic()) > 0:
            self._finished.acquire(timeout=min(left, POLL_SECONDS))
        return self.done

    def result(self) -> T:
        """Wait for it, and return its result or raise its exception. Call this only once."""
        self.wait()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def cancel(self) -> None:
        """Make its waits raise `InterruptedError`, so that it cleans up as after any error."""
        self._cancelled_at = min(self._cancelled_at, time.monotonic())

    def abort(self) -> None:
        """Cancel it, wait for it to end, and discard its result."""
        self.cancel()
        if self._begun:
            self.wait()
        self._results.clear()
        self._errors.clear()

    def raise_if_cancelled(self) -> None:
        if time.monotonic() >= self._cancelled_at + self.grace:
            raise InterruptedError("the wait was cancelled")


def raise_if_cancelled() -> None:
    """Raise `InterruptedError` if this thread's task has been cancelled."""
    if task := this_thread.task:
        task.raise_if_cancelled()


@contextlib.contextmanager
def deferring_cancellation() -> Iterator[None]:
    """Give the enclosed cleanup one more second to finish if this thread's task is cancelled."""
    if (task := this_thread.task) is None:
        yield
        return
    before, task.grace = task.grace, _CLEANUP_SECONDS
    try:
        yield
    finally:
        task.grace = before


def run_off_main_thread(work: Callable[[], T]) -> T:
    """Run `work` on a helper thread, so that Ctrl-C cannot interrupt it half way.

    A signal handler's exception cancels the work, and is raised once the work has cleaned up. Only
    the main thread runs signal handlers, so any other thread runs the work itself. So does a
    process under gevent, where the helper would only be a greenlet of the main thread.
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
