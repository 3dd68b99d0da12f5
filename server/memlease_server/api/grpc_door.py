"""gRPC, with reflection, health and ErrorInfo details."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2
from grpc_status import rpc_status

from memlease import _wire
from memlease._errors import DaemonUnavailableError, Error, InvalidArgumentError, quote
from memlease.v1 import barrier_pb2, memory_pb2, stats_pb2
from memlease_server.api.barrier import within_deadline
from memlease_server.api.lease_stream import LeaseStream
from memlease_server.api.service import Service
from memlease_server.api.tickets import Tickets
from memlease_server.core.model import Node

MEMORY = "memlease.v1.MemoryService"
BARRIER = "memlease.v1.BarrierService"
STATS = "memlease.v1.StatsService"

_MAX_CALLS = 100_000  # At one time, which leaves room for the largest barrier.
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
    ("grpc.max_receive_message_length", _wire.MAX_MESSAGE),
    # Clients ping during a long call, to tell it from a server that has stopped.
    ("grpc.http2.max_ping_strikes", 0),
    # A waiter whose machine has vanished should break its barrier.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]

_Context = grpc.aio.ServicerContext[Any, Any]


class GrpcDoor:
    """Serves some of the services at one address. MEMORY needs `memory`: the books and tickets."""

    def __init__(
        self, service: Service, names: Sequence[str], memory: tuple[Node, Tickets] | None = None
    ) -> None:
        self._service, self._names, self._memory = service, names, memory
        self._streams: dict[str, LeaseStream] = {}
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS)
        for name in names:
            methods = [method for method in _wire.METHODS.values() if method.service == name]
            handlers = {method.name: self._handler(method.name) for method in methods}
            generic = grpc.method_handlers_generic_handler(name, handlers)
            self._server.add_generic_rpc_handlers([generic])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        listed = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server, pool=_described())

    async def start(self, address: str) -> int:
        """Gives the port."""
        try:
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
        for stream in list(self._streams.values()):
            stream.end()
        await self._server.stop(0.5)  # Time for answers that are on their way.

    def _handler(self, method: str) -> "grpc.RpcMethodHandler[Any, Any]":
        # Requests stay bytes until the service parses them, which gives both doors one error.
        if method == "OpenLease":
            return grpc.stream_stream_rpc_method_handler(self._open_lease)

        async def unary(body: bytes, context: _Context) -> bytes:
            try:
                if method == "Wait":
                    body = within_deadline(body, context.time_remaining())
                return await self._call(method, body, dict(context.invocation_metadata() or ()))
            except Error as error:
                await _abort(context, error)

        return grpc.unary_unary_rpc_method_handler(unary)

    async def _call(self, method: str, body: bytes, metadata: dict[str, Any]) -> bytes:
        token = metadata.get(_wire.LEASE_KEY, "") if self._memory else ""
        request_id = metadata.get(_wire.REQUEST_KEY, "0")
        if not (request_id.isascii() and request_id.isdigit() and len(request_id) < 19):
            raise InvalidArgumentError(f"{_wire.REQUEST_KEY} is a number of up to 18 digits")
        answer: asyncio.Future[bytes | Error] = asyncio.get_running_loop().create_future()

        def reply(outcome: Message | Error, descriptors: list[int]) -> None:
            if answer.done():
                _wire.close_all(descriptors)
            else:
                answer.set_result(self._pack(outcome, descriptors, token))

        label = metadata.get(_wire.TENANT_KEY, "")
        task = self._service.call(method, body, token, label, int(request_id), reply)
        try:
            outcome = await answer
        except asyncio.CancelledError:
            self._service.engine.cancel(task)
            raise
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def _pack(self, outcome: Any, descriptors: list[int], token: str) -> bytes | Error:
        if isinstance(outcome, Error):
            return outcome
        if descriptors:
            if not self._memory or token not in self._streams:
                _wire.close_all(descriptors)
                return DaemonUnavailableError("this lease has no open stream over gRPC")
            try:
                outcome.descriptor_ticket = self._memory[1].issue(self._streams[token], descriptors)
            except Error as error:
                return error
        packed: bytes = outcome.SerializeToString()
        return packed

    async def _open_lease(self, requests: AsyncIterator[bytes], context: _Context) -> None:
        if self._memory is None:
            raise TypeError("MemoryService needs the books")
        node, tickets = self._memory
        # The core sends a lease nothing more until it has answered, which bounds this queue.
        outbox: asyncio.Queue[bytes | Error | None] = asyncio.Queue()

        def send(outcome: Message | Error, descriptors: list[int]) -> None:
            outbox.put_nowait(self._pack(outcome, descriptors, stream.token))

        def ended(_: LeaseStream) -> None:
            del self._streams[stream.token]
            tickets.void_all(stream)
            outbox.put_nowait(None)

        stream = LeaseStream(self._service, node, send, ended)
        self._streams[stream.token] = stream
        reader = asyncio.create_task(_feed(requests, stream.receive, stream.end))
        try:
            while (outcome := await outbox.get()) is not None:
                if isinstance(outcome, Error):
                    await _abort(context, outcome)
                await context.write(outcome)
        finally:
            reader.cancel()
            stream.end()


def _described() -> descriptor_pool.DescriptorPool:
    """Our files with their JSON names, which Python's generator omits and grpcurl needs."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: FileDescriptor) -> None:
        if file.name in added:
            return
        added.add(file.name)
        for dependency in file.dependencies:
            add(dependency)
        proto = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for message in proto.message_type:
            known = file.message_types_by_name[message.name].fields_by_name
            for field in message.field:
                field.json_name = known[field.name].json_name
        pool.Add(proto)

    for module in barrier_pb2, memory_pb2, stats_pb2, health_pb2, reflection_pb2, error_details_pb2:
        add(module.DESCRIPTOR)
    return pool


async def _feed(
    requests: AsyncIterator[bytes], receive: Callable[[bytes], None], end: Callable[[], None]
) -> None:
    with contextlib.suppress(grpc.aio.BaseError):
        async for body in requests:
            receive(body)
    end()


async def _abort(context: _Context, error: Error) -> NoReturn:
    info = error_details_pb2.ErrorInfo(
        reason=error._reason, domain=_wire.ERROR_DOMAIN, metadata=error._metadata()
    )
    status = status_pb2.Status(code=grpc.StatusCode[error._status].value[0], message=str(error))
    status.details.add().Pack(info)
    packed = rpc_status.to_status(status)
    await context.abort(packed.code, packed.details, tuple(packed.trailing_metadata))
