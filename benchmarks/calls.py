"""One request through each transport, beside a server that does nothing."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import memlease as ml
import rig
from figures import Findings, ratio
from memlease.v1.local_pb2 import LocalRequest
from memlease.v1.memory_pb2 import GetBufferRequest

_REQUEST = GetBufferRequest(name="weights", id=1).SerializeToString()
_PACKET = 1 << 16


def run(quick: bool) -> Findings:
    count, rounds = (20, 1) if quick else (300, 21)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(rig.daemon()).address
        local, remote = (
            stack.enter_context(ml.Client(address, transport=transport))
            for transport in ("local", "grpc")
        )
        local.put("weights", b"1")
        calls = {
            "local": _state(local),
            "grpc": _state(remote),
            "echo": _echo(stack.enter_context(_server("echo"))),
            "looped": _echo(stack.enter_context(_server("looped"))),
            "empty": _empty_call(stack.enter_context(_server("grpc"))),
        }
        variants = {key: rig.repeated("call()", count, call=call) for key, call in calls.items()}
        took = rig.interleave(variants, rounds)
    figures = [
        ratio("the local socket / a bare echo", took["local"], took["echo"], ("at most", 2)),
        ratio("an echo from asyncio's loop / a bare echo", took["looped"], took["echo"]),
        ratio("gRPC / an empty gRPC call", took["grpc"], took["empty"], ("at most", 1.2)),
    ]
    note = "The request is `buffer.state`. An echo sends its bytes back without reading them."
    return Findings("a request", figures, note)


def _state(client: ml.Client) -> Callable[[], object]:
    buffer = client.open("weights")
    return lambda: buffer.state


def _echo(path: Path) -> Callable[[], object]:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.connect(str(path))
    envelope = LocalRequest(method="GetBuffer", body=_REQUEST, lease_token="x" * 16)
    message = b"\0" + envelope.SerializeToString()
    return lambda: sock.send(message) and sock.recv(_PACKET)


def _empty_call(path: Path) -> Callable[[], object]:
    import grpc  # After the client, which chooses how it starts.

    stub = grpc.insecure_channel(f"unix:{path}").unary_unary("/bare/Call")
    return lambda: stub(b"", wait_for_ready=True)


@contextlib.contextmanager
def _server(kind: str) -> Iterator[Path]:
    with rig.scratch() as folder:
        path = folder / "socket"
        with rig.server([sys.executable, __file__, kind, str(path)], path):
            yield path


def _accept(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{path}.new")
        listener.listen()
        Path(f"{path}.new").rename(path)
        return listener.accept()[0]


async def _serve(kind: str, path: str) -> None:
    if kind == "grpc":
        import grpc

        async def nothing(*_: object) -> bytes:
            return b""

        server, methods = grpc.aio.server(), {"Call": grpc.unary_unary_rpc_method_handler(nothing)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bare", methods)])
        server.add_insecure_port(f"unix:{path}")
        await server.start()
    elif kind == "looped":
        sock = _accept(path)
        asyncio.get_running_loop().add_reader(sock, lambda: sock.send(sock.recv(_PACKET)))
    else:
        sock = _accept(path)
        while message := sock.recv(_PACKET):
            sock.send(message)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
