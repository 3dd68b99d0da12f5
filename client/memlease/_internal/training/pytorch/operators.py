"""What PyTorch's operators write to, whether they can be run again, and what they will allocate."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from memlease._internal.training.scope import HOST
from memlease_common.signals import raise_if_from_handler

_Tensor = torch.Tensor
_STATES = torch.Generator, torch.ScriptObject, torch.UntypedStorage  # No size depends on these.
_MAX_ESTIMATES = 4096  # For one operator.

# These update their running statistics, arguments 3 and 4, and their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_STATEFUL = {"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"}
_RESIZES = {"resize_", "resize_as_", "set_", "_resize_output_"}
_CONVOLUTIONS = {"convolution", "convolution_backward"}
_PASSING_ON_ZEROS = torch.ops.aten.add.Scalar, torch.ops.aten.mul.Scalar
_NEVER_DRAWS = "_scaled_dot_product_flash_attention_for_cpu"  # It refuses any dropout.

# By their names' beginnings, those that PyTorch does not promise the same bits for by default.
_VARYING = ("index_put", "_index_put", "put", "max_unpool")
_VARYING_ON_GPU = (
    *_VARYING,
    *("bincount", "cumsum", "histc", "index_add", "index_copy", "index_reduce", "kthvalue"),
    *("median", "nanmedian", "nll_loss2d", "scatter"),
)


@dataclass(slots=True)
class Estimate:
    """Of calls whose arguments have the same shapes."""

    device: int | None  # None if it is neither the host nor a GPU.
    size: int  # Of the new storages, and what old ones grow by.
    spare: int  # What its kernel takes besides, as far as that is known.
    cost: float = math.inf
    timings: int = 0


class Operator:
    def __init__(self, function: Any) -> None:
        self.function = function
        self.call = function._op  # Without a frame of Python's in between.
        if function in _PASSING_ON_ZEROS:
            self.call = functools.partial(_minding_zeros, function._op)
        schema, tags = function._schema, function.tags
        namespace, _, name = schema.name.partition("::")
        self._written = [
            (at, argument.name)
            for at, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        self.is_batch_norm = name in _BATCH_NORMS
        # On the host it allocates its result twice, and never touches the first.
        self.wastes_a_result = name == "native_batch_norm_backward"
        self.writes = bool(self._written)
        self.only_reshapes = torch.Tag.inplace_view in tags and name not in _RESIZES
        self._allocates = any(
            not result.alias_info and "Tensor" in str(result.type) for result in schema.returns
        )
        # Any other may write to any argument, then or later, whatever its schema says.
        self.is_native = namespace in ("aten", "prim")
        self.needs_addresses = not self.is_native
        self.is_harmless = self.is_native and not self.writes and not self._allocates  # A view.
        self._allocates |= name in _RESIZES or any(each.is_out for each in schema.arguments)
        # Another that runs out of memory may have made some of its writes, and would repeat them.
        lists = any("List" in str(schema.arguments[at].type) for at, _ in self._written)
        self.may_be_retried = not self.writes or (self.is_native and not lists)
        self.may_be_retried &= "c10d" not in namespace  # The other ranks would not repeat it.
        self.is_random = torch.Tag.nondeterministic_seeded in tags and name != _NEVER_DRAWS
        self.with_generator = _with_generator(function) if self.is_random else None
        self.is_blank = name.startswith(("empty", "new_empty"))
        self.is_repeatable = (
            self.is_native
            and name not in _STATEFUL | _RESIZES
            and not name.startswith("rrelu")
            and torch.Tag.nondeterministic_bitwise not in tags
        )
        self._varies = name.startswith(_VARYING)
        self._varies_on_gpu = name.startswith(_VARYING_ON_GPU) or "backward" in name
        self._is_convolution = name in _CONVOLUTIONS
        self._floats_matter = self._allocates and torch.Tag.pointwise not in tags
        self._estimates: dict[object, Estimate] = {}

    def may_vary(self, args: Any, *, on_gpu: bool) -> bool:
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
            return self._work_out(args, kwargs)
        except KeyError:
            if len(self._estimates) >= _MAX_ESTIMATES:
                self._estimates.clear()
        estimate = self._work_out(args, kwargs)
        place = _named_device(kwargs)
        if place is None or place.type != "cuda" or place.index is not None:
            self._estimates[key] = estimate
        return estimate

    def _signature(self, values: Any) -> tuple[Any, ...]:
        key: list[Any] = []
        for value in values:
            kind = type(value)  # `isinstance` is slow to say that something is no tensor.
            if kind is float:
                key.append(value if self._floats_matter else float)
            elif issubclass(kind, _Tensor):
                key += (None if value.is_nested else value.shape, value.dtype, value.device)
            elif issubclass(kind, (list, tuple)):
                key.append(self._signature(value))
            else:
                key.append(None if issubclass(kind, _STATES) else value)
        return tuple(key)

    def _work_out(self, args: Any, kwargs: Any) -> Estimate:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        places = [each.device for each in inputs if not each.is_cpu]
        place = _named_device(kwargs) or (places[0] if places else torch.device("cpu"))
        device = {"cpu": HOST, "cuda": place.index}.get(place.type)
        if place.type == "cuda" and device is None:
            device = torch.cuda.current_device()
        size = self._size_on_meta(args, kwargs) if self._allocates and device is not None else 0
        spare = 0
        if self._is_convolution and device == HOST:
            # oneDNN copies what is not channels-last into its own layout, and the results back.
            dense = [each for each in inputs if each.layout is torch.strided and each.dim() > 2]
            plain = [each for each in dense if each.stride(1) != 1]
            spare = sum(each.nbytes for each in plain)
            spare += size if spare else 0
        return Estimate(device, size, spare)

    def _size_on_meta(self, args: Any, kwargs: Any) -> int:
        """0 if it depends on the data. The first call then corrects the estimate."""

        def on_meta(tensor: Any) -> Any:
            shape, strides = tensor.shape, tensor.stride()
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

        if not self.is_native:  # Nobody knows what else it would do.
            return 0
        try:
            with torch._C._DisableTorchDispatch():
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


def _minding_zeros(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some gradients are zeros with no memory. Beneath a mode, this kernel would read them."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False):
        return call(*args, **kwargs)


def _with_generator(function: Any) -> tuple[Any, int] | None:
    """The overload that also takes a generator, and where that is among its arguments."""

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
    return place if isinstance(place := kwargs.get("device"), torch.device) else None


def _storage_sizes(values: Any) -> dict[Any, int]:
    return {(storage := each.untyped_storage()): storage.nbytes() for each in tensors_in(values)}


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, _Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def replace(values: Any, kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """The same arguments, with each one of this kind changed."""
    replaced = []
    for value in values:
        if issubclass(type(value), kind):
            value = change(value)
        elif type(value) in (list, tuple):
            value = replace(value, kind, change)
        replaced.append(value)
    return replaced
