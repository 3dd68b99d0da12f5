"""Identifies callers, and decides which tenants they may act as."""

import base64
import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import time

from memlease_common.errors import PermissionDeniedError
from memlease_common.wire import check_tenant
from memlease_server.core.model import NOBODY, Peer, Tenant

_TOKEN_SECONDS = 24 * 3600
_SO_PEERGROUPS = 59
_MAX_GROUPS = 256  # All that Python's getsockopt has room for.


class AccessRules:
    """Identifies callers. A single-user daemon treats every caller as its own user."""

    def __init__(self, *, shared: bool = False, admin_group: int | None = None) -> None:
        self.shared, self._admin_group = shared, admin_group
        self.owner = Peer(os.geteuid(), admin=True)
        self.key = secrets.token_bytes(32)

    def peer(self, uid: int, groups: frozenset[int]) -> Peer:
        if not self.shared:
            return self.owner
        return Peer(uid, groups, uid in (0, self.owner.uid) or self._admin_group in groups)

    def of_socket(self, sock: socket.socket) -> tuple[int, Peer]:
        """Return the pid and the user of a socket's peer. The pid is 0 in another namespace."""
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, gid = struct.unpack("iII", credentials)
        groups = {gid}
        if self.shared:
            with contextlib.suppress(OSError):  # With too many, only its own group counts.
                listed = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MAX_GROUPS)
                groups.update(memoryview(listed).cast("I"))
        return pid, self.peer(uid, frozenset(groups))

    def issue_token(self, peer: Peer) -> str:
        claim = json.dumps([peer.uid, sorted(peer.groups), int(time.time()) + _TOKEN_SECONDS])
        return self._signed(base64.urlsafe_b64encode(claim.encode()).decode())

    def of_token(self, authorization: str) -> Peer:
        if not self.shared:
            return self.owner
        token = authorization.rpartition(" ")[2]
        claim = token.partition(".")[0]
        if not token.isascii() or not hmac.compare_digest(token, self._signed(claim)):
            return NOBODY
        uid, groups, expiry = json.loads(base64.urlsafe_b64decode(claim))
        return self.peer(uid, frozenset(groups)) if time.time() < expiry else NOBODY

    def named(self, peer: Peer, text: str) -> Tenant:
        """Parse a tenant's name as this caller means it, without checking permission."""
        uid, slash, label = check_tenant(text).rpartition("/")
        if slash:
            return Tenant(int(uid), label)
        # On a shared daemon, a number always means a uid.
        if label == str(peer.uid) or (self.shared and label.isdigit() and len(label) <= 10):
            return Tenant(int(label))
        return Tenant(peer.uid, label)

    def tenant(self, peer: Peer, text: str) -> Tenant:
        if peer is NOBODY:
            raise PermissionDeniedError(
                "this daemon is shared, and gRPC cannot identify a caller: send the metadata "
                "'authorization: Bearer TOKEN', with a fresh token from `memlease token`"
            )
        tenant = self.named(peer, text) if text else Tenant(peer.uid)
        if tenant.uid != peer.uid:
            require_admin(peer, f"act for uid {tenant.uid}")
        return tenant

    def _signed(self, claim: str) -> str:
        return f"{claim}.{hmac.digest(self.key, claim.encode(), 'sha256').hex()}"


def require_admin(peer: Peer, action: str) -> None:
    if not peer.admin:
        raise PermissionDeniedError(
            f"only an administrator may {action}: be root, the daemon's user, or in its admin_group"
        )
