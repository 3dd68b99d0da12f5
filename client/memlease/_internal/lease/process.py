"""What the daemon shows of this process: its command line, and how it has ended."""

import atexit
import functools
import os
import sys
from collections.abc import Callable

from memlease._internal import native
from memlease_common.wire import MAX_COMMAND

_RANK_VARIABLES = "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"


def command() -> str:
    """Return the command line, followed by whatever tells it from its siblings' lines."""
    with open("/proc/self/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).rstrip("\0").split("\0")
    labels = [f"[rank {os.environ[name]}]" for name in _RANK_VARIABLES if name in os.environ][:1]
    if child := _child_of_multiprocessing():
        # A spawned child runs `python -c`, and has been given its parent's arguments.
        words[1:] = sys.argv if "-c" in words[:8] else words[1:]
        labels.append(f"[{child}]")
    line, label = " ".join([os.path.basename(words[0]), *words[1:]]), " ".join(labels)[:100]
    text = f"{line[: MAX_COMMAND - len(label) - 1]} {label}".strip()
    return text.encode(errors="replace").decode()


def at_exit(tell: Callable[[str], None]) -> None:
    """Call `tell` when this process exits, with the uncaught exception or with no text."""
    _register(tell, os.getpid())


def when_terminated(notes: list[int]) -> None:
    """Set the bytes at these addresses to 1 if a `multiprocessing` parent terminates this child."""
    if _child_of_multiprocessing():
        parent = sys.modules["multiprocessing.process"].parent_process()
        native.note_termination_at(notes, parent.pid)


@functools.cache
def _register(tell: Callable[[str], None], _pid: int) -> None:
    def run() -> None:
        error = sys.exception() or (
            None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        )
        is_failure = error is not None and not isinstance(error, SystemExit)
        tell(f"{type(error).__name__}: {error}".removesuffix(": ") if is_failure else "")

    if _child_of_multiprocessing():  # It may end with `os._exit`.
        import multiprocessing.util

        multiprocessing.util.Finalize(None, run, exitpriority=0)
    else:
        atexit.register(run)


def _child_of_multiprocessing() -> str:
    module = sys.modules.get("multiprocessing.process")
    return str(module.current_process().name) if module and module.parent_process() else ""
