"""The client of memlease, a per-node daemon for GPU and host memory.

The public interface is the names in `__all__`, and the modules `aio`, `cupy`, `device`, `dtr`,
`huggingface`, `lightning`, `lms`, `numpy`, `torch` and `v1`.
"""

# The private modules are imported now and not on first use, because a child that is forked while
# another thread is importing a module would wait for that import for ever.
import importlib as _importlib
import sys as _sys
import typing as _typing

# NumPy comes first. From deeper in the chain of imports it loads 10 ms more slowly, because its
# calls keep crossing the end of a block of CPython's frame stack, which is mapped each time.
import numpy as _numpy  # noqa: F401

from memlease._internal.buffers.buffer import Buffer
from memlease._internal.buffers.watching import Update
from memlease._internal.client import Client, connect
from memlease._internal.client import on_default as _on_default
from memlease._internal.groups.barrier import create_mm_server, group_barrier
from memlease._internal.groups.group import Group
from memlease._internal.heap.block import Block
from memlease._internal.native import alloc
from memlease._internal.profiler import Profile, profile
from memlease._internal.regions import Region
from memlease_common.errors import (
    AlreadyExistsError,
    BarrierError,
    DaemonUnavailableError,
    DataLossError,
    Error,
    Holder,
    InUseError,
    NotFoundError,
    OutOfMemoryError,
    PermissionDeniedError,
)

# On a free-threaded Python, importing the native modules enables the GIL unless it is forced off.
if not getattr(_sys, "_is_gil_enabled", lambda: True)():
    raise ImportError(
        "memlease needs the GIL, which guards its host heaps: "
        "start Python without PYTHON_GIL=0 or -X gil=0"
    )

stats = _on_default(Client.stats)
empty = _on_default(Client.empty)
zeros = _on_default(Client.zeros)
region = _on_default(Client.region)
release_all = _on_default(Client.release_all)
put = _on_default(Client.put)
get = _on_default(Client.get)
get_or_create = _on_default(Client.get_or_create)
watch = _on_default(Client.watch)
create = _on_default(Client.create)
open = _on_default(Client.open)
delete = _on_default(Client.delete)
list_buffers = _on_default(Client.list_buffers)

__all__ = [
    "AlreadyExistsError",
    "BarrierError",
    "Block",
    "Buffer",
    "Client",
    "DaemonUnavailableError",
    "DataLossError",
    "Error",
    "Group",
    "Holder",
    "InUseError",
    "NotFoundError",
    "OutOfMemoryError",
    "PermissionDeniedError",
    "Profile",
    "Region",
    "Update",
    "alloc",
    "connect",
    "create",
    "create_mm_server",
    "delete",
    "empty",
    "get",
    "get_or_create",
    "group_barrier",
    "list_buffers",
    "open",
    "profile",
    "put",
    "region",
    "release_all",
    "stats",
    "watch",
    "zeros",
]

for _public in map(globals().get, __all__):
    _public.__module__ = __name__  # Tracebacks and pickles then use the public name.

_ON_DEMAND = ("aio", "cupy", "device", "dtr", "huggingface", "lightning", "lms", "numpy", "torch")
__dir__ = [*__all__, *_ON_DEMAND, "v1"].copy

if _typing.TYPE_CHECKING:
    from memlease import aio as aio
    from memlease import cupy as cupy
    from memlease import device as device
    from memlease import dtr as dtr
    from memlease import huggingface as huggingface
    from memlease import lightning as lightning
    from memlease import lms as lms
    from memlease import numpy as numpy
    from memlease import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in _ON_DEMAND:
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
