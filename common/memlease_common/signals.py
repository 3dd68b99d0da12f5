"""Making sure that a signal handler's exception reaches the program unchanged.

Such an exception can appear at any line of the main thread, and be of any type. The usual type,
`TimeoutError`, is an `OSError`, so it is easily mistaken for a failed system call.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from memlease_common import finalisers

T = TypeVar("T")


def is_from_handler(error: BaseException) -> bool:
    """Return whether an exception that has just been caught was raised inside a signal handler."""
    # One of a handler's arguments is the frame that it interrupted, which is also its caller.
    traceback = error.__traceback__
    while traceback := traceback and traceback.tb_next:
        frame = traceback.tb_frame
        for value in list(frame.f_locals.values()) if frame.f_back else ():
            if any(each is frame.f_back for each in (value if type(value) is tuple else [value])):
                return True
    return False


def raise_if_from_handler() -> None:
    """Re-raises a signal handler's exception. Call it first when catching a built-in type."""
    if (error := sys.exception()) and is_from_handler(error):
        raise


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """Work like `contextlib.suppress`, but never suppresses a signal handler's exception."""
    try:
        yield
    except kinds:
        raise_if_from_handler()


def finaliser(callback: Callable[[T], object]) -> Callable[[T], None]:
    """Wrap a weak reference's callback, so that a signal handler's exception is not lost in it.

    Python would print the exception and drop it. Here `callback` runs again, and the exception is
    then raised in the program. The callback does not run while Python exits.
    """
    return functools.partial(finalisers.despite_signals, callback)
