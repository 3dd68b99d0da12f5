"""Keeping Ctrl-C out of work that must not stop half way, while it still ends every wait."""

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Interruption:
    """Lets one thread end the calls that another makes inside `with interruption:`."""

    def __init__(self) -> None:
        self.fired = False
        # A finaliser may make a call in the middle of another, even while this lock is held.
        self._cancels: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._outer, this_thread.interruption = this_thread.interruption, self

    def __exit__(self, *_: object) -> None:
        this_thread.interruption = self._outer

    def fire(self) -> None:
        with self._lock:
            self.fired = True
            for cancel in self._cancels:
                cancel()

    @contextlib.contextmanager
    def by(self, cancel: Callable[[], object]) -> Iterator[None]:
        """`cancel` is never called after this block, and if it was called, the block raises."""
        with self._lock:
            self._cancels.append(cancel)
        try:
            if not self.fired:
                yield
        finally:
            with self._lock:
                self._cancels.pop()
            if self.fired:
                cancel()
                raise InterruptedError("the call was cancelled")


class _Thread(threading.local):
    interruption: Interruption | None = None


this_thread = _Thread()


def start_unlisted(work: Callable[[], object]) -> None:
    """For a lasting thread. A program may join all that `threading` lists, so it is not listed."""
    _thread.start_new_thread(work, ())


def uninterrupted() -> Interruption:
    """For a block whose calls go on, though the work that it is part of is interrupted."""
    return Interruption()


def check_interruption() -> None:
    """For a wait that is not a call to the daemon."""
    if this_thread.interruption and this_thread.interruption.fired:
        raise InterruptedError("the wait was cancelled")


class Errand(Generic[T]):
    """Work for another thread, whose waits can be interrupted.

    Not a future, which would keep a view alive, and its buffer in place, after its user is done.
    """

    def __init__(self, work: Callable[[], T], done: Callable[[], object]) -> None:
        self.interruption = Interruption()
        self.running = False
        self._work, self._done = work, done
        self._results: list[T] = []
        self._errors: list[BaseException] = []

    def run(self) -> None:
        self.running = True
        try:
            if not self.interruption.fired:
                with self.interruption:
                    self._results.append(self._work())
        except BaseException as error:
            self._errors.append(error)
        self.running = False
        self._done()

    def take_outcome(self) -> T:
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def drop_outcome(self) -> None:
        self._results.clear()
        self._errors.clear()


def shielded(work: Callable[[], T]) -> T:
    """Python raises a signal's exception between any two steps of the main thread, and of no other.

    So there `work` runs on another. If the wait for it is interrupted, so are its calls to the
    daemon, and it cleans up as after any error before the exception goes on.
    """
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return work()
    finished = _thread.allocate_lock()
    errand = Errand(work, finished.release)
    finished.acquire()
    try:
        try:
            _thread.start_new_thread(errand.run, ())
        except RuntimeError:  # The interpreter is exiting, or can have no more threads.
            return work()
        finished.acquire()
        return errand.take_outcome()
    except BaseException:
        errand.interruption.fire()
        while errand.running:
            finished.acquire(timeout=0.01)
        errand.drop_outcome()
        raise
