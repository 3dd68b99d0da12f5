"""The classes that a shared tensor has while it is asleep, or must not be written to.

A tensor's class is changed in place, so that every reference to the tensor sees the change. It gets
its own class back as soon as there is nothing left to guard against.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

_Function = Any  # A function, a method or an operator of PyTorch's.
_DESCRIPTIONS = {
    *(getattr(torch.Tensor, name) for name in ("dim", "is_floating_point", "numel", "size")),
    *(getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "is_cuda", "shape")),
}
# The functions that write to their first argument, though their names do not end in "_".
_WRITERS = {f"__{name}__" for name in ("setitem", "iand", "ior", "ixor", "ifloordiv", "imod")}
_WRITERS |= {"__ilshift__", "__irshift__", "__ipow__", "__idiv__"}
_WRITERS |= {"__dlpack__"}  # The other library may write.
_COLLECTIVES = "allreduce", "broadcast", "recv", "reduce", "scatter"


class Owner(Protocol):
    """The weights that a tensor is part of."""

    def wake(self) -> None: ...
    def make_private(self) -> None: ...
    def has(self, tensor: Any) -> bool: ...


class _Sleep(NamedTuple):
    owner: Owner
    kind: type
    attributes: dict[str, Any]
    description: Any  # A tensor with the same shape, dtype and device, and no memory.
    parked: list[Any]  # Once the tensor is emptied, a tensor that has its storage and its gradient.


class _Guard(torch.Tensor):  # type: ignore[misc]
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return torch.nn.Parameter(*arguments, **keywords)  # Libraries call `type(parameter)(...)`.


class Asleep(_Guard):
    """A tensor that wakes its weights when it is used."""

    @classmethod
    def __torch_function__(
        cls, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIPTIONS and (state := vars(args[0]).get("_sleep")):
            return func(state.description, *args[1:], **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Also catch the calls, such as `torch.tensor`, that ignore `__torch_function__`."""
        for each in tree_leaves((args, kwargs)):
            wake(each)
        return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wake(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return wake(self).__deepcopy__(memo)


def arm(tensor: Any, owner: Owner) -> None:
    """Make any new use of a tensor call `owner.wake` first."""
    description = _without_memory(_Description, tensor, tensor.device)
    state = _Sleep(owner, type(tensor), dict(vars(tensor)), description, [])
    vars(tensor).update(_sleep=state, _is_param=isinstance(tensor, torch.nn.Parameter))
    tensor.__class__ = Asleep


class _Description(torch.Tensor):  # type: ignore[misc]
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def _without_memory(kind: type, like: Any, device: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor._make_wrapper_subclass(
            kind, like.shape, like.stride(), dtype=like.dtype, device=device
        )


def empty(tensor: Any) -> None:
    """Take an armed tensor's storage away, so that C++ code gets an error and not a fault."""
    with torch._C.DisableTorchFunctionSubclass():
        if tensor._use_count() > 1:  # C++ code has it, and would not see the change.
            return
        hollow = _without_memory(Asleep, tensor, "meta")
        if tensor.requires_grad:  # A custom autograd function links its inputs before it uses them.
            hollow.requires_grad_().register_hook(functools.partial(_pass_on, weakref.ref(tensor)))
        with contextlib.suppress(RuntimeError):  # C++ code has a weak reference.
            torch._C._swap_tensor_impl(tensor, hollow)
            tensor._sleep.parked.append(hollow)
    hollow.__class__ = torch.Tensor


def _pass_on(tensor: Callable[[], Any], gradient: Any) -> Any:
    if (alive := tensor()) is not None:
        torch.autograd.backward(alive, gradient, create_graph=torch.is_grad_enabled())
    return gradient


def disarm(tensor: Any) -> None:
    attributes = vars(tensor)
    if isinstance(tensor, Asleep) and (state := attributes.get("_sleep")):
        if state.parked:
            torch._C._swap_tensor_impl(tensor, state.parked[0])
            state.parked.clear()
        tensor.__class__ = state.kind
        del attributes["_sleep"], attributes["_is_param"]
        attributes.update(state.attributes | attributes)


def wake(value: Any) -> Any:
    if type(value) is Asleep and (state := vars(value).get("_sleep")):
        state.owner.wake()
    return value


class Shared(_Guard):
    """A tensor that gives this process its own copy of the weights before it is written to."""

    _owner: Owner | None = None

    @classmethod
    def __torch_function__(
        cls, func: _Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        _before_write(_written_by(func, args, kwargs))
        if len(types) > 1 and {*types} - {Shared, torch.Tensor}:  # The other class has its say.
            args, kwargs = tree_map_only(Shared, _plain_view, (args, kwargs))
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        # A view is always of the first argument, except that `set_` makes one of its second.
        base = args[-1] if func is torch.Tensor.set_ else args[0] if args else kwargs.get("input")
        if type(base) is Shared and (owner := base._owner):
            for each in result if isinstance(result, tuple | list) else (result,):
                if type(each) is torch.Tensor and torch._C._is_alias_of(each, base):
                    protect(each, owner)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_twin(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_plain_twin(self), memo)


def protect(tensor: Any, owner: Owner) -> None:
    if type(tensor) is torch.nn.Parameter:
        tensor._is_param = True  # `isinstance` goes by this.
    tensor._owner, tensor.__class__ = owner, Shared


def unprotect(tensor: Any) -> None:
    attributes = vars(tensor)
    if isinstance(tensor, Shared):
        is_parameter = attributes.pop("_is_param", False)
        tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
        attributes.pop("_owner", None)


def _before_write(tensors: Iterable[Any]) -> None:
    for tensor in map(wake, tensors):
        if type(tensor) is Shared and (owner := tensor._owner) and owner.has(tensor):
            owner.make_private()


@functools.cache
def watch_training() -> None:
    """Guard against optimizers, DDP and collectives, whose C++ code writes unseen."""

    def before_step(optimizer: Any, *_: object) -> None:
        groups = optimizer.param_groups
        _before_write(p for group in groups for p in group["params"] if p.grad is not None)

    def on_registration(parent: Any, _name: str, module: Any) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel) and module is not None:
            _before_write(module.parameters())

    def guarded(collective: _Function) -> _Function:
        def wrapper(group: Any, *arguments: Any, **keywords: Any) -> Any:
            _before_write(tree_leaves(arguments[:1] or keywords))
            return collective(group, *arguments, **keywords)

        return wrapper

    register_optimizer_step_pre_hook(before_step)
    torch.nn.modules.module.register_module_module_registration_hook(on_registration)
    for name in _COLLECTIVES if torch.distributed.is_available() else ():
        kind = torch.distributed.ProcessGroup
        setattr(kind, name, guarded(getattr(kind, name)))


def _written_by(func: _Function, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _WRITERS or kwargs.get("inplace"):
        yield from tree_leaves(args[0] if args else kwargs)
    elif kwargs.get("max_norm") or getattr(getattr(func, "_schema", None), "is_mutable", False):
        yield from tree_leaves((args, kwargs))
    elif "out" in kwargs:
        yield from tree_leaves(kwargs["out"])


def _plain_view(tensor: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def _plain_twin(tensor: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        twin = tensor.detach().requires_grad_(tensor.requires_grad)
    vars(twin).update(vars(tensor))
    twin.__class__ = Shared
    unprotect(twin)
    return twin
