"""Storing a whole model as a value, and attaching to it.

The stored model is a pickle, so it has everything that `load` returned. A skeleton supplies only
what belongs to the caller's own process: its classes, its hooks and functions, and any attribute
that cannot be pickled.
"""

import copyreg
import enum
import functools
import io
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize

from memlease._internal.buffers import pickling, reading, reducers, writing
from memlease._internal.buffers.packing import Own, Packer
from memlease._internal.connector import Connector
from memlease._internal.models import format1
from memlease._internal.models.format1 import require_same
from memlease._internal.models.tensors import find_tensors
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.signals import raise_if_from_handler
from memlease_common.v1.buffer_pb2 import Layout

_TAG = "model:"  # The version follows it.


class Unpicklable(enum.Enum):
    ATTRIBUTE = enum.auto()  # Stands for an attribute that the skeleton must supply.


def shared_model(
    connector: Connector,
    query: reading.Query,
    load: Callable[[], Any],
    skeleton: Callable[[], Any] | None,
    version: object,
    ttl: float | None,
) -> Any:
    name, tag = query.name, _TAG + _version_text(version)

    def is_stale(layout: Layout) -> bool:
        if format1.describes(layout):
            return skeleton is None or version is not None
        if not layout.tag.startswith(_TAG):
            raise InvalidArgumentError(
                f"buffer {quote(name)} was not made by shared_model: delete it, or use another name"
            )
        return version is not None and layout.tag != tag

    pickler = _SkippingPickler if skeleton else _ModelPickler
    options = writing.Options(ttl=ttl, tag=tag, pickler=pickler)
    opened = reading.open_or_create(connector, query, lambda: _checked(load()), options, is_stale)
    empty: Any = _build(skeleton) if skeleton else None
    if format1.describes(opened.layout):
        return format1.fill(empty, opened.value(query._replace(like="torch")), name)
    kinds = map(parametrize.type_before_parametrizations, empty.modules() if skeleton else ())
    try:
        model = opened.value(query, {(kind.__module__, kind.__qualname__): kind for kind in kinds})
    except (ImportError, AttributeError) as error:
        raise InvalidArgumentError(
            f"cannot rebuild the shared model {quote(name)} here: {error}. Make its classes "
            "importable, pass a skeleton, or pass a new version if the code has changed"
        ) from error
    if skeleton:
        _merge(empty, model, name)
    _require_complete(model, name)
    return model


def _version_text(version: object) -> str:
    if not isinstance(version, str | int | float | None):
        raise TypeError(f"version is a string or a number, not {type(version).__name__}")
    text = "" if version is None else ascii(version)
    if len(text) > 1024:
        raise InvalidArgumentError("a version has at most 1,024 characters: pass a hash of it")
    return text


def _checked(model: Any) -> Any:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"load must return a torch.nn.Module, not {type(model).__name__}")
    for path, container, key in find_tensors(model):
        if container[key].is_meta:
            raise InvalidArgumentError(f"load left {quote(path)} on the meta device, with no data")
    return model


# Pickling. Stored pickles refer to `Unpicklable` and the `rebuild_` functions by name.


