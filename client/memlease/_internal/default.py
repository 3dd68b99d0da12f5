"""The process's default connector, which the module-level functions and the hooks use."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memlease._internal import native
from memlease._internal.connector import Connector
from memlease_common import runtime
from memlease_common.deadline import within
from memlease_common.units import parse_seconds

_current: Connector | None = None
_other_daemons: dict[str, Connector] = {}  # By address.
listeners: list[Callable[[Connector], None]] = []  # Called with each new default connector.


def connected() -> Connector | None:
    """Return the default connector, or None if there is none or it has been closed."""
    current = _current
    return None if current is None or current.closed else current


def connector(timeout: Any = 0) -> Connector:
    """Return the default connector, and create it if need be, within the caller's timeout."""
    while (current := connected()) is None:
        options = runtime.with_environment(None, 0, None)
        new = within(parse_seconds(timeout), functools.partial(Connector, None, "auto", *options))
        if connected():  # Another thread has connected first.
            new.close()
        else:
            replace(new)
    return current


def replace(new: Connector) -> None:
    global _current
    _current = new
    native.reset_routes()
    for listener in listeners:
        listener(new)


def connector_at(address: str) -> Connector:
    """Return a connector to the daemon that an unpickled object belongs to."""
    current = connected()
    if current is None and (runtime.given_address() or runtime.find_daemon()) == Path(address):
        current = connector()
    if current and current.address == Path(address):
        return current
    if address not in _other_daemons:
        _other_daemons.setdefault(address, Connector(address, "auto", "", 0, {}))
    return _other_daemons[address]
