"""The commands that delete buffers, now or later: `rm` and `expire`."""

import contextlib
import fnmatch
import math
import time
from typing import Annotated

import typer

from memlease_common.errors import InUseError, InvalidArgumentError, NotFoundError, quote
from memlease_common.units import format_size
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.buffer_pb2 import BUFFER_STATE_LOST, Buffer
from memlease_common.wire import TABLE_NAME, check_name, list_all
from memlease_server.cli.daemons import Daemon, RuntimeDirOption, TenantOption
from memlease_server.cli.durations import format_duration, parse_duration
from memlease_server.cli.output import printable, progress_bar


def rm(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME...", help="The names of the buffers to delete. They are never patterns."
        ),
    ] = None,
    match: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Delete the buffers whose whole name matches a pattern such as 'run-7/*'. "
            "It may be repeated.",
        ),
    ] = None,
    all_: Annotated[
        bool, typer.Option("--all", help="Delete all of the tenant's buffers.")
    ] = False,
    unused_for: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Delete only the buffers that have no reader, and have not been used for a time "
            "such as 12h or 7d.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be deleted, and delete nothing.")
    ] = False,
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Delete buffers of one tenant.

    A process that has a view of a deleted buffer can go on using the view.
    """
    idle = None if unused_for is None else parse_duration(unused_for, "--unused-for")
    if sum(map(bool, (names, match, all_))) > 1:
        hint = ". Put a pattern in quotes, so that the shell leaves it alone" * bool(match)
        raise InvalidArgumentError(f"give names, --match or --all, and only one of them{hint}")
    if not (names or match or all_ or unused_for):
        raise InvalidArgumentError("say what to delete: give names, --match, --unused-for or --all")
    daemon, names = Daemon(runtime_dir, tenant), [check_name(name) for name in names or ()]
    if names and idle is None and not dry_run:
        errors = [_delete(daemon, name) for name in names]
    else:
        found = _find(daemon, names)
        errors = [_no_such(name) for name in {*names} - {each.name for each in found}]
        if match:
            # This entry stands for values whose names are not known.
            found = [each for each in found if each.name != TABLE_NAME]
            found = [b for b in found if any(fnmatch.fnmatchcase(b.name, each) for each in match)]
        since = None if idle is None else time.time() - idle
        if since is not None:
            found = [each for each in found if _is_unused(each, since)]
        _delete_all(daemon, found, since, dry_run)
    if any(errors):
        raise NotFoundError("; ".join(filter(None, errors)))


def _find(daemon: Daemon, names: list[str]) -> list[Buffer]:
    return [
        buffer
        for name in dict.fromkeys(names or [""])
        for lost in (False, True)
        for buffer in list_all(daemon.call, name=name, lost=lost)
    ]


def _no_such(name: str) -> str:
    return f"there is no buffer {quote(name)}{_pattern_hint(name)}"


def _pattern_hint(name: str) -> str:
    return ". For a pattern, use --match" if {*name} & {*"*?["} else ""


def _is_unused(buffer: Buffer, since: float) -> bool:
    is_lost = buffer.state == BUFFER_STATE_LOST  # Its last use is not known.
    return not (buffer.reader_pids or is_lost) and buffer.used_seconds <= since


def _delete_all(daemon: Daemon, found: list[Buffer], since: float | None, dry_run: bool) -> None:
    """Spare a buffer that has replaced one of these, or that has been used `since`."""
    deleted = found
    if not dry_run:
        deleted = []
        with progress_bar("deleting", len(found), in_bytes=False) as advance:
            for each in found:
                request = pb.DeleteBufferRequest(name=each.name, unused_since_seconds=since)
                request.id = 0 if each.state == BUFFER_STATE_LOST else each.id
                with contextlib.suppress(NotFoundError, InUseError):
                    daemon.call("DeleteBuffer", request)
                    deleted.append(each)
                advance(1)
    size = sum(part.size_bytes for each in deleted for part in (each, *each.parts.values()))
    total = f"{len(deleted)} buffer{'s' * (len(deleted) != 1)}, {format_size(size)}"
    lines = [printable(each.name) for each in deleted]
    print("\n".join([*lines, f"{'would delete' if dry_run else 'deleted'} {total}"]))


def _delete(daemon: Daemon, name: str) -> str:
    """Return why the buffer was not found, or nothing if it has been deleted."""
    try:
        daemon.call("DeleteBuffer", pb.DeleteBufferRequest(name=name))
    except NotFoundError as error:
        return f"{error}{_pattern_hint(name)}"
    return ""


def expire(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the buffer.")],
    after: Annotated[
        str,
        typer.Argument(
            metavar="TIME", help="The time from now, such as 90s, 1h or 7d, or never for no expiry."
        ),
    ],
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Set the time after which a buffer is deleted."""
    never = after.strip().lower() in ("never", "none")
    ttl = None if never else parse_duration(after, "the time")
    request = pb.ExpireBufferRequest(name=check_name(name), ttl_seconds=ttl)
    Daemon(runtime_dir, tenant).call("ExpireBuffer", request)
    how = "does not expire" if ttl is None else f"expires in {format_duration(math.ceil(ttl))}"
    print(f"{printable(name)} {how}")
