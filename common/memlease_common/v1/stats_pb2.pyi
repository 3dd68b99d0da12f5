from memlease_common.v1 import group_pb2 as _group_pb2
from memlease_common.v1 import region_pb2 as _region_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EventKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EVENT_KIND_UNSPECIFIED: _ClassVar[EventKind]
    EVENT_KIND_LEASE_OPENED: _ClassVar[EventKind]
    EVENT_KIND_LEASE_ENDED: _ClassVar[EventKind]
    EVENT_KIND_BUFFER_PUBLISHED: _ClassVar[EventKind]
    EVENT_KIND_BUFFER_DELETED: _ClassVar[EventKind]
    EVENT_KIND_BUFFER_LOST: _ClassVar[EventKind]
    EVENT_KIND_SWAPPED_OUT: _ClassVar[EventKind]
    EVENT_KIND_SWAPPED_IN: _ClassVar[EventKind]
    EVENT_KIND_REGION_SLEPT: _ClassVar[EventKind]
    EVENT_KIND_REGION_WOKE: _ClassVar[EventKind]
    EVENT_KIND_OUT_OF_MEMORY: _ClassVar[EventKind]
    EVENT_KIND_QUOTA_CHANGED: _ClassVar[EventKind]
    EVENT_KIND_WORKER_DIED: _ClassVar[EventKind]
    EVENT_KIND_BARRIER_BROKEN: _ClassVar[EventKind]
    EVENT_KIND_DAEMON_STARTED: _ClassVar[EventKind]
    EVENT_KIND_DAEMON_STOPPED: _ClassVar[EventKind]
EVENT_KIND_UNSPECIFIED: EventKind
EVENT_KIND_LEASE_OPENED: EventKind
EVENT_KIND_LEASE_ENDED: EventKind
EVENT_KIND_BUFFER_PUBLISHED: EventKind
EVENT_KIND_BUFFER_DELETED: EventKind
EVENT_KIND_BUFFER_LOST: EventKind
EVENT_KIND_SWAPPED_OUT: EventKind
EVENT_KIND_SWAPPED_IN: EventKind
EVENT_KIND_REGION_SLEPT: EventKind
EVENT_KIND_REGION_WOKE: EventKind
EVENT_KIND_OUT_OF_MEMORY: EventKind
EVENT_KIND_QUOTA_CHANGED: EventKind
EVENT_KIND_WORKER_DIED: EventKind
EVENT_KIND_BARRIER_BROKEN: EventKind
EVENT_KIND_DAEMON_STARTED: EventKind
EVENT_KIND_DAEMON_STOPPED: EventKind

class ListEventsRequest(_message.Message):
    __slots__ = ("since_seconds", "tenant", "name", "after_id", "wait")
    SINCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    since_seconds: float
    tenant: str
    name: str
    after_id: int
    wait: bool
    def __init__(self, since_seconds: _Optional[float] = ..., tenant: _Optional[str] = ..., name: _Optional[str] = ..., after_id: _Optional[int] = ..., wait: bool = ...) -> None: ...

class ListEventsResponse(_message.Message):
    __slots__ = ("events", "last_id")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LAST_ID_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    last_id: int
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., last_id: _Optional[int] = ...) -> None: ...

