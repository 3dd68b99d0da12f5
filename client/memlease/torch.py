"""PyTorch's allocations and models on memlease's memory."""

import json
import operator
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from memlease._internal.buffers import arrays
from memlease._internal.client import Client, default_client
from memlease._internal.hooks import torch_cuda, torch_host, torch_pools
from memlease._internal.regions import Region
from memlease_common.errors import DataLossError, InvalidArgumentError, quote
from memlease_common.units import parse_seconds, round_up

__all__ = ["adopt", "install", "mem_pool", "shared_model"]
__dir__ = __all__.copy

_Model = TypeVar("_Model", bound="torch.nn.Module")

# Beside the tensors: what a model's outputs depend on, and a dict of arrays cannot say.
_NOTES = "__memlease__"
_FORMAT = 1  # Of those notes: see docs/formats.md.
_ALIGNMENT = 512
_MAX_DEPTH = 8  # Of lists and dicts within a module's attribute.


def install(device: str = "cuda") -> None:
    """From now on memlease accounts for every thread's tensors on the GPUs, or on the "cpu".

    Call it once for each. It cannot be undone. For the GPUs, call it before PyTorch first uses
    CUDA; a PyTorch that is built without CUDA is left alone.
    """
    installers = {"cuda": torch_cuda.install, "gpu": torch_cuda.install, "cpu": torch_host.install}
    if (name := str(device).strip().lower()) not in installers:
        raise InvalidArgumentError(
            f"install takes 'cuda', which means every GPU, or 'cpu', not {quote(device)}"
        )
    installers[name]()


def mem_pool(region: Region) -> "torch.cuda.MemPool":
    """A new `torch.cuda.MemPool` whose memory is a GPU region's. It needs no `install`.

    Tensors that are made inside `torch.cuda.use_mem_pool(pool)` sleep and wake with the region,
    which must be awake meanwhile. As with any pool, its idle memory goes back when it is dropped.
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
    """A model whose weights every process that asks for `name` shares.

    The first caller runs `load`, and the others wait for it. Each then runs `skeleton` on the
    meta device, which takes no memory, and fills it with the shared tensors. They are where `load`
    left them. On the host they are copied on write. On a GPU a write to them is fatal.
    """
    client = client or default_client()
    tensors = client.get_or_create(name, lambda: _take_apart(load()), timeout=timeout, like="torch")
    if not isinstance(tensors, dict) or _NOTES not in tensors:
        raise InvalidArgumentError(
            f"buffer {quote(name)} was not made by shared_model: delete it, or use another name"
        )
    with torch.device("meta"):
        model = skeleton()
    _fill(model, tensors, name)
    return model


def adopt(
    model: "torch.nn.Module | torch.optim.Optimizer",
    name: str,
    device: str | None = None,
    *,
    timeout: float = 0,
    client: Client | None = None,
) -> Region:
    """Moves a model's parameters and buffers into the region `name`, and gives the region.

    It is on the model's own device, or on `device`, and this waits up to `timeout` seconds for
    room there. Calling the model, or taking its `state_dict`, wakes the region. Other tensors that
    were views of the weights keep the old memory.

    Given an optimizer, it moves the state, and after each step whatever that has added to it.
    """
    client = client or default_client()
    if isinstance(model, torch.optim.Optimizer):
        return _adopt_optimizer(model, client, name, device, parse_seconds(timeout))
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError(
            "TorchScript runs no hooks, so nothing would wake it: adopt the plain model"
        )
    tensors = list({id(table[key]): table[key] for _, table, key in _slots(model)}.values())
    if any(tensor.is_meta or tensor.layout is not torch.strided for tensor in tensors):
        raise InvalidArgumentError("only dense tensors with data can be adopted: load them first")
    if device is None:
        device = _home(tensors)
        tensors = [tensor for tensor in tensors if str(tensor.device) == device]
    region = client.region(name, str(device))
    with region, torch.no_grad():
        _move_in(client, region, tensors, parse_seconds(timeout))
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
    home = _home([each for group in optimizer.param_groups for each in group["params"]])
    region = client.region(name, home if device is None else str(device))
    if _place_of(region) != home:
        raise InvalidArgumentError(
            f"an optimizer's state stays with its parameters, on {home}: adopt the model first"
        )

    def take_state(*_: object) -> None:
        # On a GPU, step counts stay on the host.
        state = (
            table[key]
            for each in optimizer.state.values()
            for entry in each
            for _, table, key in _slots_in("", each, entry, depth=0)
        )
        here = [t for t in state if str(t.device) == home and t.layout is torch.strided]
        if strays := [tensor for tensor in here if _is_outside(region, tensor)]:
            with region, torch.no_grad():
                _move_in(client, region, strays, timeout)

    take_state()
    if (wake := _Hook(region, "read")) not in optimizer._optimizer_step_pre_hooks.values():
        optimizer.register_step_pre_hook(wake)
        optimizer.register_state_dict_pre_hook(wake)
        optimizer.register_step_post_hook(take_state)
        optimizer.register_load_state_dict_post_hook(take_state)
    return region


def _home(tensors: list[Any]) -> str:
    gpus = {str(tensor.device) for tensor in tensors if tensor.is_cuda}
    if len(gpus) > 1:
        raise InvalidArgumentError("the model is on several GPUs: adopt its parts one by one")
    return gpus.pop() if gpus else "cpu"


def _place_of(region: Region) -> str:
    """PyTorch's name for its device. No device map applies to such a name."""
    return f"cuda:{gpu.ordinal}" if (gpu := region._heap.gpu) else "cpu"


