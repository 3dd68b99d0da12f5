"""PyTorch's storages as the cores' arrays, and the tensors that autograd saves of them."""

import functools
from typing import Any

import torch

from memlease.drivers.cuda import LEGACY_STREAM
from memlease.training.ledger import Cell, Keep, Ledger
from memlease.training.scope import HOST

unwatched = torch._C._DisableTorchDispatch
use_count = torch._C._storage_Use_Count

# What is made in inference mode has no version counter, nor has a tensor that is given its data.
_with_versions = functools.partial(torch._C._InferenceMode, False)

with _with_versions():
    _NO_DATA = torch.empty(0, device="cpu")

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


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
        return bool(use_count(data._cdata) > 1)

    def is_exposed(self, data: Any) -> bool:
        """`numpy()` marks a storage as fixed in size, and what is made from NumPy begins so."""
        return not data.resizable() and not hasattr(data, "_swapped_in")

    def size(self, data: Any) -> int:
        return int(data.nbytes())

    def clone(self, data: Any) -> Any:
        copy = self.empty(data.nbytes())
        with unwatched():
            return copy.copy_(data)

    def address(self, data: Any) -> int:
        return int(data.data_ptr())

    def stream(self) -> int:
        return (self.home and self.home.cuda_stream) or LEGACY_STREAM

    def empty(self, size: int) -> Any:
        with unwatched(), torch.cuda.StreamContext(self.home) if self.home else unwatched():
            return torch.empty(size, dtype=torch.uint8, device=self.place).untyped_storage()

    def over(self, memory: memoryview) -> Any:
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        storage._swapped_in = True
        return storage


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


class Held:
    """A tensor that autograd has saved, and that stays where it is.

    Autograd does not check versions once hooks hold its tensors, so this does.
    """

    __slots__ = ("_alias", "_version")

    def __init__(self, tensor: Any) -> None:
        self._version = tensor._version
        # Its node would otherwise refer to itself. An alias shares the version counter.
        if tensor.grad_fn is None:
            self._alias = tensor
        elif type(tensor) is torch.Tensor:
            with unwatched():
                self._alias = tensor.detach()
        else:
            self._alias = tensor.detach()

    def unpack(self) -> Any:
        if self._alias._version != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {self._alias._version}; expected version "
                f"{self._version} instead"
            )
        return self._alias


class Evictable(Held):
    """It is held like any other until `hand_over`, which most never need."""

    __slots__ = ("__weakref__", "_cell", "_interest", "_keep", "_layout", "_ledger", "_storages")

    def __init__(
        self, tensor: Any, ledger: Ledger, cell: Cell, storages: Storages, interest: object
    ) -> None:
        self._ledger, self._cell, self._storages = ledger, cell, storages
        self._version, self._interest = tensor._version, interest
        self._keep: Keep | None = None
        with unwatched():
            self._alias = tensor.detach()

    def hand_over(self) -> None:
        """From now on the ledger has the only reference to its storage."""
        self._layout = layout_of(self._alias)
        self._keep = self._ledger.keep(self._cell, self._storages)
        with unwatched():
            self._alias.data = _NO_DATA

    def is_under(self, tensor: Any) -> bool:
        return self._keep is not None and tensor.untyped_storage() is self._keep.data

    def unpack(self) -> Any:
        alias = Held.unpack(self)
        with self._ledger.lock, unwatched():
            # With the original's version counter, since a double backward pass saves it again.
            tensor = alias.detach()
            if keep := self._keep:
                storage = self._ledger.fetch(keep)
                with _with_versions():
                    tensor.data = tensor_over(storage, self._layout)
                if keep.cell:
                    keep.cell.writes = max(keep.cell.writes, self._version)
            return tensor
