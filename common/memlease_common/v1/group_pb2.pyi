from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MeetRequest(_message.Message):
    __slots__ = ("join", "arrival", "overdue", "failure")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    join: Join
    arrival: Arrival
    overdue: Overdue
    failure: Failure
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., arrival: _Optional[_Union[Arrival, _Mapping]] = ..., overdue: _Optional[_Union[Overdue, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class MeetResponse(_message.Message):
    __slots__ = ("admission", "release", "stall", "failure")
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    STALL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    admission: Admission
    release: Release
    stall: Stall
    failure: Failure
    def __init__(self, admission: _Optional[_Union[Admission, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., stall: _Optional[_Union[Stall, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("letters", "leading_ranks")
    LETTERS_FIELD_NUMBER: _ClassVar[int]
    LEADING_RANKS_FIELD_NUMBER: _ClassVar[int]
    letters: _containers.RepeatedCompositeFieldContainer[Letter]
    leading_ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, letters: _Optional[_Iterable[_Union[Letter, _Mapping]]] = ..., leading_ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Letter(_message.Message):
    __slots__ = ("response", "lease")
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    response: MeetResponse
    lease: int
    def __init__(self, response: _Optional[_Union[MeetResponse, _Mapping]] = ..., lease: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("name", "size", "node", "ranks")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    node: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., node: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("ranks", "refusal")
    RANKS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ranks: _containers.RepeatedScalarFieldContainer[int]
    refusal: Failure
    def __init__(self, ranks: _Optional[_Iterable[int]] = ..., refusal: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Arrival(_message.Message):
    __slots__ = ("generation", "call", "ranks", "payloads", "answers", "waited_seconds")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    call: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    payloads: Payloads
    answers: bool
    waited_seconds: float
    def __init__(self, generation: _Optional[int] = ..., call: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., payloads: _Optional[_Union[Payloads, _Mapping]] = ..., answers: bool = ..., waited_seconds: _Optional[float] = ...) -> None: ...

class Payloads(_message.Message):
    __slots__ = ("by_rank",)
    class ByRankEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    BY_RANK_FIELD_NUMBER: _ClassVar[int]
    by_rank: _containers.ScalarMap[int, bytes]
    def __init__(self, by_rank: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Overdue(_message.Message):
    __slots__ = ("generation", "rank")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    generation: int
    rank: int
    def __init__(self, generation: _Optional[int] = ..., rank: _Optional[int] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("generation", "payloads", "more")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    payloads: Payloads
    more: bool
    def __init__(self, generation: _Optional[int] = ..., payloads: _Optional[_Union[Payloads, _Mapping]] = ..., more: bool = ...) -> None: ...

class Stall(_message.Message):
    __slots__ = ("generation", "missing_ranks", "roll_call")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANKS_FIELD_NUMBER: _ClassVar[int]
    ROLL_CALL_FIELD_NUMBER: _ClassVar[int]
    generation: int
    missing_ranks: _containers.RepeatedScalarFieldContainer[int]
    roll_call: bool
    def __init__(self, generation: _Optional[int] = ..., missing_ranks: _Optional[_Iterable[int]] = ..., roll_call: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("message", "missing_ranks", "reason")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANKS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    message: str
    missing_ranks: _containers.RepeatedScalarFieldContainer[int]
    reason: str
    def __init__(self, message: _Optional[str] = ..., missing_ranks: _Optional[_Iterable[int]] = ..., reason: _Optional[str] = ...) -> None: ...

class GroupStats(_message.Message):
    __slots__ = ("name", "size", "generation", "waiting_ranks", "missing_ranks", "waited_seconds", "failure", "coordinated_here", "coordinator", "local_ranks", "uid", "missing_pids")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    WAITING_RANKS_FIELD_NUMBER: _ClassVar[int]
    MISSING_RANKS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    COORDINATED_HERE_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANKS_FIELD_NUMBER: _ClassVar[int]
    UID_FIELD_NUMBER: _ClassVar[int]
    MISSING_PIDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    generation: int
    waiting_ranks: _containers.RepeatedScalarFieldContainer[int]
    missing_ranks: _containers.RepeatedScalarFieldContainer[int]
    waited_seconds: float
    failure: str
    coordinated_here: bool
    coordinator: str
    local_ranks: _containers.RepeatedScalarFieldContainer[int]
    uid: int
    missing_pids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., generation: _Optional[int] = ..., waiting_ranks: _Optional[_Iterable[int]] = ..., missing_ranks: _Optional[_Iterable[int]] = ..., waited_seconds: _Optional[float] = ..., failure: _Optional[str] = ..., coordinated_here: bool = ..., coordinator: _Optional[str] = ..., local_ranks: _Optional[_Iterable[int]] = ..., uid: _Optional[int] = ..., missing_pids: _Optional[_Iterable[int]] = ...) -> None: ...
