"""Keeping NCCL from holding on to a region's physical memory."""

import functools
import os

from memlease._internal.lease.jobs import warn

_VARIABLE = "NCCL_GRAPH_REGISTER"


@functools.cache
def turn_off_graph_registration() -> None:
    """NCCL registers the buffers of a captured collective, and a wake does not renew that.

    It reads the variable once, at the latest when the process first captures a collective.
    """
    os.environ[_VARIABLE] = value = os.environ.get(_VARIABLE) or "0"
    if value != "0":
        warn(
            f"{_VARIABLE} is {value}, so once a region has slept, a captured collective over its "
            "memory gives wrong results, and keeps that memory from being freed: set it to 0"
        )
