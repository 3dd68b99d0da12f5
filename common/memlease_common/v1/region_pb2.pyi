from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RegionUse(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REGION_USE_UNSPECIFIED: _ClassVar[RegionUse]
    REGION_USE_PARKED: _ClassVar[RegionUse]
    REGION_USE_IN_TURN: _ClassVar[RegionUse]
REGION_USE_UNSPECIFIED: RegionUse
REGION_USE_PARKED: RegionUse
REGION_USE_IN_TURN: RegionUse

class Extent(_message.Message):
    __slots__ = ("hold_id", "offset_bytes", "size_bytes")
    HOLD_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    hold_id: int
    offset_bytes: int
    size_bytes: int
    def __init__(self, hold_id: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Regions(_message.Message):
    __slots__ = ("regions",)
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    regions: _containers.RepeatedCompositeFieldContainer[RegionSummary]
    def __init__(self, regions: _Optional[_Iterable[_Union[RegionSummary, _Mapping]]] = ...) -> None: ...

class RegionSummary(_message.Message):
    __slots__ = ("name", "device", "state")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    device: str
    state: str
    def __init__(self, name: _Optional[str] = ..., device: _Optional[str] = ..., state: _Optional[str] = ...) -> None: ...
