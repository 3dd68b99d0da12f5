"""What each PyTorch operator writes and allocates, and whether it can be repeated."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from memlease._internal.training.pytorch import special_cases
from memlease._internal.training.pytorch.tensors import no_dispatch, replace, tensors_in
from memlease._internal.training.storage.backend import HOST
from memlease_common.signals import raise_if_from_handler

_Tensor = torch.Tensor
# The size of a result never depends on an argument of these types.
_STATE_TYPES = torch.Generator, torch.ScriptObject, torch.UntypedStorage
_MAX_ESTIMATES = 4096  # An operator's cache of estimates is cleared at this size.


@dataclass(slots=True)
class Estimate:
    """Predicts the memory and time of an operator's calls whose arguments have the same shapes."""

    device: int | None  # None if it is neither the host nor a GPU.
    size: int  # The bytes of the new storages, plus the growth of existing ones.
    workspace: int  # The kernel's temporary memory, as far as it is known.
    cost: float = math.inf  # The shortest time measured, in seconds.
    timings: int = 0


class Operator:
    """Describes one overload of an operator. Everything is worked out once, for speed."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.call = function._op  # This skips a Python frame.
        if function in special_cases.TAKES_ZERO_TENSORS:
            self.call = functools.partial(special_cases.call_with_zero_tensors, function._op)
        schema, tags = function._schema, function.tags
        namespace, _, name = schema.name.partition("::")
        self._written = [
            (at, argument.name)
            for at, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.is_batch_norm = name in special_cases.BATCH_NORMS
        self.allocates_twice = name == special_cases.ALLOCATES_TWICE
        self.writes = bool(self._written)
        self.only_reshapes = torch.Tag.inplace_view in tags and name not in special_cases.RESIZES
        self._allocates = any(
            not result.alias_info and "Tensor" in str(result.type) for result in schema.returns
        )
        # A custom operator may write to any argument, even later, whatever its schema says.
        self.is_native = namespace in ("aten", "prim")
        self.exposes_arguments = not self.is_native
        self.needs_no_tracking = self.is_native and not self.writes and not self._allocates
        self._allocates |= name in special_cases.RESIZES or any(
            each.is_out for each in schema.arguments
        )
        # A custom or multi-tensor operator that runs out of memory may have made some of its
        # writes, and a retry would repeat them.
        lists = any("List" in str(schema.arguments[at].type) for at, _ in self._written)
        self.may_be_retried = not self.writes or (self.is_native and not lists)
        self.may_be_retried &= "c10d" not in namespace  # The other ranks would not repeat it.
        self.is_random = (
            torch.Tag.nondeterministic_seeded in tags and name != special_cases.NEVER_RANDOM
        )
        self.with_generator = _with_generator(function) if self.is_random else None
        self.is_uninitialised = name.startswith(("empty", "new_empty"))
        self.is_repeatable = (
            self.is_native
            and name not in special_cases.STATEFUL | special_cases.RESIZES
            and not name.startswith("rrelu")
            and torch.Tag.nondeterministic_bitwise not in tags
        )
        self._varies = name.startswith(special_cases.NONDETERMINISTIC)
        self._varies_on_gpu = (
            name.startswith(special_cases.NONDETERMINISTIC_ON_GPU) or "backward" in name
        )
        self._is_convolution = name in special_cases.CONVOLUTIONS
        self._floats_matter = self._allocates and torch.Tag.pointwise not in tags
        self._estimates: dict[object, Estimate] = {}

    def is_nondeterministic(self, args: Any, *, on_gpu: bool) -> bool:
        transposed = self._is_convolution and args[6] is True
        varies = self._varies_on_gpu or transposed if on_gpu else self._varies
        return varies and not torch.are_deterministic_algorithms_enabled()

    def written(self, args: Any, kwargs: Any) -> list[Any]:
        found = [args[at] if at < len(args) else kwargs.get(name) for at, name in self._written]
        return list(tensors_in(found))

    def estimate(self, args: Any, kwargs: Any) -> Estimate:
        key = self._signature(args)
        if kwargs:
            key = (key, *kwargs, self._signature(kwargs.values()))
        try:
            return self._estimates[key]
        except TypeError:  # A custom operator's argument may have no hash.
            return self._new_estimate(args, kwargs)
        except KeyError:
            if len(self._estimates) >= _MAX_ESTIMATES:
                self._estimates.clear()
        estimate = self._new_estimate(args, kwargs)
        target = _named_device(kwargs)
        if target is None or target.type != "cuda" or target.index is not None:
            self._estimates[key] = estimate
        return estimate

    def _signature(self, values: Any) -> tuple[Any, ...]:
        key: list[Any] = []
        for value in values:
            kind = type(value)  # `isinstance` is slow for an object that is not a tensor.
            if kind is float:
                key.append(value if self._floats_matter else float)
            elif issubclass(kind, _Tensor):
                key += (None if value.is_nested else value.shape, value.dtype, value.device)
            elif issubclass(kind, (list, tuple)):
                key.append(self._signature(value))
            else:
                key.append(None if issubclass(kind, _STATE_TYPES) else value)
        return tuple(key)

    def _new_estimate(self, args: Any, kwargs: Any) -> Estimate:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        devices = [each.device for each in inputs if not each.is_cpu]
        target = _named_device(kwargs) or (devices[0] if devices else torch.device("cpu"))
        device = {"cpu": HOST, "cuda": target.index}.get(target.type)
        if target.type == "cuda" and device is None:
            device = torch.cuda.current_device()
        size = self._size_on_meta(args, kwargs) if self._allocates and device is not None else 0
        workspace = 0
        if self._is_convolution and device == HOST:
            workspace = special_cases.host_convolution_workspace(inputs, size)
        return Estimate(device, size, workspace)

    def _size_on_meta(self, args: Any, kwargs: Any) -> int:
        """Return the size of the results, or 0 if it is unknown until the operator has run."""

        def on_meta(tensor: Any) -> Any:
            shape, strides = tensor.shape, tensor.stride()
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

        if not self.is_native:  # A custom operator might have side effects.
            return 0
        try:
            with no_dispatch():
                args, values = replace([args, list(kwargs.values())], _Tensor, on_meta)
                kwargs = dict(zip(kwargs, values, strict=True))
                if any(each.name == "device" for each in self.function._schema.arguments):
                    kwargs["device"] = torch.device("meta")
                for name in "pin_memory", "generator":
                    if name in kwargs:
                        kwargs[name] = None
                old = _storage_sizes([args, values])
                new = _storage_sizes([self.function(*args, **kwargs)])
        except Exception:
            raise_if_from_handler()
            return 0
        return sum(size - old.get(key, 0) for key, size in new.items())


def _with_generator(function: Any) -> tuple[Any, int] | None:
    """Find the overload that also takes a generator, and that argument's position."""

    def others(overload: Any) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(each.name, str(each.type)) for each in arguments if each.name != "generator"]

    packet = function.overloadpacket
    for overload in function, *(getattr(packet, name) for name in packet.overloads()):
        names = [each.name for each in overload._schema.arguments]
        if "generator" in names and others(overload) == others(function):
            return overload._op, names.index("generator")
    return None


def _named_device(kwargs: Any) -> Any:
    return target if isinstance(target := kwargs.get("device"), torch.device) else None


def _storage_sizes(values: Any) -> dict[Any, int]:
    return {(storage := each.untyped_storage()): storage.nbytes() for each in tensors_in(values)}
