"""PyTorch models on memlease's memory."""

import json
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

import torch

from memlease import _default
from memlease._client import Client
from memlease._errors import InvalidArgumentError, quote

__all__ = ["shared_model"]

_Model = TypeVar("_Model", bound="torch.nn.Module")

# Beside the tensors: what a model's outputs depend on, and a dict of arrays cannot say.
_NOTES = "__memlease__"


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
    client = client or _default.default()
    tensors = client.get_or_create(name, lambda: _take_apart(load()), timeout=timeout, like="torch")
    if not isinstance(tensors, dict) or _NOTES not in tensors:
        raise InvalidArgumentError(
            f"buffer {quote(name)} was not made by shared_model: delete it, or use another name"
        )
    with torch.device("meta"):
        model = skeleton()
    _fill(model, tensors, name)
    return model


def _slots(model: Any, wanted: Container[str] = ()) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path, table and key of every tensor: `state_dict` leaves some out.

    A buffer or attribute that is None counts if it is `wanted`, as a cache that `load` filled is.
    """
    for prefix, module in model.named_modules(remove_duplicate=False):
        for table in module._parameters, module._buffers, vars(module):
            for key, value in list(table.items()):
                path = f"{prefix}.{key}" if prefix else key
                vacant = value is None and table is not module._parameters
                if isinstance(value, torch.Tensor) or (vacant and path in wanted):
                    yield path, table, key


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
    text = json.dumps({"tensors": notes, "training": training})
    tensors[_NOTES] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors


def _fill(model: Any, tensors: dict[str, Any], name: str) -> None:
    notes = json.loads(tensors.pop(_NOTES).cpu().numpy().tobytes())
    slots = list(_slots(model, tensors))
    _require_same(name, "is in only one of them", {path for path, _, _ in slots} ^ tensors.keys())

    made: dict[object, Any] = {}  # So that tied weights are one Parameter again.
    for path, table, key in slots:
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
