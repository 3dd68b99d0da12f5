"""A shared daemon, with real second and third uids."""

import asyncio
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys

import numpy as np
import pytest

import memlease as ml
from harness import MiB, tables, wait_until
from harness.daemon import MEMLEASE
from harness.inside import drop, fill, has_pattern, held, hold, on_host, pattern
from memlease._internal import default
from memlease.v1 import memory_pb2 as pb
from memlease_common.drivers import pages
from memlease_common.transport.local import LocalTransport
from memlease_common.wire import LEASE_KEY

pytestmark = pytest.mark.operations

MEMBERS, TEAM, ADMINS = 61000, 61010, 61020
ANNA, BEN, CARL, OPERATOR, OUTSIDER = 61001, 61002, 61003, 61004, 61005
GROUPS = {
    ANNA: [MEMBERS, TEAM],
    BEN: [MEMBERS, TEAM],
    CARL: [MEMBERS],
    OPERATOR: [MEMBERS, ADMINS],
    OUTSIDER: [OUTSIDER],
}


@pytest.fixture(scope="module", autouse=True)
def _peer_credentials(need):
    """An older gVisor describes whoever asks, and there a daemon refuses to be shared."""
    ask = "import socket as s; print(s.socket(fileno=0).getsockopt(1, s.SO_PEERCRED, 12)[:4].hex())"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        answer = subprocess.check_output([sys.executable, "-c", ask], stdin=theirs, text=True)
    pid = int.from_bytes(bytes.fromhex(answer), sys.byteorder)
    need("a kernel that names a socket's peer", pid == os.getpid())


def becoming(uid):
    """It may read any file, since Python may be in root's home. It may write only its own."""
    groups, right = ",".join(map(str, GROUPS[uid])), "+dac_read_search"
    identity = [f"--reuid={uid}", f"--regid={uid}", f"--groups={groups}"]
    return ["setpriv", *identity, f"--inh-caps={right}", f"--ambient-caps={right}"]


@pytest.fixture
def shared(box, need):
    need("root", os.geteuid() == 0)
    need("setpriv")
    gpus = {} if box.device == "gpu0" else {"gpu_capacity": 0}
    box.serve(group=MEMBERS, admin_group=ADMINS, **gpus)
    box.user = lambda uid, **options: box.worker(prefix=becoming(uid), **options)
    box.cli_as = lambda uid, *arguments: subprocess.run(
        [*becoming(uid), *MEMLEASE, *map(str, arguments)],
        env=box.env(),
        capture_output=True,
        text=True,
    )
    return box


def put_and_share(worker, device, **readers):
    def work():
        hold("buffer", ml.put("weights", pattern(MiB), device=device, persistent=False))
        held("buffer").share(**readers)

    worker(work)


def test_a_buffer_is_read_by_those_it_is_shared_with_and_nobody_else(shared, device, transport):
    anna, ben, carl = map(shared.user, (ANNA, BEN, CARL))

    def read():
        return has_pattern(ml.get("weights", owner=ANNA))

    put_and_share(anna, device)
    with pytest.raises(ml.NotFoundError):
        ben(lambda: ml.get("weights"))
    with pytest.raises(ml.PermissionDeniedError, match="share"):
        ben(read)

    anna(lambda: held("buffer").share(group=TEAM))
    assert ben(read)
    assert ben(lambda: has_pattern(ml.open("weights", owner=str(ANNA)).view()))
    with pytest.raises(ml.PermissionDeniedError):
        carl(read)

    anna(lambda: held("buffer").share(everyone=True))
    carl(lambda: hold("view", ml.get("weights", owner=ANNA)))
    anna(lambda: held("buffer").share())
    assert carl(lambda: has_pattern(held("view")))
    with pytest.raises(ml.PermissionDeniedError):
        ben(read)
    assert shared.used() == (MiB if device == "cpu" else 2 * MiB)


