"""`group_barrier`'s gRPC call, against gRPC's server with unusual settings."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import h2.config
import h2.connection
import h2.events
import pytest

from harness import TIMEOUT, wait_until
from harness.groups import HOST
from memlease_common.transport.grpc_channel import grpc
from memlease_common.transport.http2 import Ended, Http2Stream, Lost

HEADERS = {":scheme": "http", ":authority": HOST, ":path": "/Test/Call"}


def soon():
    return time.monotonic() + TIMEOUT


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
        stream = stack.enter_context(contextlib.closing(Http2Stream(sock)))
        stream.start(HEADERS, soon())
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
    server.stop(TIMEOUT)
    wait_until(lambda: not stream.is_open())
    assert stream.ask(b"last", soon()) == b"last"


def test_a_server_that_stops_at_once_ends_the_wait(call):
    def stop(requests, _):
        next(requests)
        threading.Thread(target=server.stop, args=[None]).start()
        yield from requests

    server, stream = call(stop)
    with pytest.raises(Lost):
        stream.ask(b"", soon())


@pytest.fixture
def scripted():
    """Gives a call to a server that runs `script` once it has the first request."""

    def serve(script):
        server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        server.initiate_connection()
        events = []
        while not any(isinstance(event, h2.events.DataReceived) for event in events):
            theirs.sendall(server.data_to_send())
            events = server.receive_data(theirs.recv(1 << 16))
        script(server, theirs)

    def call(script):
        thread.submit(serve, script)
        stream.start(HEADERS, soon())
        return stream

    ours, theirs = socket.socketpair()
    with theirs, ThreadPoolExecutor(1) as thread, contextlib.closing(Http2Stream(ours)) as stream:
        yield call


def test_an_answer_counts_though_its_server_has_gone_since(scripted):
    def answer_and_go(server, sock):
        sock.shutdown(socket.SHUT_RD)
        server.ping(bytes(8))
        server.send_headers(1, [(":status", "200")])
        server.send_data(1, bytes(4) + b"\3yes")
        server.reset_stream(1)
        sock.sendall(server.data_to_send())

    assert scripted(answer_and_go).ask(b"", soon()) == b"yes"


def test_a_server_that_only_pings_does_not_put_off_the_deadline(scripted):
    def ping(server, sock):
        while True:
            server.ping(bytes(8))
            sock.sendall(server.data_to_send())
            server.receive_data(sock.recv(1 << 16))

    with pytest.raises(Lost, match="timed out"):
        scripted(ping).ask(b"", time.monotonic() + 0.5)
