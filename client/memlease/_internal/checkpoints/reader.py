"""`CheckpointReader`, and the steps of a load."""

import functools
import os
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import Metadata, StorageReader
from torch.distributed.checkpoint.planner import LoadItemType

from memlease._internal.checkpoints import shards
from memlease._internal.checkpoints.filling import fill
from memlease._internal.checkpoints.ranks import Ranks, require_known_release, variables_of
from memlease._internal.checkpoints.storage import Storage, whole_saves
from memlease._internal.client import Client
from memlease_common.errors import DataLossError, NotFoundError, quote


class CheckpointReader(StorageReader):  # type: ignore[misc]
    """The `storage_reader` for `load` of `torch.distributed.checkpoint`.

    It loads the newest whole save of `name`. A rank reads each shard from its own node's memory,
    or else from another node's, or else from `folder`.
    """

    __module__ = "memlease.torch"

    def __init__(
        self,
        name: str,
        *,
        folder: str | os.PathLike[str] | None = None,
        client: Client | None = None,
    ) -> None:
        require_known_release()
        self._storage = Storage(name, folder, client)
        self._loading: _Loading | Exception | None = None

    def exists(self, *, process_group: Any = None, no_dist: bool = False) -> bool:
        """Return whether there is a save to load. Every rank calls it, with `load`'s arguments.

        It raises `DataLossError` if there was a whole save, and only some of its shards are left.
        """
        ranks = Ranks(process_group, alone=no_dist or not dist.is_initialized())
        return _Loading(self._storage, ranks).save is not None

    def read_metadata(self) -> Any:
        """Choose the save, and return its metadata. Outside `load`, it asks no other rank."""
        if (variables := variables_of("_load_state_dict")) is None:
            return _Loading(self._storage, Ranks(None, alone=True)).read_metadata()
        try:
            self._loading = _Loading(self._storage, Ranks.of_call(variables))
            return self._loading.read_metadata()
        except Exception as error:  # PyTorch would replace it with "metadata is None".
            self._loading = error
            return Metadata({}, planner_data={})

    def set_up_storage_reader(self, *arguments: Any, **keywords: Any) -> None:
        """Raise if there is no save to load. PyTorch calls it."""
        if isinstance(self._loading, Exception):
            raise self._loading

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Fill this rank's state. PyTorch calls it."""
        loading, self._loading = self._loading, None
        assert isinstance(loading, _Loading)
        loading.read(plan, planner)
        (future := torch.futures.Future()).set_result(None)
        return future

    def reset(self, checkpoint_id: object = None) -> None:
        """Refuse a `checkpoint_id` other than the name. PyTorch calls it."""
        self._storage.check_id(checkpoint_id)

    def _unchanged(self, plan: Any) -> Any:
        """Return the plan unchanged. PyTorch calls it."""
        return plan

    prepare_local_plan = prepare_global_plan = _unchanged

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        """Return False, since no `checkpoint_id` selects this class."""
        return False


class _Loading:
    """One load, on one rank. Every rank chooses the same save, from what all of them have found."""

    def __init__(self, storage: Storage, ranks: Ranks) -> None:
        self._storage, self._ranks = storage, ranks
        self._owners: dict[str, int] = {}  # The shard that has each key.
        self._opened: dict[int, Any] = {}
        found = ranks.all_gather(lambda: (storage.in_memory(), storage.in_folder()))
        places = [place for pair in found for place in pair]
        self.save = next(iter(whole_saves(places)), None)
        self._holders: dict[int, list[int]] = {}  # The ranks that have each shard in memory.
        if self.save:
            for rank, (memory, _) in enumerate(found):
                for shard in memory.get(self.save, ()):
                    self._holders.setdefault(shard, []).append(rank)
        elif later := [save for place in places for save in place if save.number > 1]:
            save = min(later)
            missing = set(range(save.size)).difference(*(each.get(save, ()) for each in places))
            raise DataLossError(
                f"no save of {quote(storage.name)} is whole any more, and save {save.number} lacks "
                f"the shards of ranks {quote(sorted(missing))}: run on the nodes that made it, "
                "pass the folder that it was written to, or start over under another name"
            )

    def read_metadata(self) -> Any:
        if not self.save:
            where = f" or in {quote(str(self._storage.folder))}" if self._storage.folder else ""
            raise NotFoundError(
                f"there is no save of {quote(self._storage.name)} in memory{where}: "
                "ask CheckpointReader.exists() before loading"
            )
        reader = self._holders.get(0, [0])[0]

        def read() -> bytes:
            is_reader = self._ranks.rank == reader
            return shards.to_bytes(self._shard(0)[shards.METADATA]) if is_reader else b""

        metadata = pickle.loads(self._ranks.all_gather(read)[reader])
        self._owners = metadata.storage_data
        return metadata

    def read(self, plan: Any, planner: Any) -> None:
        wanted: dict[str, list[Any]] = {}
        for item in plan.items:
            key = shards.key_of(item.storage_index, is_bytes=item.type == LoadItemType.BYTE_IO)
            wanted.setdefault(key, []).append(item)

        def read_own() -> list[str]:
            remote = {key: None for key in wanted if self._is_remote(key)}
            own = (key for key in wanted if key not in remote)
            fill(planner, ((wanted[key], self._item(key)) for key in own))
            return list(remote)

        receivers: dict[str, list[int]] = {}
        for rank, keys in enumerate(self._ranks.all_gather(read_own)):
            for key in keys:
                receivers.setdefault(key, []).append(rank)
        if receivers:
            self._exchange(receivers, wanted, planner)

    def _exchange(
        self, receivers: dict[str, list[int]], wanted: dict[str, list[Any]], planner: Any
    ) -> None:
        """Send each item to the ranks on other nodes that need it."""
        ranks, errors = self._ranks, []
        forms = ranks.all_gather(functools.partial(self._describe, receivers))
        for key, others in receivers.items():
            dtype, shape = forms[sender := self._sender(key)][key]
            data = self._item(key).contiguous() if ranks.rank == sender else None
            data = None if data is None else data.as_strided([data.numel()], [1]).view(torch.uint8)
            data = ranks.transfer(data, shape.numel() * dtype.itemsize, sender, others)
            try:
                if ranks.rank in others:
                    fill(planner, [(wanted[key], data.view(dtype).view(shape))])
            except Exception as error:  # The other ranks would hang if this one left now.
                errors.append(error)
        if errors:
            raise errors[0]

    def _describe(self, keys: dict[str, list[int]]) -> dict[str, tuple[Any, Any]]:
        own = ((key, self._item(key)) for key in keys if self._sender(key) == self._ranks.rank)
        return {key: (tensor.dtype, tensor.shape) for key, tensor in own}

    def _is_remote(self, key: str) -> bool:
        holders = self._holders.get(self._owners[key], [])
        return bool(holders) and self._ranks.rank not in holders

    def _sender(self, key: str) -> int:
        holders = self._holders[shard := self._owners[key]]
        return holders[shard % len(holders)]

    def _item(self, key: str) -> Any:
        return self._shard(self._owners[key])[key]

    def _shard(self, rank: int) -> Any:
        assert self.save
        if rank not in self._opened:
            self._opened[rank] = self._storage.open(self.save, rank)
        return self._opened[rank]
