"""Charging PyTorch's memory to memlease, and sharing or swapping the weights of models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from memlease._internal.buffers import arrays
from memlease._internal.client import Client, default_client
from memlease._internal.hooks import torch_cuda, torch_host, torch_pools
from memlease._internal.models import shared
from memlease._internal.models.tensors import find_nested_tensors, find_tensors
from memlease._internal.regions import Region
from memlease_common.errors import DataLossError, InvalidArgumentError, quote
from memlease_common.units import parse_seconds, round_up

__all__ = ["adopt", "install", "mem_pool", "shared_model"]
__dir__ = __all__.copy

_Model = TypeVar("_Model", bound="torch.nn.Module")

_ALIGNMENT = 512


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
    skeleton: Callable[[], _Model],
    *,
    timeout: float = 3600,
    client: Client | None = None,
) -> _Model:
    """Return a model whose weights are shared by every process that asks for `name`.

    The first caller runs `load`, and the others wait for it. Each caller then runs `skeleton` on
    the meta device, which takes no memory, and fills the result with the shared tensors. The
    tensors are on the device where `load` put them. On the host they are copied on write, and on a
    GPU a write to them is a fatal CUDA error.
    """
    client = client or default_client()
    tensors = client.get_or_create(
        name, lambda: shared.to_tensors(load()), timeout=timeout, like="torch"
    )
    return shared.from_tensors(skeleton, tensors, name)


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
    other tensor that was a view of the weights keeps the old memory.

    If `model` is an optimizer, this moves its state, and after each step moves any new state too.
    """
    client = client or default_client()
    if isinstance(model, torch.optim.Optimizer):
        return _adopt_optimizer(model, client, name, device, parse_seconds(timeout))
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError(
            "TorchScript runs no hooks, so nothing would wake its region: adopt the plain model"
        )
    found = (container[key] for _, container, key in find_tensors(model))
    tensors = list({id(tensor): tensor for tensor in found}.values())
    if any(tensor.is_meta or tensor.layout is not torch.strided for tensor in tensors):
        raise InvalidArgumentError("only dense tensors with data can be adopted: load them first")
    if device is None:
        device = _device_of_tensors(tensors)
        tensors = [tensor for tensor in tensors if str(tensor.device) == device]
    region = client.region(name, str(device))
    with region, torch.no_grad():
        _move_into(client, region, tensors, parse_seconds(timeout))
    for module in model.modules():
        if _Hook(region, "call") not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_Hook(region, "call"), prepend=True)
            module.register_forward_hook(_Hook(region, "return"), always_call=True)
            module.register_state_dict_pre_hook(_Hook(region, "read"))
            module._register_load_state_dict_pre_hook(_Hook(region, "fill"))
    return region


def _adopt_optimizer(
    optimizer: Any, client: Client, name: str, device: str | None, timeout: float
) -> Region:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    target = _device_of_tensors(parameters)
    region = client.region(name, target if device is None else str(device))
    if _device_of_region(region) != target:
        raise InvalidArgumentError(
            f"an optimizer's state stays with its parameters, on {target}: adopt the model first"
        )

    def move_state(*_: object) -> None:
        # Only state on the parameters' device is moved. Step counts stay on the host.
        state = (
            container[key]
            for each in optimizer.state.values()
            for entry in each
            for _, container, key in find_nested_tensors("", each, entry, depth=0)
        )
        local = [t for t in state if str(t.device) == target and t.layout is torch.strided]
        if outside := [tensor for tensor in local if _is_outside(region, tensor)]:
            with region, torch.no_grad():
                _move_into(client, region, outside, timeout)

    move_state()
    if (wake := _Hook(region, "read")) not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(wake)
        optimizer.register_state_dict_pre_hook(wake)
        optimizer.register_step_post_hook(move_state)
        optimizer.register_load_state_dict_post_hook(move_state)
    return region


def _device_of_tensors(tensors: list[Any]) -> str:
    gpus = {str(tensor.device) for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise InvalidArgumentError("the model is on several GPUs: adopt its parts one by one")
    return gpus.pop() if gpus else "cpu"


def _device_of_region(region: Region) -> str:
    """Return PyTorch's name for the region's device, which `set_device_map` does not affect."""
    return f"cuda:{gpu.ordinal}" if (gpu := region._heap.gpu) else "cpu"


def _is_outside(region: Region, tensor: Any) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return bool(address) and region._heap.segment_at(address) is None


def _move_into(client: Client, region: Region, tensors: list[Any], timeout: float) -> None:
    by_storage: dict[tuple[object, int], list[Any]] = {}
    for tensor in tensors:
        if _is_outside(region, tensor):
            address = tensor.untyped_storage().data_ptr()
            by_storage.setdefault((tensor.device, address), []).append(tensor)
    groups = list(by_storage.values())
    sizes = [max(each.untyped_storage().nbytes() for each in group) for group in groups]

    # Allocate one block for the whole model, so that two processes cannot each get half of what
    # they need. A model that is on the GPU already may not fit twice, so its storages move one by
    # one.
    device = _device_of_region(region)
    one_by_one = device != "cpu" and any(group[0].is_cuda for group in groups)
    total = 0 if one_by_one else sum(round_up(size, _ALIGNMENT) for size in sizes)
    block, offset = client._allocate(total, device, timeout, "torch"), 0
    for group, size in zip(groups, sizes, strict=True):
        if one_by_one:
            torch.cuda.empty_cache()
            block, offset = client._allocate(size, device, timeout, "torch"), 0
        target = arrays.from_block(block, "torch", torch.uint8, (size,), offset)
        offset += round_up(size, _ALIGNMENT)
        widest = max((each.untyped_storage() for each in group), key=lambda each: each.nbytes())
        target.untyped_storage().copy_(widest)
        for tensor in group:
            moved = torch.empty(0, dtype=tensor.dtype, device=target.device)
            moved.set_(
                target.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            tensor.data = moved
    if one_by_one:
        torch.cuda.empty_cache()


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
