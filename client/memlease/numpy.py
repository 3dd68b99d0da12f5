"""Allocating NumPy's arrays from memlease's host heap."""

import sys
from contextlib import AbstractContextManager

from memlease._internal import native
from memlease._internal.hooks import serving
from memlease._internal.lease.jobs import warn
from memlease_common.errors import Error

__all__ = ["install", "uninstall"]
__dir__ = __all__.copy


def install() -> AbstractContextManager[None]:
    """Allocate new NumPy arrays from the "cpu" heap, in every thread.

    This lasts until `uninstall` or, if it is used in a `with` statement, until the block ends.
    """
    undo = None if "numpy" in serving.hooked_on_host else uninstall
    _set_hook(True)
    return serving.Installation(undo)


def uninstall() -> None:
    """Restore NumPy's own allocator. Existing arrays stay valid."""
    if "numpy" in serving.hooked_on_host:
        _set_hook(False)


def _set_hook(on: bool) -> None:
    core = sys.modules.get("numpy._core._multiarray_umath")  # NumPy 1 has it in `numpy.core`.
    api = (core or sys.modules["numpy.core._multiarray_umath"])._ARRAY_API
    native.hook_numpy(api, _serve if on else None)
    (serving.hooked_on_host.add if on else serving.hooked_on_host.discard)("numpy")


def _serve(slot: int, size: int, handle: int) -> object:
    try:
        return serving.serve(slot, size, handle)
    except Error as error:
        warn(f"NumPy gets no memory: {error}")  # NumPy's own error cannot give the reason.
        return serving.failure(error)