def test_a_reader_changes_nothing(shared):
    anna, ben = shared.user(ANNA), shared.user(BEN)
    put_and_share(anna, "cpu", everyone=True)
    address = shared.daemon.address
    buffer_id = anna(lambda: held("buffer")._info.id)

    def call(method, request):
        return default.connector().session().call(method, request)

    for attempt in [
        lambda: ml.get("weights", owner=ANNA, writable=True),
        lambda: ml.open("weights", owner=ANNA, writable=True),
        lambda: ml.open("weights", owner=ANNA).swap_out(),
        lambda: ml.open("weights", owner=ANNA).share(),
        lambda: call("DeleteBuffer", pb.DeleteBufferRequest(id=buffer_id)),
        lambda: call("WriteBuffer", pb.WriteBufferRequest(id=buffer_id, data=b"x")),
        lambda: call("OpenBuffer", pb.OpenBufferRequest(id=buffer_id, writable=True)),
        lambda: ml.Client(address, tenant=f"{ANNA}/"),
    ]:
        with pytest.raises(ml.PermissionDeniedError):
            ben(attempt)

    def reopen_to_write():
        session, request = default.connector().session(), pb.OpenBufferRequest()
        request.id, request.need_descriptor = buffer_id, True
        session.call(
            "OpenBuffer", request, lambda _, f: os.open(f"/proc/self/fd/{f[0]}", os.O_RDWR)
        )

    with pytest.raises(PermissionError):
        ben(reopen_to_write)


def test_get_waits_until_it_is_shared_and_brings_it_back_from_disk(shared):
    anna, ben = shared.user(ANNA, tenant="lab"), shared.user(BEN)
    before = shared.daemon.stats()["requestCount"]
    ben.start(lambda: has_pattern(ml.get("weights", owner=f"{ANNA}/lab", timeout=60)))
    wait_until(lambda: shared.daemon.stats()["requestCount"] > before)
    put_and_share(anna, "cpu")
    anna(lambda: held("buffer").swap_out())
    assert not ben.done
    anna(lambda: held("buffer").share(TEAM))
    assert ben.result()


def test_a_reader_sees_nothing_that_the_segment_held_before_or_holds_later(shared, device):
    anna, ben = shared.user(ANNA), shared.user(BEN)
    size = 4096 if device == "cpu" else 2 * MiB

    def recycle():
        ml.put("secret", np.full(size, 7, "u1"), device=device)
        ml.delete("secret")
        value = {"a": np.ones(1, "u1"), "b": np.ones(1, "u1")}
        ml.put("open", value, device=device, persistent=False).share(everyone=True)

    def whole_segment():
        view = held("view")._owner
        block = ml.Block._over(view, view.mapping.address, size, not view.gpu, True)
        return np.unique(on_host(ml._internal.buffers.values.flat(block, None)), return_counts=True)

    def look():
        buffer = ml.open("open", owner=ANNA)
        hold("array", buffer.view())
        hold("view", buffer._connector.session().views[buffer._info.id, False].block())

    anna(recycle)
    ben(look)
    values, counts = ben(whole_segment)
    assert (values.tolist(), counts.tolist()) == ([0, 1], [size - 2, 2])
    anna(lambda: ml.delete("open"))
    ben(drop)
    shared.wait_for_used(0)
    wait_until(lambda: shared.daemon.pool_stats(device)["cachedBytes"] == 0, "it is never reused")


@pytest.mark.parametrize("kind", ["cpu_shared", "gpu0"])
def test_memory_is_cleared_before_it_changes_uid(box, need, kind):
    need("root", os.geteuid() == 0)
    box.serve(group=MEMBERS, cpu_capacity=8 * MiB, gpu_capacity=8 * MiB)
    anna, ben = (box.worker(prefix=becoming(uid)) for uid in (ANNA, BEN))
    anna(lambda: fill(ml.empty(8 * MiB, "u1", kind)).size)
    anna(lambda: default.connector().heap(kind).release_idle())
    assert box.daemon.pool_stats(kind)["cachedBytes"] == 8 * MiB
    assert not ben(lambda: on_host(ml.empty(8 * MiB, "u1", kind)).any())


def test_a_users_quota_covers_its_labels_and_only_an_administrator_changes_it(shared):
    refused = shared.cli_as(ANNA, "quota", ANNA, "cpu", "1GiB")
    assert refused.returncode == 1 and "only an administrator" in refused.stderr
    assert shared.cli_as(OPERATOR, "quota", ANNA, "cpu", "10MiB").returncode == 0

    first, second = shared.user(ANNA, tenant="one"), shared.user(ANNA, tenant="two")
    first(lambda: hold("x", ml.alloc(6 * MiB, "cpu")))
    with pytest.raises(ml.OutOfMemoryError, match=f"tenant {ANNA} has 4 MiB left"):
        second(lambda: ml.alloc(6 * MiB, "cpu"))
    assert re.search(rf"{ANNA}/one +cpu0 +6 MiB +none", shared.cli("quota").stdout)
    assert re.search(rf"{first.pid} +{ANNA}/one", shared.cli("ps").stdout)


