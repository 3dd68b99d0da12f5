from memlease_common.v1 import buffer_pb2 as _buffer_pb2
from memlease_common.v1 import lease_pb2 as _lease_pb2
from memlease_common.v1 import region_pb2 as _region_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OpenLeaseRequest(_message.Message):
    __slots__ = ("hello", "release", "answered_reclaim_id", "settled", "goodbye", "regions")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_RECLAIM_ID_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    hello: _lease_pb2.Hello
    release: ReleaseRequest
    answered_reclaim_id: int
    settled: bool
    goodbye: bool
    regions: _region_pb2.Regions
    def __init__(self, hello: _Optional[_Union[_lease_pb2.Hello, _Mapping]] = ..., release: _Optional[_Union[ReleaseRequest, _Mapping]] = ..., answered_reclaim_id: _Optional[int] = ..., settled: bool = ..., goodbye: bool = ..., regions: _Optional[_Union[_region_pb2.Regions, _Mapping]] = ...) -> None: ...

class OpenLeaseResponse(_message.Message):
    __slots__ = ("welcome", "reclaim", "statement", "goodbye", "descriptor_ticket")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    RECLAIM_FIELD_NUMBER: _ClassVar[int]
    STATEMENT_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_TICKET_FIELD_NUMBER: _ClassVar[int]
    welcome: _lease_pb2.Welcome
    reclaim: _lease_pb2.Reclaim
    statement: _lease_pb2.Statement
    goodbye: bool
    descriptor_ticket: str
    def __init__(self, welcome: _Optional[_Union[_lease_pb2.Welcome, _Mapping]] = ..., reclaim: _Optional[_Union[_lease_pb2.Reclaim, _Mapping]] = ..., statement: _Optional[_Union[_lease_pb2.Statement, _Mapping]] = ..., goodbye: bool = ..., descriptor_ticket: _Optional[str] = ...) -> None: ...

class CloseLeaseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CloseLeaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AllocateRequest(_message.Message):
    __slots__ = ("device", "size_bytes", "preferred_size_bytes", "block_size_bytes", "budget", "only_if_free", "timeout_seconds", "segment_sizes", "turn_hold_id", "will_retry", "copy_hold_id")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    ONLY_IF_FREE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_SIZES_FIELD_NUMBER: _ClassVar[int]
    TURN_HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    WILL_RETRY_FIELD_NUMBER: _ClassVar[int]
    COPY_HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    device: str
    size_bytes: int
    preferred_size_bytes: int
    block_size_bytes: int
    budget: bool
    only_if_free: bool
    timeout_seconds: float
    segment_sizes: _containers.RepeatedScalarFieldContainer[int]
    turn_hold_id: int
    will_retry: bool
    copy_hold_id: int
    def __init__(self, device: _Optional[str] = ..., size_bytes: _Optional[int] = ..., preferred_size_bytes: _Optional[int] = ..., block_size_bytes: _Optional[int] = ..., budget: bool = ..., only_if_free: bool = ..., timeout_seconds: _Optional[float] = ..., segment_sizes: _Optional[_Iterable[int]] = ..., turn_hold_id: _Optional[int] = ..., will_retry: bool = ..., copy_hold_id: _Optional[int] = ...) -> None: ...

