"""`Client`, whose methods are the public calls, and the default client that `memlease.*` uses."""

import ctypes
import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

from google.protobuf.message import Message

from memlease._internal import default, native, streams
from memlease._internal.buffers import arrays, dtypes, reading, sending, writing
from memlease._internal.buffers.buffer import Buffer, in_table
from memlease._internal.buffers.reading import Query
from memlease._internal.buffers.watching import Update, Watch
from memlease._internal.buffers.writing import Options
from memlease._internal.connector import Connector
from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.kinds import new_heap
from memlease._internal.lease.session import Session
from memlease._internal.regions import Region, innermost, this_thread
from memlease_common.deadline import within
from memlease_common.devices import Kind
from memlease_common.drivers.cuda import device_id
from memlease_common.errors import InvalidArgumentError, OutOfMemoryError
from memlease_common.runtime import Address, with_environment
from memlease_common.tasks import run_off_main_thread
from memlease_common.units import parse_seconds, parse_size
from memlease_common.users import tenant_of
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.stats_pb2 import GetStatsRequest
from memlease_common.wire import check_name, list_all

P = ParamSpec("P")
R = TypeVar("R")


class Client:
    """A connection to a daemon, with its own lease. It is safe to use from any thread.

    `address` is the daemon's runtime directory, and defaults to MEMLEASE_ADDRESS. If neither is
    set, the client finds the system's or the user's daemon, or starts a private one. `transport` is
    "auto", "local" or "grpc".

    `tenant` is a label that selects a set of buffer names. Buffers with a higher `priority` are
    swapped out later. `quota` limits this lease on each device or, in the form
    "gpu=8GiB,cpu=32GiB", on the devices that it names. MEMLEASE_TENANT, MEMLEASE_PRIORITY and
    MEMLEASE_QUOTA supply the defaults for these three, and `quota` can only tighten MEMLEASE_QUOTA.
    """

    def __init__(
        self,
        address: Address | None = None,
        *,
        transport: str = "auto",
        tenant: str | None = None,
        priority: int = 0,
        quota: int | str | None = None,
    ) -> None:
        self._attach(Connector(address, transport, *with_environment(tenant, priority, quota)))

    def _attach(self, connector: Connector) -> None:
        self._connector, self._heaps = connector, connector.heaps
        self._regions: dict[tuple[Session, str], Region] = {}

    def close(self) -> None:
        """End the lease, and any calls that are waiting. Live blocks and views stay valid.

        A sleeping region cannot wake afterwards, so first wake any region that you still need.
        """
        self._connector.close()
        self._regions.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stats(self) -> dict[str, Any]:
        """Return the statistics that `memlease stats --json` prints, with numbers as ints."""
        return _as_dict(self._connector.session().call("GetStats", GetStatsRequest()))

    # Allocate

    @overload
    def alloc(
        self,
        size: int | str,
        device: str | None = None,
        *,
        failsafe: Literal[False] = False,
        timeout: float = 0,
    ) -> Block: ...

    @overload
    def alloc(
        self, size: int | str, device: str | None = None, *, failsafe: bool, timeout: float = 0
    ) -> Block | None: ...

    def alloc(
        self,
        size: int | str,
        device: str | None = None,
        *,
        failsafe: bool = False,
        timeout: float = 0,
    ) -> Block | None:
        """Allocate a `Block` of `size` bytes, whose contents are unspecified.

        It waits up to `timeout` seconds for memory. If there is none, it raises `OutOfMemoryError`
        or, with `failsafe`, returns None.
        """
        heap = None if this_thread.entered else self._heaps.get(device)
        if heap is not None and (block := heap.take(size)) is not None:
            return block
        try:
            return self._allocate(parse_size(size), device, parse_seconds(timeout))
        except OutOfMemoryError:
            if failsafe:
                return None
            raise

    def empty(
        self,
        shape: int | Iterable[int],
        dtype: Any,
        device: str | None = None,
        *,
        like: str | None = None,
    ) -> Any:
        """Allocate an uninitialised array on a new block.

        It is a CuPy array on a GPU and a NumPy array on the host, or a tensor with `like="torch"`.
        """
        return self._array(shape, dtype, device, like, zero=False)

    def zeros(
        self,
        shape: int | Iterable[int],
        dtype: Any,
        device: str | None = None,
        *,
        like: str | None = None,
    ) -> Any:
        """Allocate an array as `empty` does, and fill it with zeros."""
        return self._array(shape, dtype, device, like, zero=True)

    def release_all(self, device: str | None = None) -> None:
        """Release the idle memory of one device, or of all. GPU memory returns to the driver."""
        session = self._connector.session()
        chosen = None if device is None else device_id(self._connector.place(device)[1])
        for heap in list(session.heaps.values()):
            if chosen in (None, heap.device_id):
                heap.graph_blocks.clear()
        run_off_main_thread(lambda: session.release_idle(chosen))

    def _allocate(
        self, size: int, device: object, timeout: float, like: str | None = None
    ) -> Block:
        heap = self._heaps.get(device)  # An existing heap works even if the daemon is gone.
        if (
            heap is not None
            and (block := _region_heap_or(heap).take_on_current_stream(like, size)) is not None
        ):
            return block
        return within(timeout, lambda: self._grow(size, device, timeout, like))

    def _grow(self, size: int, device: object, timeout: float, like: str | None) -> Block:
        heap = _region_heap_or(self._connector.heap(device))
        if heap.device == "cpu_shared":
            sending.enable()
        return heap.allocate(size, timeout, like)

    def _array(self, shape: Any, dtype: Any, device: object, like: str | None, zero: bool) -> Any:
        shape = arrays.parse_shape(shape)
        heap = self._heaps.get(device)
        gpu = (self._connector.heap(device) if heap is None or heap.inherited else heap).gpu
        like = like or ("torch" if dtypes.is_torch_dtype(dtype) else None)
        like = arrays.choose_framework(like, gpu)
        dtype = dtypes.convert(dtype, like)
        if gpu and like == "torch":
            arrays.follow_torch_streams()
        block = self._allocate(math.prod(shape) * dtype.itemsize, device, 0, like)
        if zero and block.size and gpu:
            gpu.clear(block.ptr, block.size, streams.current(gpu, like)[0])
        elif zero:
            ctypes.memset(block.ptr, 0, block.size)
        return arrays.from_block(block, like, dtype, shape)

    def region(self, name: str, device: str | None = None) -> Region:
        """Return the region of this name. The first call creates it, on "cpu" or on a GPU."""
        session = self._connector.session()
        key = session, check_name(name, "region's name")
        if key in self._regions and device is None:
            return self._regions[key]
        kind, gpu = self._connector.place(device)
        if kind not in (Kind.CPU, Kind.GPU):
            raise InvalidArgumentError(f"a region must be on cpu or a GPU, not on {kind.value}")
        if key not in self._regions:
            heap = session.heaps.setdefault(name, new_heap(session, kind, gpu))
            self._regions.setdefault(key, Region(self._connector, name, heap))
        region = self._regions[key]
        if region._heap.gpu is not gpu:
            raise InvalidArgumentError(f"{region!r} exists on another device: choose another name")
        return region

    # Share

    def put(
        self,
        name: str,
        value: object,
        *,
        device: str | None = None,
        persistent: bool = True,
        ttl: float | None = None,
        replace: bool = False,
        ipc: str = "fd",
        timeout: float = 0,
    ) -> Buffer:
        """Copy any value that pickles into a new buffer, and publish it.

        By default each array in the value stays on its own device, and the buffer stays until it
        is deleted. With `persistent=False` its name is removed when this lease ends, and with `ttl`
        after that many seconds. `replace` atomically replaces any buffer of this name. It waits up
        to `timeout` seconds for room. `ipc="legacy"` allows `export_ipc_handle`.
        """
        is_usual = device is None and ttl is None and ipc == "fd" and timeout == 0
        if is_usual and (
            buffer := writing.put_at_once(self._connector, name, value, persistent, replace)
        ):
            return buffer
        options = Options(device, persistent, ttl, replace, ipc, timeout)
        return writing.put(self._connector, name, value, options)

    def get(
        self,
        name: str,
        *,
        timeout: float = 0,
        writable: bool = False,
        like: str | None = None,
        owner: int | str | None = None,
        allow_pickle: bool = False,
    ) -> Any:
        """Return a buffer's value, without copying the arrays in it.

        It waits up to `timeout` seconds for the name to be published. The arrays are read-only
        unless `writable` is set, except that a tensor on the host is copied on write. `like`
        chooses the type of array: "numpy", "cupy" or "torch". To read a buffer that another user
        has shared, set `owner` to that user, or to "USER/LABEL". Such a value is unpickled only
        with `allow_pickle`, which lets that user run code in this process.
        """
        table = self._connector.current_session().table
        is_usual = table and timeout == 0 and like is None and owner is None and not writable
        if is_usual and (value := table.client.get(name)) is not None:
            return value
        query = Query(name, timeout, writable, like, _owner(owner), allow_pickle)
        return reading.read(self._connector, query)

    def get_or_create(
        self,
        name: str,
        factory: Callable[[], object],
        *,
        device: str | None = None,
        persistent: bool = True,
        ttl: float | None = None,
        timeout: float = 3600,
        like: str | None = None,
        allow_pickle: bool = False,
    ) -> Any:
        """Return a buffer's value as `get` does, and first create the buffer if necessary.

        If the name does not exist, one caller runs `factory` and puts its result, while the others
        wait up to `timeout` seconds. If that caller fails or dies, another takes over. `device`,
        `persistent` and `ttl` have the same meaning as in `put`.
        """
        query = Query(name, timeout, like=like, allow_pickle=allow_pickle).checked()
        options = Options(device, persistent, ttl)
        return reading.open_or_create(self._connector, query, factory, options).value(query)

    def watch(
        self,
        name: str,
        *,
        timeout: float = math.inf,
        like: str | None = None,
        owner: int | str | None = None,
        allow_pickle: bool = False,
    ) -> Iterator[Update]:
        """Yield an `Update` with the name's current value, and then with each newer one.

        A reader that falls behind skips to the newest version. Each step waits up to `timeout`
        seconds, and then raises `NotFoundError`. The other arguments are those of `get`.
        """
        query = Query(name, timeout, False, like, _owner(owner), allow_pickle)
        return Watch(self._connector, query)

    def create(
        self, name: str, size: int | str, device: str | None = None, *, ipc: str = "fd"
    ) -> Buffer:
        """Create a buffer of zeros. Fill it through `view()`, and then call `publish()`.

        Other processes cannot find the buffer until it is published.
        """
        return writing.create(self._connector, name, parse_size(size), device, ipc)

    def open(self, name: str, *, writable: bool = False, owner: int | str | None = None) -> Buffer:
        """Return a handle on a published buffer. `owner` has the same meaning as in `get`."""
        table = self._connector.current_session().table
        if table and owner is None and (described := table.find(check_name(name))):
            return in_table(self._connector, name, described, writable)
        request = pb.GetBufferRequest(
            name=check_name(name), only_published=True, owner=_owner(owner), writable=writable
        )
        info = self._connector.session().call("GetBuffer", request).buffer
        return Buffer(self._connector, info, writable)

    def delete(self, name: str) -> None:
        """Remove a buffer's name. Its memory stays valid, and charged, while it has a view."""
        writing.delete(self._connector, name)

    def list_buffers(self) -> list[Buffer]:
        """Return handles on this tenant's published buffers, sorted by name."""
        session = self._connector.session()
        return [Buffer(self._connector, info, False) for info in list_all(session.call)]


