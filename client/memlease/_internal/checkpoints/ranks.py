"""The ranks that take part in a save or a load."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from memlease_common.errors import Error

T = TypeVar("T")

_RELEASES = "2.11", "2.12", "2.13", "2.14"


def require_known_release() -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in _RELEASES:
        raise Error(
            f"memlease's checkpoints need PyTorch {_RELEASES[0]} to {_RELEASES[-1]}, and this is "
            f"{torch.__version__}: install one of those, or use PyTorch's own FileSystemWriter "
            "and FileSystemReader"
        )


def variables_of(function: str) -> dict[str, Any] | None:
    """Return the variables of a function of `torch.distributed.checkpoint` that is calling us.

    PyTorch does not tell a storage which process group it was given, or whether `no_dist` is set.
    A wrong guess would hang the job.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == function and module.startswith("torch.distributed.checkpoint."):
            return dict(frame.f_locals)
    return None


class Ranks:
    """A process group, or this process alone. Ranks are numbered within the group."""

    def __init__(self, group: Any, *, alone: bool) -> None:
        self._group = group
        self.rank: int = 0 if alone else dist.get_rank(group)
        self.size: int = 1 if alone else dist.get_world_size(group)

    @classmethod
    def of_call(cls, variables: dict[str, Any]) -> "Ranks":
        return cls(variables["distW"].group, alone=not variables["distW"].use_dist)

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Return every rank's result of `work`. If it fails on any rank, every rank raises."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            error.add_note(f"This happened on rank {self.rank}.")
            dist.all_gather_object(outcomes, error, self._group)
            raise
        dist.all_gather_object(outcomes, result, self._group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, group=self._group, group_dst=0)
        return values

    def transfer(self, data: Any, size: int, sender: int, receivers: list[int]) -> Any:
        """Move `size` bytes, which the sender has in `data`, and return them on each receiver.

        Every rank must make the same calls in the same order.
        """
        is_broadcast = 2 * len(receivers) > self.size
        if not (is_broadcast or self.rank == sender or self.rank in receivers):
            return None
        device = dist.distributed_c10d._get_object_coll_device(self._group)  # NCCL needs a GPU.
        if self.rank == sender:
            data = data.to(device)
        else:
            data = torch.empty(size, dtype=torch.uint8, device=device)
        if not size:
            return data
        if is_broadcast:
            dist.broadcast(data, group=self._group, group_src=sender)
        elif self.rank == sender:
            for receiver in receivers:
                dist.send(data, group=self._group, group_dst=receiver)
        else:
            dist.recv(data, group=self._group, group_src=sender)
        return data
