"""The thread that does what a finaliser must not: wait for a GPU, or for a socket."""

import queue
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from memlease._internal.streams import quiesce
from memlease_common.drivers.cuda import Gpu
from memlease_common.signals import finaliser
from memlease_common.tasks import spawn

_RETRY_SECONDS = 0.1


class RetryLater(Exception):
    """A job raises this to be run again shortly."""


class _Job(NamedTuple):
    run: Callable[[], object]
    gpu: Gpu | None  # Must have finished its work first.


class _Watch(weakref.ref[Any]):
    __slots__ = ("job", "key")
    job: _Job
    key: object


class JobQueue:
    def __init__(self) -> None:
        # Its `put` is native and re-entrant: neither a signal nor the collector can break it.
        self._jobs: queue.SimpleQueue[_Job | _Watch] = queue.SimpleQueue()
        self.watches: dict[object, _Watch] = {}
        self._running = True
        spawn(self._serve)

    def submit(self, run: Callable[[], object], gpu: Gpu | None = None) -> None:
        """Jobs run in order, except that one whose GPU is capturing a graph is put off."""
        self._jobs.put(_Job(run, gpu))

    def watch(
        self, key: object, thing: object, run: Callable[[], object], gpu: Gpu | None = None
    ) -> None:
        """Runs the job when `thing` is collected, unless `key` has left `watches` by then.

        One with no GPU runs on the spot, so it must not block, and must be safe to repeat. This is
        not `__del__`, during which another thread could still find `thing` by a weak reference.
        """
        watch = _Watch(thing, self._jobs.put if gpu else finaliser(self._run_now))
        watch.key, watch.job = key, _Job(run, gpu)
        self.watches[key] = watch

    def catch_up(self) -> None:
        """Finishes the jobs that a signal, or the collector's thread, has left half done."""
        for watch in list(self.watches.values()):
            if not watch.job.gpu and watch() is None:
                self._run_now(watch)

    def _run_now(self, watch: _Watch) -> None:
        watch.job.run()
        self.watches.pop(watch.key, None)

    def stop(self) -> None:
        """For a job to call."""
        self._running = False

    def _serve(self) -> None:
        postponed: list[_Job | _Watch] = []
        while self._running:
            postponed = self._run_all(self._next_batch(postponed))

    def _next_batch(self, batch: list[_Job | _Watch]) -> list[_Job | _Watch]:
        try:
            batch.append(self._jobs.get(timeout=_RETRY_SECONDS if batch else None))
            while True:
                batch.append(self._jobs.get_nowait())
        except queue.Empty:
            return batch

    def _run_all(self, batch: list[_Job | _Watch]) -> list[_Job | _Watch]:
        postponed = []
        quiet: dict[Gpu | None, bool] = {None: True}  # One wait serves the whole batch.
        for item in batch:
            job = item.job if isinstance(item, _Watch) else item
            try:
                if job.gpu and job.gpu not in quiet:
                    quiet[job.gpu] = quiesce(job.gpu)
                if not quiet[job.gpu]:
                    raise RetryLater
                job.run()
            except RetryLater:
                postponed.append(item)
                continue
            except Exception as error:
                # The memory stays on the books, which is the truth, until the process ends.
                warn(f"could not give memory back: {error}")
            if isinstance(item, _Watch):
                self.watches.pop(item.key, None)
        return postponed


def warn(message: str) -> None:
    import logging  # It takes a tenth of the time that importing memlease may.

    logging.getLogger("memlease").warning("%s", message)