def _is_outside(region: Region, tensor: Any) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return bool(address) and region._heap.segment_at(address) is None


def _move_in(client: Client, region: Region, tensors: list[Any], timeout: float) -> None:
    by_storage: dict[tuple[object, int], list[Any]] = {}
    for tensor in tensors:
        if _is_outside(region, tensor):
            address = tensor.untyped_storage().data_ptr()
            by_storage.setdefault((tensor.device, address), []).append(tensor)
    groups = list(by_storage.values())
    sizes = [max(each.untyped_storage().nbytes() for each in group) for group in groups]

    # One block is one request, so two processes cannot each get half. But a model that is on this
    # GPU already may not fit there twice, and then goes piece by piece.
    device = _place_of(region)
    in_pieces = device != "cpu" and any(group[0].is_cuda for group in groups)
    total = 0 if in_pieces else sum(round_up(size, _ALIGNMENT) for size in sizes)
    block, offset = client._allocate(total, device, timeout, "torch"), 0
    for group, size in zip(groups, sizes, strict=True):
        if in_pieces:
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
    if in_pieces:
        torch.cuda.empty_cache()


@dataclass
class _Hook:
    """A copy of a module is not in the region, so its hooks do nothing."""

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


def _slots(model: Any, wanted: Container[str] = ()) -> Iterator[tuple[str, Any, Any]]:
    """The path, table and key of every tensor: `state_dict` leaves some out.

    A buffer or attribute that is None counts if it is `wanted`, as a cache that `load` filled is.
    """
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in module._parameters, module._buffers, vars(module):
            for key, value in list(table.items()):
                path = f"{prefix}.{key}" if prefix else key
                if value is None and table is not module._parameters and path in wanted:
                    yield path, table, key
                elif key not in ("_parameters", "_buffers"):
                    yield from _slots_in(path, table, key, depth=0)


def _slots_in(path: str, table: Any, key: Any, depth: int) -> Iterator[tuple[str, Any, Any]]:
    value = table[key]
    if isinstance(value, torch.Tensor):
        yield path, table, key
    elif type(value) in (list, tuple, dict) and depth < _MAX_DEPTH:
        inner = value if isinstance(value, dict | list) else list(value)
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        for each in keys:
            yield from _slots_in(f"{path}[{each!r}]", inner, each, depth + 1)
        if isinstance(value, tuple) and any(map(operator.is_not, value, inner)):
            table[key] = tuple(inner)  # The caller has replaced something in it.


def _take_apart(model: Any) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"load must return a torch.nn.Module, not {type(model).__name__}")
    tensors, notes = {}, {}
    first_paths: dict[int, str] = {}
    for path, table, key in _slots(model):
        tensor = table[key]
        if tensor.is_meta:
            raise InvalidArgumentError(f"load left {quote(path)} on the meta device, with no data")
        # A buffer is in C order. Kernels, and so the last bits of the outputs, follow the strides.
        order = list(range(tensor.dim()))
        if tensor.layout is torch.strided and not tensor.is_contiguous():
            order.sort(key=lambda dimension: -tensor.stride(dimension))
        tensors[path] = tensor.permute(order) if order != sorted(order) else tensor
        notes[path] = {
            "order": order,
            "grad": tensor.requires_grad,
            "host": not tensor.is_cuda,
            "tied_to": first_paths.setdefault(id(tensor), path),
        }
    training = [path for path, module in model.named_modules() if module.training]
    text = json.dumps({"format": _FORMAT, "tensors": notes, "training": training})
    tensors[_NOTES] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors


def _fill(model: Any, tensors: dict[str, Any], name: str) -> None:
    notes = json.loads(tensors.pop(_NOTES).cpu().numpy().tobytes())
    if notes["format"] > _FORMAT:
        raise InvalidArgumentError(
            f"a later release stored the shared model {quote(name)}: upgrade, or delete the buffer"
        )
    paths = {path for path, _, _ in _slots(model, tensors)}
    _require_same(name, "is in only one of them", paths ^ tensors.keys())

    made: dict[object, Any] = {}  # So that tied weights are one Parameter again.
    for path, table, key in _slots(model, tensors):
        note, is_parameter = notes["tensors"][path], isinstance(table[key], torch.nn.Parameter)
        alias = note["tied_to"], is_parameter
        if alias not in made:
            order = note["order"]
            tensor = tensors[path].permute([order.index(each) for each in range(len(order))])
            tensor = (tensor.cpu() if note["host"] else tensor).detach()
            made[alias] = torch.nn.Parameter(tensor, note["grad"]) if is_parameter else tensor
        if is_parameter and made[alias].shape != table[key].shape:
            _require_same(name, "has another shape", {path})
        table[key] = made[alias]

    training = set(notes["training"])
    for path, module in model.named_modules():
        module.training = path in training


def _require_same(name: str, fault: str, paths: set[str]) -> None:
    if paths:
        raise InvalidArgumentError(
            f"the skeleton does not match the shared model {quote(name)}: {quote(min(paths))} "
            f"{fault}. Make them alike, or delete the buffer if it is an older model's"
        )
