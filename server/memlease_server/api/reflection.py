"""gRPC's reflection, as v1 and as v1alpha. The library lacks v1, whose messages are the same."""

from collections.abc import Sequence

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.descriptor import FileDescriptor
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from memlease_common.v1 import barrier_pb2, memory_pb2, stats_pb2

_NAMES = reflection.SERVICE_NAME, reflection.SERVICE_NAME.replace("v1alpha", "v1")


def add_to(server: grpc.aio.Server, services: Sequence[str]) -> None:
    servicer = reflection.aio.ReflectionServicer([*services, *_NAMES], _described())
    handler = grpc.stream_stream_rpc_method_handler(
        servicer.ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": handler}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(name, methods) for name in _NAMES]
    )


def _described() -> descriptor_pool.DescriptorPool:
    """Return the proto files with JSON names, which Python's generator omits and grpcurl needs."""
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
    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    renamed = text_format.MessageToString(alpha).replace("v1alpha", "v1")
    pool.Add(text_format.Parse(renamed, descriptor_pb2.FileDescriptorProto()))
    return pool
