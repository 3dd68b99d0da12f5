"""Checking a stored model against the caller's skeleton, and completing the model from it.

The model keeps everything that `load` gave it. The skeleton supplies only what belongs to the
caller's process: its classes, what could not be pickled, and its own instances of the same hooks.
"""

import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from memlease._internal.models.format1 import require_same
from memlease._internal.models.tensors import find_tensors
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.signals import raise_if_from_handler, suppress


class Unpicklable(enum.Enum):
    """Stored pickles refer to this class by name."""

    VALUE = enum.auto()  # Stands for what the skeleton must supply.


def is_hooks(key: str) -> bool:
    """Return whether a module's attribute is one of PyTorch's dicts whose keys are hooks' ids."""
    return key in _HOOKS


_HOOKS = {key for key, each in vars(torch.nn.Module()).items() if "hooks" in key and each == {}}
_FLAGS = {key for key in _HOOKS if not key.endswith("hooks")}  # These say how a hook is called.


def build(skeleton: Callable[[], Any]) -> Any:
    try:
        with torch.device("meta"):
            return skeleton()
    except RuntimeError:  # It needs real values, as quantising does.
        raise_if_from_handler()
    with torch.random.fork_rng(devices=[]):
        return skeleton()


def merge(skeleton: Any, model: Any, name: str) -> None:
    ours, theirs = (dict(each.named_modules(remove_duplicate=False)) for each in (skeleton, model))
    _compare_tensors(skeleton, model, name)
    require_same(name, "is in only one of them", ours.keys() ^ theirs.keys())
    # Each traced module has a class of its own, which holds its code.
    plain = [path for path in ours if not isinstance(theirs[path], torch.fx.GraphModule)]
    other = {path for path in plain if type(ours[path]).__name__ != type(theirs[path]).__name__}
    require_same(name, "has another class", other)

    for path, module in theirs.items():
        state, own = vars(module), vars(ours[path])
        if state is own:
            continue
        _merge_hooks(own, state)
        for key in own.keys() - _HOOKS:
            state[key] = _merged(state.get(key, Unpicklable.VALUE), own[key])
        # The skeleton's hooks may refer to its modules, so those become aliases.
        ours[path].__dict__ = state
    for path in plain:
        theirs[path].__class__ = type(ours[path])


def require_complete(model: Any, name: str) -> None:
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            inside = value.values() if isinstance(value, dict) else [value]
            if any(each is Unpicklable.VALUE for each in inside):
                raise InvalidArgumentError(
                    f"{quote(f'{path}.{key}'.lstrip('.'))} of the shared model {quote(name)} "
                    "cannot be pickled: pass a skeleton that has it"
                )


def _compare_tensors(skeleton: Any, model: Any, name: str) -> None:
    loaded = {path: container[key] for path, container, key in find_tensors(model)}
    built = {path: container[key] for path, container, key in find_tensors(skeleton, loaded)}
    require_same(name, "is in only one of them", loaded.keys() ^ built.keys())
    for path, each in built.items():
        is_sized = isinstance(each, torch.nn.Parameter) and not torch.nn.parameter.is_lazy(each)
        if is_sized and each.shape != loaded[path].shape:
            require_same(name, "has another shape", {path})


def _merged(stored: Any, own: Any) -> Any:
    if isinstance(stored, dict) and isinstance(own, dict):
        stored.update({k: own[k] for k, v in stored.items() if v is Unpicklable.VALUE and k in own})
    return own if stored is Unpicklable.VALUE or _is_equivalent(stored, own) else stored


def _merge_hooks(own: dict[str, Any], state: dict[str, Any]) -> None:
    """Pair each of the skeleton's hooks with a stored one, and add those that have no partner."""
    for kind in _HOOKS - _FLAGS:
        unpaired = dict(state[kind])
        for own_id, hook in own[kind].items():
            same = [i for i, each in unpaired.items() if _code_of(each) == _code_of(hook)]
            if partners := same or [i for i, each in unpaired.items() if each is Unpicklable.VALUE]:
                state[kind][partners[0]] = _merged(unpaired.pop(partners[0]), hook)
                continue
            new_id = RemovableHandle(state[kind]).id
            for key in kind, *_FLAGS:
                if own_id in own[key]:
                    state[key][new_id] = own[key][own_id]


def _code_of(function: Any) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return (code.co_qualname, code.co_code) if code else type(function).__qualname__


def _is_equivalent(stored: Any, own: Any) -> bool:
    """Return whether two functions differ only in the objects that they refer to.

    A hook that appends to a list must use the caller's list, and not a copy of the loader's. But a
    function that refers to a tensor, or to another number, computes something else.
    """
    kinds = types.FunctionType, types.MethodType, functools.partial
    if not (isinstance(own, kinds) and type(stored) is type(own)):
        return False
    theirs, ours = _captured(stored), _captured(own)
    if _code_of(stored) != _code_of(own) or len(theirs) != len(ours):
        return False
    return all(
        type(a) is type(b) and a == b
        if isinstance(a, str | int | float | None)
        else not torch.is_tensor(a)
        for a, b in zip(theirs, ours, strict=True)
    )


def _captured(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [*function.args, *function.keywords.values(), *_captured(function.func)]
    found = [*getattr(getattr(function, "__code__", None), "co_consts", ())]
    found += getattr(function, "__defaults__", None) or ()
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    return found
