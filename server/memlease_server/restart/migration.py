"""Moves what release 0.1.0 stored to where this one looks for it.

That release kept its files in /var/tmp, where they age away. Its catalogue is named for its runtime
directory, which was in $XDG_RUNTIME_DIR. A move that is cut short goes on at the next start.
"""

import itertools
import logging
import os
import shutil
from pathlib import Path

from memlease_common import runtime
from memlease_common.errors import Error, quote
from memlease_server.config import Settings, temporary_swap_dir
from memlease_server.restart.catalogue import path_in

log = logging.getLogger("memlease")


def move_catalogue(settings: Settings, path: Path) -> None:
    if path.exists():
        return
    # A daemon that was upgraded as it ran has moved its files, and kept its runtime directory.
    places = settings.state_dir or settings.swap_dir or temporary_swap_dir(), settings.state_path
    runtime_dirs = settings.runtime_dir, *_former_runtime_dirs(settings)
    for runtime_dir, directory in itertools.product(runtime_dirs, places):
        old = path_in(directory, runtime_dir)
        if _is_own(old):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            logs = [(Path(f"{old}-wal"), Path(f"{path}-wal"))]
            _move([*(pair for pair in logs if _is_own(pair[0])), (old, path)])
            log.info("moved the catalogue from %s", quote(str(old)))
            return


def move_swap_files(settings: Settings, prefix: str) -> None:
    old, new = temporary_swap_dir(), settings.swap_path
    if settings.swap_dir is None and new.resolve() != old.resolve():
        if files := list(filter(_is_own, old.glob(f"{prefix}-*.swap"))):
            log.info("moving %d swap files to %s", len(files), quote(str(new)))
        for file in files:
            _move([(file, new / file.name)])


def _former_runtime_dirs(settings: Settings) -> list[Path]:
    if settings.runtime_dir != Path(f"/tmp/memlease-{os.geteuid()}"):
        return []
    # The variable is unset outside a login, as under cron.
    found = runtime.login_runtime_dir(), Path(f"/run/user/{os.geteuid()}/memlease")
    return [each for each in found if each and not runtime.is_locked(each)]


def _is_own(path: Path) -> bool:
    """Another user could have made the directory in /var/tmp."""
    return os.path.isfile(path) and path.lstat().st_uid == os.geteuid()


def _move(pairs: list[tuple[Path, Path]]) -> None:
    """Removes no file until all are whole in their new place."""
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