class AllocateResponse(_message.Message):
    __slots__ = ("segments", "descriptor_ticket")
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_TICKET_FIELD_NUMBER: _ClassVar[int]
    segments: _containers.RepeatedCompositeFieldContainer[_lease_pb2.Segment]
    descriptor_ticket: str
    def __init__(self, segments: _Optional[_Iterable[_Union[_lease_pb2.Segment, _Mapping]]] = ..., descriptor_ticket: _Optional[str] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("holds", "abandoned_request_id", "spared_hold_ids", "if_held", "used_hold_ids")
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SPARED_HOLD_IDS_FIELD_NUMBER: _ClassVar[int]
    IF_HELD_FIELD_NUMBER: _ClassVar[int]
    USED_HOLD_IDS_FIELD_NUMBER: _ClassVar[int]
    holds: _containers.RepeatedCompositeFieldContainer[_lease_pb2.ReleasedHold]
    abandoned_request_id: int
    spared_hold_ids: _containers.RepeatedScalarFieldContainer[int]
    if_held: bool
    used_hold_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, holds: _Optional[_Iterable[_Union[_lease_pb2.ReleasedHold, _Mapping]]] = ..., abandoned_request_id: _Optional[int] = ..., spared_hold_ids: _Optional[_Iterable[int]] = ..., if_held: bool = ..., used_hold_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CreateBufferRequest(_message.Message):
    __slots__ = ("name", "size_bytes", "device", "layout", "ipc", "transient", "ttl_seconds", "replace", "uninitialized", "data", "publish", "open", "claim_hold_id", "timeout_seconds", "part_of", "part")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    IPC_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    UNINITIALIZED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    CLAIM_HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PART_OF_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    name: str
    size_bytes: int
    device: str
    layout: _buffer_pb2.Layout
    ipc: _buffer_pb2.Ipc
    transient: bool
    ttl_seconds: float
    replace: bool
    uninitialized: bool
    data: bytes
    publish: bool
    open: bool
    claim_hold_id: int
    timeout_seconds: float
    part_of: int
    part: int
    def __init__(self, name: _Optional[str] = ..., size_bytes: _Optional[int] = ..., device: _Optional[str] = ..., layout: _Optional[_Union[_buffer_pb2.Layout, _Mapping]] = ..., ipc: _Optional[_Union[_buffer_pb2.Ipc, str]] = ..., transient: bool = ..., ttl_seconds: _Optional[float] = ..., replace: bool = ..., uninitialized: bool = ..., data: _Optional[bytes] = ..., publish: bool = ..., open: bool = ..., claim_hold_id: _Optional[int] = ..., timeout_seconds: _Optional[float] = ..., part_of: _Optional[int] = ..., part: _Optional[int] = ...) -> None: ...

class CreateBufferResponse(_message.Message):
    __slots__ = ("buffer", "view", "descriptor_ticket", "has_table")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_TICKET_FIELD_NUMBER: _ClassVar[int]
    HAS_TABLE_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    view: View
    descriptor_ticket: str
    has_table: bool
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ..., view: _Optional[_Union[View, _Mapping]] = ..., descriptor_ticket: _Optional[str] = ..., has_table: bool = ...) -> None: ...

class View(_message.Message):
    __slots__ = ("hold_id", "segment", "offset_bytes")
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    hold_id: int
    segment: _lease_pb2.Segment
    offset_bytes: int
    def __init__(self, hold_id: _Optional[int] = ..., segment: _Optional[_Union[_lease_pb2.Segment, _Mapping]] = ..., offset_bytes: _Optional[int] = ...) -> None: ...

class PublishBufferRequest(_message.Message):
    __slots__ = ("name", "id", "release")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    release: _containers.RepeatedCompositeFieldContainer[_lease_pb2.ReleasedHold]
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., release: _Optional[_Iterable[_Union[_lease_pb2.ReleasedHold, _Mapping]]] = ...) -> None: ...

class PublishBufferResponse(_message.Message):
    __slots__ = ("buffer", "has_table")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    HAS_TABLE_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    has_table: bool
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ..., has_table: bool = ...) -> None: ...

class GetBufferRequest(_message.Message):
    __slots__ = ("name", "id", "keep", "only_published", "owner", "writable")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    ONLY_PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    keep: bool
    only_published: bool
    owner: str
    writable: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., keep: bool = ..., only_published: bool = ..., owner: _Optional[str] = ..., writable: bool = ...) -> None: ...

