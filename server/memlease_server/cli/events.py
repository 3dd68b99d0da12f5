"""`memlease events`: the history of refusals, evictions, losses, deaths and restarts."""

import contextlib
import datetime
import json as json_module
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from memlease_common.errors import DaemonUnavailableError, Error, InvalidArgumentError, quote
from memlease_common.units import format_size
from memlease_common.users import own_label_or_tenant
from memlease_common.v1 import stats_pb2 as pb
from memlease_server.cli.daemons import Daemon, RuntimeDirOption
from memlease_server.cli.durations import parse_duration
from memlease_server.cli.output import as_dict, printable

_TITLES = {
    pb.EVENT_KIND_OUT_OF_MEMORY: "refusal",
    pb.EVENT_KIND_SWAPPED_OUT: "eviction",
    pb.EVENT_KIND_REGION_SLEPT: "eviction",
    pb.EVENT_KIND_BUFFER_LOST: "loss",
    pb.EVENT_KIND_WORKER_DIED: "death",
    pb.EVENT_KIND_BARRIER_BROKEN: "barrier",
    pb.EVENT_KIND_QUOTA_CHANGED: "quota",
    pb.EVENT_KIND_DAEMON_STARTED: "start",
    pb.EVENT_KIND_DAEMON_STOPPED: "stop",
}
_RECONNECT_SECONDS = 0.5
_DAYS_AGO = {"today": 0, "yesterday": 1}


def events(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="How far back to go, such as 90m, 24h or 7d, or a local time such as yesterday, "
            "14:00 or '2027-01-31 14:00'. Default: the whole history.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing events as they happen.")
    ] = False,
    tenant: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL",
            help="Show only this tenant's events, and the daemon's starts and stops. Default: "
            "every tenant that you may see.",
        ),
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print each event as one line of JSON.")
    ] = False,
    runtime_dir: RuntimeDirOption = None,
) -> None:
    """List refusals, evictions, losses, worker deaths, broken barriers and restarts."""
    request = pb.ListEventsRequest(since_seconds=_start(since) if since else 0, wait=follow)
    if tenant is not None:
        request.tenant = own_label_or_tenant(tenant) or f"{os.geteuid()}/"
    found = _follow(runtime_dir, request) if follow else _list(runtime_dir, request)
    with contextlib.suppress(KeyboardInterrupt):
        for event in found:
            # A swap that somebody asked for is no eviction. `describe` shows it.
            if event.kind in _TITLES and (event.message or event.kind != pb.EVENT_KIND_SWAPPED_OUT):
                print(json_module.dumps(as_dict(event)) if json else _line(event), flush=follow)


def _start(since: str) -> float:
    text = since.strip()
    if text.lower() in _DAYS_AGO:
        text = str(datetime.date.today() - datetime.timedelta(_DAYS_AGO[text.lower()]))
    elif re.fullmatch(r"\d\d?:\d\d(:\d\d)?", text):
        clock = "0" * (text[1] == ":") + text
        is_ahead = clock > time.strftime("%H:%M:%S")  # It then means last night.
        text = f"{datetime.date.today() - datetime.timedelta(is_ahead)} {clock}"
    if "-" not in text[1:]:
        return time.time() - parse_duration(re.sub("(?i)ago$", "", text), "--since")
    try:
        return datetime.datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InvalidArgumentError(
            f"--since cannot be {quote(since)}: write a time such as 24h, yesterday, 14:00 or "
            "'2027-01-31 14:00'"
        ) from None


def list_all(daemon: Daemon, request: pb.ListEventsRequest) -> Iterator[pb.Event]:
    while (page := daemon.call("ListEvents", request)).events or request.wait:
        request.after_id = page.last_id
        yield from page.events


def _list(directory: str | None, request: pb.ListEventsRequest) -> Iterator[pb.Event]:
    try:
        daemon = Daemon(directory)
    except DaemonUnavailableError as error:
        return _from_file(directory, request, error)
    return list_all(daemon, request)


def _follow(directory: str | None, request: pb.ListEventsRequest) -> Iterator[pb.Event]:
    daemon = Daemon(directory)
    while True:
        with contextlib.suppress(DaemonUnavailableError):
            yield from list_all(daemon, request)
        time.sleep(_RECONNECT_SECONDS)


def _from_file(
    directory: str | None, request: pb.ListEventsRequest, unavailable: Error
) -> Iterator[pb.Event]:
    """Read the history that the user's own daemon has left, since that stops when it is idle."""
    from memlease_server import config, history
    from memlease_server.api.access import AccessRules
    from memlease_server.restart import catalogue

    settings = config.load(None, {"runtime_dir": directory}, os.environ)
    path = history.beside(catalogue.path_in(settings.state_path, settings.runtime_dir))
    if not path.exists():
        raise DaemonUnavailableError(
            f"{unavailable}. There is no history in {quote(str(path.parent))} either, so the "
            "daemon had nothing to record, or had another state directory. In that case, set "
            "MEMLEASE_STATE_DIR to that directory, which is usually its swap directory"
        )
    rules = AccessRules()
    tenant = rules.named(rules.owner, request.tenant) if request.tenant else None
    try:
        while (page := history.read(path, request, None, tenant)).events:
            request.after_id = page.last_id
            yield from page.events
    except (OSError, sqlite3.Error) as error:
        raise Error(f"cannot read {quote(str(path))}: {error}. Start the daemon") from None


def when(event: pb.Event) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time_seconds))


def explain(event: pb.Event) -> str:
    what = f"{quote(event.name)} ({format_size(event.size_bytes)} on {event.device})"
    match event.kind:
        case pb.EVENT_KIND_SWAPPED_OUT | pb.EVENT_KIND_SWAPPED_IN:
            way = "to" if event.kind == pb.EVENT_KIND_SWAPPED_OUT else "back from"
            move = f"{what} moved {way} {event.detail} in {event.duration_seconds:.2f} s"
            return f"{move}: {event.message}" if event.message else move
        case pb.EVENT_KIND_REGION_SLEPT:
            return f"the parked region {what} moved to {event.detail}: {event.message}"
        case pb.EVENT_KIND_BUFFER_LOST:
            return f"{what} was lost: {event.message}"
        case pb.EVENT_KIND_DAEMON_STARTED:
            return f"the daemon started{event.message and '. '}{event.message}"
        case pb.EVENT_KIND_DAEMON_STOPPED:
            return "the daemon stopped"
    return event.message


def _line(event: pb.Event) -> str:
    who = f"pid {event.pid}" + f" ({event.command})" * bool(event.command) if event.pid else ""
    times = f" [{event.count} times]" if event.count > 1 else ""
    text = f"{who and who + ': '}{explain(event)}{times}"
    return printable(f"{when(event)}  {_TITLES[event.kind]:8}  {event.tenant or '-'}  {text}")
