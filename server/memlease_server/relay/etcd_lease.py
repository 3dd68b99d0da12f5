"""A lease in an etcd cluster and the keys under it, with failover between members."""

import base64
import contextlib
import json
import math
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import requests
import urllib3
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from etcd3gw.lease import Lease

from memlease_common import network, runtime
from memlease_common.errors import (
    BarrierError,
    DaemonUnavailableError,
    Error,
    PermissionDeniedError,
)

T = TypeVar("T")

_MIN_TTL, _MAX_TTL = 2, 86_400
_PAUSE = 0.05
_FAILURES = (Etcd3Exception, OSError, urllib3.exceptions.HTTPError, KeyError, ValueError)
# A member that is cut off from the others then refuses calls, and ends its watches.
_NEEDS_A_LEADER = {"Grpc-Metadata-hasleader": "true"}
# Errors that a retry cannot fix. They are matched by text, because etcd uses the same codes for
# temporary faults.
_REFUSALS: list[tuple[str, type[Error], str]] = [
    (
        "database space exceeded",
        BarrierError,
        "etcd is out of space: compact and defragment it, run `etcdctl alarm disarm`, "
        "and give it --auto-compaction-retention",
    ),
    (
        "user name is empty|permission denied|invalid auth token|CommonName of client",
        PermissionDeniedError,
        "etcd requires a user, and memlease cannot log in as one: "
        "use a cluster without `auth enable`, or an mm_server",
    ),
    (
        "CERTIFICATE_VERIFY_FAILED|CertificateError",
        PermissionDeniedError,
        "etcd's certificate is not trusted: set MEMLEASE_TLS_CA to its authority, "
        "and give a name that the certificate has",
    ),
    (
        "ALERT_(BAD_CERTIFICATE|CERTIFICATE_|UNKNOWN_CA)",
        PermissionDeniedError,
        "etcd requires a trusted client certificate: set MEMLEASE_TLS_CERT and MEMLEASE_TLS_KEY",
    ),
    (
        "404 page not found",
        BarrierError,
        "this is not etcd's JSON gateway: check the port, and etcd's --enable-grpc-gateway",
    ),
]


class Change(NamedTuple):
    key: str
    value: bytes | None  # None if the key is gone.