class ReportBarrierRequest(_message.Message):
    __slots__ = ("name", "message")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    message: str
    def __init__(self, name: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class ReportBarrierResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("after_sequence",)
    AFTER_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    after_sequence: int
    def __init__(self, after_sequence: _Optional[int] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("events", "last_sequence", "missed_count")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    LAST_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    MISSED_COUNT_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    last_sequence: int
    missed_count: int
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., last_sequence: _Optional[int] = ..., missed_count: _Optional[int] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("sequence", "time_seconds", "kind", "tenant", "pid", "name", "device", "size_bytes", "duration_seconds", "detail", "message", "command", "holders", "count", "pinning_pids")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    TIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PINNING_PIDS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    time_seconds: float
    kind: EventKind
    tenant: str
    pid: int
    name: str
    device: str
    size_bytes: int
    duration_seconds: float
    detail: str
    message: str
    command: str
    holders: _containers.RepeatedCompositeFieldContainer[MemoryHolder]
    count: int
    pinning_pids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequence: _Optional[int] = ..., time_seconds: _Optional[float] = ..., kind: _Optional[_Union[EventKind, str]] = ..., tenant: _Optional[str] = ..., pid: _Optional[int] = ..., name: _Optional[str] = ..., device: _Optional[str] = ..., size_bytes: _Optional[int] = ..., duration_seconds: _Optional[float] = ..., detail: _Optional[str] = ..., message: _Optional[str] = ..., command: _Optional[str] = ..., holders: _Optional[_Iterable[_Union[MemoryHolder, _Mapping]]] = ..., count: _Optional[int] = ..., pinning_pids: _Optional[_Iterable[int]] = ...) -> None: ...

class MemoryHolder(_message.Message):
    __slots__ = ("size_bytes", "tenant", "pid", "buffer")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    tenant: str
    pid: int
    buffer: str
    def __init__(self, size_bytes: _Optional[int] = ..., tenant: _Optional[str] = ..., pid: _Optional[int] = ..., buffer: _Optional[str] = ...) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("daemon_pid", "leases", "devices", "tiers", "buffer_count", "request_count", "tenants", "shared", "version", "lost_buffer_count", "event_totals", "descriptors_left", "kept", "catalogue_error", "swap_files", "uptime_seconds", "groups", "stopping", "saved_bytes", "to_save_bytes", "tenants_in_tiers")
    DAEMON_PID_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    BUFFER_COUNT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_COUNT_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LOST_BUFFER_COUNT_FIELD_NUMBER: _ClassVar[int]
    EVENT_TOTALS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_LEFT_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    CATALOGUE_ERROR_FIELD_NUMBER: _ClassVar[int]
    SWAP_FILES_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TO_SAVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TENANTS_IN_TIERS_FIELD_NUMBER: _ClassVar[int]
    daemon_pid: int
    leases: _containers.RepeatedCompositeFieldContainer[LeaseStats]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceStats]
    tiers: _containers.RepeatedCompositeFieldContainer[TierStats]
    buffer_count: int
    request_count: int
    tenants: _containers.RepeatedCompositeFieldContainer[TenantStats]
    shared: bool
    version: str
    lost_buffer_count: int
    event_totals: _containers.RepeatedCompositeFieldContainer[EventTotal]
    descriptors_left: int
    kept: bool
    catalogue_error: str
    swap_files: str
    uptime_seconds: float
    groups: _containers.RepeatedCompositeFieldContainer[_group_pb2.GroupStats]
    stopping: bool
    saved_bytes: int
    to_save_bytes: int
    tenants_in_tiers: _containers.RepeatedCompositeFieldContainer[TenantStats]
    def __init__(self, daemon_pid: _Optional[int] = ..., leases: _Optional[_Iterable[_Union[LeaseStats, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[DeviceStats, _Mapping]]] = ..., tiers: _Optional[_Iterable[_Union[TierStats, _Mapping]]] = ..., buffer_count: _Optional[int] = ..., request_count: _Optional[int] = ..., tenants: _Optional[_Iterable[_Union[TenantStats, _Mapping]]] = ..., shared: bool = ..., version: _Optional[str] = ..., lost_buffer_count: _Optional[int] = ..., event_totals: _Optional[_Iterable[_Union[EventTotal, _Mapping]]] = ..., descriptors_left: _Optional[int] = ..., kept: bool = ..., catalogue_error: _Optional[str] = ..., swap_files: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., groups: _Optional[_Iterable[_Union[_group_pb2.GroupStats, _Mapping]]] = ..., stopping: bool = ..., saved_bytes: _Optional[int] = ..., to_save_bytes: _Optional[int] = ..., tenants_in_tiers: _Optional[_Iterable[_Union[TenantStats, _Mapping]]] = ...) -> None: ...

class LeaseStats(_message.Message):
    __slots__ = ("id", "pid", "tenant", "reserved_bytes", "live_bytes", "priority", "quota_bytes", "pinned_host_bytes", "disk_bytes", "uid", "absent", "uses", "quotas", "mapped_bytes", "command", "regions")
    ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIVE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    MAPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    id: int
    pid: int
    tenant: str
    reserved_bytes: int
    live_bytes: int
    priority: int
    quota_bytes: int
    pinned_host_bytes: int
    disk_bytes: int
    uid: int
    absent: bool
    uses: _containers.RepeatedCompositeFieldContainer[LeaseUse]
    quotas: _containers.RepeatedCompositeFieldContainer[LeaseQuota]
    mapped_bytes: int
    command: str
    regions: _containers.RepeatedCompositeFieldContainer[_region_pb2.RegionSummary]
    def __init__(self, id: _Optional[int] = ..., pid: _Optional[int] = ..., tenant: _Optional[str] = ..., reserved_bytes: _Optional[int] = ..., live_bytes: _Optional[int] = ..., priority: _Optional[int] = ..., quota_bytes: _Optional[int] = ..., pinned_host_bytes: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., uid: _Optional[int] = ..., absent: bool = ..., uses: _Optional[_Iterable[_Union[LeaseUse, _Mapping]]] = ..., quotas: _Optional[_Iterable[_Union[LeaseQuota, _Mapping]]] = ..., mapped_bytes: _Optional[int] = ..., command: _Optional[str] = ..., regions: _Optional[_Iterable[_Union[_region_pb2.RegionSummary, _Mapping]]] = ...) -> None: ...

class LeaseQuota(_message.Message):
    __slots__ = ("device", "quota_bytes")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    device: str
    quota_bytes: int
    def __init__(self, device: _Optional[str] = ..., quota_bytes: _Optional[int] = ...) -> None: ...

class LeaseUse(_message.Message):
    __slots__ = ("device", "reserved_bytes", "mapped_bytes")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAPPED_BYTES_FIELD_NUMBER: _ClassVar[int]
    device: str
    reserved_bytes: int
    mapped_bytes: int
    def __init__(self, device: _Optional[str] = ..., reserved_bytes: _Optional[int] = ..., mapped_bytes: _Optional[int] = ...) -> None: ...

class EventTotal(_message.Message):
    __slots__ = ("kind", "device", "detail", "count", "size_bytes", "duration_seconds")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURATION_SECONDS_FIELD_NUMBER: _ClassVar[int]
    kind: EventKind
    device: str
    detail: str
    count: int
    size_bytes: int
    duration_seconds: float
    def __init__(self, kind: _Optional[_Union[EventKind, str]] = ..., device: _Optional[str] = ..., detail: _Optional[str] = ..., count: _Optional[int] = ..., size_bytes: _Optional[int] = ..., duration_seconds: _Optional[float] = ...) -> None: ...

class TenantStats(_message.Message):
    __slots__ = ("tenant", "device", "used_bytes", "quota_bytes", "priority", "uid")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    device: str
    used_bytes: int
    quota_bytes: int
    priority: int
    uid: int
    def __init__(self, tenant: _Optional[str] = ..., device: _Optional[str] = ..., used_bytes: _Optional[int] = ..., quota_bytes: _Optional[int] = ..., priority: _Optional[int] = ..., uid: _Optional[int] = ...) -> None: ...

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
