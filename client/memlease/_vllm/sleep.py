"""vLLM's sleep mode, with a region for each of vLLM's tags, and with shared weights."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.device_allocator import DEFERRABLE_TAGS
from vllm.device_allocator.sleep_mode_backend import CuMemBackend, SleepModeBackend

import memlease as ml
from memlease._vllm import logger
from memlease_common.files import Identity

_DISCARDED = "kv_cache", "workspace"


@dataclass
class SharedWeights:
    """What `shared_model` has returned, with the methods of a region."""

    stored: Any
    files: list[Identity]
    state: str = "awake"

    def sleep(self, discard: bool) -> None:
        ml.torch.sleep(self.stored)
        self.state = "asleep"

    def wake(self) -> None:
        ml.torch.wake(self.stored)
        self.state = "awake"


_regions: dict[str, ml.Region] = {}  # By tag.
shared_weights = weakref.WeakKeyDictionary[Any, SharedWeights]()  # By vLLM's model.


def region(tag: str, device: str) -> ml.Region:
    _regions[tag] = ml.region(f"vllm/{tag}", device)
    return _regions[tag]


@contextlib.contextmanager
def pool(region: ml.Region) -> Iterator[None]:
    """Put the CUDA tensors that the block creates into a region."""
    try:
        # The pool frees its idle memory when it is dropped.
        with torch.cuda.use_mem_pool(ml.torch.mem_pool(region)):
            yield
    finally:
        ml.release_all(region.device)


class SleepBackend(SleepModeBackend):  # type: ignore[misc]
    """Each call either completes or leaves the engine as it was, so it can be tried again."""

    def __new__(cls) -> Any:
        if _regions or shared_weights:
            return super().__new__(cls)
        # vLLM makes its back end halfway through the first sleep, which is too late for an error.
        logger.warning("memlease's sleep back end needs --load-format memlease: using vLLM's own")
        return CuMemBackend()

    def suspend(self, discardable: Collection[int] = ()) -> None:
        """Keep the weights at every level, since other engines may need the shared ones."""
        awake = [part for part in _parts() if part.memory.state == "awake"]
        _all_or_none(awake, _Part.sleep, undo=_Part.wake)
        torch.cuda.empty_cache()

    def resume(self, tags: list[str] | None = None) -> None:
        deferred = set() if tags is None else set(DEFERRABLE_TAGS) - set(tags)
        asleep = [part for part in _parts() if part.memory.state == "asleep"]
        wanted = [part for part in reversed(asleep) if part.tag not in deferred]
        torch.cuda.empty_cache()
        _all_or_none(wanted, _Part.wake, undo=_Part.sleep)

    def discard(self, tags: tuple[str, ...]) -> None:
        for tag in _regions.keys() & tags:
            _regions[tag].sleep(discard=True)


class _Part(NamedTuple):
    tag: str
    memory: ml.Region | SharedWeights

    def sleep(self) -> None:
        self.memory.sleep(discard=self.tag in _DISCARDED)

    def wake(self) -> None:
        self.memory.wake()


def _parts() -> list[_Part]:
    """Return them in the order for sleeping. Discarding comes last, as it cannot be undone."""
    parts = [_Part("weights", each) for each in shared_weights.values()]
    parts += [_Part(tag, each) for tag, each in _regions.items()]
    return sorted(parts, key=lambda part: part.tag in _DISCARDED)


def _all_or_none(
    parts: list[_Part], change: Callable[[_Part], None], undo: Callable[[_Part], None]
) -> None:
    with contextlib.ExitStack() as changed:
        for part in parts:
            change(part)
            changed.callback(undo, part)
        changed.pop_all()
