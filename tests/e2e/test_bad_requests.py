"""No request can stop the daemon. After each test here, a bystander must be unharmed."""

import array
import contextlib
import math
import os
import random
import signal
import socket

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

import memlease as ml
from harness import MiB, wait_until
from harness.inside import fill, has_pattern
from memlease.v1 import memory_pb2 as pb
from memlease.v1.barrier_pb2 import WaitRequest
from memlease.v1.buffer_pb2 import Array, Layout
from memlease.v1.lease_pb2 import Hello, ReleasedHold
from memlease.v1.local_pb2 import LocalRequest, LocalResponse
from memlease_common import wire


@pytest.fixture(autouse=True)
def bystander(box):
    client = box.client()
    kept = fill(client.empty(MiB, "uint8", "cpu_shared"))
    yield
    assert has_pattern(kept)
    assert has_pattern(fill(client.empty(4 * MiB, "uint8", "cpu_shared")))


@pytest.fixture
def raw(box):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect(str(box.daemon.address / "local.sock"))
        sock.settimeout(30)
        yield sock


def packet(method, body=b""):
    return b"\0" + LocalRequest(method=method, body=body).SerializeToString()


def error_in(sock):
    return LocalResponse.FromString(sock.recv(1 << 17)[1:]).error


WRONG = [
    ("Allocate", pb.AllocateRequest(device="cpu0"), ValueError),
    ("Allocate", pb.AllocateRequest(device="cpu0", size_bytes=-1), ValueError),
    ("Allocate", pb.AllocateRequest(device="cpu0", size_bytes=2**63 - 1), ml.OutOfMemoryError),
    ("Allocate", pb.AllocateRequest(device="gpu0", size_bytes=1), ml.NotFoundError),
    ("Allocate", pb.AllocateRequest(device="\x1b" * 10**6, size_bytes=1), ml.NotFoundError),
    (
        "Allocate",
        pb.AllocateRequest(device="cpu0", size_bytes=1, timeout_seconds=math.nan),
        ValueError,
    ),
    ("Release", pb.ReleaseRequest(holds=[ReleasedHold(id=1)]), ml.NotFoundError),
    ("CreateBuffer", pb.CreateBufferRequest(name="x", size_bytes=-1), ValueError),
    ("CreateBuffer", pb.CreateBufferRequest(name="x", size_bytes=2**63 - 1), ml.OutOfMemoryError),
    ("CreateBuffer", pb.CreateBufferRequest(size_bytes=1), ValueError),
    ("CreateBuffer", pb.CreateBufferRequest(name="x", ipc=9), ValueError),
    ("CreateBuffer", pb.CreateBufferRequest(name="x", data=b"ab", size_bytes=1), ValueError),
    ("CreateBuffer", pb.CreateBufferRequest(name="x", ttl_seconds=-1), ValueError),
    ("CreateBuffer", pb.CreateBufferRequest(name="x", layout=Layout(arrays=[Array()])), ValueError),
    ("OpenBuffer", pb.OpenBufferRequest(id=1), ml.NotFoundError),
    ("DeleteBuffer", pb.DeleteBufferRequest(id=-1), ml.NotFoundError),
    ("LendBlock", pb.LendBlockRequest(hold_id=1), ml.NotFoundError),
    ("ListBuffers", pb.ListBuffersRequest(page_size=-1), ValueError),
    ("WriteBuffer", pb.WriteBufferRequest(name="x", data=bytes(9 * MiB)), ValueError),
    ("Wait", WaitRequest(size=2, rank=2), ValueError),
    ("Wait", WaitRequest(size=2**31 - 1), ValueError),
]


def test_wrong_requests_get_typed_errors(box, transport):
    session = box.client()._connector.session()
    for method, request, error in WRONG:
        with pytest.raises(error) as caught:
            session.call(method, request)
        assert len(str(caught.value)) < 1000 and str(caught.value).isprintable()


