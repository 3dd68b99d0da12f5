"""A coordinator's limits. A real server has them lowered, so that a test can reach them."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import memlease as ml
from harness import TIMEOUT, wait_until
from harness.groups import HOST, Job
from memlease.v1.barrier_pb2 import WaitRequest
from memlease.v1.group_pb2 import Arrival, Join, MeetRequest, MeetResponse, Payloads
from memlease.v1.stats_pb2 import GetStatsRequest
from memlease_common.groups import page_files, protocol
from memlease_common.transport.grpc_channel import TcpChannel
from memlease_common.wire import MAX_NAME, MAX_RANKS
from memlease_server.api import barrier, groups, grpc_server
from memlease_server.core import barriers

GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000 04 00 00000000")
SERVER = """
import asyncio
from memlease_server import mm_server
from memlease_server.api import barrier, grpc_server, groups
from memlease_server.core import barriers
{}
asyncio.run(mm_server.serve("{}:0", {}))
"""


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def serve(*limits):
        command = [sys.executable, "-c", SERVER.format("\n".join(limits), HOST, os.getpid())]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(server.kill)
        return HOST, int(server.stdout.readline())

    return serve


def channel_to(server):
    return TcpChannel("{}:{}".format(*server))


def groups_at(server):
    return channel_to(server).call("GetStats", GetStatsRequest(), timeout=TIMEOUT).groups


class Node:
    """A stream that holds rank 0 of 2."""

    def __init__(self, stack, server, name):
        self._requests, self._channel = queue.SimpleQueue(), channel_to(server)
        stack.callback(self.leave)
        self._channel.open("Meet", iter(self._requests.get, None))
        self.send(join=Join(name=name, size=2, ranks=[0]))
        assert self.read().admission.ranks == [0]

    def send(self, **request):
        self._requests.put(MeetRequest(**request).SerializeToString())

    def give(self, size):
        payloads = Payloads(by_rank={0: bytes(size)})
        self.send(arrival=Arrival(call=protocol.ALL_GATHER, ranks=[0], payloads=payloads))

    def read(self):
        return MeetResponse.FromString(self._channel.read())

    def leave(self):
        self._requests.put(None)


def test_the_manual_states_the_limits():
    manual = (Path(__file__).parents[2] / "docs" / "barriers.md").read_text()
    for row in [
        f"{MAX_NAME} bytes",
        f"{MAX_RANKS:,}. `group_barrier` lists the first {barriers._MAX_LISTED:,}",
        f"{protocol.MAX_PAYLOAD >> 10} KiB, and {protocol.MAX_GATHERED >> 20} MiB",
        f"{groups.MAX_GROUPS:,} groups, {barriers.MAX_ROUNDS:,} open barriers, "
        f"{groups.MAX_PAYLOAD_BYTES >> 30} GiB of payloads, "
        f"{grpc_server._MAX_CONNECTIONS:,} connections",
        f"{grpc_server._HANDSHAKE_SECONDS} seconds if it has not finished its handshake, "
        f"{groups.IDLE_SECONDS:g} seconds if its stream has no rank in a group or a round, "
        f"and {grpc_server._IDLE_CONNECTION_SECONDS} seconds if it has no stream",
        f"{page_files.MAX_SHOWN:,} of the node's groups, and {barrier._MAX_STATS >> 20} MiB",
    ]:
        assert row in manual


def test_one_group_too_many_is_refused_until_another_ends(box, stack, serve):
    server = serve("groups.MAX_GROUPS = 2")
    first, _ = (Node(stack, server, name) for name in "ab")
    with Job(box, "{}:{}".format(*server)) as job:
        with pytest.raises(ValueError, match="has 2 groups, which is the limit"):
            job.rank(0, 1).barrier()
        first.leave()
        wait_until(lambda: [group.name for group in groups_at(server)] == ["b"])
        assert job.rank(0, 1).all_gather(b"in") == [b"in"]


def test_one_barrier_too_many_is_refused_and_an_open_one_still_ends(serve):
    server = serve("barriers.MAX_ROUNDS = 1")
    with ThreadPoolExecutor(1) as thread:
        waiter = thread.submit(ml.group_barrier, *server, 2, 0, timeout=TIMEOUT)
        wait_until(lambda: groups_at(server))
        with pytest.raises(ValueError, match="that is the limit"):
            channel_to(server).call("Wait", WaitRequest(name="another", size=2))
        ml.group_barrier(*server, 2, 1, timeout=TIMEOUT)
        assert waiter.result() is None


def test_a_payload_that_the_server_has_no_room_for_fails_its_own_group_alone(stack, serve):
    server = serve("groups.MAX_PAYLOAD_BYTES = 1000")
    fits, too_much, fills = (Node(stack, server, name) for name in "abc")
    fits.give(600)
    assert fits.read().stall.missing_ranks == [1]
    too_much.give(401)
    assert "limit" in too_much.read().failure.message
    fills.give(400)
    assert fills.read().stall.missing_ranks == [1]
    assert [group.name for group in groups_at(server)] == ["a", "c"]


def test_a_payload_is_limited_by_the_size_of_its_group(box):
    with Job(box) as job, pytest.raises(ValueError, match="at most 4096 bytes here, not 4097"):
        job.rank(0, 65_536).all_gather(bytes(4097))


def test_stats_show_as_many_groups_as_fit(stack, serve):
    server = serve("barrier._MAX_STATS = 500")
    for letter in "abc":
        Node(stack, server, letter * 200)
    assert [group.name[0] for group in groups_at(server)] == ["a", "b"]


def greets(stack, server):
    connection = stack.enter_context(socket.create_connection(server, TIMEOUT))
    with contextlib.suppress(ConnectionError):
        connection.sendall(GREETING)
        return connection.recv(1) and connection
    return None


def until_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_one_connection_too_many_is_closed_until_another_ends(stack, serve):
    server = serve("grpc_server._MAX_CONNECTIONS = 2")
    first, second = (greets(stack, server) for _ in range(2))
    assert first and second and not greets(stack, server)
    first.close()
    wait_until(lambda: greets(stack, server))


def test_what_is_idle_is_closed_but_a_node_with_a_rank_is_not(stack, serve, monkeypatch):
    monkeypatch.setenv("MEMLEASE_TIMEOUT", "1000")  # Or an unanswered ping would close them.
    server = serve(
        "grpc_server._HANDSHAKE_SECONDS = grpc_server._IDLE_CONNECTION_SECONDS = 2",
        "groups.IDLE_SECONDS = barrier.IDLE_SECONDS = 2",
    )
    node, nothing = Node(stack, server, "a"), queue.SimpleQueue()
    channels = {name: channel_to(server) for name in ("Meet", "WaitAgain")}
    for name, channel in channels.items():
        channel.open(name, iter(nothing.get, None))
        stack.callback(nothing.put, None)
    silent = stack.enter_context(socket.create_connection(server, TIMEOUT))
    for connection in greets(stack, server), silent:
        until_closed(connection)
    assert [channel.read() for channel in channels.values()] == [None, None]
    node.give(0)
    assert node.read().stall.missing_ranks == [1]
