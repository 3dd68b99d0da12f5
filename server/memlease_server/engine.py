"""Joins the core to the event loop: it gives the core the time, and performs its actions."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from memlease_server.backends.base import copy
from memlease_server.core.actions import (
    Clear,
    Copy,
    Create,
    Destroy,
    Export,
    Pin,
    Read,
    Tell,
    Write,
)
from memlease_server.core.model import Backing, Extent, Lease, Pool, Segment
from memlease_server.core.scheduler import Action, Done, Operation, Scheduler, Task

log = logging.getLogger("memlease")

_THREADS = 4  # For each pool, and as many again for its copies.


class Engine:
    def __init__(self) -> None:
        self.scheduler = Scheduler(lambda error: log.error("cleaning up failed", exc_info=error))
        self.backends: dict[Pool, Any] = {}
        self.listeners: dict[Lease, Callable[[Tell], None]] = {}
        self._loop = asyncio.get_running_loop()
        # A pool has threads of its own, so that a stuck driver or a long copy holds up no other.
        self._threads: dict[tuple[Pool, bool], ThreadPoolExecutor] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._running = False

    def submit(self, operation: Operation[Any], done: Done) -> Task:
        """`done` is called once, and perhaps before this returns."""
        task = self.scheduler.start(operation, done)
        self._run()
        return task

    def cancel(self, task: Task) -> None:
        self.scheduler.cancel(task)
        self._run()

    def close(self) -> None:
        self._running = True  # For good.
        if self._timer:
            self._timer.cancel()
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)
        for backend in self.backends.values():
            backend.close()

    def _run(self) -> None:
        if self._running:
            return
        self._running = True
        scheduler = self.scheduler
        try:
            while True:
                scheduler.run(self._loop.time())
                if not scheduler.actions:
                    break
                self._perform(*scheduler.actions.popleft())
        finally:
            self._running = False
        deadline = scheduler.next_deadline
        if deadline < (self._timer.when() if self._timer else math.inf):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._run()

    def _perform(self, task: Task, action: Action[Any]) -> None:
        if isinstance(action, Tell):
            if listener := self.listeners.get(action.lease):
                listener(action)
            self.scheduler.finish(task, None, None)
            return
        pool, size, work = self._plan(action)
        if size <= self.backends[pool].quick_size:
            self._settle(task, work)
            return
        key = pool, isinstance(action, Copy | Pin)
        if key not in self._threads:
            self._threads[key] = ThreadPoolExecutor(_THREADS, pool.name)

        def finished(future: "asyncio.Future[Any]") -> None:
            if not future.cancelled():
                self._settle(task, future.result)
                self._run()

        self._loop.run_in_executor(self._threads[key], work).add_done_callback(finished)

    def _settle(self, task: Task, outcome: Callable[[], Any]) -> None:
        try:
            result = outcome()
        except Exception as error:
            self.scheduler.finish(task, None, error)
        else:
            self.scheduler.finish(task, result, None)

    def _plan(self, action: Action[Any]) -> tuple[Pool, float, Callable[[], Any]]:
        """Whose work it is, how many bytes it touches, and the work."""
        backends = self.backends
        match action:
            case Export(segment):
                return segment.pool, 0, lambda: self._export(action)
            case Write(segment, offset, data):
                write = backends[segment.pool].write
                return segment.pool, len(data), lambda: write(segment.handle, offset, data)
            case Read(segment, offset, size):
                read = backends[segment.pool].read
                return segment.pool, size, lambda: read(segment.handle, offset, size)
            case Create(pool, backing, sizes):
                legacy = backing is Backing.LEGACY
                return pool, sum(sizes), lambda: backends[pool].create_all(sizes, legacy=legacy)
            case Destroy(segment):
                destroy = backends[segment.pool].destroy
                return segment.pool, segment.size, lambda: destroy(segment.handle)
            case Clear(segment, start):
                clear = backends[segment.pool].clear
                return segment.pool, segment.size - start, lambda: clear(segment.handle, start)
            case Pin(segment):
                return segment.pool, math.inf, lambda: backends[segment.pool].pin(segment.handle)
            case Copy(source):
                return _locate(source)[0], math.inf, lambda: self._copy(action)
        raise TypeError(f"{action} is not an action")

    def _copy(self, action: Copy) -> None:
        def progress(size: int) -> None:
            action.copied += size

        (source, old), (target, new) = _locate(action.source), _locate(action.target)
        copy(self.backends[source], old, self.backends[target], new, action.size, progress)

    def _export(self, action: Export) -> bytes:
        segment = action.segment
        shared = self.backends[segment.pool].export(segment.handle, writable=action.writable)
        if isinstance(shared, bytes):
            return shared
        action.into.append(shared)
        return b""


def _locate(end: Segment | list[Extent]) -> tuple[Pool, Any]:
    if isinstance(end, Segment):
        return end.pool, end.handle
    return end[0].segment.pool, [(segment.handle, offset, size) for segment, offset, size in end]
