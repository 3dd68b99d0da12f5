"""Storing a whole model as a value, and attaching to it.

The stored model is a pickle, so it has everything that `load` returned.
"""

import copyreg
import io
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from memlease._internal.buffers import pickling, reading, reducers, writing
from memlease._internal.buffers.packing import Own, Packer
from memlease._internal.connector import Connector
from memlease._internal.models import format1, skeletons, source_files
from memlease._internal.models.skeletons import Unpicklable, is_hooks
from memlease._internal.models.tensors import find_tensors
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.signals import raise_if_from_handler
from memlease_common.v1.buffer_pb2 import Layout

_ROOM_SECONDS = 5.0  # A model that is being called gives way sooner than this.


def shared_model(
    connector: Connector,
    query: reading.Query,
    load: Callable[[], Any],
    skeleton: Callable[[], Any] | None,
    version: object,
    ttl: float | None,
    source: str | None,
) -> Any:
    if version is None and source is not None:
        version = source_files.version_of(source)
    name, tag = query.name, reading.MODEL_TAG + _version_text(version)

    def is_stale(layout: Layout) -> bool:
        if format1.describes(layout):
            return skeleton is None or version is not None
        if not layout.tag.startswith(reading.MODEL_TAG):
            raise InvalidArgumentError(
                f"buffer {quote(name)} was not made by shared_model: delete it, or use another name"
            )
        stored_tag, _, stored_source = layout.tag.partition("\n")
        if version is None:  # The source has been removed, or there is none.
            return source is not None and source != source_files.path_in(stored_source)
        return stored_tag != tag

    def create() -> Any:
        if source is not None:
            options.tag = f"{tag}\n{source_files.describe(source)}"
            source_files.delete_orphans(connector.session())
        model = _checked(load())  # It may download the source.
        if version is None and source is not None and not source_files.version_of(source):
            raise InvalidArgumentError(
                f"the source {quote(source)} has no files, so a change would go unnoticed: give "
                "the path that load reads, or pass a version"
            )
        return model

    pickler = _SkippingPickler if skeleton else _ModelPickler
    options = writing.Options(ttl=ttl, tag=tag, pickler=pickler, staged=True)
    options.timeout = min(query.timeout, _ROOM_SECONDS)
    opened = reading.open_or_create(connector, query, create, options, is_stale)
    empty: Any = skeletons.build(skeleton) if skeleton else None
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
    _settle_in(model)
    if skeleton:
        skeletons.merge(empty, model, name)
    skeletons.require_complete(model, name)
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


# Pickling. Stored pickles refer to the `rebuild_` functions by name.


class _ModelPickler(pickling.Pickler, cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles what models often have: lambdas, local classes and parametrisations."""

    def __init__(self, file: io.BytesIO, packer: Packer, value: object) -> None:
        super().__init__(file, packer, value)
        packer.keeps_alignment = True  # Weights that map a file are often unaligned.

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            # cloudpickle would copy the main script's classes too, and so make other types of them.
            importable = _is_importable(value)
            return (
                NotImplemented if importable else cloudpickle.Pickler.reducer_override(self, value)
            )
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            kind = parametrize.type_before_parametrizations(value)
            state = self.state_of(value, dict(kind.__getstate__(value)))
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
        return {key: each if key in _STRUCTURE else _picklable(each) for key, each in state.items()}


_STRUCTURE = "_modules", "_parameters", "_buffers"


class _Trial(_ModelPickler):
    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, torch.nn.Module | torch.Tensor) else None


def _picklable(value: Any) -> Any:
    """Return the value with a mark in place of what does not pickle, leaving out little."""
    if _pickles(value):
        return value
    if type(value) in (dict, OrderedDict):
        return type(value)({k: v if _pickles(v) else Unpicklable.VALUE for k, v in value.items()})
    return Unpicklable.VALUE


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
    kind = type(module)
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)
    kind.__setstate__(module, state)


def rebuild_autograd_state(tensor: Any, saved: tuple[Any, ...]) -> None:
    state, tensor.grad, hooks, later_hooks = saved
    if state:
        reducers.rebuild_tensor_state(tensor, state)
    for hook in hooks:
        tensor.register_hook(hook)
    for hook in later_hooks:
        tensor.register_post_accumulate_grad_hook(hook)


def _settle_in(model: Any) -> None:
    """Bring this process's global state into line with a model that it did not construct."""
    capturing = sys.modules.get("transformers.modeling_utils")
    registry = getattr(capturing, "_CAN_RECORD_REGISTRY", None)
    for module in model.modules():
        # A new hook would otherwise get the id of a stored hook, and replace it.
        ids = [i for key, hooks in vars(module).items() if is_hooks(key) for i in hooks]
        RemovableHandle.next_id = max([RemovableHandle.next_id - 1, *ids]) + 1
        # transformers returns no hidden states for a class that its constructor has not registered.
        if registry is not None and hasattr(module, "_can_record_outputs"):
            key = str(type(module)) if type(registry) is dict else module
            registry[key] = module._can_record_outputs
