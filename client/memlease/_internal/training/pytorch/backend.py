"""PyTorch's storages as the cores' arrays."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from memlease._internal.training.pytorch import writes as torch_writes
from memlease._internal.training.pytorch.writes import as_bytes, unwatched
from memlease._internal.training.scope import HOST
from memlease_common.drivers import pages
from memlease_common.drivers.cuda import LEGACY_STREAM

use_count = torch._C._storage_Use_Count

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_COLUMNS = 1021  # A prime, so that no regular reordering keeps every word in its column.


class Storages:
    def __init__(self, device: int) -> None:
        self.place = torch.device("cpu") if device == HOST else torch.device("cuda", device)
        # Only this stream's tensors are managed, so that no other can be using what is dropped.
        self.home = None if device == HOST else torch.cuda.current_stream(device)

    @property
    def is_at_home(self) -> bool:
        if self.home is None:
            return True
        here = torch.cuda.current_stream(self.place) == self.home
        return here and not torch.cuda.is_current_stream_capturing()

    def has_users(self, data: Any) -> bool:
        return bool(use_count(data._cdata) > 1) or torch_writes.is_fixed(data)

    is_exposed = staticmethod(torch_writes.is_exposed)
    watch = staticmethod(torch_writes.watch)

    def fingerprint(self, data: Any) -> Any:
        """A GPU sends it to the host in its own time, unless it is too full to compute it."""
        if self.home is not None:
            with contextlib.suppress(torch.OutOfMemoryError), self._at_home():
                return column_sums(data).to("cpu", non_blocking=True)
        return self._hash(data)

    def matches(self, data: Any, fingerprint: Any) -> bool:
        if isinstance(fingerprint, int):
            return self._hash(data) == fingerprint
        with self._at_home():
            return bool(torch.equal(column_sums(data).cpu(), fingerprint))

    def size(self, data: Any) -> int:
        return int(data.nbytes())

    def clone(self, data: Any) -> Any:
        copy = self.empty(data.nbytes())
        with unwatched():
            return copy.copy_(data)

    def address(self, data: Any) -> int:
        return int(torch._C._data_address(as_bytes(data)))  # `data_ptr` would count as a write.

    def stream(self) -> int:
        return (self.home and self.home.cuda_stream) or LEGACY_STREAM

    def empty(self, size: int) -> Any:
        with self._at_home():
            return torch.empty(size, dtype=torch.uint8, device=self.place).untyped_storage()

    def _hash(self, data: Any) -> int:
        if self.home is not None:
            with self._at_home():
                data = data.cpu()
        return xxh3_64_intdigest(pages.window(self.address(data), data.nbytes()))

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        with unwatched(), torch.cuda.StreamContext(self.home) if self.home else unwatched():
            yield


def column_sums(storage: Any) -> Any:
    """Of its 64-bit words, laid out in rows, and beside them the bytes of the last, short row."""
    data, row = as_bytes(storage), 8 * _COLUMNS
    with unwatched():
        whole, rest = data.split([len(data) - len(data) % row, len(data) % row])
        sums = torch.zeros(2, _COLUMNS, dtype=torch.int64, device=data.device)
        torch.sum(whole.view(torch.int64).view(-1, _COLUMNS), 0, out=sums[0])
        sums[1].view(torch.uint8)[: len(rest)] = rest
    return sums


@functools.cache
def host_storages() -> Storages:
    return Storages(HOST)


Layout = tuple[Any, int, Any, tuple[int, ...]]  # All of a tensor but its storage.


def layout_of(tensor: Any) -> Layout:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def tensor_over(storage: Any, layout: Layout) -> Any:
    """The caller must be `unwatched`."""
    return torch.empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])


def is_plain(tensor: Any) -> bool:
    """Whether it is no more than a `Layout` of its storage, if it has one."""
    return type(tensor) in _PLAIN_TYPES and not (
        tensor.is_conj()
        or tensor.is_neg()
        or tensor.is_nested
        or tensor.is_quantized
        or tensor._is_zerotensor()  # Forward-mode AD makes these. Their address is null.
    )
