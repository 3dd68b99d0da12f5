"""Moves the files of release 0.1.0 to the directories that this release uses.

Release 0.1.0 kept its files in /var/tmp, where old files are deleted. Its catalogue is named after
its runtime directory, which was in $XDG_RUNTIME_DIR. An interrupted move continues at the next
start.
"""

import itertools
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from memlease_common import runtime
from memlease_common.errors import Error, quote
from memlease_server.config import Settings, temporary_swap_dir
from memlease_server.restart.catalogue import path_in

log = logging.getLogger("memlease")


def move_database(settings: Settings, beside: Callable[[Path], Path] = Path) -> None:
    """Move the catalogue, or the file `beside` it, to its new place, unless one is there."""
    path = beside(path_in(settings.state_path, settings.runtime_dir))
    if path.exists():
        return
    # A daemon that was upgraded while running has moved its files but kept its old runtime
    # directory, so every combination is tried.
    places = settings.state_dir or settings.swap_dir or temporary_swap_dir(), settings.state_path
    runtime_dirs = settings.runtime_dir, *_former_runtime_dirs(settings)
    for runtime_dir, directory in itertools.product(runtime_dirs, places):
        old = beside(path_in(directory, runtime_dir))
        if _is_own(old):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            logs = [(Path(f"{old}-{end}"), Path(f"{path}-{end}")) for end in ("wal", "journal")]
            _move([*(pair for pair in logs if _is_own(pair[0])), (old, path)])
            log.info("moved %s to %s", quote(str(old)), quote(str(path)))
            return


def move_swap_files(settings: Settings, prefix: str) -> None:
    """Move the swap files with this prefix from /var/tmp to the default swap directory."""
    old, new = temporary_swap_dir(), settings.swap_path
    if settings.swap_dir is None and new.resolve() != old.resolve():
        if files := list(filter(_is_own, old.glob(f"{prefix}-*.swap"))):
            log.info("moving %d swap files to %s", len(files), quote(str(new)))
        for file in files:
            _move([(file, new / file.name)])


def _former_runtime_dirs(settings: Settings) -> list[Path]:
    if settings.runtime_dir != Path(f"/tmp/memlease-{os.geteuid()}"):
        return []
    # XDG_RUNTIME_DIR is unset outside a login session, for example under cron.
    found = runtime.login_runtime_dir(), Path(f"/run/user/{os.geteuid()}/memlease")
    return [each for each in found if each and not runtime.is_locked(each)]


def _is_own(path: Path) -> bool:
    """Return whether this user owns the file. Anyone could have made a directory in /var/tmp."""
    return os.path.isfile(path) and path.lstat().st_uid == os.geteuid()


def _move(pairs: list[tuple[Path, Path]]) -> None:
    """Move each (old, new) pair. No old file is removed until all the new files are complete."""
    for old, new in pairs:
        draft = new.with_name(f"{new.name}.part")
        try:
            draft.unlink(missing_ok=True)
            try:
                os.link(old, draft)
            except OSError:
                shutil.copy(old, draft)
                with draft.open("rb") as copy:
                    os.fsync(copy.fileno())
            draft.replace(new)
        except OSError as error:
            raise Error(
                f"cannot move {quote(str(old))} to {quote(str(new.parent))}: {error.strerror}. "
                "Make room there, and start again"
            ) from None
        finally:
            draft.unlink(missing_ok=True)
    for old, _ in reversed(pairs):
        old.unlink()