def connect(
    address: Address | None = None,
    *,
    transport: str = "auto",
    tenant: str | None = None,
    priority: int = 0,
    quota: int | str | None = None,
) -> Client:
    """Create a `Client`, and make it the default for the module-level functions.

    A program that never calls this gets a default client at its first use of memlease.
    """
    client = Client(address, transport=transport, tenant=tenant, priority=priority, quota=quota)
    _default_clients[client._connector] = client
    default.replace(client._connector)
    return client


_default_clients: dict[Connector, Client] = {}  # The client of the default connector.


def default_client(timeout: Any = 0) -> Client:
    connector = default.connector(timeout)
    if (client := _default_clients.get(connector)) is None:
        client = Client.__new__(Client)
        client._attach(connector)
        client = _default_clients.setdefault(connector, client)  # Another thread may be first.
    return client


def on_default(method: Callable[Concatenate[Client, P], R]) -> Callable[P, R]:
    """Turn a method into a module-level function that calls it on the default client."""

    @functools.wraps(types.MethodType(method, Client))  # Bound, so that no `self` is shown.
    def function(*arguments: P.args, **keywords: P.kwargs) -> R:
        return method(default_client(keywords.get("timeout", 0)), *arguments, **keywords)

    function.__module__, function.__qualname__ = "memlease", method.__name__
    return function


def _follow_default(connector: Connector) -> None:
    for old in _default_clients.keys() - {connector}:
        _default_clients.pop(old, None)
    native.route_alloc(connector.heaps, _alloc)


def _alloc(*arguments: Any, **keywords: Any) -> Any:
    """Serve the calls of the native `memlease.alloc` that its fast path cannot."""
    return default_client(keywords.get("timeout", 0)).alloc(*arguments, **keywords)


native.route_alloc({}, _alloc)
default.listeners.append(_follow_default)


def _region_heap_or(heap: Heap) -> Heap:
    return innermost(heap.backing.slot) or heap


def _owner(owner: int | str | None) -> str:
    return "" if owner is None else tenant_of(owner)


def _as_dict(message: Message) -> dict[str, Any]:
    found = {}
    for field in message.DESCRIPTOR.fields:
        if not field.has_presence or message.HasField(field.name):
            value = getattr(message, field.name)
            if field.enum_type and (known := field.enum_type.values_by_number.get(value)):
                value = known.name
            found[field.json_name] = list(map(_as_dict, value)) if field.message_type else value
    return found
