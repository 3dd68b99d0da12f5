"""The operators that need more care than their schemas and tags show."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from memlease._internal.training.pytorch.tensors import no_dispatch, replace, tensors_in

# In training, these update their running statistics without declaring the write.
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
CONVOLUTIONS = {"convolution", "convolution_backward"}
RESIZES = {"resize_", "resize_as_", "set_", "_resize_output_"}
STATEFUL = {"_cudnn_rnn", "miopen_rnn", "_cudnn_init_dropout_state"}

# On the host this allocates its result twice, and never touches the first allocation.
ALLOCATES_TWICE = "native_batch_norm_backward"
# This is tagged as random, but it refuses any dropout.
NEVER_RANDOM = "_scaled_dot_product_flash_attention_for_cpu"
# These may receive a zero tensor, which has no memory. See `call_with_zero_tensors`.
TAKES_ZERO_TENSORS = torch.ops.aten.add.Scalar, torch.ops.aten.mul.Scalar

# By default, PyTorch does not promise the same bits from operators whose names begin like this.
NONDETERMINISTIC = ("index_put", "_index_put", "put", "max_unpool")
NONDETERMINISTIC_ON_GPU = (
    *NONDETERMINISTIC,
    *("bincount", "cumsum", "histc", "index_add", "index_copy", "index_reduce", "kthvalue"),
    *("median", "nanmedian", "nll_loss2d", "scatter"),
)

_STATISTICS, _TRAINING = slice(3, 5), 5  # Positions among a batch norm's arguments.


def updated_statistics(args: Any) -> Iterator[Any]:
    """Yield the running statistics that this call of a batch norm will update."""
    return tensors_in(args[_STATISTICS] if args[_TRAINING] else ())


def record_batch_norm(args: Any, record: Callable[[Any], Any]) -> list[Any]:
    """Record a batch norm's arguments. Recomputing then updates only copies of its statistics."""
    if not args[_TRAINING]:
        return replace(args, torch.Tensor, record)
    with no_dispatch():
        copies = replace(args[_STATISTICS], torch.Tensor, torch.clone)
    return [*replace(args[: _STATISTICS.start], torch.Tensor, record), *copies, *args[_TRAINING:]]


def host_convolution_workspace(inputs: list[Any], result_size: int) -> int:
    """Estimate oneDNN's copies of inputs that are not channels-last, and of the results."""
    images = [each for each in inputs if each.layout is torch.strided and each.dim() > 2]
    copied = sum(each.nbytes for each in images if each.stride(1) != 1)
    return int(copied + result_size) if copied else 0


def call_with_zero_tensors(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Restore the handling of zero tensors. Under a mode, the kernel would read a null address."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ZeroTensor, False):
        return call(*args, **kwargs)


def failed_on_watched_storage(error: RuntimeError) -> bool:
    """Return whether a kernel failed because it took a watched storage's address in parallel.

    PyTorch cannot clear a copy-on-write mark inside a parallel loop. `ctc_loss` fails in this way.
    """
    return "ParallelGuard" in str(error)
