"""Charging PyTorch's memory to memlease, and sharing or swapping the weights of models."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils.data._utils import collate as torch_collate

from memlease._internal.buffers.reading import Query
from memlease._internal.buffers.structure import is_bare
from memlease._internal.client import Client, default_client
from memlease._internal.hooks import torch_cuda, torch_host, torch_pools
from memlease._internal.models import adopting, shared, weights
from memlease._internal.regions import Region
from memlease_common.errors import DataLossError, InvalidArgumentError, quote
from memlease_common.units import parse_seconds

__all__ = ["adopt", "collate", "install", "mem_pool", "shared_model", "sleep", "wake"]
__all__ += ["CheckpointReader", "CheckpointWriter"]
__dir__ = __all__.copy

if TYPE_CHECKING:
    from memlease._internal.checkpoints.reader import CheckpointReader
    from memlease._internal.checkpoints.writer import CheckpointWriter
else:

    def __getattr__(name: str) -> object:  # torch.distributed.checkpoint is slow to import.
        if module := {"CheckpointReader": "reader", "CheckpointWriter": "writer"}.get(name):
            imported = importlib.import_module(f"memlease._internal.checkpoints.{module}")
            return getattr(imported, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_Model = TypeVar("_Model", bound="torch.nn.Module")


def install(device: str = "cuda") -> None:
    """Make memlease account for new tensors, in every thread, on all GPUs or on the "cpu".

    To cover both, call it once for each. It cannot be undone. For the GPUs, call it before PyTorch
    first uses CUDA. If PyTorch is built without CUDA, `install("cuda")` does nothing.
    """
    installers = {"cuda": torch_cuda.install, "gpu": torch_cuda.install, "cpu": torch_host.install}
    if (name := str(device).strip().lower()) not in installers:
        raise InvalidArgumentError(
            f"install takes 'cuda', which means every GPU, or 'cpu', not {quote(device)}"
        )
    installers[name]()


def mem_pool(region: Region) -> "torch.cuda.MemPool":
    """Return a new `torch.cuda.MemPool` that allocates from a GPU region, without `install`.

    Tensors that are created inside `torch.cuda.use_mem_pool(pool)` sleep and wake with the region.
    The region must be awake while the pool is in use. As with any pool, its idle memory is freed
    when the pool is dropped.
    """
    if not isinstance(region, Region) or not (gpu := region._heap.gpu):
        raise InvalidArgumentError(
            f"a MemPool needs a region on a GPU, not {quote(region)}: "
            "make one with memlease.region(name, 'gpu0')"
        )
    return torch_pools.mem_pool(region._heap, gpu.ordinal)


def shared_model(
    name: str,
    load: Callable[[], _Model],
    skeleton: Callable[[], _Model] | None = None,
    *,
    version: str | int | float | None = None,
    ttl: float | None = None,
    source: str | os.PathLike[str] | None = None,
    timeout: float = 3600,
    allow_pickle: bool = False,
    swappable: bool = True,
    copy_on_write: bool = False,
    client: Client | None = None,
) -> _Model:
    """Return the model that `load` returns, with weights that every caller of `name` shares.

    The first caller runs `load`, and the others wait up to `timeout` seconds for it. `load` runs
    again if `version` differs from the stored one, or `ttl` seconds after it last ran. The tensors
    are on the devices where `load` put them. On the host they are copied on write. On a GPU a
    write to them is a fatal CUDA error, unless you pass `copy_on_write`.

    `source` is the file or folder that `load` reads. Without a `version`, `load` runs again once
    it has changed. Once it has been removed, the stored model is deleted by the next call that has
    a `source` and runs its `load`.

    While the model is not being called, the daemon may swap it out, and its next use brings it
    back. With `swappable=False` it stays on its device, and gets no hooks.

    `skeleton` builds the same model, on the meta device. It is needed only to supply hooks that
    belong to the caller, and attributes that cannot be pickled. `allow_pickle` is as in `get`.
    """
    connector = (client or default_client())._connector
    query = Query(name, timeout, allow_pickle=allow_pickle).checked()
    path = None if source is None else os.path.realpath(source)
    model: _Model = shared.shared_model(connector, query, load, skeleton, version, ttl, path)
    weights.manage(model, connector, name, swappable=swappable, copy_on_write=copy_on_write)
    return model


def sleep(model: "torch.nn.Module") -> None:
    """Unmap a shared model's weights, and swap them out unless another process is using them.

    The weights keep their addresses. The model's own tensors wake it when they are used, but call
    `wake` before you use another view of them, or replay a CUDA graph that does.
    """
    for part in weights.parts_of(model):
        part.sleep()


def wake(model: "torch.nn.Module", *, timeout: float = 0) -> None:
    """Map a shared model's weights again, and wait up to `timeout` seconds for room.

    If there is no room, this raises `OutOfMemoryError`, and you can call it again.
    """
    for part in weights.parts_of(model):
        part.wake(parse_seconds(timeout))


def collate(batch: list[Any]) -> Any:
    """Do what PyTorch's `default_collate` does, but stack the tensors in shared memory.

    Pass it to a DataLoader as `collate_fn`. Its workers then hand each batch over by reference, and
    reuse the memory of the batches that the program has dropped.
    """
    functions = torch_collate.default_collate_fn_map | {torch.Tensor: _stack}
    return torch_collate.collate(batch, collate_fn_map=functions)


def _stack(batch: list[Any], **options: Any) -> Any:
    first = batch[0]
    is_plain = all(
        is_bare(each)
        and each.is_cpu
        and not each.requires_grad
        and (each.dtype, each.shape) == (first.dtype, first.shape)
        for each in batch
    )
    if not (is_plain and torch.utils.data.get_worker_info()):
        return torch_collate.collate_tensor_fn(batch, **options)
    out = default_client().empty((len(batch), *first.shape), first.dtype, "cpu_shared")
    return torch.stack(batch, out=out)


def adopt(
    model: "torch.nn.Module | torch.optim.Optimizer",
    name: str,
    device: str | None = None,
    *,
    timeout: float = 0,
    client: Client | None = None,
) -> Region:
    """Move a model's parameters and buffers into the region `name`, and return the region.

    The region is on `device`, or by default on the model's own device. This waits up to `timeout`
    seconds for memory there. Calling the model, or taking its `state_dict`, wakes the region. Any
    other tensor that was a view of the weights keeps the old memory. `sleep(discard=True)` still
    saves the tensors that `load_state_dict` would not restore.

    If `model` is an optimizer, this moves its state, and after each step moves any new state too.
    """
    client, seconds = client or default_client(), parse_seconds(timeout)
    if isinstance(model, torch.optim.Optimizer):
        region, move_state = adopting.adopt_optimizer(model, client, name, device, seconds)
        if (wake := _Hook(region, "read")) not in model._optimizer_step_pre_hooks.values():
            model.register_step_pre_hook(wake)
            model.register_state_dict_pre_hook(wake)
            model.register_step_post_hook(move_state)
            model.register_load_state_dict_post_hook(move_state)
        return region
    region = adopting.adopt_model(model, client, name, device, seconds)
    for module in model.modules():
        if _Hook(region, "call") not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_Hook(region, "call"), prepend=True)
            module.register_forward_hook(_Hook(region, "return"), always_call=True)
            module.register_state_dict_pre_hook(_Hook(region, "read"))
            module._register_load_state_dict_pre_hook(_Hook(region, "fill"))
    return region


@dataclass
class _Hook:
    """A hook that keeps an adopted model's region awake while the model is used.

    A pickled or copied model is not in the region, so its copy of the hook does nothing. Saved
    models refer to this class by name, so it must stay in this module.
    """

    region: Region | None
    event: Literal["call", "return", "read", "fill"]

    def __call__(self, *_: object) -> None:
        if (region := self.region) is None:
            return
        if self.event != "return":
            if self.event != "fill" and (sleep := region._sleep) and sleep.discarded:
                raise DataLossError(
                    f"{region!r} was discarded: wake it, and load the weights again"
                )
            region._begin_model_call()
        if self.event != "call":
            region._end_model_call()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None, self.event)
