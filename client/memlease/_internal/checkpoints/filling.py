"""Copying stored items into the state that is being loaded."""

import io
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import LoadItemType

from memlease._internal import native
from memlease._internal.checkpoints import shards

_BATCH_BYTES = 256 << 20  # This limits what is held of tensors that were read from a file.


def fill(planner: Any, sources: Iterable[tuple[list[Any], Any]]) -> None:
    """Serve each list of PyTorch's read items from the stored tensor that comes with it."""
    # Another planner may expect to commit each tensor before it resolves the next.
    may_batch, size = type(planner) is DefaultLoadPlanner, 0
    batch: list[tuple[Any, Any]] = []
    for items, stored in sources:
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(shards.to_bytes(stored)))
                continue
            target, source = _resolve(planner, item, stored)
            if may_batch and target.dtype == source.dtype and _is_flat(target) and _is_flat(source):
                batch.append((target, source))
                size += stored.nbytes
            else:
                planner.commit_tensor(item, target.copy_(source))
        if size >= _BATCH_BYTES:
            _copy_together(batch)
            batch, size = [], 0
    _copy_together(batch)


def _resolve(planner: Any, item: Any, source: Any) -> tuple[Any, Any]:
    target = planner.resolve_tensor(item).detach()
    if item.lengths != source.shape:
        ranges = zip(item.storage_offsets, item.lengths, strict=True)
        source = source[tuple(slice(start, start + length) for start, length in ranges)]
    if source.shape != target.shape:
        raise ValueError(
            f"{item.dest_index.fqn} was saved with the shape {list(source.shape)}: "
            f"load it into that shape, and not into {list(target.shape)}"
        )
    return target, source


def _is_flat(tensor: Any) -> bool:
    """Return whether a tensor's values are the bytes of one range of host memory."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    has_flags = tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return is_plain and not has_flags and tensor.is_contiguous() and tensor.data_ptr() != 0


def _copy_together(batch: list[tuple[Any, Any]]) -> None:
    """Copy on several threads. Under torchrun, PyTorch would use only one."""
    native.copy_all([(to.data_ptr(), source.data_ptr(), source.nbytes) for to, source in batch])
    torch.autograd.graph.increment_version([target for target, _ in batch])
