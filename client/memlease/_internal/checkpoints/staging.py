"""The copy of a state dict that `async_save` makes before it returns."""

from typing import Any

from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.tensor import DTensor

from memlease._internal.buffers import arrays
from memlease._internal.client import Client


def stage(state_dict: dict[str, Any], client: Client) -> Any:
    stager = _Stager(client)
    try:
        return stager.stage(state_dict)
    finally:
        stager.close()


class _Stager(StateDictStager):  # type: ignore[misc]
    """Copies into the client's heap, whose pages the next save reuses without a fault."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client

    def _stage_untyped_storage(self, storage: Any, non_blocking: bool = False) -> Any:
        size = storage.nbytes()
        return arrays.storage_over(self._client.alloc(size, "cpu"), 0, size).copy_(storage)

    def _offload_tensor(self, x: Any, memo: dict[int, Any], non_blocking: bool = False) -> Any:
        if type(x) is not DTensor:
            return super()._offload_tensor(x, memo, non_blocking)
        # PyTorch would also copy the placements and the mesh, which is slow and not needed.
        local = self.deepcopy_with_tensor_offload(x._local_tensor, memo)
        return DTensor(local, x._spec, requires_grad=False)
