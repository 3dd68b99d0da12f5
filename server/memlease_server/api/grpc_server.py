"""The gRPC server, with reflection, health checks and ErrorInfo details."""

import asyncio
import functools
import hmac
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from memlease_common import network, runtime, wire
from memlease_common.errors import (
    DaemonUnavailableError,
    Error,
    InvalidArgumentError,
    PermissionDeniedError,
    quote,
)
from memlease_common.v1 import stats_pb2
from memlease_server.api import reflection
from memlease_server.api.barrier import BarrierHandlers, within_deadline
from memlease_server.api.grpc_leases import GrpcLeases
from memlease_server.api.service import Service, as_error
from memlease_server.core.model import REMOTE, Peer

_MAX_CALLS = 100_000  # At one time, which leaves room for the largest barrier.
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE),
    # Clients ping during a long call, to tell it from a server that has stopped.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.http2.max_pings_without_data", 0),
]
_GRACE = 0.5  # Seconds for responses in flight at a stop.
_MAX_CONNECTIONS = 70_000  # On TCP.
_IDLE_CONNECTION_SECONDS = 300
_HANDSHAKE_SECONDS = 20

_Context = grpc.aio.ServicerContext[Any, Any]
_Metadata = dict[str, Any]


class GrpcServer:
    """Serves the named services at one address.

    MemoryService needs `leases`, and is never served over TCP. Over TCP, every call except health
    and reflection requires the token from the environment, if one is set.
    """

    def __init__(
        self,
        service: Service,
        names: Sequence[str],
        barriers: BarrierHandlers,
        leases: GrpcLeases | None = None,
        most_connections: int | None = None,
    ) -> None:
        self._service, self._names, self._barriers, self._leases = service, names, barriers, leases
        self._security = None if leases else network.security()
        options = _OPTIONS + ([("grpc.keepalive_time_ms", 30_000)] if leases else _tcp_options())
        if not leases:
            most = most_connections or _MAX_CONNECTIONS
            options.append(("grpc.max_allowed_incoming_connections", most))
        self._stream_ends: set[asyncio.Timeout] = set()
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=options, maximum_concurrent_rpcs=_MAX_CALLS)
        for name in names:
            methods = [method for method in wire.METHODS.values() if method.service == name]
            handlers = {method.name: self._handler(method.name) for method in methods}
            generic = grpc.method_handlers_generic_handler(name, handlers)
            self._server.add_generic_rpc_handlers([generic])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.add_to(self._server, [*names, health.SERVICE_NAME])

    async def start(self, address: str) -> int:
        """Start listening, and return the port."""
        credentials = self._security and _credentials(self._security)
        try:
            if credentials:
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Error(
                f"cannot listen on {quote(address)}: the port is taken or not allowed, "
                "or the address is not this machine's"
            ) from None
        for name in self._names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return port

    async def close(self) -> None:
        await self._health.enter_graceful_shutdown()
        if self._leases:
            self._leases.close()
        for end in self._stream_ends:  # Otherwise gRPC logs a traceback for each stream.
            end.reschedule(asyncio.get_running_loop().time() + _GRACE / 2)
        await self._server.stop(_GRACE)

    def _handler(self, method: str) -> "grpc.RpcMethodHandler[Any, Any]":
        # Requests stay bytes until the service parses them, so both servers report the same errors.
        if method == "OpenLease":
            return grpc.stream_stream_rpc_method_handler(_with_status(self._open_lease))
        if method == "Watch":
            return grpc.unary_stream_rpc_method_handler(_with_status(self._watch))
        if method in self._barriers.streams:
            stream = functools.partial(self._stream, method)
            return grpc.stream_stream_rpc_method_handler(_with_status(stream))

        async def unary(body: bytes, context: _Context, metadata: _Metadata) -> bytes:
            if method == "Wait":
                body = within_deadline(body, context.time_remaining())
            return await self._call(method, body, metadata)

        return grpc.unary_unary_rpc_method_handler(_with_status(unary))

    async def _call(self, method: str, body: bytes, metadata: _Metadata) -> bytes:
        token = metadata.get(wire.LEASE_KEY, "") if self._leases else ""
        request_id = metadata.get(wire.REQUEST_KEY, "0")
        if not (request_id.isascii() and request_id.isdigit() and len(request_id) < 19):
            raise InvalidArgumentError(f"{wire.REQUEST_KEY} is a number of up to 18 digits")
        answer: asyncio.Future[bytes | Error] = asyncio.get_running_loop().create_future()

        def reply(outcome: Message | Error, descriptors: list[int]) -> None:
            if answer.done():
                wire.close_all(descriptors)
            elif self._leases:
                answer.set_result(self._leases.pack(outcome, descriptors, token))
            else:
                answer.set_result(
                    outcome if isinstance(outcome, Error) else outcome.SerializeToString()
                )

        peer, label = self._peer(metadata), metadata.get(wire.TENANT_KEY, "")
        task = self._service.call(method, body, peer, token, label, int(request_id), reply)
        try:
            outcome = await answer
        except asyncio.CancelledError:
            self._service.engine.cancel(task)
            raise
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    async def _open_lease(
        self, requests: AsyncIterator[bytes], context: _Context, metadata: _Metadata
    ) -> None:
        if self._leases is None:
            raise TypeError("MemoryService needs the leases")
        await self._leases.serve(self._peer(metadata), requests, context.write)

    async def _watch(self, body: bytes, context: _Context, metadata: _Metadata) -> None:
        while True:
            batch = await self._call("Watch", body, metadata)
            await context.write(batch)
            last = stats_pb2.WatchResponse.FromString(batch).last_sequence
            body = stats_pb2.WatchRequest(after_sequence=last).SerializeToString()

    async def _stream(self, method: str, _: object, context: _Context, metadata: _Metadata) -> None:
        async def read(seconds: float | None) -> bytes | None:
            try:
                async with asyncio.timeout(seconds):
                    body = await context.read()
            except TimeoutError:
                return None
            if not isinstance(body, bytes):
                return None
            self._service.requests += 1
            return body

        self._service.access.tenant(self._peer(metadata), "")
        try:
            async with asyncio.timeout(None) as end:
                self._stream_ends.add(end)
                try:
                    await self._barriers.streams[method](read, context.write)
                finally:
                    self._stream_ends.remove(end)
        except TimeoutError:
            raise DaemonUnavailableError("the server is stopping") from None

    def _peer(self, metadata: _Metadata) -> Peer:
        given = metadata.get(wire.AUTHORIZATION_KEY, "")
        if self._security is None:
            return self._service.access.of_token(given)
        token, shown = self._security.token, given.partition(" ")[2].strip()
        if token and not hmac.compare_digest(token.encode(), shown.encode()):
            raise PermissionDeniedError(
                f"this server requires a token: set {network.TOKEN} to the server's token, "
                "or send the metadata 'authorization: Bearer TOKEN'"
            )
        return REMOTE


