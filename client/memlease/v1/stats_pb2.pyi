from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("daemon_pid", "leases", "devices", "tiers", "buffer_count", "request_count", "tenants")
    DAEMON_PID_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    BUFFER_COUNT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_COUNT_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    daemon_pid: int
    leases: _containers.RepeatedCompositeFieldContainer[LeaseStats]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceStats]
    tiers: _containers.RepeatedCompositeFieldContainer[TierStats]
    buffer_count: int
    request_count: int
    tenants: _containers.RepeatedCompositeFieldContainer[TenantStats]
    def __init__(self, daemon_pid: _Optional[int] = ..., leases: _Optional[_Iterable[_Union[LeaseStats, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[DeviceStats, _Mapping]]] = ..., tiers: _Optional[_Iterable[_Union[TierStats, _Mapping]]] = ..., buffer_count: _Optional[int] = ..., request_count: _Optional[int] = ..., tenants: _Optional[_Iterable[_Union[TenantStats, _Mapping]]] = ...) -> None: ...

class LeaseStats(_message.Message):
    __slots__ = ("id", "pid", "tenant", "reserved_bytes", "live_bytes", "priority", "quota_bytes", "pinned_host_bytes", "disk_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    pid: int
    tenant: str
    reserved_bytes: int
    live_bytes: int
    priority: int
    quota_bytes: int
    pinned_host_bytes: int
    disk_bytes: int
    def __init__(self, id: _Optional[int] = ..., pid: _Optional[int] = ..., tenant: _Optional[str] = ..., reserved_bytes: _Optional[int] = ..., live_bytes: _Optional[int] = ..., priority: _Optional[int] = ..., quota_bytes: _Optional[int] = ..., pinned_host_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ...) -> None: ...

class TenantStats(_message.Message):
    __slots__ = ("tenant", "device", "used_bytes", "quota_bytes", "priority")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    device: str
    used_bytes: int
    quota_bytes: int
    priority: int
    def __init__(self, tenant: _Optional[str] = ..., device: _Optional[str] = ..., used_bytes: _Optional[int] = ..., quota_bytes: _Optional[int] = ..., priority: _Optional[int] = ...) -> None: ...

class DeviceStats(_message.Message):
    __slots__ = ("name", "uuid", "capacity_bytes", "used_bytes", "cached_bytes", "swapped_bytes", "unmanaged_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SWAPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNMANAGED_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    uuid: str
    capacity_bytes: int
    used_bytes: int
    cached_bytes: int
    swapped_bytes: int
    unmanaged_bytes: int
    def __init__(self, name: _Optional[str] = ..., uuid: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., cached_bytes: _Optional[int] = ..., swapped_bytes: _Optional[int] = ..., unmanaged_bytes: _Optional[int] = ...) -> None: ...

class TierStats(_message.Message):
    __slots__ = ("name", "capacity_bytes", "used_bytes", "cached_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    capacity_bytes: int
    used_bytes: int
    cached_bytes: int
    def __init__(self, name: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., cached_bytes: _Optional[int] = ...) -> None: ...
