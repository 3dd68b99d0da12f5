"""A convolution's backward pass in two parts, for when its copies on the host do not fit.

Only the weights' gradient reads the input. The input's own gradient, whose kernel takes the most
room, needs no more than its shape. So the input can wait in a tier meanwhile. The kernels and their
arguments are those of the whole call, and so are the bits.
"""

import mmap
from collections.abc import Callable
from typing import Any

import torch

from memlease._internal.training.pytorch.backend import layout_of, tensor_over
from memlease._internal.training.pytorch.saved import Evictable
from memlease._internal.training.pytorch.writes import unwatched

_BACKWARD = torch.ops.aten.convolution_backward.default


def saved_input(function: Any, args: Any) -> Evictable | None:
    """Only if the input is a tensor that autograd has unpacked for this one call."""
    if function is not _BACKWARD or not args[-1][0] or torch.is_grad_enabled():
        return None
    node = torch._C._current_autograd_node()
    if type(node) is not torch._C._functions.ConvolutionBackward0:
        return None
    saved = node._raw_saved_input.data
    return saved if isinstance(saved, Evictable) and saved.is_under(args[1]) else None


def in_two_parts(call: Callable[[Any], Any], args: Any, saved: Evictable) -> Any:
    *arguments, (_, *wanted) = args
    _, *gradients = call([*arguments, [False, *wanted]]) if any(wanted) else [None] * 3
    tensor = args[1]
    with unwatched():
        # Pages that are never touched take no memory.
        pages = mmap.mmap(-1, tensor.untyped_storage().nbytes(), mmap.MAP_PRIVATE)
        blank = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        tensor.data = tensor_over(blank, layout_of(tensor))
    gradient, *_ = call([*arguments, [True, False, False]])
    with unwatched():
        tensor.data = saved.unpack()
    return gradient, *gradients