class EtcdLease:
    """An etcd lease. After a refusal, or a TTL without an answer, every method raises."""

    def __init__(self, coordinator: str) -> None:
        self.lease = 0
        self._ttl = math.ceil(min(max(runtime.daemon_timeout(), _MIN_TTL), _MAX_TTL))
        self._members = [self._client(*each) for each in network.endpoints(coordinator)]
        self._member = self._members[0]
        self._watching: requests.Response | None = None
        self._error: Error | None = None
        self._lock = threading.Lock()

    def start(self) -> None:
        """Take the lease, keep it alive, and discover the members that were not listed."""
        known = {(member.host, member.port) for member in self._members}
        local = any(network.is_loopback(host) for host, _ in known)
        for member in self._call(Etcd3Client.members, seconds=0):
            for url in map(urllib.parse.urlsplit, member.get("clientURLs", ())):
                host, port = url.hostname, url.port
                # A member that calls itself localhost does not mean this machine.
                reachable = host and (local or not network.is_loopback(host))
                if host and port and reachable and (host, port) not in known:
                    self._members.append(self._client(host, port))
        self.lease = self._call(lambda member: member.lease(self._ttl)).id
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def close(self) -> None:
        """Revoke the lease and its keys. If that fails, they go when the lease expires."""
        if self.lease and not isinstance(self._error, DaemonUnavailableError):
            for member in dict.fromkeys([self._member, *self._members]):
                with contextlib.suppress(*_FAILURES):
                    Lease(self.lease, member).revoke()
                    break
        self._fail(DaemonUnavailableError("this node has left"))

    def check(self) -> None:
        if self._error:
            raise self._error

    def create_if_absent(self, key: str) -> tuple[int, int]:
        """Create a key unless it exists. Return the key's lease and the current revision."""
        name = _encode(key)
        transaction = {
            "compare": [{"key": name, "target": "CREATE", "create_revision": 0}],
            "success": [{"request_put": {"key": name, "lease": self.lease}}],
            "failure": [{"request_range": {"key": name, "keys_only": True}}],
        }

        def attempt(member: Etcd3Client) -> tuple[int, int]:
            answer: Any = member.transaction(transaction)
            revision = int(answer["header"]["revision"])
            if answer.get("succeeded"):
                return self.lease, revision
            return int(answer["responses"][0]["response_range"]["kvs"][0].get("lease", 0)), revision

        return self._call(attempt)

    def put(self, key: str, value: bytes) -> None:
        """Put a value. After a failover, the put may take effect twice."""
        self._call(lambda member: member.put(key, value, Lease(self.lease, member)))

    def watch(self, key: str, after: int) -> Iterator[Change]:
        """Yield the changes after a revision to a key, or to all keys below one that ends in "/".

        etcd3gw's own watch ends silently when its member stops, so this reads the stream itself.
        """
        keys = {"key": _encode(key), "range_end": _encode(key[:-1] + "0") * key.endswith("/")}
        while not self._error:
            member = self._member
            with contextlib.suppress(*_FAILURES):
                for result in self._results(member, {**keys, "start_revision": after + 1}):
                    for event in result.get("events", ()):
                        after, entry = int(event["kv"]["mod_revision"]), event["kv"]
                        value = base64.b64decode(entry.get("value", ""))
                        gone = event.get("type") == "DELETE"
                        yield Change(
                            base64.b64decode(entry["key"]).decode(), None if gone else value
                        )
                    if result.get("canceled"):  # The key was quiet for longer than history is kept.
                        after = max(after, int(result.get("compact_revision", 0)) - 1)
                        break
            self._fail_over(member)
            time.sleep(_PAUSE)
        raise self._error

    def _results(self, member: Etcd3Client, request: dict[str, Any]) -> Iterator[Any]:
        url, body = member.get_url("/watch"), {"create_request": request}
        # The headers come at once. After them, the lease's renewals tell whether the member lives.
        with member.session.post(url, json=body, stream=True, timeout=member.timeout) as response:
            # An answer that is its connection's last, as a stopping member's is, has no socket.
            if sock := getattr(response.raw.connection, "sock", None):
                sock.settimeout(None)
            with self._lock:
                if member is not self._member or self._error:
                    return
                self._watching = response
            for line in filter(None, response.iter_lines(chunk_size=None)):
                yield json.loads(line)["result"]

    def _keep_alive(self) -> None:
        try:
            while not self._error:
                time.sleep(self._ttl / 5)
                if self._call(lambda member: Lease(self.lease, member).refresh()) <= 0:
                    self._fail(DaemonUnavailableError(f"the lease ran out after {self._ttl} s"))
        except Error:
            return

    def _call(self, call: Callable[[Etcd3Client], T], seconds: float | None = None) -> T:
        """Make a call, trying every member at least once and retrying for `seconds`."""
        deadline, tries = time.monotonic() + (self._ttl if seconds is None else seconds), 0
        while not self._error:
            member, tries = self._member, tries + 1
            try:
                return call(member)
            except _FAILURES as error:
                self._fail_over(member)
                failure = _explain(error)
                final = time.monotonic() >= deadline or type(failure) is not DaemonUnavailableError
                if final and tries >= len(self._members):
                    self._fail(failure)
                time.sleep(_PAUSE)
        raise self._error

    def _fail_over(self, member: Etcd3Client) -> None:
        with self._lock:
            if member is self._member:
                self._member = self._members[(self._members.index(member) + 1) % len(self._members)]
                self._end_watch()

    def _fail(self, why: Error) -> None:
        with self._lock:
            self._error = self._error or why
            self._end_watch()

    def _end_watch(self) -> None:
        if self._watching is not None:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # It has ended already.
                self._watching.raw.shutdown()
            self._watching = None

    def _client(self, host: str, port: int) -> Etcd3Client:
        security = network.security()
        files = security.authority, security.key, security.certificate
        authority, key, certificate = (str(each) if each else None for each in files)
        protocol = "https" if security.client_uses_tls else "http"
        client = Etcd3Client(
            host, port, protocol, authority, key, certificate, self._ttl / 5, "/v3/"
        )
        client.session.trust_env = False  # A web proxy is not for a cluster's own traffic.
        client.session.headers.update(_NEEDS_A_LEADER)
        return client


def _explain(error: Exception) -> Error:
    detail = (getattr(error, "detail_text", None) or repr(error)).strip()
    for pattern, kind, message in _REFUSALS:
        if re.search(pattern, detail):
            return kind(f"{message} ({detail})")
    return DaemonUnavailableError(f"no etcd member answers ({detail})")


def _encode(key: str) -> str:
    return base64.b64encode(key.encode()).decode()
