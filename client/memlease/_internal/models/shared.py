"""Converting a model to the dict of tensors that `shared_model` stores, and back."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from memlease._internal.models.tensors import find_tensors
from memlease_common.errors import InvalidArgumentError, quote

_Model = TypeVar("_Model", bound="torch.nn.Module")

# The key of the JSON metadata that is stored beside the tensors, such as which weights are tied.
_METADATA_KEY = "__memlease__"
_FORMAT = 1  # The version of that metadata. See docs/formats.md.


def to_tensors(model: Any) -> dict[str, Any]:
    """Return the dict that is stored for a model: its tensors by path, and its metadata."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"load must return a torch.nn.Module, not {type(model).__name__}")
    tensors, metadata = {}, {}
    first_paths: dict[int, str] = {}
    for path, container, key in find_tensors(model):
        tensor = container[key]
        if tensor.is_meta:
            raise InvalidArgumentError(f"load left {quote(path)} on the meta device, with no data")
        # A buffer stores arrays in C order, so record the order of the dimensions. The strides
        # decide which kernels run, and so affect the last bits of the outputs.
        order = list(range(tensor.dim()))
        if tensor.layout is torch.strided and not tensor.is_contiguous():
            order.sort(key=lambda dimension: -tensor.stride(dimension))
        tensors[path] = tensor.permute(order) if order != sorted(order) else tensor
        metadata[path] = {
            "order": order,
            "grad": tensor.requires_grad,
            "host": not tensor.is_cuda,
            "tied_to": first_paths.setdefault(id(tensor), path),
        }
    training = [path for path, module in model.named_modules() if module.training]
    text = json.dumps({"format": _FORMAT, "tensors": metadata, "training": training})
    tensors[_METADATA_KEY] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors


def from_tensors(skeleton: Callable[[], _Model], tensors: Any, name: str) -> _Model:
    """Build a model on the meta device, and fill it with the tensors from the buffer `name`."""
    if not isinstance(tensors, dict) or _METADATA_KEY not in tensors:
        raise InvalidArgumentError(
            f"buffer {quote(name)} was not made by shared_model: delete it, or use another name"
        )
    with torch.device("meta"):
        model = skeleton()
    metadata = json.loads(tensors.pop(_METADATA_KEY).cpu().numpy().tobytes())
    if metadata["format"] > _FORMAT:
        raise InvalidArgumentError(
            f"a later release stored the shared model {quote(name)}: upgrade, or delete the buffer"
        )
    paths = {path for path, _, _ in find_tensors(model, tensors)}
    _require_same(name, "is in only one of them", paths ^ tensors.keys())

    made: dict[object, Any] = {}  # Tied weights must become one Parameter again.
    for path, container, key in find_tensors(model, tensors):
        entry = metadata["tensors"][path]
        is_parameter = isinstance(container[key], torch.nn.Parameter)
        alias = entry["tied_to"], is_parameter
        if alias not in made:
            order = entry["order"]
            tensor = tensors[path].permute([order.index(each) for each in range(len(order))])
            tensor = (tensor.cpu() if entry["host"] else tensor).detach()
            made[alias] = torch.nn.Parameter(tensor, entry["grad"]) if is_parameter else tensor
        if is_parameter and made[alias].shape != container[key].shape:
            _require_same(name, "has another shape", {path})
        container[key] = made[alias]

    training = set(metadata["training"])
    for path, module in model.named_modules():
        module.training = path in training
    return model


def _require_same(name: str, fault: str, paths: set[str]) -> None:
    if paths:
        raise InvalidArgumentError(
            f"the skeleton does not match the shared model {quote(name)}: {quote(min(paths))} "
            f"{fault}. Make them match, or delete the buffer if it holds an older model"
        )