def test_a_double_free_and_another_leases_hold_are_refused(box, transport):
    ours, theirs = (box.client()._connector.session() for _ in range(2))
    grant = ours.call("Allocate", pb.AllocateRequest(device="cpu0", size_bytes=1, budget=True))
    release = pb.ReleaseRequest(holds=[ReleasedHold(id=grant.segments[0].hold_id)])
    with pytest.raises(ml.NotFoundError):
        theirs.call("Release", release)
    ours.call("Release", release)
    with pytest.raises(ml.NotFoundError, match="released already"):
        ours.call("Release", release)


def test_a_call_needs_a_lease_that_exists(box):
    request = pb.AllocateRequest(device="cpu0", size_bytes=1)
    with pytest.raises(ValueError, match="needs a lease"):
        box.daemon.call("Allocate", request)
    with pytest.raises(ml.DaemonUnavailableError, match="lease has ended"):
        box.daemon.link.call("Allocate", request, [], token="made up")


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        ([packet("GetStats")[:-3]], "cut off"),
        ([packet("Allocate", b"\x0a\x7fcpu")], "cut off"),
        ([packet("Frobnicate")], "no call 'Frobnicate'"),
        ([packet("FetchDescriptors", b"\xff")], "no such ticket"),
        ([packet("OpenLease")], "one Hello"),
        ([b"\x07"], "a flag of 0 or 1"),
        ([bytes(100_000)], "at most 65536 bytes"),
        ([b"\1" + bytes(65536)] * 129, "at most 8388608 bytes"),
    ],
)
def test_broken_packets(raw, sent, complaint):
    for each in sent:
        raw.send(each)
    assert complaint in error_in(raw).message


def test_random_bytes_in_every_call(box):
    chance = random.Random(0)

    class Noise:
        hold_ids = release = ()
        timeout_seconds = 0

        def SerializeToString(self):
            return chance.randbytes(chance.randrange(12))

    session = box.client()._connector.session()
    ending_or_waiting = {"OpenLease", "CloseLease", "Stop", "Wait", "Watch"}
    for method in sorted(wire.METHODS.keys() - ending_or_waiting) * 50:
        try:
            session.call(method, Noise())
        except ml.Error as error:
            assert type(error) is not ml.Error, error


def test_a_client_that_never_reads_is_simply_not_heard(box, raw):
    raw.settimeout(0.5)
    with pytest.raises(TimeoutError):
        for _ in range(1_000_000):
            raw.send(packet("GetStats"))
    assert box.client().stats()["daemonPid"] == box.daemon.pid


def test_descriptors_that_a_client_sends_are_not_kept(box, raw):
    reader, writer = os.pipe()
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [writer]))
    raw.sendmsg([packet("GetStats")], [rights])
    os.close(writer)
    assert os.read(reader, 1) == b""
    os.close(reader)


def test_a_second_call_on_a_busy_connection_is_refused(raw):
    raw.send(packet("Wait", WaitRequest(name="busy", size=2).SerializeToString()))
    raw.send(packet("GetStats"))
    assert "one call at a time" in wait_until(lambda: error_in(raw).message)


def test_connections_beyond_the_limit_are_told_so(box):
    daemon = box.serve(prefix=["prlimit", "--nofile=200"], gpu_capacity=0)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            last = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            last.connect(str(daemon.address / "local.sock"))
        assert error_in(last).metadata["cause"] == "descriptors"
        assert daemon.stats()


async def test_grpc_refuses_what_is_cut_off_or_too_large(box):
    async with grpc.aio.insecure_channel(f"unix:{box.daemon.address}/grpc.sock") as channel:
        create = channel.unary_unary("/memlease.v1.MemoryService/CreateBuffer")
        for body, metadata, status in [
            (b"\x0a\x7f", (), "INVALID_ARGUMENT"),
            (b"", [("memlease-request-id", "soon")], "INVALID_ARGUMENT"),
            (b"", [("memlease-tenant", "a b")], "INVALID_ARGUMENT"),
            (bytes(9 * MiB), (), "RESOURCE_EXHAUSTED"),
        ]:
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await create(body, metadata=metadata)
            assert caught.value.code().name == status


