"""Saves the buffers to disk before the daemon stops, and handles the Stop call."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from memlease_common.errors import Error, PermissionDeniedError, quote
from memlease_common.units import format_size
from memlease_common.v1.memory_pb2 import StopRequest, StopResponse
from memlease_server.core import buffers, recovery, snapshots
from memlease_server.core.model import Backing, Buffer, Caller
from memlease_server.core.node import Node
from memlease_server.core.scheduler import Operation
from memlease_server.descriptor_store import DescriptorStore
from memlease_server.engine import Engine

log = logging.getLogger("memlease")

_PARALLEL_COPIES = 4
_REPORT_SECONDS = 2.0
_STUCK_SECONDS = 60.0  # If no byte is copied for this long, the remaining buffers count as failed.
_NAMES_SHOWN = 1000


@dataclass(eq=False)
class StopCall:
    """A Stop call that is waiting for its response."""

    force: bool
    response: StopResponse | None = None


class Shutdown:
    """Saves the buffers for a stop or a restart, and reports the progress."""

    def __init__(
        self,
        engine: Engine,
        node: Node,
        store: DescriptorStore,
        on_call: Callable[[StopCall], None],
        before_saving: Callable[[bool, bool], Operation[None]],
        *,
        overdraw: bool,
    ) -> None:
        """`on_call` receives each Stop call. `overdraw` lets saving exceed the swap capacity.

        `before_saving` is called with `include_stored` and `overdraw`.
        """
        self._before_saving = before_saving
        self._engine, self._node, self._store = engine, node, store
        self._on_call, self._overdraw = on_call, overdraw
        self._total = self._saved = 0
        self._copying: set[Buffer] = set()
        self._failed: dict[Buffer, str] = {}

    async def Stop(self, caller: Caller, request: StopRequest) -> StopResponse:
        if caller.peer.uid not in (0, os.geteuid()):
            raise PermissionDeniedError(
                f"the daemon runs as uid {os.geteuid()}: stop it as that user"
            )
        self._on_call(call := StopCall(request.force))
        while call.response is None:
            await self._node.scheduler.wait(call)
        return call.response

    def progress(self) -> dict[str, int]:
        """Return the fields of GetStatsResponse that describe a stop in progress."""
        done = self._saved + sum(min(b.move.copied, b.size) for b in self._copying if b.move)
        stopping = self._engine.stopping
        return (
            {"stopping": True, "saved_bytes": done, "to_save_bytes": self._total}
            if stopping
            else {}
        )

    async def save(self, *, include_stored: bool) -> dict[Buffer, str]:
        """Pause calls for memory, save the buffers, and return the reason for each failure.

        Buffers that the descriptor store holds are skipped unless `include_stored` is true. Calls
        that are already running could publish more buffers, so the caller must close the engine
        before its next await.
        """
        await self._engine.outcome(self._engine.until_recovered())
        self._engine.stopping, self._total, self._saved, self._failed = True, 0, 0, {}
        await self._engine.outcome(self._before_saving(include_stored, self._overdraw))
        while todo := [
            each
            for each in self._node.published.values()
            if snapshots.lacks_disk_copy(each) and each not in self._failed
            if include_stored or not each.memory.stored or each.backing is Backing.LEGACY
        ]:
            self._total += sum(each.size for each in todo)
            log.info("saving %d buffers, %s in all", len(todo), format_size(self._total))
            todo.sort(key=lambda each: (not each.persistent, -each.priority))
            await self._save_all(todo)
        return {each: why for each, why in self._failed.items() if snapshots.lacks_disk_copy(each)}

    def conclude(self, call: StopCall | None, unsaved: dict[Buffer, str]) -> bool:
        """Answer the Stop call, if any, and return whether to stop. If not, resume serving."""
        stops = not unsaved or call is None or call.force
        response = StopResponse(stopped=stops, unsaved_count=len(unsaved))
        for buffer, why in list(unsaved.items())[:_NAMES_SHOWN]:
            response.unsaved.add(name=buffer.name, tenant=str(buffer.tenant), reason=why)
            log.error(
                "cannot save buffer %s of tenant %s: %s", quote(buffer.name), buffer.tenant, why
            )
        if unsaved:
            log.error(
                "%d buffers are not saved: %s",
                len(unsaved),
                "stopping" if stops else "the daemon keeps running",
            )

        async def answer() -> None:
            if not stops:
                recovery.review_snapshots(self._node)
                self._engine.resume()
            if call:
                call.response = response
                self._node.scheduler.notify(call)

        self._engine.spawn(answer())
        return stops

    async def _save_all(self, todo: list[Buffer]) -> None:
        queue = iter(todo)
        copying = asyncio.gather(*(self._save_from(queue) for _ in range(_PARALLEL_COPIES)))
        last, stuck_for = 0, 0.0
        while stuck_for < _STUCK_SECONDS:
            self._store.extend_timeout(_STUCK_SECONDS)
            if (await asyncio.wait([copying], timeout=_REPORT_SECONDS))[0]:
                copying.result()
                return
            done = self.progress()["saved_bytes"]
            last, stuck_for = done, stuck_for + _REPORT_SECONDS if done == last else 0.0
            log.info("saved %s of %s", format_size(done), format_size(self._total))
        copying.cancel()
        self._failed |= dict.fromkeys(todo, f"no byte was copied for {_STUCK_SECONDS:g} s")

    async def _save_from(self, queue: Iterator[Buffer]) -> None:
        for buffer in queue:
            self._copying.add(buffer)
            try:
                await self._engine.outcome(
                    buffers.save(self._node, buffer, overdraw=self._overdraw)
                )
                self._saved += buffer.size
            except Error as error:
                self._failed[buffer] = str(error)
            finally:
                self._copying.remove(buffer)