def test_only_an_administrator_touches_anothers_names(shared):
    anna, ben = shared.user(ANNA), shared.user(BEN)
    anna(lambda: ml.put("private name", bytes(100 * MiB)) and hold("v", ml.get("private name")))
    with pytest.raises(ml.OutOfMemoryError, match=f"a buffer of tenant {ANNA}") as failure:
        ben(lambda: ml.alloc(100 * MiB, "cpu"))
    assert "private name" not in str(failure.value) + repr(failure.value.holders)

    for command in ["ls"], ["rm", "private name"]:
        refused = shared.cli_as(BEN, *command, "--tenant", f"{ANNA}/")
        assert refused.returncode == 1 and "only an administrator" in refused.stderr
    assert "stop it as that user" in shared.cli_as(BEN, "stop").stderr
    assert shared.cli_as(OPERATOR, "rm", "private name", "--tenant", f"{ANNA}/").returncode == 0
    assert anna(ml.list_buffers) == []


def test_the_sockets_are_the_groups(shared):
    address = shared.daemon.address
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [address, *address.iterdir()]}
    expected = {"run": 0o750, "grpc.sock": 0o660, "local.sock": 0o660, "lock": 0o600}
    assert modes.items() >= expected.items()
    with pytest.raises(ml.PermissionDeniedError, match="join its group"):
        shared.user(OUTSIDER)


def test_grpc_gives_stats_to_the_group_and_the_rest_for_a_token(shared, need):
    need("grpcurl")

    def grpcurl(method, body="{}", token=None):
        header = ["-H", f"authorization: Bearer {token}"] if token else []
        target = f"unix://{shared.daemon.address}/grpc.sock"
        command = ["grpcurl", "-plaintext", *header, "-d", body, target, f"memlease.v1.{method}"]
        return subprocess.run([*becoming(BEN), *command], capture_output=True, text=True)

    anna = shared.user(ANNA)
    put_and_share(anna, "cpu", group=TEAM)
    assert json.loads(grpcurl("StatsService/GetStats").stdout)["shared"]
    read = "MemoryService/ReadBuffer", json.dumps({"name": "weights", "owner": str(ANNA)})
    bens, carls = (shared.cli_as(uid, "token").stdout.strip() for uid in (BEN, CARL))
    assert "data" in json.loads(grpcurl(*read, bens).stdout)
    assert "has not shared" in grpcurl(*read, carls).stderr
    mixed = bens.partition(".")[0] + "." + carls.partition(".")[2]
    for token in None, "nonsense", mixed:
        assert "memlease token" in grpcurl(*read, token).stderr


def test_one_users_flood_leaves_room_for_another(box, need):
    need("root", os.geteuid() == 0)
    daemon = box.serve(prefix=["prlimit", "--nofile=600"], group=MEMBERS, gpu_capacity=0)
    anna, address = box.worker(prefix=becoming(ANNA)), daemon.address

    def flood():
        buffers = []
        with pytest.raises(ml.OutOfMemoryError, match="descriptors"):
            while True:
                buffers.append(ml.create(str(len(buffers)), pages.PAGE, "cpu"))
        with pytest.raises(ml.OutOfMemoryError):
            ml.Client(address)
        sockets = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(700)]
        for each in sockets:
            each.connect(str(address / "local.sock"))
        hold("sockets", (sockets, buffers))
        return len(buffers)

    assert anna(flood) > 100
    ben = box.worker(prefix=becoming(BEN))
    assert ben(lambda: ml.put("mine", b"fits", persistent=False) and bytes(ml.get("mine")))


