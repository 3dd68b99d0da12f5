"""Attaching to a shared model of format 1, which is a dict of tensors with notes in JSON."""

import json
from typing import Any

import torch

from memlease._internal.models.tensors import find_tensors
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.v1.buffer_pb2 import Layout

_METADATA_KEY = "__memlease__"
_FORMAT = 1


def describes(layout: Layout) -> bool:
    return layout.keyed and any(array.key == _METADATA_KEY for array in layout.arrays)


def fill(model: Any, tensors: dict[str, Any], name: str) -> Any:
    """Fill a skeleton with the tensors from the buffer `name`."""
    metadata = json.loads(tensors.pop(_METADATA_KEY).cpu().numpy().tobytes())
    if metadata["format"] > _FORMAT:
        raise InvalidArgumentError(
            f"a later release stored the shared model {quote(name)}: upgrade, or delete the buffer"
        )
    paths = {path for path, _, _ in find_tensors(model, tensors)}
    require_same(name, "is in only one of them", paths ^ tensors.keys())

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
            require_same(name, "has another shape", {path})
        container[key] = made[alias]

    training = set(metadata["training"])
    for path, module in model.named_modules():
        module.training = path in training
    return model


def require_same(name: str, fault: str, paths: set[str]) -> None:
    if paths:
        raise InvalidArgumentError(
            f"the skeleton does not match the shared model {quote(name)}: {quote(min(paths))} "
            f"{fault}. Make them match, or delete the buffer if it holds an older model"
        )
