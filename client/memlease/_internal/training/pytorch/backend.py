"""Allocating, copying and fingerprinting PyTorch's storages."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from memlease._internal.training.pytorch import writes
from memlease._internal.training.pytorch.tensors import as_bytes, no_dispatch, use_count
from memlease._internal.training.storage.backend import HOST
from memlease_common.drivers import pages
from memlease_common.drivers.cuda import LEGACY_STREAM

_COLUMNS = 1021  # It is prime, so that no regular reordering keeps every word in its column.


class TorchBackend:
    """Implements `Backend` for one device. An array is an `UntypedStorage`."""

    def __init__(self, device: int) -> None:
        self.device = torch.device("cpu") if device == HOST else torch.device("cuda", device)
        # Only this stream's tensors are managed, so no other stream can be using an evicted one.
        self.stream = None if device == HOST else torch.cuda.current_stream(device)

    @property
    def is_current_stream(self) -> bool:
        if self.stream is None:
            return True
        is_current = torch.cuda.current_stream(self.device) == self.stream
        return is_current and not torch.cuda.is_current_stream_capturing()

    def has_users(self, data: Any) -> bool:
        return bool(use_count(data._cdata) > 1) or writes.must_stay(data)

    is_exposed = staticmethod(writes.is_exposed)
    watch = staticmethod(writes.watch)

    def fingerprint(self, data: Any) -> Any:
        """Return a checksum. A GPU computes it asynchronously, unless its memory is too full."""
        if self.stream is not None:
            with contextlib.suppress(torch.OutOfMemoryError), self.on_stream():
                return column_sums(data).to("cpu", non_blocking=True)
        return self._hash(data)

    def matches(self, data: Any, fingerprint: Any) -> bool:
        if isinstance(fingerprint, int):
            return self._hash(data) == fingerprint
        with self.on_stream():
            return bool(torch.equal(column_sums(data).cpu(), fingerprint))

    def size(self, data: Any) -> int:
        return int(data.nbytes())

    def clone(self, data: Any) -> Any:
        copy = self.empty(data.nbytes())
        with no_dispatch():
            return copy.copy_(data)

    def address(self, data: Any) -> int:
        return int(torch._C._data_address(as_bytes(data)))  # `data_ptr` would count as a write.

    def stream_handle(self) -> int:
        return (self.stream and self.stream.cuda_stream) or LEGACY_STREAM

    def empty(self, size: int) -> Any:
        with self.on_stream():
            return torch.empty(size, dtype=torch.uint8, device=self.device).untyped_storage()

    def clock(self) -> float:
        """Return the time, once the stream has finished its queued kernels."""
        if self.stream:
            self.stream.synchronize()
        return time.perf_counter()

    def _hash(self, data: Any) -> int:
        if self.stream is not None:
            with self.on_stream():
                data = data.cpu()
        return xxh3_64_intdigest(pages.window(self.address(data), data.nbytes()))

    @contextlib.contextmanager
    def on_stream(self) -> Iterator[None]:
        """Run memlease's own operators on the managed stream, hidden from the dispatch mode."""
        stream = torch.cuda.StreamContext(self.stream) if self.stream else contextlib.nullcontext()
        with no_dispatch(), stream:
            yield


class Backends(dict[int, TorchBackend]):
    """Creates a device's backend when a step first uses the device, which fixes its stream."""

    def __missing__(self, device: int) -> TorchBackend:
        return self.setdefault(device, TorchBackend(device))


def column_sums(storage: Any) -> Any:
    """Lay the storage out in rows of 64-bit words. Return the column sums and the remainder."""
    data, row = as_bytes(storage), 8 * _COLUMNS
    with no_dispatch():
        whole, rest = data.split([len(data) - len(data) % row, len(data) % row])
        sums = torch.zeros(2, _COLUMNS, dtype=torch.int64, device=data.device)
        torch.sum(whole.view(torch.int64).view(-1, _COLUMNS), 0, out=sums[0])
        sums[1].view(torch.uint8)[: len(rest)] = rest
    return sums