def test_one_users_flood_over_grpc_leaves_room_for_another(box, need):
    need("root", os.geteuid() == 0)
    daemon = box.serve(prefix=["prlimit", "--nofile=600"], group=MEMBERS, gpu_capacity=0)
    anna = box.worker(prefix=becoming(ANNA), transport="grpc")
    address = daemon.address

    def leave_tickets():
        run = default.connector().session().channel.latest
        request = pb.OpenBufferRequest(name=ml.put("x", b"1", persistent=False).name)
        request.need_descriptor = True
        with pytest.raises(ml.OutOfMemoryError, match="wait to be fetched"):
            channel = run.transport._connect()
            while True:
                channel.call("OpenBuffer", request, metadata=[(LEASE_KEY, run.token)])

    def connect():
        hold("sockets", [socket.socket(socket.AF_UNIX) for _ in range(700)])
        for each in held("sockets"):
            each.connect(str(address / "grpc.sock"))
        assert held("sockets")[-1].recv(1) == b""

    def share(name):
        return ml.put(name, pattern(MiB), persistent=False) and has_pattern(ml.get(name))

    anna(leave_tickets)
    ben = box.worker(prefix=becoming(BEN), transport="grpc")
    assert ben(share, "first")
    anna(connect)
    assert box.worker(prefix=becoming(CARL), transport="grpc")(share, "second")
    assert ben(share, "third")


def test_users_and_what_they_share_outlast_a_restart(shared, device, transport):
    anna, ben, carl = map(shared.user, (ANNA, BEN, CARL))
    put_and_share(anna, device, group=TEAM)
    ben(lambda: hold("view", ml.get("weights", owner=ANNA)))
    shared.daemon.restart()
    assert ben(lambda: has_pattern(ml.get("weights", owner=ANNA)) and has_pattern(held("view")))
    with pytest.raises(ml.PermissionDeniedError):
        carl(lambda: ml.get("weights", owner=ANNA))
    with pytest.raises(ml.PermissionDeniedError):
        ben(lambda: ml.get("weights", owner=ANNA, writable=True))


def test_a_daemon_that_is_killed_as_it_opens_its_socket_turns_no_member_away(shared):
    daemon, anna = shared.daemon, shared.bare_worker(prefix=becoming(ANNA))
    address = daemon.address
    daemon.stop()
    die = "import os, socket; socket.socket.listen = lambda *_: os.kill(os.getpid(), 9)"
    with daemon.altered(die), pytest.raises(AssertionError):
        daemon.start()
    with pytest.raises(ml.DaemonUnavailableError):
        anna(lambda: LocalTransport(address).reach(0))
    daemon.start()


def test_an_unknown_user_in_the_config_changes_nothing_at_a_reload(box):
    config = box.folder / "memlease.toml"
    config.write_text('[tenants.root]\nquota = "8MiB"\n')
    daemon = box.serve(group=os.getegid(), gpu_capacity=0, config=config)
    config.write_text('[tenants.root]\nquota = "4MiB"\n[tenants.no-such-user]\nquota = 1\n')
    os.kill(daemon.pid, signal.SIGHUP)
    wait_until(lambda: "the quotas" in daemon.log)
    assert re.search("stay as they are: .*line 3: .*no user 'no-such-user'", daemon.log)
    assert [each["quotaBytes"] for each in daemon.stats()["tenants"]] == [8 * MiB]


def test_names_that_are_no_users_or_groups(box):
    client = box.client()
    buffer = client.put("x", b"1")
    for attempt, error, complaint in [
        (lambda: buffer.share("no such group"), ml.NotFoundError, "no group 'no such group'"),
        (lambda: buffer.share(True), TypeError, "name or number"),
        (lambda: buffer.share(-1), ValueError, "group's number"),
        (lambda: client.get("x", owner="no such\0user"), ml.NotFoundError, "no user"),
        (lambda: client.open("x", owner="0/a b"), ValueError, "tenant"),
    ]:
        with pytest.raises(error, match=complaint):
            attempt()
    assert bytes(box.client(tenant="other").get("x", owner=os.geteuid())) == b"1"


def test_each_user_has_groups_of_its_own_and_only_it_sees_their_names(shared):
    anna, ben, operator = map(shared.user, (ANNA, BEN, OPERATOR))
    anna(lambda: hold("group", ml.Group("secret", 2, 0)))
    assert ben(lambda: ml.Group("secret", 1, 0).all_gather(b"mine")) == [b"mine"]

    def names():
        return [(each["uid"], each["name"]) for each in ml.stats()["groups"]]

    assert anna(names) == operator(names) == [(ANNA, "secret")]
    assert ben(names) == [(ANNA, "")]


def test_an_awaited_get_takes_an_owner(shared):
    anna, ben = map(shared.user, (ANNA, BEN))
    put_and_share(anna, "cpu", group=TEAM)
    assert ben(lambda: has_pattern(asyncio.run(ml.aio.get("weights", owner=ANNA))))


