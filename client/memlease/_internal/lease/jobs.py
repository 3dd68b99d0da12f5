"""A helper thread that runs jobs in order.

A finaliser must not block, so it queues whatever has to wait for a GPU or for a socket.
"""

import queue
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from memlease._internal.streams import try_synchronize
from memlease_common.drivers.cuda import Gpu
from memlease_common.signals import finaliser
from memlease_common.tasks import spawn

_RETRY_SECONDS = 0.1


class RetryLater(Exception):
    """A job raises this to be run again after a short pause."""


class _Job(NamedTuple):
    run: Callable[[], object]
    gpu: Gpu | None  # This GPU must finish its queued work before the job runs.


class _Finaliser(weakref.ref[Any]):
    __slots__ = ("job", "key")
    job: _Job
    key: object


class JobQueue:
    def __init__(self) -> None:
        # `SimpleQueue.put` is native and re-entrant, so a signal or the collector may interrupt it.
        self._queue: queue.SimpleQueue[_Job | _Finaliser] = queue.SimpleQueue()
        self.finalisers: dict[object, _Finaliser] = {}
        self._running = True
        spawn(self._serve)

    def submit(self, run: Callable[[], object], gpu: Gpu | None = None) -> None:
        """Queue a job. A job whose GPU is capturing a graph is postponed until that is over."""
        self._queue.put(_Job(run, gpu))

    def on_collect(
        self, key: object, thing: object, run: Callable[[], object], gpu: Gpu | None = None
    ) -> None:
        """Run a job when `thing` is collected, unless `key` has been removed from `finalisers`.

        A job with no GPU runs at once, on the collecting thread, so it must not block and must be
        safe to repeat. Unlike `__del__`, it runs when no weak reference can find `thing` any more.
        """
        entry = _Finaliser(thing, self._queue.put if gpu else finaliser(self._finalise))
        entry.key, entry.job = key, _Job(run, gpu)
        self.finalisers[key] = entry

    def finish_finalisers(self) -> None:
        """Complete the finalisers that a signal has interrupted, or another thread is still in."""
        for entry in list(self.finalisers.values()):
            if not entry.job.gpu and entry() is None:
                self._finalise(entry)

    def stop(self) -> None:
        """End the thread. Call it from a job."""
        self._running = False

    def _finalise(self, entry: _Finaliser) -> None:
        entry.job.run()
        self.finalisers.pop(entry.key, None)

    def _serve(self) -> None:
        batch: deque[_Job | _Finaliser] = deque()
        while self._running:
            try:
                batch.append(self._queue.get(timeout=_RETRY_SECONDS if batch else None))
                while True:
                    batch.append(self._queue.get_nowait())
            except queue.Empty:
                pass
            is_idle: dict[Gpu, bool] = {}  # One wait for a GPU serves the whole batch.
            for _ in range(len(batch)):
                self._run_first(batch, is_idle)

    def _run_first(self, batch: deque[_Job | _Finaliser], is_idle: dict[Gpu, bool]) -> None:
        entry = batch.popleft()
        run, gpu = entry.job if isinstance(entry, _Finaliser) else entry
        try:
            if gpu and gpu not in is_idle:
                is_idle[gpu] = try_synchronize(gpu.users())
            if gpu and not is_idle[gpu]:
                raise RetryLater
            run()
        except RetryLater:
            batch.append(entry)
            return
        except Exception as error:
            # The memory is still allocated, so it rightly stays charged until the process ends.
            warn(f"could not give memory back: {error}")
        if isinstance(entry, _Finaliser):
            self.finalisers.pop(entry.key, None)


def warn(message: str) -> None:
    import logging  # Importing it up front would add a tenth to memlease's import time.

    logging.getLogger("memlease").warning("%s", message)
