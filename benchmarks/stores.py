"""The ways to hand an array to another process, each in the fastest form that we know.

Each imports its library late, since no one environment has them all.
"""

import contextlib
import ctypes
import importlib.metadata
import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

import rig
from figures import GiB, MiB

LARGEST = 256 * MiB
_CAPACITY = 2 * GiB


def touch(data: Any) -> int:
    """Reads a byte of each page, and gives their sum."""
    return int(np.frombuffer(data, np.uint8)[:: rig.PAGE].sum())


def _fill(target: Any, source: np.ndarray) -> None:
    np.frombuffer(target, np.uint8, len(source))[:] = source


class Store:
    """The producer and the consumer each make one, from the address that `serve` gives."""

    package = ""

    def __init__(self, address: Any) -> None:
        pass

    @staticmethod
    def serve() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def publish(self, source: np.ndarray) -> Any:
        """Creates, fills and publishes. Gives what the consumer needs to find it."""
        raise NotImplementedError

    def read(self, handle: Any) -> int:
        """Gets, touches and releases."""
        raise NotImplementedError

    def delete(self, handle: Any) -> None:
        pass


class Put(Store):
    def __init__(self, address: Any) -> None:
        import memlease

        self._client = memlease.Client(address)

    @staticmethod
    @contextlib.contextmanager
    def serve() -> Iterator[Any]:
        with rig.daemon(cpu_capacity=_CAPACITY) as daemon:
            yield daemon.address

    def publish(self, source: np.ndarray) -> str:
        return self._client.put("array", source).name

    def read(self, handle: str) -> int:
        return touch(self._client.get(handle))

    def delete(self, handle: str) -> None:
        self._client.delete(handle)


class Create(Put):
    def publish(self, source: np.ndarray) -> str:
        with self._client.create("array", len(source), "cpu") as buffer:
            _fill(buffer.view(), source)
            buffer.publish()
            return buffer.name


class Plasma(Store):
    package = "pyarrow"

    def __init__(self, address: Any) -> None:
        from pyarrow import plasma

        self._client, self._object_id = plasma.connect(address), plasma.ObjectID
        self._numbers = itertools.count()

    @staticmethod
    @contextlib.contextmanager
    def serve() -> Iterator[Any]:
        from pyarrow import plasma

        with plasma.start_plasma_store(_CAPACITY) as (socket, _):
            yield socket

    def publish(self, source: np.ndarray) -> bytes:
        handle = next(self._numbers).to_bytes(20)
        object_id = self._object_id(handle)
        buffer = self._client.create(object_id, len(source))
        _fill(buffer, source)
        self._client.seal(object_id)
        return handle

    def read(self, handle: bytes) -> int:
        return touch(*self._client.get_buffers([self._object_id(handle)]))

    def delete(self, handle: bytes) -> None:
        self._client.delete([self._object_id(handle)])


class Vineyard(Store):
    """With bare blobs and its native client, which cost less than its `put` of an array."""

    package = "vineyard"

    def __init__(self, address: Any) -> None:
        import vineyard

        self._wrapper = vineyard.connect(address)
        self._client, self._object_id = self._wrapper.ipc_client, vineyard.ObjectID

    @staticmethod
    @contextlib.contextmanager
    def serve() -> Iterator[Any]:
        program = importlib.metadata.distribution("vineyard-bdist").locate_file("vineyard/bdist")
        with rig.scratch() as folder:
            socket = folder / "socket"
            command = [f"{program}/vineyardd", f"--socket={socket}", f"--size={_CAPACITY}"]
            with rig.server([*command, "--meta=local", "--norpc", "--reserve_memory"], socket):
                yield str(socket)

    def publish(self, source: np.ndarray) -> int:
        blob = self._client.create_blob(len(source))
        _fill(blob, source)
        return int(blob.seal(self._wrapper).id)

    def read(self, handle: int) -> int:
        return touch(self._client.get_blob(self._object_id(handle)))

    def delete(self, handle: int) -> None:
        self._client.delete(self._object_id(handle))