def test_another_users_pickle_is_loaded_only_on_request(shared):
    anna, ben, root = shared.user(ANNA), shared.user(BEN), shared.worker(tenant=f"{ANNA}/")
    anna(lambda: ml.put("plain", {"a": [np.ones(1), "text"]}).share(everyone=True))
    anna(lambda: ml.put("pickled", range(3)).share(everyone=True))
    assert ben(lambda: ml.get("plain", owner=ANNA)["a"][1]) == "text"
    for worker, read in [
        (ben, lambda **how: ml.get("pickled", owner=ANNA, **how)),
        (ben, lambda **how: next(ml.watch("pickled", owner=ANNA, **how)).value),
        (root, lambda **how: ml.get_or_create("pickled", list, **how)),
    ]:
        with pytest.raises(ml.PermissionDeniedError, match="allow_pickle"):
            worker(read)
        assert worker(lambda read=read: read(allow_pickle=True)) == range(3)
    assert anna(lambda: ml.get("pickled")) == range(3)
    anna(lambda: ml.delete("plain") or ml.delete("pickled"))


def test_no_other_user_can_map_a_table_even_when_a_value_in_it_is_shared(shared):
    anna, ben = shared.user(ANNA), shared.user(BEN)
    anna(tables.open_table)
    anna(lambda: [ml.put(name, name.encode() * 16) for name in ("secret", "public")] and None)
    assert anna(tables.is_in_table, "public")
    table = anna(tables.call, None, "OpenTable", pb.OpenTableRequest(size_bytes=96))
    for buffer_id in table.directory_id, table.slab_id:
        with pytest.raises(ml.PermissionDeniedError):
            ben(tables.call, None, "OpenBuffer", pb.OpenBufferRequest(id=buffer_id))
    before = shared.daemon.stats()["requestCount"]
    ben.start(lambda: ml.get("secret", owner=ANNA, timeout=0.5))
    wait_until(lambda: shared.daemon.stats()["requestCount"] > before)
    assert anna(tables.is_in_table, "secret")  # So the wait does not slow its owner down.
    with pytest.raises(ml.PermissionDeniedError):
        ben.result()
    anna(lambda: ml.open("public").share(everyone=True))

    def read_whole_segment():
        request = pb.OpenBufferRequest(name="public", owner=f"{ANNA}/", need_descriptor=True)
        return tables.call(None, "OpenBuffer", request, lambda _, fds: os.pread(fds[0], MiB, 0))

    assert ben(read_whole_segment).rstrip(b"\0") == b"public" * 16
    anna(lambda: [ml.delete(each.name) for each in ml.list_buffers()])


def test_a_user_sees_no_other_users_names_in_any_listing_or_event(shared):
    def work():
        hold("view", ml.put("secret buffer", pattern(2 * MiB)).view())
        ml.put("secret spare", pattern(2 * MiB)).swap_out()
        ml.region("secret region", "cpu")
        with pytest.raises(ml.BarrierError):
            ml.Group("secret group", 2, 0).barrier(timeout=0.01)
        with pytest.raises(ml.OutOfMemoryError):
            ml.alloc(127 * MiB, "cpu")

    anna, ben = shared.user(ANNA, env={"RANK": "secret"}), shared.user(BEN)
    anna(work)
    with pytest.raises(ml.OutOfMemoryError, match=f"a buffer .* pinned by pid {anna(os.getpid)}"):
        ben(lambda: ml.alloc(127 * MiB, "cpu"))
    listings = [("ls", "--all"), ("ps",), ("events",), ("events", "--tenant", f"{ANNA}/")]
    for listing in listings:
        seen, shown = (shared.cli_as(uid, *listing, "--json") for uid in (BEN, OPERATOR))
        assert seen.returncode == 0 and "secret" not in seen.stdout and "secret" in shown.stdout
    assert "cannot allocate 127 MiB" in shared.cli_as(BEN, "events").stdout
    assert "secret group" in shared.cli_as(ANNA, "events").stdout
    assert shared.cli_as(BEN, "describe", "secret buffer", "--tenant", f"{ANNA}/").returncode == 1
    assert (
        "deleted 2 buffers" in shared.cli_as(OPERATOR, "rm", "--all", "--tenant", f"{ANNA}/").stdout
    )