class GetBufferResponse(_message.Message):
    __slots__ = ("buffer", "layout", "hold_id")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    layout: _buffer_pb2.Layout
    hold_id: int
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ..., layout: _Optional[_Union[_buffer_pb2.Layout, _Mapping]] = ..., hold_id: _Optional[int] = ...) -> None: ...

class OpenBufferRequest(_message.Message):
    __slots__ = ("name", "id", "writable", "timeout_seconds", "need_descriptor", "claim", "owner", "seen_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    WRITABLE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NEED_DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    SEEN_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    writable: bool
    timeout_seconds: float
    need_descriptor: bool
    claim: bool
    owner: str
    seen_version: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., writable: bool = ..., timeout_seconds: _Optional[float] = ..., need_descriptor: bool = ..., claim: bool = ..., owner: _Optional[str] = ..., seen_version: _Optional[int] = ...) -> None: ...

class OpenBufferResponse(_message.Message):
    __slots__ = ("buffer", "layout", "view", "claim_hold_id", "descriptor_ticket", "has_table")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    VIEW_FIELD_NUMBER: _ClassVar[int]
    CLAIM_HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_TICKET_FIELD_NUMBER: _ClassVar[int]
    HAS_TABLE_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    layout: _buffer_pb2.Layout
    view: View
    claim_hold_id: int
    descriptor_ticket: str
    has_table: bool
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ..., layout: _Optional[_Union[_buffer_pb2.Layout, _Mapping]] = ..., view: _Optional[_Union[View, _Mapping]] = ..., claim_hold_id: _Optional[int] = ..., descriptor_ticket: _Optional[str] = ..., has_table: bool = ...) -> None: ...

class ShareBufferRequest(_message.Message):
    __slots__ = ("name", "id", "readers")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    readers: _buffer_pb2.Readers
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., readers: _Optional[_Union[_buffer_pb2.Readers, _Mapping]] = ...) -> None: ...

class ShareBufferResponse(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ...) -> None: ...

class ListBuffersRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "lost", "all", "name", "unnamed")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    UNNAMED_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    lost: bool
    all: bool
    name: str
    unnamed: bool
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., lost: bool = ..., all: bool = ..., name: _Optional[str] = ..., unnamed: bool = ...) -> None: ...

