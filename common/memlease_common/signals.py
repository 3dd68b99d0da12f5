"""Letting an exception that a signal handler raises reach the program as it is.

It can appear at any line of the main thread, and be of any type. The usual one, `TimeoutError`, is
an `OSError`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from memlease_common import finalisers

T = TypeVar("T")


def raise_if_from_handler() -> None:
    """For the start of an `except` block that catches a built-in type."""
    # A handler is told apart by its arguments, one of which is the frame that it interrupted.
    traceback = sys.exc_info()[2]
    while traceback := traceback and traceback.tb_next:
        frame = traceback.tb_frame
        for value in list(frame.f_locals.values()) if frame.f_back else ():
            if any(each is frame.f_back for each in (value if type(value) is tuple else [value])):
                raise


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, except for a handler's."""
    try:
        yield
    except kinds:
        raise_if_from_handler()


def finaliser(callback: Callable[[T], object]) -> Callable[[T], None]:
    """For a weak reference's callback, in which Python would print an exception and drop it.

    If one is raised, `callback` runs again, and the exception is raised after it.
    It does not run while Python exits.
    """
    return functools.partial(finalisers.despite_signals, callback)
