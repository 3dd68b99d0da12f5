from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("tenant", "priority", "quota_bytes", "pid", "key", "resume", "least_revision", "device_quota_bytes", "wants_lock_file", "command")
    class DeviceQuotaBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    LEAST_REVISION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    WANTS_LOCK_FILE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    priority: int
    quota_bytes: int
    pid: int
    key: bytes
    resume: bool
    least_revision: int
    device_quota_bytes: _containers.ScalarMap[str, int]
    wants_lock_file: bool
    command: str
    def __init__(self, tenant: _Optional[str] = ..., priority: _Optional[int] = ..., quota_bytes: _Optional[int] = ..., pid: _Optional[int] = ..., key: _Optional[bytes] = ..., resume: bool = ..., least_revision: _Optional[int] = ..., device_quota_bytes: _Optional[_Mapping[str, int]] = ..., wants_lock_file: bool = ..., command: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("lease_id", "lease_token", "devices", "revision", "uid")
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    lease_id: int
    lease_token: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    revision: int
    uid: int
    def __init__(self, lease_id: _Optional[int] = ..., lease_token: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., revision: _Optional[int] = ..., uid: _Optional[int] = ...) -> None: ...

class Statement(_message.Message):
    __slots__ = ("holds", "last")
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    holds: _containers.RepeatedCompositeFieldContainer[StatedHold]
    last: bool
    def __init__(self, holds: _Optional[_Iterable[_Union[StatedHold, _Mapping]]] = ..., last: bool = ...) -> None: ...

class StatedHold(_message.Message):
    __slots__ = ("id", "request_id", "size_bytes", "descriptor_wanted")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_WANTED_FIELD_NUMBER: _ClassVar[int]
    id: int
    request_id: int
    size_bytes: int
    descriptor_wanted: bool
    def __init__(self, id: _Optional[int] = ..., request_id: _Optional[int] = ..., size_bytes: _Optional[int] = ..., descriptor_wanted: bool = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("id", "capacity_bytes", "granule_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GRANULE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: str
    capacity_bytes: int
    granule_bytes: int
    def __init__(self, id: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., granule_bytes: _Optional[int] = ...) -> None: ...

class Reclaim(_message.Message):
    __slots__ = ("id", "heap_bytes", "hold_ids")
    class HeapBytesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    HEAP_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOLD_IDS_FIELD_NUMBER: _ClassVar[int]
    id: int
    heap_bytes: _containers.ScalarMap[str, int]
    hold_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., heap_bytes: _Optional[_Mapping[str, int]] = ..., hold_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleasedHold(_message.Message):
    __slots__ = ("id", "kept_bytes", "direct")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEPT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    id: int
    kept_bytes: int
    direct: bool
    def __init__(self, id: _Optional[int] = ..., kept_bytes: _Optional[int] = ..., direct: bool = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("id", "size_bytes", "hold_id", "ipc_handle")
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    IPC_HANDLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    size_bytes: int
    hold_id: int
    ipc_handle: bytes
    def __init__(self, id: _Optional[int] = ..., size_bytes: _Optional[int] = ..., hold_id: _Optional[int] = ..., ipc_handle: _Optional[bytes] = ...) -> None: ...

class Receivers(_message.Message):
    __slots__ = ("channels", "pids", "piped")
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    PIDS_FIELD_NUMBER: _ClassVar[int]
    PIPED_FIELD_NUMBER: _ClassVar[int]
    channels: _containers.RepeatedScalarFieldContainer[str]
    pids: _containers.RepeatedScalarFieldContainer[int]
    piped: bool
    def __init__(self, channels: _Optional[_Iterable[str]] = ..., pids: _Optional[_Iterable[int]] = ..., piped: bool = ...) -> None: ...
