"""Runs the core's operations without an event loop.

An operation is a coroutine. It can await an `Action`, which someone outside performs and reports
with `finish`, or it can `wait` for a notification or a deadline. Nothing else runs between two
awaits, and the same events in the same order always lead to the same actions.

Cancelling interrupts waits only. An action always runs to its end, so that no operation has to
handle memory that is half created or half copied.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Operation = Coroutine[Any, Any, T]
Done = Callable[[Any, Exception | None], None]


class Cancelled(Exception):
    """The caller has gone away."""


class Action(Generic[T]):
    """Something that the core needs done, with a result of type T."""

    def __await__(self) -> Generator[Any, Any, T]:
        result: T = yield self
        return result


@dataclass(eq=False)
class _Wait(Action[None]):
    key: Hashable
    deadline: float


@dataclass(eq=False, slots=True)
class Task:
    operation: Operation[Any]
    done: Done
    wait: _Wait | None = None
    cancelled: bool = False


class Scheduler:
    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        """`on_failure` receives the errors of operations that have no caller."""
        self.now = 0.0
        self.stalled = 0.0  # Seconds for which the daemon was stalled. The engine counts them.
        self.actions: deque[tuple[Task, Action[Any]]] = deque()
        self._on_failure = on_failure
        self._ready: deque[tuple[Task, Any, Exception | None]] = deque()
        self._waiting: dict[Hashable, dict[Task, None]] = {}
        self._timers: list[tuple[float, int, Task, _Wait]] = []
        self._timers_to_prune_at = 64
        self._order = itertools.count()

    # Events

    def start(self, operation: Operation[Any], done: Done) -> Task:
        task = Task(operation, done)
        self._ready.append((task, None, None))
        return task

    def finish(self, task: Task, result: Any, error: Exception | None) -> None:
        self._ready.append((task, result, error))

    def cancel(self, task: Task) -> None:
        task.cancelled = True
        if task.wait:
            self._wake(task, task.wait, Cancelled())

    def run(self, now: float) -> None:
        """Advance every operation as far as possible. New actions are left in `actions`."""
        self.now = now
        while self._timers and self._timers[0][0] <= now:
            _, _, task, wait = heapq.heappop(self._timers)
            if task.wait is wait:
                self._wake(task, wait)
        while self._ready:
            self._step(*self._ready.popleft())

    @property
    def running_time(self) -> float:
        """A clock that stands still while the daemon is stalled."""
        return self.now - self.stalled

    @property
    def next_deadline(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    # For operations

    def wait(self, key: Hashable, deadline: float = math.inf) -> Action[None]:
        """Wait for `notify(key)` or the deadline. The caller must recheck its condition."""
        return _Wait(key, deadline)

    def notify(self, key: Hashable) -> None:
        if key in self._waiting:
            for task in self._waiting.pop(key):
                task.wait = None
                self._ready.append((task, None, None))

    def spawn(self, operation: Operation[None]) -> None:
        self.start(operation, self._report)

    def _report(self, _: None, error: Exception | None) -> None:
        if error:
            self._on_failure(error)

    def _step(self, task: Task, result: Any, error: Exception | None) -> None:
        try:
            action = task.operation.throw(error) if error else task.operation.send(result)
        except StopIteration as stop:
            task.done(stop.value, None)
        except Exception as failure:
            task.done(None, failure)
        else:
            if not isinstance(action, _Wait):
                self.actions.append((task, action))
            elif task.cancelled:
                self._ready.append((task, None, Cancelled()))
            else:
                self._park(task, action)

    def _park(self, task: Task, wait: _Wait) -> None:
        task.wait = wait
        self._waiting.setdefault(wait.key, {})[task] = None
        if wait.deadline == math.inf:
            return
        heapq.heappush(self._timers, (wait.deadline, next(self._order), task, wait))
        # A wait that ends early leaves its timer behind.
        if len(self._timers) > self._timers_to_prune_at:
            self._timers = sorted(timer for timer in self._timers if timer[2].wait is timer[3])
            self._timers_to_prune_at = 2 * len(self._timers) + 64

    def _wake(self, task: Task, wait: _Wait, error: Exception | None = None) -> None:
        waiters = self._waiting[wait.key]
        del waiters[task]
        if not waiters:
            del self._waiting[wait.key]
        task.wait = None
        self._ready.append((task, None, error))
