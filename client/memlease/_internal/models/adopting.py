"""Moving a model's or an optimizer's tensors into a region, and changing nothing else of them."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from memlease._internal.buffers import arrays, reducers
from memlease._internal.buffers.sources import is_dense_tensor
from memlease._internal.client import Client
from memlease._internal.heap.block import Block
from memlease._internal.models.tensors import find_nested_tensors, find_tensors
from memlease._internal.regions import Region
from memlease_common.drivers.pages import PAGE
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.units import round_up

_ALIGNMENT = 512

Group = list[Any]  # Tensors that have the same storage.


def adopt_model(
    model: Any, client: Client, name: str, device: str | None, timeout: float
) -> Region:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError(
            "TorchScript runs no hooks, so nothing would wake its region: adopt the plain model"
        )
    found = {path: container[key] for path, container, key in find_tensors(model)}
    if empty := [path for path, each in found.items() if each.is_meta]:
        raise InvalidArgumentError(f"{quote(empty[0])} has no data: load the model first")
    tensors = list(_with_memory(found.values()))
    if device is None:
        device = _device_of_tensors(tensors)
        tensors = [tensor for tensor in tensors if str(tensor.device) == device]
        region = client.region(name, device)
    else:
        region = client.region(name, str(device))
        for path, each in found.items():
            if not is_dense_tensor(each) and str(each.device) != _device_of_region(region):
                raise InvalidArgumentError(
                    f"only a dense tensor can change its device here, and {quote(path)} is not: "
                    "move the model with `to` first"
                )
    with region:
        saved = model.state_dict(keep_vars=True).values()
        restored = set(map(id, _with_memory(saved)))
        reloaded: list[Group] = []
        kept: list[Group] = []
        for group in _groups_outside(region, tensors):
            (reloaded if restored.issuperset(map(id, group)) else kept).append(group)
        _move(client, region, reloaded, timeout)
        _move_and_keep(client, region, kept, timeout)
    return region


def adopt_optimizer(
    optimizer: Any, client: Client, name: str, device: str | None, timeout: float
) -> tuple[Region, Callable[..., None]]:
    """Return the region, and a function that moves any new state into it."""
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
        local = [tensor for tensor in _with_memory(state) if str(tensor.device) == target]
        if outside := _groups_outside(region, local):
            with region:
                _move(client, region, outside, timeout)

    move_state()
    return region, move_state


def _with_memory(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the tensors whose storages hold these tensors' data. A sparse tensor yields none."""
    for value in values:
        if torch.nn.parameter.is_lazy(value):
            continue
        if is_dense_tensor(value) or (type(value) is torch.Tensor and value.is_quantized):
            yield value
        elif hasattr(value, "__tensor_flatten__"):  # It wraps other tensors, as torchao's do.
            yield from _with_memory(getattr(value, name) for name in value.__tensor_flatten__()[0])


def _device_of_tensors(tensors: list[Any]) -> str:
    gpus = {str(tensor.device) for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise InvalidArgumentError("the model is on several GPUs: adopt its parts one by one")
    return gpus.pop() if gpus else "cpu"


def _device_of_region(region: Region) -> str:
    """Return PyTorch's name for the region's device, which `set_device_map` does not affect."""
    return f"cuda:{gpu.ordinal}" if (gpu := region._heap.gpu) else "cpu"


def _groups_outside(region: Region, tensors: list[Any]) -> list[Group]:
    by_storage: dict[tuple[object, int], dict[int, Any]] = {}
    for tensor in tensors:
        address = tensor.untyped_storage().data_ptr()
        if address and region._heap.segment_at(address) is None:
            by_storage.setdefault((tensor.device, address), {})[id(tensor)] = tensor
    return [list(group.values()) for group in by_storage.values()]


def _widest(group: Group) -> Any:
    return max((each.untyped_storage() for each in group), key=lambda each: each.nbytes())


def _size_of(groups: list[Group]) -> int:
    return sum(round_up(_widest(group).nbytes(), _ALIGNMENT) for group in groups)


def _move(client: Client, region: Region, groups: list[Group], timeout: float) -> None:
    # Allocate one block for the whole model, so that two processes cannot each get half of what
    # they need. A model that is on the GPU already may not fit twice, so its storages move one by
    # one.
    device = _device_of_region(region)
    one_by_one = device != "cpu" and any(group[0].is_cuda for group in groups)
    for batch in [[group] for group in groups] if one_by_one else [groups]:
        if one_by_one:
            torch.cuda.empty_cache()
        _fill(client._allocate(_size_of(batch), device, timeout, "torch"), 0, batch)
    if one_by_one:
        torch.cuda.empty_cache()


def _move_and_keep(client: Client, region: Region, groups: list[Group], timeout: float) -> None:
    """Move tensors to pages of their own, which the region saves even when it is discarded."""
    if size := round_up(_size_of(groups), PAGE):
        block = client._allocate(size + PAGE, _device_of_region(region), timeout, "torch")
        start = round_up(block.ptr, PAGE)
        region._never_discarded.append((weakref.ref(block), start, size))
        _fill(block, start - block.ptr, groups)
        if region._heap.gpu:
            torch.cuda.empty_cache()


def _fill(block: Block, offset: int, groups: list[Group]) -> None:
    for group in groups:
        size = _widest(group).nbytes()
        storage = arrays.storage_over(block, offset, size)
        storage.copy_(_widest(group))
        offset += round_up(size, _ALIGNMENT)
        for tensor in group:
            with (
                torch._C.DisableTorchFunctionSubclass(),
                torch.inference_mode(tensor.is_inference()),
            ):
                moved = tensor.data  # This has the tensor's flags and its quantisation.
                if tensor.device != storage.device:
                    moved = torch.empty(0, dtype=tensor.dtype, device=storage.device)
                    moved = reducers.with_bits(moved, tensor.is_conj(), tensor.is_neg())
                tensor.data = moved.set_(
                    storage, tensor.storage_offset(), tensor.shape, tensor.stride()
                )
