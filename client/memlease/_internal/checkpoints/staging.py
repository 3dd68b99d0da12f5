"""The copy of a state dict that `async_save` makes before it returns."""

from typing import Any

import torch
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.checkpoint._traverse import traverse_state_dict
from torch.distributed.tensor import DTensor

from memlease._internal import native
from memlease._internal.buffers import arrays
from memlease._internal.client import Client


def stage(state_dict: dict[str, Any], client: Client) -> Any:
    stager = _Stager(client)
    try:
        stager.copy_host_storages(state_dict)
        return stager.stage(state_dict)
    finally:
        stager.copies.clear()
        stager.close()


class _Stager(StateDictStager):  # type: ignore[misc]
    """Copies into the client's heap, whose pages the next save reuses without a fault."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self.copies: dict[Any, Any] = {}  # By the original storage.

    def copy_host_storages(self, state_dict: dict[str, Any]) -> None:
        """Copy them together, on several threads. Under torchrun, PyTorch would use only one."""
        values: list[Any] = []
        traverse_state_dict(state_dict, lambda _, value: values.append(value))
        while values:
            value = values.pop()
            tensor = value._local_tensor if type(value) is DTensor else value
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                if storage not in self.copies:
                    self.copies[storage] = self._allocate(storage.nbytes())
        pairs = self.copies.items()
        native.copy_all([(copy.data_ptr(), each.data_ptr(), each.nbytes()) for each, copy in pairs])

    def _allocate(self, size: int) -> Any:
        return arrays.storage_over(self._client.alloc(size, "cpu"), 0, size)

    def _stage_untyped_storage(self, storage: Any, non_blocking: bool = False) -> Any:
        if storage not in self.copies:
            self.copies[storage] = self._allocate(storage.nbytes()).copy_(storage)
        return self.copies[storage]

    def _offload_tensor(self, x: Any, memo: dict[int, Any], non_blocking: bool = False) -> Any:
        if type(x) is DTensor:  # PyTorch would also copy the mesh, which is slow and not needed.
            local = self.deepcopy_with_tensor_offload(x._local_tensor, memo)
            return DTensor(local, x._spec, requires_grad=False)
        if x.is_conj() or x.is_neg():  # PyTorch's copy would lose the flag, and change the values.
            return x.resolve_conj().resolve_neg().cpu()
        return super()._offload_tensor(x, memo, non_blocking)
