"""`group_barrier`'s own HTTP/2 client, against gRPC's server with unusual settings."""

import contextlib
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, wait_until
from harness.meeting import HOST
from memlease.transport.lockstep import Ended, Lockstep
from memlease.transport.rpc import grpc


def soon():
    return time.monotonic() + PATIENCE


@pytest.fixture
def call():
    """Gives a server that runs the handler, and a call to it."""

    def call(handler, options=()):
        server = grpc.server(ThreadPoolExecutor(1), options=list(dict(options).items()))
        methods = {"Call": grpc.stream_stream_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
        port = server.add_insecure_port(f"{HOST}:0")
        server.start()
        stack.callback(server.stop, None)
        sock = socket.create_connection((HOST, port))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream = stack.enter_context(contextlib.closing(Lockstep(sock)))
        stream.start({":scheme": "http", ":authority": HOST, ":path": "/Test/Call"}, soon())
        return server, stream

    with contextlib.ExitStack() as stack:
        yield call


def echo(requests, _):
    yield from requests


@pytest.mark.parametrize("options", [{}, {"grpc.http2.bdp_probe": 0}])
def test_a_stream_outlasts_the_windows_of_both_ends(call, options):
    _, stream = call(echo, options)
    for number in range(600):  # A window is 64 KiB, or at first up to 4 MiB for a server's.
        request = number.to_bytes(2) * 5000
        assert stream.ask(request, soon()) == request


def test_a_response_may_be_empty_or_span_frames(call):
    _, stream = call(lambda requests, _: (bytes(int(size)) for size in requests))
    for size in 0, 100_000, 0, 1:
        assert stream.ask(b"%d" % size, soon()) == bytes(size)


def test_pings_are_answered_during_a_long_wait(call):
    def slow(requests, _):
        for request in requests:
            time.sleep(2.5)  # Longer than the server waits for a ping's answer.
            yield request

    options = {"grpc.keepalive_time_ms": 100, "grpc.http2.max_pings_without_data": 0}
    options |= {"grpc.keepalive_timeout_ms": 2000, "grpc.http2.ping_timeout_ms": 2000}
    _, stream = call(slow, options)
    assert stream.ask(b"patient", soon()) == b"patient"


def test_trailers_may_span_frames(call):
    def refuse(_, context):
        context.set_trailing_metadata([("details", "x" * 60_000)])
        context.abort(grpc.StatusCode.ABORTED, "no")

    _, stream = call(refuse)
    with pytest.raises(Ended) as caught:
        stream.ask(b"", soon())
    assert caught.value.trailers["details"] == "x" * 60_000
    assert caught.value.trailers["grpc-status"] == "10"


def test_a_server_that_is_stopping_still_answers_but_is_not_asked_again(call):
    server, stream = call(echo)
    assert stream.ask(b"first", soon()) == b"first" and stream.is_open()
    server.stop(PATIENCE)
    wait_until(lambda: not stream.is_open())
    assert stream.ask(b"last", soon()) == b"last"


def test_a_server_that_stops_at_once_ends_the_wait(call):
    def stop(requests, _):
        next(requests)
        threading.Thread(target=server.stop, args=[None]).start()
        yield from requests

    server, stream = call(stop)
    with pytest.raises(ConnectionError):
        stream.ask(b"", soon())


def test_an_answer_counts_though_its_server_has_gone_since():
    def answer_and_go():
        select.select([theirs], [], [], PATIENCE)
        theirs.shutdown(socket.SHUT_RD)
        ping = bytes.fromhex("000008 06 00 00000000") + bytes(8)
        theirs.sendall(ping + bytes.fromhex("000008 00 00 00000001 00 00000003") + b"yes")

    ours, theirs = socket.socketpair()
    with theirs, ThreadPoolExecutor(1) as server, contextlib.closing(Lockstep(ours)) as stream:
        server.submit(answer_and_go)
        assert stream.ask(b"", soon()) == b"yes"
