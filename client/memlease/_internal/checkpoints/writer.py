"""`CheckpointWriter`, and the steps of a save."""

import contextlib
import dataclasses
import datetime
import io
import os
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import StorageWriter

from memlease._internal.checkpoints import copier, shards
from memlease._internal.checkpoints.ranks import Ranks, require_known_release, variables_of
from memlease._internal.checkpoints.storage import Found, Save, Storage, next_save, whole_saves
from memlease._internal.client import Client
from memlease_common.errors import Error, InvalidArgumentError, quote

_MAX_KEEP = 10_000


class CheckpointWriter(StorageWriter):  # type: ignore[misc]
    """The `storage_writer` for `save` and `async_save` of `torch.distributed.checkpoint`.

    Each save goes into host memory that the daemon holds, so it outlives the job. With `folder`,
    which every node must share, another process also writes each save there in PyTorch's format.
    Memory and the folder each keep the newest `keep` saves of `name`.
    """

    __module__ = "memlease.torch"
    _synchronize_after_execute = should_synchronize_after_execute = False

    def __init__(
        self,
        name: str,
        *,
        keep: int = 2,
        folder: str | os.PathLike[str] | None = None,
        client: Client | None = None,
    ) -> None:
        require_known_release()
        if type(keep) is not int or not 1 <= keep <= _MAX_KEEP:
            raise InvalidArgumentError(
                f"keep must be an integer from 1 to {_MAX_KEEP}, not {quote(keep)}"
            )
        self._storage, self._keep, self._rank = Storage(name, folder, client), keep, 0

    def wait(self) -> None:
        """Wait until this node's shards of every finished save are in the folder, if there is one.

        It raises `Error` if they cannot be written.
        """
        with (process := copier.of_this_process()).lock:
            if self._storage.folder and (failure := process.wait(self._request())):
                raise Error(
                    f"{quote(self._storage.name)} is saved in memory, but cannot be written to "
                    f"{quote(str(self._storage.folder))}: {failure}. Repair the folder or make "
                    "room in it, and then save again or call wait()"
                )

    def release(self) -> None:
        """Wait for the folder, and then delete this name's saves from this node's memory."""
        with copier.of_this_process().lock:
            found = self._storage.in_memory()
            self.wait()
            self._storage.delete_buffers(found)

    def _request(self) -> copier.Request:
        return copier.Request(self._storage.identity(), self._keep, self._rank)

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Store this rank's shard. PyTorch calls it."""
        variables = variables_of("_save_state_dict")
        if not (variables and variables["use_collectives"] and not variables["coordinator_rank"]):
            raise InvalidArgumentError(
                "a CheckpointWriter needs PyTorch's own `save` or `async_save`, with the defaults "
                "for use_collectives and coordinator_rank"
            )
        ranks = Ranks.of_call(variables)
        with copier.of_this_process().lock:
            self._rank = ranks.rank
            _Saving(self, ranks).run(plan, planner, variables["global_metadata"])
        (future := torch.futures.Future()).set_result([])
        return future

    def stage(self, state_dict: dict[str, Any]) -> Any:
        """Copy the state, so that training can go on during `async_save`. PyTorch calls it."""
        from memlease._internal.checkpoints import staging  # Only known releases can import it.

        return staging.stage(state_dict, self._storage.client)

    def reset(self, checkpoint_id: object = None) -> None:
        """Refuse a `checkpoint_id` other than the name. PyTorch calls it."""
        self._storage.check_id(checkpoint_id)

    def _nothing(self, *arguments: Any, **keywords: Any) -> None:
        """Do nothing. PyTorch calls it."""

    def _unchanged(self, plan: Any) -> Any:
        """Return the plan unchanged. PyTorch calls it."""
        return plan

    set_up_storage_writer = finish = synchronize_staging = close = _nothing
    prepare_local_plan = prepare_global_plan = _unchanged

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        """Return False, since no `checkpoint_id` selects this class."""
        return False