def _tcp_options() -> list[tuple[str, int]]:
    """Return keepalive settings, so that a vanished machine breaks its barrier."""
    silence = int(min(runtime.daemon_timeout(), 1e6) * 1000)
    return [
        ("grpc.keepalive_time_ms", silence // 4),
        ("grpc.keepalive_timeout_ms", silence),
        ("grpc.http2.ping_timeout_ms", silence),
        ("grpc.max_connection_idle_ms", _IDLE_CONNECTION_SECONDS * 1000),
        ("grpc.server_handshake_timeout_ms", _HANDSHAKE_SECONDS * 1000),
    ]


def _credentials(security: network.Security) -> grpc.ServerCredentials | None:
    if not (security.certificate and security.key):
        return None
    try:  # gRPC would only say that it cannot bind.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(security.certificate, security.key, password="")
    except OSError as error:
        raise InvalidArgumentError(
            f"MEMLEASE_TLS_KEY should be the unencrypted key of MEMLEASE_TLS_CERT: {error}"
        ) from None
    pair = security.key.read_bytes(), security.certificate.read_bytes()
    return grpc.ssl_server_credentials([pair])


def _with_status(handler: Callable[[Any, _Context, _Metadata], Awaitable[Any]]) -> Any:
    """Wrap a handler so that it receives the metadata, and its errors become gRPC statuses."""

    async def wrapper(request: Any, context: _Context) -> Any:
        try:
            return await handler(request, context, dict(context.invocation_metadata() or ()))
        except (Error, DecodeError) as error:
            await _abort(context, as_error(error))

    return wrapper


async def _abort(context: _Context, error: Error) -> NoReturn:
    info = error_details_pb2.ErrorInfo(
        reason=error._reason, domain=wire.ERROR_DOMAIN, metadata=error._metadata()
    )
    status = status_pb2.Status(code=grpc.StatusCode[error._status].value[0], message=str(error))
    status.details.add().Pack(info)
    packed = rpc_status.to_status(status)
    await context.abort(packed.code, packed.details, tuple(packed.trailing_metadata))
