"""Joins the core to the event loop: it gives the core the time, and performs its actions."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from memlease_common.errors import DataLossError, Error
from memlease_server.backends.base import copy
from memlease_server.core.actions import (
    CheckRoom,
    Clear,
    Copy,
    Create,
    Destroy,
    Export,
    Pin,
    Read,
    SendReclaim,
    Write,
)
from memlease_server.core.model import MISSING, Backing, Extent, Lease, Pool, PoolKind, Segment
from memlease_server.core.scheduler import Action, Done, Operation, Scheduler, Task
from memlease_server.descriptor_store import DescriptorStore

log = logging.getLogger("memlease")

T = TypeVar("T")

_THREADS = 4  # For each pool, and as many again for its copies.


def stored_name(segment_id: int) -> str:
    return f"{segment_id:x}"


def epoch() -> float:
    """What turns the scheduler's time into seconds since 1970."""
    return time.time() - time.monotonic()


class Engine:
    def __init__(self, store: DescriptorStore | None = None) -> None:
        self.commit: Callable[[], None] = lambda: None  # Puts changes into the catalogue.
        self.recovering = False
        self.stopping = False  # Calls for memory wait, since the buffers are being saved.
        self._store = store
        self.scheduler = Scheduler(lambda error: log.error("cleaning up failed", exc_info=error))
        self.scheduler.now = asyncio.get_running_loop().time()
        self.backends: dict[Pool, Any] = {}
        self.listeners: dict[Lease, Callable[[SendReclaim], None]] = {}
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

    def spawn(self, operation: Operation[None]) -> None:
        self.scheduler.spawn(operation)
        self._run()

    async def outcome(self, operation: Operation[T]) -> T:
        """For a coroutine of asyncio's."""
        future: asyncio.Future[T] = self._loop.create_future()

        def done(result: T, error: Exception | None) -> None:
            if not future.done():
                future.set_exception(error) if error else future.set_result(result)

        self.submit(operation, done)
        return await future

    async def until_recovered(self) -> None:
        while self.recovering:
            await self.scheduler.wait(self)

    async def until_resumed(self) -> None:
        while self.stopping:
            await self.scheduler.wait(self)

    def resume(self) -> None:
        self.stopping = False
        self.scheduler.notify(self)

    def finish_recovering(self) -> None:
        self.recovering = False
        self.scheduler.notify(self)

    def keep(self, segment: Segment, handle: Any) -> None:
        """Gives the keeper a descriptor of the memory, if there is a keeper and such a thing."""
        if not self._store or segment.pool.kind is PoolKind.DISK:
            return
        segment.kept = False
        try:
            fd = self.backends[segment.pool].export(handle, writable=True)
        except Error as error:
            log.warning("a segment will not outlast a restart: %s", error)
            return
        if isinstance(fd, int):
            segment.kept = self._store.store(stored_name(segment.id), fd)
            os.close(fd)
        segment.reusable &= segment.kept  # Its successor may find room in the store.

    def cancel(self, task: Task) -> None:
        self.scheduler.cancel(task)
        self._run()

    def close(self) -> None:
        """From now on no operation takes a step, so nothing changes and nobody is answered."""
        self._running = True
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
                now = self._loop.time()
                scheduler.stalled += max(now - max(scheduler.next_deadline, scheduler.now), 0)
                scheduler.run(now)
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
        self.commit()
        if isinstance(action, SendReclaim):
            if listener := self.listeners.get(action.lease):
                listener(action)
            self.scheduler.finish(task, None, None)
            return
        if any(segment.handle is MISSING for segment in _touched(action)):
            self.scheduler.finish(task, None, None if isinstance(action, Destroy) else _lost())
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
            case Create(pool):
                return pool, sum(action.sizes), lambda: self._create(action)
            case CheckRoom(pool, size):
                return pool, size, lambda: backends[pool].check_room(size)
            case Destroy(segment):
                return segment.pool, segment.size, lambda: self._destroy(segment)
            case Clear(segment, start):
                clear = backends[segment.pool].clear
                return segment.pool, segment.size - start, lambda: clear(segment.handle, start)
            case Pin(segment):
                return segment.pool, math.inf, lambda: backends[segment.pool].pin(segment.handle)
            case Copy(source):
                return _locate(source)[0], math.inf, lambda: self._copy(action)
        raise TypeError(f"{action} is not an action")

    def _create(self, action: Create) -> list[Any]:
        legacy = action.backing is Backing.LEGACY
        handles: list[Any] = self.backends[action.pool].create_all(action.sizes, legacy=legacy)
        for segment, handle in zip(action.segments, handles, strict=True):
            self.keep(segment, handle)
        return handles

    def _destroy(self, segment: Segment) -> None:
        backend = self.backends[segment.pool]
        if self._store and segment.kept and segment.pool.kind is not PoolKind.DISK:
            self._store.remove(stored_name(segment.id))
            if segment.size > backend.quick_size:
                self._store.catch_up()
        backend.destroy(segment.handle)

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


def _touched(action: Action[Any]) -> list[Segment]:
    if isinstance(action, Copy):
        ends = action.source, action.target
        lists = [[end] if isinstance(end, Segment) else [e.segment for e in end] for end in ends]
        return lists[0] + lists[1]
    return [] if isinstance(action, Create | CheckRoom) else [action.segment]  # type: ignore[attr-defined]


def _lost() -> DataLossError:
    return DataLossError(
        "this memory was not kept when the daemon restarted, and no process has handed it back: "
        "resume the process that has it, or make it again"
    )


def _locate(end: Segment | list[Extent]) -> tuple[Pool, Any]:
    if isinstance(end, Segment):
        return end.pool, end.handle
    return end[0].segment.pool, [(segment.handle, offset, size) for segment, offset, size in end]
