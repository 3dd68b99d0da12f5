"""Runs the core on the asyncio event loop.

The core does no I/O. Its operations are coroutines that yield actions, such as "create this
segment" or "copy these bytes". The engine supplies the time, performs each action on a backend, and
resumes the operation with the result.
"""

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
    Verify,
    Write,
)
from memlease_server.core.model import MISSING, Backing, Extent, Lease, Pool, PoolKind, Segment
from memlease_server.core.scheduler import Action, Done, Operation, Scheduler, Task
from memlease_server.descriptor_store import DescriptorStore

log = logging.getLogger("memlease")

T = TypeVar("T")

_THREADS = 4  # Each pool has this many threads for copies and pinning, and as many for other work.


def stored_name(segment_id: int) -> str:
    """Return the name of a segment's descriptor in the descriptor store."""
    return f"{segment_id:x}"


def epoch() -> float:
    """Return the offset that converts the scheduler's monotonic time to Unix time."""
    return time.time() - time.monotonic()


class Engine:
    """Drives the core's scheduler, and performs the actions that its operations request."""

    def __init__(self, store: DescriptorStore | None = None) -> None:
        self.commit: Callable[[], None] = lambda: None  # Writes pending changes to the catalogue.
        self.recovering = False  # True while clients have time to reconnect after a restart.
        self.stopping = False  # True while the buffers are saved. Calls for memory wait meanwhile.
        self._store = store
        self.scheduler = Scheduler(lambda error: log.error("cleaning up failed", exc_info=error))
        self.scheduler.now = asyncio.get_running_loop().time()
        self.backends: dict[Pool, Any] = {}
        self.listeners: dict[Lease, Callable[[SendReclaim], None]] = {}
        self._loop = asyncio.get_running_loop()
        # Each pool has its own threads, so that a stuck driver or a long copy cannot delay another
        # pool. The key's second item is True for the threads that copy and pin.
        self._threads: dict[tuple[Pool, bool], ThreadPoolExecutor] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._running = False

    def submit(self, operation: Operation[Any], done: Done) -> Task:
        """Start an operation. `done` receives its outcome once, possibly before this returns."""
        task = self.scheduler.start(operation, done)
        self._run()
        return task

    def spawn(self, operation: Operation[None]) -> None:
        """Start an operation whose result nobody waits for."""
        self.scheduler.spawn(operation)
        self._run()

    async def outcome(self, operation: Operation[T]) -> T:
        """Run an operation and return its result. Cancelling the caller cancels the operation."""
        future: asyncio.Future[T] = self._loop.create_future()

        def done(result: T, error: Exception | None) -> None:
            if not future.done():
                future.set_exception(error) if error else future.set_result(result)

        task = self.submit(operation, done)
        try:
            return await future
        except asyncio.CancelledError:
            self.cancel(task)
            raise

    async def until_recovered(self) -> None:
        """Wait, inside an operation, until recovery from a restart has finished."""
        while self.recovering:
            await self.scheduler.wait(self)

    async def until_resumed(self) -> None:
        """Wait, inside an operation, for as long as the daemon is trying to stop."""
        while self.stopping:
            await self.scheduler.wait(self)

    def resume(self) -> None:
        """Let the waiting calls continue, because the stop has been cancelled."""
        self.stopping = False
        self.scheduler.notify(self)

    def finish_recovering(self) -> None:
        self.recovering = False
        self.scheduler.notify(self)

    def store_descriptor(self, segment: Segment, handle: Any) -> None:
        """Put a segment's descriptor in the descriptor store, so that it survives a restart.

        This does nothing without a store, or for memory that has no descriptor to store.
        """
        if not self._store or segment.pool.kind is PoolKind.DISK:
            return
        segment.stored = False
        try:
            fd = self.backends[segment.pool].export(handle, writable=True)
        except Error as error:
            log.warning("a segment will not survive a restart: %s", error)
            return
        if isinstance(fd, int):
            segment.stored = self._store.store(stored_name(segment.id), fd)
            os.close(fd)
        # Do not cache a segment that could not be stored, because a new segment may find room.
        segment.reusable &= segment.stored

    def cancel(self, task: Task) -> None:
        self.scheduler.cancel(task)
        self._run()

    def close(self) -> None:
        """Stop running operations. The state then stays unchanged, and no call is answered."""
        self._running = True  # This makes every later `_run` return at once.
        if self._timer:
            self._timer.cancel()
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)
        for backend in self.backends.values():
            backend.close()

    def _run(self) -> None:
        """Run operations and start their actions until none is ready, and then set the timer."""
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
        """Commit the catalogue, and perform an action: inline if it is small, else on a thread."""
        self.commit()
        if isinstance(action, SendReclaim):
            if listener := self.listeners.get(action.lease):
                listener(action)
            self.scheduler.finish(task, None, None)
            return
        if any(segment.handle is MISSING for segment in _segments_of(action)):
            self.scheduler.finish(
                task, None, None if isinstance(action, Destroy) else _data_loss_error()
            )
            return
        pool, size, work = self._plan(action)
        if size <= self.backends[pool].max_inline_size:
            self._finish_task(task, work)
            return
        key = pool, isinstance(action, Copy | Pin)
        if key not in self._threads:
            self._threads[key] = ThreadPoolExecutor(_THREADS, pool.name)

        def finished(future: "asyncio.Future[Any]") -> None:
            if not future.cancelled():
                self._finish_task(task, future.result)
                self._run()

        self._loop.run_in_executor(self._threads[key], work).add_done_callback(finished)

    def _finish_task(self, task: Task, outcome: Callable[[], Any]) -> None:
        """Resume `task` with what `outcome` returns or raises."""
        try:
            result = outcome()
        except Exception as error:
            self.scheduler.finish(task, None, error)
        else:
            self.scheduler.finish(task, result, None)

    def _plan(self, action: Action[Any]) -> tuple[Pool, float, Callable[[], Any]]:
        """Return an action's pool, the number of bytes it touches, and a function that does it."""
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
            case Verify(segment, size):
                verify = backends[segment.pool].verify
                return segment.pool, math.inf, lambda: verify(segment.handle, size)
            case Copy(source):
                return _locate(source)[0], math.inf, lambda: self._copy(action)
        raise TypeError(f"{action} is not an action")

    def _create(self, action: Create) -> list[Any]:
        legacy = action.backing is Backing.LEGACY
        handles: list[Any]
        if action.segments[0].sparse:
            handles = [self.backends[action.pool].create_sparse(*action.sizes)]
        else:
            handles = self.backends[action.pool].create_all(action.sizes, legacy=legacy)
        for segment, handle in zip(action.segments, handles, strict=True):
            self.store_descriptor(segment, handle)
        return handles

    def _destroy(self, segment: Segment) -> None:
        backend = self.backends[segment.pool]
        if self._store and segment.stored and segment.pool.kind is not PoolKind.DISK:
            self._store.remove(stored_name(segment.id))
            if segment.size > backend.max_inline_size:
                self._store.wait_until_processed()
        backend.destroy(segment.handle)

    def _copy(self, action: Copy) -> None:
        def progress(size: int) -> None:
            action.copied += size

        (source, old), (target, new) = _locate(action.source), _locate(action.target)
        prepare = None
        if isinstance(action.target, Segment) and action.target.sparse:
            prepare = new.populate
            prepare(action.size, new.size)
        copy(self.backends[source], old, self.backends[target], new, action.size, progress, prepare)

    def _export(self, action: Export) -> bytes:
        segment = action.segment
        shared = self.backends[segment.pool].export(segment.handle, writable=action.writable)
        if isinstance(shared, bytes):
            return shared
        action.into.append(shared)
        return b""


def _segments_of(action: Action[Any]) -> list[Segment]:
    if isinstance(action, Copy):
        ends = action.source, action.target
        lists = [[end] if isinstance(end, Segment) else [e.segment for e in end] for end in ends]
        return lists[0] + lists[1]
    return [] if isinstance(action, Create | CheckRoom) else [action.segment]  # type: ignore[attr-defined]


def _data_loss_error() -> DataLossError:
    return DataLossError(
        "this memory was not kept when the daemon restarted, and no process has handed it back: "
        "resume the process that has it, or make it again"
    )


def _locate(end: Segment | list[Extent]) -> tuple[Pool, Any]:
    """Return the pool and the backend's handle for the source or target of a copy."""
    if isinstance(end, Segment):
        return end.pool, end.handle
    return end[0].segment.pool, [(segment.handle, offset, size) for segment, offset, size in end]
