from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BufferState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BUFFER_STATE_UNSPECIFIED: _ClassVar[BufferState]
    BUFFER_STATE_RESIDENT: _ClassVar[BufferState]
    BUFFER_STATE_PINNED_HOST: _ClassVar[BufferState]
    BUFFER_STATE_DISK: _ClassVar[BufferState]
    BUFFER_STATE_LOST: _ClassVar[BufferState]

class Ipc(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    IPC_UNSPECIFIED: _ClassVar[Ipc]
    IPC_FD: _ClassVar[Ipc]
    IPC_LEGACY: _ClassVar[Ipc]
BUFFER_STATE_UNSPECIFIED: BufferState
BUFFER_STATE_RESIDENT: BufferState
BUFFER_STATE_PINNED_HOST: BufferState
BUFFER_STATE_DISK: BufferState
BUFFER_STATE_LOST: BufferState
IPC_UNSPECIFIED: Ipc
IPC_FD: Ipc
IPC_LEGACY: Ipc

class Buffer(_message.Message):
    __slots__ = ("id", "name", "size_bytes", "device", "state", "published", "persistent", "ipc", "tenant", "ttl_seconds", "moved_bytes", "readers", "version", "uid", "parts", "creator_pid", "creator", "published_seconds", "used_seconds", "reader_pids", "deleted", "charges")
    class PartsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Buffer
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Buffer, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    PERSISTENT_FIELD_NUMBER: _ClassVar[int]
    IPC_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    CREATOR_PID_FIELD_NUMBER: _ClassVar[int]
    CREATOR_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    USED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READER_PIDS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    CHARGES_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    size_bytes: int
    device: str
    state: BufferState
    published: bool
    persistent: bool
    ipc: Ipc
    tenant: str
    ttl_seconds: float
    moved_bytes: int
    readers: Readers
    version: int
    uid: int
    parts: _containers.MessageMap[int, Buffer]
    creator_pid: int
    creator: str
    published_seconds: float
    used_seconds: float
    reader_pids: _containers.RepeatedScalarFieldContainer[int]
    deleted: bool
    charges: _containers.RepeatedCompositeFieldContainer[Charge]
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., size_bytes: _Optional[int] = ..., device: _Optional[str] = ..., state: _Optional[_Union[BufferState, str]] = ..., published: bool = ..., persistent: bool = ..., ipc: _Optional[_Union[Ipc, str]] = ..., tenant: _Optional[str] = ..., ttl_seconds: _Optional[float] = ..., moved_bytes: _Optional[int] = ..., readers: _Optional[_Union[Readers, _Mapping]] = ..., version: _Optional[int] = ..., uid: _Optional[int] = ..., parts: _Optional[_Mapping[int, Buffer]] = ..., creator_pid: _Optional[int] = ..., creator: _Optional[str] = ..., published_seconds: _Optional[float] = ..., used_seconds: _Optional[float] = ..., reader_pids: _Optional[_Iterable[int]] = ..., deleted: bool = ..., charges: _Optional[_Iterable[_Union[Charge, _Mapping]]] = ...) -> None: ...

class Charge(_message.Message):
    __slots__ = ("pool", "size_bytes", "lease_id")
    POOL_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    pool: str
    size_bytes: int
    lease_id: int
    def __init__(self, pool: _Optional[str] = ..., size_bytes: _Optional[int] = ..., lease_id: _Optional[int] = ...) -> None: ...

class Readers(_message.Message):
    __slots__ = ("gid", "everyone")
    GID_FIELD_NUMBER: _ClassVar[int]
    EVERYONE_FIELD_NUMBER: _ClassVar[int]
    gid: int
    everyone: bool
    def __init__(self, gid: _Optional[int] = ..., everyone: bool = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("arrays", "keyed", "tag")
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    arrays: _containers.RepeatedCompositeFieldContainer[Array]
    keyed: bool
    tag: str
    def __init__(self, arrays: _Optional[_Iterable[_Union[Array, _Mapping]]] = ..., keyed: bool = ..., tag: _Optional[str] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("key", "dtype", "item_size_bytes", "shape", "offset_bytes", "torch", "strides_bytes", "part", "storage_offset_bytes", "storage_size_bytes")
    KEY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ITEM_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    TORCH_FIELD_NUMBER: _ClassVar[int]
    STRIDES_BYTES_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    STORAGE_OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    key: str
    dtype: str
    item_size_bytes: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    offset_bytes: int
    torch: bool
    strides_bytes: _containers.RepeatedScalarFieldContainer[int]
    part: int
    storage_offset_bytes: int
    storage_size_bytes: int
    def __init__(self, key: _Optional[str] = ..., dtype: _Optional[str] = ..., item_size_bytes: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., offset_bytes: _Optional[int] = ..., torch: bool = ..., strides_bytes: _Optional[_Iterable[int]] = ..., part: _Optional[int] = ..., storage_offset_bytes: _Optional[int] = ..., storage_size_bytes: _Optional[int] = ...) -> None: ...
