"""NumPy's arrays on memlease's host heap."""

import sys
from contextlib import AbstractContextManager

from memlease._internal import native
from memlease._internal.hooks import serving
from memlease._internal.lease.jobs import warn
from memlease_common.errors import Error

__all__ = ["install", "uninstall"]
__dir__ = __all__.copy


def install() -> AbstractContextManager[None]:
    """From now on, or for a `with` block, every thread's new arrays come from the "cpu" heap."""
    undo = None if "numpy" in serving.hooked_on_host else uninstall
    _switch(True)
    return serving.Installation(undo)


def uninstall() -> None:
    """New arrays come from NumPy's own allocator again. Older ones stay valid."""
    if "numpy" in serving.hooked_on_host:
        _switch(False)


def _switch(on: bool) -> None:
    core = sys.modules.get("numpy._core._multiarray_umath")
    api = (core or sys.modules["numpy.core._multiarray_umath"])._ARRAY_API  # Before NumPy 2.
    native.hook_numpy(api, _serve if on else None)
    (serving.hooked_on_host.add if on else serving.hooked_on_host.discard)("numpy")


def _serve(slot: int, size: int, handle: int) -> object:
    try:
        return serving.serve(slot, size, handle)
    except Error as error:
        warn(f"NumPy gets no memory: {error}")  # Its MemoryError cannot carry the reason.
        return serving.failure(error)