class _ModelPickler(pickling.Pickler, cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles what models often have: lambdas, local classes and parametrisations."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            # cloudpickle would copy the main script's classes too, and so make other types of them.
            importable = _is_importable(value)
            return (
                NotImplemented if importable else cloudpickle.Pickler.reducer_override(self, value)
            )
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            kind = parametrize.type_before_parametrizations(value)
            state = self.state_of(value, dict(vars(value)))
            return rebuild_module, (kind,), state, None, None, rebuild_parametrized
        return super().reducer_override(value)

    def state_of(self, module: Any, state: dict[str, Any]) -> dict[str, Any]:
        return state

    def reduce_tensor(self, tensor: Any, store: reducers.Wrap) -> Any:
        reduced = super().reduce_tensor(tensor, store)
        if reduced is NotImplemented or not tensor.is_leaf:
            return reduced
        hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        extras = tensor.grad, *(list((each or {}).values()) for each in hooks)
        if extras[0] is None and not any(extras[1:]):
            return reduced
        return *reduced[:2], (reduced[2], *extras), None, None, rebuild_autograd_state


class _SkippingPickler(_ModelPickler):
    """Leaves out each attribute of a module that cannot be pickled."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented or not isinstance(value, torch.nn.Module):
            return reduced
        function, arguments, *rest = value.__reduce_ex__(5)
        if function is not copyreg.__newobj__ or not (rest and isinstance(rest[0], dict)):  # type: ignore[attr-defined]
            return NotImplemented
        return function, arguments, self.state_of(value, rest[0]), *rest[1:]

    def state_of(self, module: Any, state: dict[str, Any]) -> dict[str, Any]:
        return {
            key: each if key in _STRUCTURE or _pickles(each) else Unpicklable.ATTRIBUTE
            for key, each in state.items()
        }


_STRUCTURE = "_modules", "_parameters", "_buffers"


class _Trial(_ModelPickler):
    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, torch.nn.Module | torch.Tensor) else None


def _pickles(value: object) -> bool:
    if isinstance(value, str | int | float | None) or (isinstance(value, dict) and not value):
        return True
    try:
        _Trial(io.BytesIO(), Packer(Own.DEVICE), None).dump(value)
    except Exception:
        raise_if_from_handler()
        return False
    return True


def _is_importable(value: Any) -> bool:
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    except (AttributeError, KeyError):
        return False


def rebuild_module(kind: Any) -> Any:
    return kind.__new__(kind)


def rebuild_parametrized(module: Any, state: dict[str, Any]) -> None:
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


def rebuild_autograd_state(tensor: Any, saved: tuple[Any, ...]) -> None:
    state, tensor.grad, hooks, later_hooks = saved
    if state:
        reducers.rebuild_tensor_state(tensor, state)
    for hook in hooks:
        tensor.register_hook(hook)
    for hook in later_hooks:
        tensor.register_post_accumulate_grad_hook(hook)


# Skeletons


def _build(skeleton: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"):
            return skeleton()
    except RuntimeError:  # It needs real values, as quantising does.
        raise_if_from_handler()
    with torch.random.fork_rng(devices=[]):
        return skeleton()


def _merge(skeleton: Any, model: Any, name: str) -> None:
    """Check a skeleton against the model, and give the model what belongs to this process."""
    loaded = {path: container[key] for path, container, key in find_tensors(model)}
    built = {path: container[key] for path, container, key in find_tensors(skeleton, loaded)}
    require_same(name, "is in only one of them", loaded.keys() ^ built.keys())
    for path, each in built.items():
        is_sized = isinstance(each, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(each)
        if is_sized and each.shape != loaded[path].shape:
            require_same(name, "has another shape", {path})
    ours, theirs = (dict(each.named_modules(remove_duplicate=False)) for each in (skeleton, model))
    require_same(name, "is in only one of them", ours.keys() ^ theirs.keys())
    other = {path for path in ours if type(ours[path]).__name__ != type(theirs[path]).__name__}
    require_same(name, "has another class", other)

    for path, module in theirs.items():
        state = vars(module)
        for key, each in list(vars(ours[path]).items()):
            if state.get(key, Unpicklable.ATTRIBUTE) is Unpicklable.ATTRIBUTE or _is_code(
                key, each
            ):
                state[key] = each
        module.__class__ = type(ours[path])
        # The skeleton's hooks and bound methods may refer to its modules, so those become aliases.
        ours[path].__dict__ = state


def _is_code(key: str, value: object) -> bool:
    if key.startswith("_") and "_hooks" in key:
        return bool(value)
    return isinstance(value, types.FunctionType | types.MethodType | functools.partial)


def _require_complete(model: Any, name: str) -> None:
    for path, module in model.named_modules():
        for key, each in vars(module).items():
            if each is Unpicklable.ATTRIBUTE:
                raise InvalidArgumentError(
                    f"{quote(f'{path}.{key}'.lstrip('.'))} of the shared model {quote(name)} "
                    "cannot be pickled: pass a skeleton that has this attribute"
                )
