"""Finding every tensor of a PyTorch model, in a form that lets the caller replace it."""

import operator
from collections.abc import Container, Iterator
from typing import Any

import torch

_MAX_DEPTH = 8  # How deeply to search the lists and dicts in a module's attribute.
_OWN_ATTRIBUTES = frozenset(vars(torch.nn.Module()))  # Most of a model's attributes are these.
_SCALARS = frozenset([bool, int, float, str])


def find_tensors(model: Any, wanted: Container[str] = ()) -> Iterator[tuple[str, Any, Any]]:
    """Yield the path, container and key of every tensor, including those not in `state_dict`.

    A buffer or attribute that is None is included if its path is in `wanted`. That is how a
    skeleton receives a cache that the loaded model had filled.
    """
    for prefix, module in model.named_modules(remove_duplicate=False):
        for container in module._parameters, module._buffers, vars(module):
            for key, value in list(container.items()):
                if key in _OWN_ATTRIBUTES or type(value) in _SCALARS:
                    continue
                path = f"{prefix}.{key}" if prefix else key
                if value is None and container is not module._parameters and path in wanted:
                    yield path, container, key
                else:
                    yield from find_nested_tensors(path, container, key, depth=0)


def find_nested_tensors(
    path: str, container: Any, key: Any, depth: int
) -> Iterator[tuple[str, Any, Any]]:
    value = container[key]
    if isinstance(value, torch.Tensor):
        yield path, container, key
    elif type(value) in (list, tuple, dict) and depth < _MAX_DEPTH:
        inner = value if isinstance(value, dict | list) else list(value)
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        for each in keys:
            yield from find_nested_tensors(f"{path}[{each!r}]", inner, each, depth + 1)
        if isinstance(value, tuple) and any(map(operator.is_not, value, inner)):
            container[key] = tuple(inner)  # The caller has replaced one of its items.