class ListBuffersResponse(_message.Message):
    __slots__ = ("buffers", "next_page_token")
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    buffers: _containers.RepeatedCompositeFieldContainer[_buffer_pb2.Buffer]
    next_page_token: str
    def __init__(self, buffers: _Optional[_Iterable[_Union[_buffer_pb2.Buffer, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DeleteBufferRequest(_message.Message):
    __slots__ = ("name", "id", "only_unpublished", "only_name", "unused_since_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ONLY_UNPUBLISHED_FIELD_NUMBER: _ClassVar[int]
    ONLY_NAME_FIELD_NUMBER: _ClassVar[int]
    UNUSED_SINCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    only_unpublished: bool
    only_name: bool
    unused_since_seconds: float
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., only_unpublished: bool = ..., only_name: bool = ..., unused_since_seconds: _Optional[float] = ...) -> None: ...

class DeleteBufferResponse(_message.Message):
    __slots__ = ("id", "has_table")
    ID_FIELD_NUMBER: _ClassVar[int]
    HAS_TABLE_FIELD_NUMBER: _ClassVar[int]
    id: int
    has_table: bool
    def __init__(self, id: _Optional[int] = ..., has_table: bool = ...) -> None: ...

class ExpireBufferRequest(_message.Message):
    __slots__ = ("name", "id", "ttl_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    ttl_seconds: float
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class ExpireBufferResponse(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ...) -> None: ...

class WriteBufferRequest(_message.Message):
    __slots__ = ("name", "id", "offset_bytes", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    offset_bytes: int
    data: bytes
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteBufferResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadBufferRequest(_message.Message):
    __slots__ = ("name", "id", "offset_bytes", "size_bytes", "owner")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    offset_bytes: int
    size_bytes: int
    owner: str
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ..., owner: _Optional[str] = ...) -> None: ...

class ReadBufferResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class SwapOutBufferRequest(_message.Message):
    __slots__ = ("name", "id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class SwapOutBufferResponse(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ...) -> None: ...

class SwapInBufferRequest(_message.Message):
    __slots__ = ("name", "id", "background")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    background: bool
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ..., background: bool = ...) -> None: ...

class SwapInBufferResponse(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: _buffer_pb2.Buffer
    def __init__(self, buffer: _Optional[_Union[_buffer_pb2.Buffer, _Mapping]] = ...) -> None: ...

class ExportIpcHandleRequest(_message.Message):
    __slots__ = ("name", "id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class ExportIpcHandleResponse(_message.Message):
    __slots__ = ("handle", "offset_bytes", "size_bytes", "device_uuid")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_UUID_FIELD_NUMBER: _ClassVar[int]
    handle: bytes
    offset_bytes: int
    size_bytes: int
    device_uuid: str
    def __init__(self, handle: _Optional[bytes] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ..., device_uuid: _Optional[str] = ...) -> None: ...

class LendBlockRequest(_message.Message):
    __slots__ = ("hold_id", "offset_bytes", "size_bytes", "receivers", "buffer_id")
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVERS_FIELD_NUMBER: _ClassVar[int]
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    hold_id: int
    offset_bytes: int
    size_bytes: int
    receivers: _lease_pb2.Receivers
    buffer_id: int
    def __init__(self, hold_id: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ..., receivers: _Optional[_Union[_lease_pb2.Receivers, _Mapping]] = ..., buffer_id: _Optional[int] = ...) -> None: ...

class LendBlockResponse(_message.Message):
    __slots__ = ("buffer_id", "hold_id")
    BUFFER_ID_FIELD_NUMBER: _ClassVar[int]
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    buffer_id: int
    hold_id: int
    def __init__(self, buffer_id: _Optional[int] = ..., hold_id: _Optional[int] = ...) -> None: ...

class OpenTableRequest(_message.Message):
    __slots__ = ("size_bytes", "transient")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    transient: bool
    def __init__(self, size_bytes: _Optional[int] = ..., transient: bool = ...) -> None: ...

class OpenTableResponse(_message.Message):
    __slots__ = ("directory_id", "slab_id", "max_size_bytes", "lease_mark", "uid", "max_transient_size_bytes", "has_own_slabs", "pid")
    DIRECTORY_ID_FIELD_NUMBER: _ClassVar[int]
    SLAB_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEASE_MARK_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    MAX_TRANSIENT_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_OWN_SLABS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    directory_id: int
    slab_id: int
    max_size_bytes: int
    lease_mark: int
    uid: int
    max_transient_size_bytes: int
    has_own_slabs: bool
    pid: int
    def __init__(self, directory_id: _Optional[int] = ..., slab_id: _Optional[int] = ..., max_size_bytes: _Optional[int] = ..., lease_mark: _Optional[int] = ..., uid: _Optional[int] = ..., max_transient_size_bytes: _Optional[int] = ..., has_own_slabs: bool = ..., pid: _Optional[int] = ...) -> None: ...

class MarkRegionRequest(_message.Message):
    __slots__ = ("device", "size_bytes", "use", "replaces_hold_id")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    USE_FIELD_NUMBER: _ClassVar[int]
    REPLACES_HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    device: str
    size_bytes: int
    use: _region_pb2.RegionUse
    replaces_hold_id: int
    def __init__(self, device: _Optional[str] = ..., size_bytes: _Optional[int] = ..., use: _Optional[_Union[_region_pb2.RegionUse, str]] = ..., replaces_hold_id: _Optional[int] = ...) -> None: ...

class MarkRegionResponse(_message.Message):
    __slots__ = ("hold_id", "give_way")
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    GIVE_WAY_FIELD_NUMBER: _ClassVar[int]
    hold_id: int
    give_way: bool
    def __init__(self, hold_id: _Optional[int] = ..., give_way: bool = ...) -> None: ...

class StoreRegionRequest(_message.Message):
    __slots__ = ("device", "size_bytes", "extents", "name")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    device: str
    size_bytes: int
    extents: _containers.RepeatedCompositeFieldContainer[_region_pb2.Extent]
    name: str
    def __init__(self, device: _Optional[str] = ..., size_bytes: _Optional[int] = ..., extents: _Optional[_Iterable[_Union[_region_pb2.Extent, _Mapping]]] = ..., name: _Optional[str] = ...) -> None: ...

class StoreRegionResponse(_message.Message):
    __slots__ = ("hold_id", "swap_file_path", "descriptor_ticket")
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    SWAP_FILE_PATH_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTOR_TICKET_FIELD_NUMBER: _ClassVar[int]
    hold_id: int
    swap_file_path: bytes
    descriptor_ticket: str
    def __init__(self, hold_id: _Optional[int] = ..., swap_file_path: _Optional[bytes] = ..., descriptor_ticket: _Optional[str] = ...) -> None: ...

class LoadRegionRequest(_message.Message):
    __slots__ = ("hold_id", "extents")
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    EXTENTS_FIELD_NUMBER: _ClassVar[int]
    hold_id: int
    extents: _containers.RepeatedCompositeFieldContainer[_region_pb2.Extent]
    def __init__(self, hold_id: _Optional[int] = ..., extents: _Optional[_Iterable[_Union[_region_pb2.Extent, _Mapping]]] = ...) -> None: ...

class LoadRegionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportSegmentsRequest(_message.Message):
    __slots__ = ("hold_ids",)
    HOLD_IDS_FIELD_NUMBER: _ClassVar[int]
    hold_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, hold_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ExportSegmentsResponse(_message.Message):
    __slots__ = ("descriptor_ticket",)
    DESCRIPTOR_TICKET_FIELD_NUMBER: _ClassVar[int]
    descriptor_ticket: str
    def __init__(self, descriptor_ticket: _Optional[str] = ...) -> None: ...

class SetQuotaRequest(_message.Message):
    __slots__ = ("tenant", "device", "quota_bytes", "unlimited", "priority")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNLIMITED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    device: str
    quota_bytes: int
    unlimited: bool
    priority: int
    def __init__(self, tenant: _Optional[str] = ..., device: _Optional[str] = ..., quota_bytes: _Optional[int] = ..., unlimited: bool = ..., priority: _Optional[int] = ...) -> None: ...

class SetQuotaResponse(_message.Message):
    __slots__ = ("used_bytes",)
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    used_bytes: int
    def __init__(self, used_bytes: _Optional[int] = ...) -> None: ...

class StopRequest(_message.Message):
    __slots__ = ("force",)
    FORCE_FIELD_NUMBER: _ClassVar[int]
    force: bool
    def __init__(self, force: bool = ...) -> None: ...

class StopResponse(_message.Message):
    __slots__ = ("stopped", "unsaved", "unsaved_count")
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    UNSAVED_FIELD_NUMBER: _ClassVar[int]
    UNSAVED_COUNT_FIELD_NUMBER: _ClassVar[int]
    stopped: bool
    unsaved: _containers.RepeatedCompositeFieldContainer[UnsavedBuffer]
    unsaved_count: int
    def __init__(self, stopped: bool = ..., unsaved: _Optional[_Iterable[_Union[UnsavedBuffer, _Mapping]]] = ..., unsaved_count: _Optional[int] = ...) -> None: ...

class UnsavedBuffer(_message.Message):
    __slots__ = ("name", "tenant", "reason")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    name: str
    tenant: str
    reason: str
    def __init__(self, name: _Optional[str] = ..., tenant: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