class Lmdb(Store):
    """On tmpfs, written through its mapping and never synced. A reader copies nothing."""

    package = "lmdb"

    def __init__(self, address: Any) -> None:
        import lmdb

        self._store = lmdb.open(address, _CAPACITY, sync=False, metasync=False, writemap=True)

    @staticmethod
    def serve() -> contextlib.AbstractContextManager[Any]:
        return tempfile.TemporaryDirectory(prefix="ml-bench-", dir="/dev/shm")

    def publish(self, source: np.ndarray) -> bytes:
        with self._store.begin(write=True) as transaction:
            transaction.put(b"array", source.data)
        return b"array"

    def read(self, handle: bytes) -> int:
        with self._store.begin(buffers=True) as transaction:
            return touch(transaction.get(handle))

    def delete(self, handle: bytes) -> None:
        with self._store.begin(write=True) as transaction:
            transaction.delete(handle)


class Iceoryx(Store):
    """Publish and subscribe, from a pool that is large enough from the start. It has no names."""

    package = "iceoryx2"

    def __init__(self, address: Any) -> None:
        import iceoryx2

        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        self._node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)
        builder = self._node.service_builder(iceoryx2.ServiceName.new(address))
        builder = builder.publish_subscribe(iceoryx2.Slice[ctypes.c_uint8]).history_size(0)
        builder = builder.max_subscribers(1).subscriber_max_buffer_size(1)
        self._service = builder.subscriber_max_borrowed_samples(1).open_or_create()
        is_consumer = multiprocessing.parent_process() is not None
        self._port = (
            self._service.subscriber_builder().create()
            if is_consumer
            else self._service.publisher_builder().initial_max_slice_len(LARGEST).create()
        )

    @staticmethod
    def serve() -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(f"ml-bench-{os.getpid()}")

    def publish(self, source: np.ndarray) -> int:
        sample = self._port.loan_slice_uninit(len(source))
        _fill((ctypes.c_uint8 * len(source)).from_address(sample.payload_ptr), source)
        sample.assume_init().send()
        return len(source)

    def read(self, handle: int) -> int:
        sample = self._port.receive()
        return touch((ctypes.c_uint8 * handle).from_address(sample.payload_ptr))


class PosixSharedMemory(Store):
    def publish(self, source: np.ndarray) -> str:
        self._memory = SharedMemory(create=True, size=len(source))
        _fill(self._memory.buf, source)
        return self._memory.name

    def read(self, handle: str) -> int:
        with contextlib.closing(SharedMemory(handle)) as memory:
            return touch(memory.buf)

    def delete(self, handle: str) -> None:
        self._memory.close()
        self._memory.unlink()


class TorchDescriptors(Store):
    """The tensor itself goes down the pipe, as in a queue but without its lock and thread."""

    package = "torch"
    strategy = "file_descriptor"

    def __init__(self, address: Any) -> None:
        import torch.multiprocessing

        torch.multiprocessing.set_sharing_strategy(self.strategy)
        self._torch = torch

    def publish(self, source: np.ndarray) -> Any:
        # Made in shared memory from the start, as a DataLoader does, which saves a copy.
        storage = self._torch.UntypedStorage._new_shared(len(source))
        tensor = self._torch.empty(0, dtype=self._torch.uint8).set_(storage)
        _fill(tensor.numpy(), source)
        return tensor

    def read(self, handle: Any) -> int:
        return touch(handle.numpy())


class TorchFiles(TorchDescriptors):
    strategy = "file_system"


class AlreadyMapped(Store):
    """The floor: nothing is made, found or freed."""

    def __init__(self, address: Any) -> None:
        self._memory = SharedMemory(address)

    @staticmethod
    @contextlib.contextmanager
    def serve() -> Iterator[Any]:
        with contextlib.closing(SharedMemory(create=True, size=LARGEST)) as memory:
            try:
                yield memory.name
            finally:
                memory.unlink()

    def publish(self, source: np.ndarray) -> int:
        _fill(self._memory.buf, source)
        return len(source)

    def read(self, handle: int) -> int:
        return touch(self._memory.buf[:handle])
