"""What a fork does, in order.

The enums below list the steps. Each step's code is in the module that owns the state, and is
skipped if that module was never imported.

C++ code can fork without running Python's handlers, so native state has handlers of its own. They
run inside the system call, after `Before` and ahead of `InParent` and `InChild`:

    client/native/module.cpp        takes the heaps' locks, and refuses the child its parent's heaps
    client/native/torch_memory.cpp  gives the child empty accounts of PyTorch's memory
    common/native/page.cpp          refuses the child its parent's place in a group

Some state needs no handler, because it records the pid that created it and no other process uses
it: the CUDA driver, gRPC's library, the lease's lock file and the native code's connections.
`memlease.device.set_fork_cuda_warning_flag` can stop a fork before all this, with an audit hook.
"""

import contextlib
import enum
import functools
import os
from collections.abc import Callable

Handler = Callable[[], object]


class Before(enum.Enum):
    """In the parent, before the fork."""

    # A shared segment that is mapped now is never reused, since the child will map it too.
    COUNT_FORK = enum.auto()
    # Shared blocks, views and unpublished buffers are kept for the child.
    KEEP_FOR_CHILD = enum.auto()


class InParent(enum.Enum):
    """In the parent, after the fork, even if the fork failed."""

    # What is kept for the child is released when the child drops it, exits or execs.
    WATCH_CHILD = enum.auto()


class InChild(enum.Enum):
    """In the child, before the program's own code continues."""

    # First the connections, so that no later step can send anything in the parent's name. A copy
    # of a socket would also hide the parent's death.
    CLOSE_LOCAL_SOCKETS = enum.auto()
    CLOSE_BARRIER_STREAMS = enum.auto()
    DISABLE_GRPC = enum.auto()
    NOTE_PID = enum.auto()
    # From here on, the child tells the parent when it drops an inherited object.
    REPORT_DROPS = enum.auto()
    # The parent's leases become unusable, and their caches are dropped.
    DISOWN_LEASES = enum.auto()
    # Last, the state of the threads that the child does not have is reset.
    FORGET_GPU_WAITS = enum.auto()
    RESET_TORCH_CACHE = enum.auto()
    STOP_TRAINING_SCOPES = enum.auto()
    RELEASE_MODELS = enum.auto()


Step = Before | InParent | InChild

lineage = [os.getpid()]  # The processes that this one was forked from, and last its own pid.
_handlers: dict[Step, Handler] = {InChild.NOTE_PID: lambda: lineage.append(os.getpid())}


def register(step: Step, handler: Handler) -> None:
    _handlers[step] = handler


def _run(steps: list[Step]) -> None:
    """Run the steps in order. An error in one step is printed, and the others still run."""
    with contextlib.ExitStack() as stack:
        for step in reversed(steps):
            if handler := _handlers.get(step):
                stack.callback(handler)


os.register_at_fork(
    before=functools.partial(_run, list(Before)),
    after_in_parent=functools.partial(_run, list(InParent)),
    after_in_child=functools.partial(_run, list(InChild)),
)
