"""Parsing TCP addresses, and reading the token and TLS settings from the environment."""

import operator
import os
from pathlib import Path
from typing import NamedTuple

from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.runtime import expand_path
from memlease_common.signals import raise_if_from_handler

ETCD = "etcd://"
STORE, UDP = "store://", "udp://"  # The ways to look up the port of a job's own mm_server.
TOKEN = "MEMLEASE_NETWORK_TOKEN"
_MAX_TOKEN = 1024
_MAX_COORDINATOR = 1024


class Security(NamedTuple):
    token: str
    authority: Path | None  # With None, the system's certificate authorities are trusted.
    certificate: Path | None  # A server uses TLS if it has one. A client shows it to etcd.
    key: Path | None

    @property
    def client_uses_tls(self) -> bool:
        return bool(self.authority or self.certificate)


def security() -> Security:
    token = os.environ.get(TOKEN, "").strip()
    if len(token) > _MAX_TOKEN or not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError(f"{TOKEN} is up to {_MAX_TOKEN} printable ASCII characters")
    found = Security(
        token,
        _pem("MEMLEASE_TLS_CA", "CERTIFICATE"),
        _pem("MEMLEASE_TLS_CERT", "CERTIFICATE"),
        _pem("MEMLEASE_TLS_KEY", "PRIVATE KEY"),
    )
    if bool(found.certificate) != bool(found.key):
        raise InvalidArgumentError("MEMLEASE_TLS_CERT and MEMLEASE_TLS_KEY go together: set both")
    return found


def target(host: str, port: int, least_port: int = 1) -> str:
    if not least_port <= operator.index(port) <= 65535:
        raise InvalidArgumentError(f"a port is {least_port} to 65535, not {port}")
    bare = host.strip().removeprefix("[").removesuffix("]")
    named = all(c.isascii() and (c.isalnum() or c in ".-_:%") for c in bare)
    if not bare or not named or bare.count(":") == 1 or bare == "unix":
        raise InvalidArgumentError(f"{quote(host)} is not a host's name or address, with no port")
    return f"[{bare}]:{port}" if ":" in bare else f"{bare}:{port}"


def is_loopback(host: str) -> bool:
    """Return whether a host is certainly this machine. Names are not looked up."""
    import ipaddress

    try:
        return ipaddress.ip_address(host.strip("[] ")).is_loopback
    except ValueError:
        return host.strip().lower() == "localhost"


def exposure(address: str) -> str | None:
    """Return a warning if a server at this HOST:PORT would be open to anyone on the network."""
    if security().token or is_loopback(address.rpartition(":")[0]):
        return None
    return (
        f"anyone who can reach {address} can join or break its barriers: "
        f"give the server and every rank the same {TOKEN}"
    )


def endpoints(coordinator: str) -> list[tuple[str, int]]:
    """Return the host and port of an mm_server, or of each etcd member that is listed."""
    rest = coordinator.removeprefix(_scheme(coordinator))
    found = []
    for each in rest.split(",") if is_etcd(coordinator) else [rest]:
        host, _, port = each.strip().rpartition(":")
        if not (host and port.isascii() and port.isdigit() and len(port) <= 5) or "/" in host:
            raise InvalidArgumentError(
                f"{quote(coordinator)} is not a coordinator: give HOST:PORT or etcd://HOST:PORT"
            )
        found.append((host.strip("[] "), int(port)))
    return found


def is_etcd(coordinator: str) -> bool:
    return coordinator.startswith(ETCD)


def is_indirect(coordinator: str) -> bool:
    return coordinator.startswith((STORE, UDP))


def check_coordinator(coordinator: str) -> str:
    """Validate a coordinator's address and settings, and return the address in a standard form.

    The rank does this before it starts a relay, so that the error reaches the program.
    """
    if not isinstance(coordinator, str):
        raise TypeError(f"a coordinator is a string, not {type(coordinator).__name__}")
    if len(coordinator := coordinator.strip().lower()) > _MAX_COORDINATOR:
        raise InvalidArgumentError(f"a coordinator is at most {_MAX_COORDINATOR} characters")
    targets = ",".join(target(*each) for each in endpoints(coordinator))
    security()
    if not is_etcd(coordinator):
        return _scheme(coordinator) + targets
    import importlib.util

    if importlib.util.find_spec("etcd3gw") is None:
        raise InvalidArgumentError("etcd needs its client: pip install 'memlease[etcd]'")
    return ETCD + targets


def _scheme(coordinator: str) -> str:
    return next((each for each in (ETCD, STORE, UDP) if coordinator.startswith(each)), "")


def _pem(variable: str, kind: str) -> Path | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    path = expand_path(text).absolute()
    try:
        with path.open("rb") as file:
            if f"{kind}-----".encode() in file.read(1 << 20):
                return path
        problem = f"it has no {kind.lower()} in PEM form"
    except OSError as error:
        raise_if_from_handler()
        problem = error.strerror or "it cannot be read"
    raise InvalidArgumentError(f"{variable} cannot be {quote(text)}: {problem}")