class _Saving:
    """One save, on one rank."""

    def __init__(self, writer: CheckpointWriter, ranks: Ranks) -> None:
        self._writer, self._storage, self._ranks = writer, writer._storage, ranks
        self._copier = copier.of_this_process()
        self._shard: dict[str, Any] = {}

    def run(self, plan: Any, planner: Any, metadata: Any) -> None:
        storage, ranks, keep = self._storage, self._ranks, self._writer._keep
        memories, folders, times = zip(
            *ranks.all_gather(lambda: self._begin(plan, planner)), strict=True
        )
        whole = whole_saves(memories + folders)
        save = next_save(memories + folders, whole, times[0], ranks.size)
        old = {
            each: at for each, at in memories[ranks.rank].items() if each not in whole[: keep - 1]
        }

        has_folder = ranks.all_gather(lambda: self._make_room(save, whole, old, folders))[0]
        if keys := ranks.gather(list(self._shard)):
            owners = {key: rank for rank, own in enumerate(keys) for key in own}
            metadata = dataclasses.replace(metadata, storage_data=owners)
        try:
            ranks.all_gather(lambda: self._put(save, metadata, has_folder))
        except Exception as error:
            # If the group itself has failed, the save may be whole, and the next one will decide.
            if isinstance(error, Error):
                with contextlib.suppress(Error):
                    storage.delete_buffers({save: {ranks.rank}})
            raise
        if keep == 1:
            storage.delete_buffers(old)

        if storage.folder:
            self._copier.submit(request := self._writer._request())
            if self._copier.failures[request] or not has_folder:
                self._writer.wait()

    def _begin(self, plan: Any, planner: Any) -> tuple[Found, Found, datetime.datetime]:
        for item in plan.items:
            data = planner.resolve_data(item)
            is_bytes = isinstance(data, io.BytesIO)
            key = shards.key_of(item.index, is_bytes=is_bytes)
            self._shard[key] = shards.from_bytes(data.getbuffer()) if is_bytes else data.detach()
        now = datetime.datetime.now(datetime.UTC)
        return self._storage.in_memory(), self._storage.in_folder(), now

    def _make_room(
        self, save: Save, whole: list[Save], old: Found, folders: tuple[Found, ...]
    ) -> bool:
        """Delete the old saves but the newest whole one, and return whether `save` has a folder.

        This comes before the new save, so that the new save gets memory that is already mapped.
        """
        storage, written = self._storage, folders[self._ranks.rank]
        storage.delete_buffers({each: at for each, at in old.items() if each not in whole})
        if storage.folder:
            request, newest_written = self._writer._request(), whole_saves(folders)[:1]
            if any(
                each in whole and [each] > newest_written and not at <= written.get(each, set())
                for each, at in old.items()
            ):
                self._copier.wait(request)  # A failure is raised once the new save is safe.
            elif request not in self._copier.failures:
                self._copier.submit(request)  # It must know the name before this rank can die.
        storage.delete_buffers({each: at for each, at in old.items() if each in whole[1:]})

        if storage.folder and self._ranks.rank == 0:
            for each in written.keys() - set(whole):
                storage.delete_files(each)
            with contextlib.suppress(OSError):  # The copier will say why.
                storage.path(save).mkdir(parents=True)
                return True
        return False

    def _put(self, save: Save, metadata: Any, has_folder: bool) -> None:
        storage = self._storage
        if has_folder and not (storage.folder and storage.path(save).exists()):
            raise InvalidArgumentError(
                f"this rank does not see rank 0's files in folder={quote(str(storage.folder))}: "
                "give every rank the same folder, on a file system that the nodes share"
            )
        if self._ranks.rank == 0:
            self._shard[shards.METADATA] = shards.from_bytes(pickle.dumps(metadata))
        storage.client.put(storage.buffer_name(save, self._ranks.rank), self._shard, device="cpu")
