"""Splitting a convolution's backward pass on the host, when its workspace does not fit.

Only the weights' gradient reads the input. The input's own gradient, whose kernel needs the most
memory, uses only the input's shape, so the input can be swapped out while it is computed. The
kernels and their arguments are those of the unsplit call, so the results have the same bits.
"""

import mmap
from collections.abc import Callable
from typing import Any

import torch

from memlease._internal.training.pytorch.saved import EvictableTensor
from memlease._internal.training.pytorch.tensors import layout_of, no_dispatch, tensor_over

_BACKWARD = torch.ops.aten.convolution_backward.default


def saved_input(function: Any, args: Any) -> EvictableTensor | None:
    """Return the saved input of a convolution's backward call, if only this call is using it."""
    if function is not _BACKWARD or not args[-1][0] or torch.is_grad_enabled():
        return None
    node = torch._C._current_autograd_node()
    if type(node) is not torch._C._functions.ConvolutionBackward0:
        return None
    saved = node._raw_saved_input.data
    return (
        saved if isinstance(saved, EvictableTensor) and saved.shares_storage_with(args[1]) else None
    )


def split_backward(call: Callable[[Any], Any], args: Any, saved: EvictableTensor) -> Any:
    """Compute the parameters' gradients, and then the input's gradient from a placeholder."""
    *arguments, (_, *wanted) = args
    _, *gradients = call([*arguments, [False, *wanted]]) if any(wanted) else [None] * 3
    tensor = args[1]
    with no_dispatch():
        # Pages that are never touched take no memory.
        pages = mmap.mmap(-1, tensor.untyped_storage().nbytes(), mmap.MAP_PRIVATE)
        placeholder = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        tensor.data = tensor_over(placeholder, layout_of(tensor))
    gradient, *_ = call([*arguments, [True, False, False]])
    with no_dispatch():
        tensor.data = saved.unpack()
    return gradient, *gradients