async def test_a_ticket_works_once_and_ends_with_its_lease(box):
    async def open_lease(channel):
        stream = channel.stream_stream("/memlease.v1.MemoryService/OpenLease")()
        await stream.write(pb.OpenLeaseRequest(hello=Hello(tenant="raw")).SerializeToString())
        return stream, pb.OpenLeaseResponse.FromString(await stream.read()).descriptor_ticket

    async with grpc.aio.insecure_channel(f"unix:{box.daemon.address}/grpc.sock") as channel:
        (_kept, used), (ended, unused) = await open_lease(channel), await open_lease(channel)
        fds = []
        box.daemon.link.fetch(used, fds)
        os.close(*fds)
        await ended.done_writing()
        assert await ended.code() is grpc.StatusCode.OK
        for ticket in used, unused:
            with pytest.raises(ml.NotFoundError, match="ticket"):
                box.daemon.link.fetch(ticket, [])


def extreme(message, chance, known):
    """Fills a message's fields with values from the edges, and with ids that exist."""
    numbers = [0, 1, -1, 4096, MiB, 2**31 - 1, 2**62, 2**63 - 1, -(2**63), *known * 2]
    choices = {
        FieldDescriptor.CPPTYPE_BOOL: [False, True],
        FieldDescriptor.CPPTYPE_DOUBLE: [0, 0.001, -1, math.nan],
        FieldDescriptor.CPPTYPE_STRING: ["", "a", "b", "cpu0", "cpu0", "0/", "9" * 64, "\0\n{"],
    }
    for field in message.DESCRIPTOR.fields:
        values = [b"", b"data"] if field.type == field.TYPE_BYTES else choices.get(field.cpp_type)
        value, held = chance.choice(values or numbers), getattr(message, field.name)
        with contextlib.suppress(ValueError):  # It does not fit the field.
            if field.name in ("name", "device", "hold_id") or chance.random() < 0.4:
                if field.message_type:
                    extreme(held.add() if hasattr(held, "add") else held, chance, known)
                elif hasattr(held, "append"):
                    held.append(value)
                else:
                    setattr(message, field.name, value)
    return message


def test_extreme_requests_leave_records_that_the_next_daemon_can_read(box):
    daemon, chance = box.serve(gpu_capacity=0), random.Random(0)
    session, successes = box.client()._connector.session(), set()
    methods = [m for m in wire.METHODS.values() if m.service.endswith("MemoryService")]
    methods = [m for m in methods if "Lease" not in m.name and m.name != "Stop"]
    needed = {"Allocate", "CreateBuffer", "DeleteBuffer", "SetQuota", "LendBlock"}
    weights = [4 if method.name in needed else 1 for method in methods]
    for count, method in enumerate(chance.choices(methods, weights, k=40_000)):
        if count >= 4000 and successes >= needed:  # Any new field changes what the seed gives.
            break
        request = extreme(method.request(), chance, session.channel.holds.ids()[-4:])
        try:
            session.call(method.name, request, lambda *_: None)
            successes.add(method.name)
        except ml.Error as error:
            assert type(error) is not ml.Error, (request, daemon.log)
    assert successes >= needed
    used = box.used()
    daemon.restart()
    assert box.used() <= used and "damaged" not in daemon.log and "Traceback" not in daemon.log
    daemon.stop(signal.SIGKILL)  # Blocks were sent to pid 1, and would stay for as long as it does.


def test_one_tenants_flood_of_requests_does_not_starve_another(box):
    def flood(address, begun):
        request = b"\0" + LocalRequest(method="GetStats").SerializeToString()
        socks = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(20)]
        for sock in socks:
            sock.connect(wire.socket_path(address))
            sock.send(request)
            sock.recv(1 << 16)
            sock.setblocking(False)
        begun.touch()
        while True:
            for sock in socks:
                with contextlib.suppress(BlockingIOError):
                    while True:
                        sock.send(request)
                with contextlib.suppress(BlockingIOError):
                    while sock.recv(1 << 16):
                        pass

    daemon, client, flooder = box.serve(gpu_capacity=0), box.client(), box.bare_worker()
    flooder.start(flood, daemon.address, box.folder / "begun")
    wait_until((box.folder / "begun").exists)
    for number in range(20):
        client.put(str(number), b"1")
    assert not flooder.done
