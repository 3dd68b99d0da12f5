"""Recording and restoring the global PyTorch settings that affect an operator's result."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C = torch._C
_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _named(*names: str) -> list[_Flag]:
    """Return the getter and setter of each named flag that this release of PyTorch has."""
    return [
        (getattr(_C, f"_get_{name}"), functools.partial(_set, getattr(_C, f"_set_{name}")))
        for name in names
        if hasattr(_C, f"_get_{name}")
    ]


def _set(setter: Callable[..., Any], value: Any) -> None:
    setter(*value) if isinstance(value, tuple) else setter(value)


def _precisions(backend: str, old: list[str]) -> list[_Flag]:
    """Return the flags for float32 precision, which replace the `old` flags from PyTorch 2.9."""
    if not hasattr(_C, "_get_fp32_precision_getter"):
        return _named("float32_matmul_precision", *old)
    accessors = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return [
        (functools.partial(accessors[0], backend, of), functools.partial(accessors[1], backend, of))
        for of in ("matmul", "conv", "rnn")
    ]


def _set_deterministic(value: bool) -> None:
    warn_only = _C._get_deterministic_algorithms_warn_only()
    _C._set_deterministic_algorithms(value, warn_only=warn_only)


_EVERYWHERE: list[_Flag] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_deterministic_algorithms, _set_deterministic),
]
_ON_HOST: list[_Flag] = [
    *_EVERYWHERE,
    (torch.get_num_threads, torch.set_num_threads),
    (lambda: not sys.float_info.min / 2, torch.set_flush_denormal),  # It has no getter.
    *_named("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"),
    *_named("cpu_allow_fp16_reduced_precision_reduction"),
    *_precisions("mkldnn", []),
]
_ON_GPU: list[_Flag] = [
    *_EVERYWHERE,
    *_named("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "blas_preferred_backend"),
    *_named("cublas_allow_fp16_reduced_precision_reduction", "cublas_allow_fp16_accumulation"),
    *_named("cublas_allow_bf16_reduced_precision_reduction"),
    *_precisions("cuda", ["cudnn_allow_tf32"]),
]


def current(*, on_gpu: bool) -> list[Any]:
    return [get() for get, _ in (_ON_GPU if on_gpu else _ON_HOST)]


@contextlib.contextmanager
def restored(values: list[Any], *, on_gpu: bool) -> Iterator[None]:
    """Set the flags temporarily to values from `current`, skipping those that already match."""
    with contextlib.ExitStack() as stack:
        for (get, put), value in zip(_ON_GPU if on_gpu else _ON_HOST, values, strict=True):
            if (present := get()) != value:
                stack.callback(put, present)
                put(value)
        yield
