"""Coordinators that are late, die, or are cut off, and what keeps strangers from them."""

import http.server
import math
import os
import re
import signal
import subprocess
import sys
import threading
import warnings

import psutil
import pytest

import memlease as ml
from harness import TIMEOUT, scratch_directory, wait_until
from harness.daemon import cli
from harness.groups import HOST, EtcdCluster, Job, failure_of, free_ports
from harness.inside import held, hold
from memlease.v1.group_pb2 import Arrival, Join, MeetRequest, Payloads
from memlease.v1.stats_pb2 import GetStatsRequest
from memlease_common.transport.grpc_channel import TcpChannel
from memlease_server.relay.etcd_lease import EtcdLease

either = pytest.mark.parametrize(
    "kind", ["mm_server", pytest.param("etcd", marks=pytest.mark.slow)]
)


@pytest.fixture
def prepare(box, stack, need):
    """Gives a coordinator's address, and a function that starts it and gives its process."""

    def prepare(kind, host=HOST, prefix=(), tls=None):
        if kind == "etcd":
            need("etcd")
            etcd = stack.enter_context(EtcdCluster(box.folder, 1, host, prefix, tls))
            return etcd.coordinator, lambda: psutil.Process(etcd.start().processes[0].pid)

        def start():
            env = {key: value for key, value in os.environ.items() if key.startswith("MEMLEASE_")}
            caller = box.bare_worker(env, prefix)
            caller(ml.create_mm_server, host, port)
            return psutil.Process(caller.pid).children()[0]

        (port,) = free_ports(1)
        return f"{host}:{port}", start

    return prepare


@pytest.fixture(scope="module")
def address():
    return f"{HOST}:{ml.create_mm_server(HOST, 0)}"


@pytest.fixture(scope="module")
def certificates(need):
    """Two pairs of a certificate and its key, each its own authority."""
    need("openssl")
    with scratch_directory() as folder:
        pairs = [(folder / f"{name}.pem", folder / f"{name}.key") for name in ("ours", "other")]
        for certificate, key in pairs:
            command = [
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:P-256",
                "-nodes",
            ]
            command += ["-subj", f"/CN={key.stem}", "-addext", f"subjectAltName=IP:{HOST}"]
            subprocess.run(
                [*command, "-out", certificate, "-keyout", key], check=True, capture_output=True
            )
        yield pairs


def stats_at(address):
    return TcpChannel(address).call("GetStats", GetStatsRequest(), timeout=TIMEOUT)


def relay_of(worker):
    (relay,) = psutil.Process(worker.pid).children()
    return relay


@either
def test_a_coordinator_that_is_late_is_awaited_and_one_that_dies_fails_every_waiter(
    box, prepare, monkeypatch, kind
):
    monkeypatch.setenv("MEMLEASE_TIMEOUT", "3")
    coordinator, start = prepare(kind)
    with Job(box, coordinator) as job:
        early = job.rank(0, 3)
        wait_until(early._member.page.unreachable_reason, "the relay to have tried")
        with pytest.raises(ml.BarrierError, match=r"does not answer \(no (memlease|etcd)"):
            early.barrier(0)
        groups = job.ranks(3)
        waiters = job.start(groups)
        server = start()
        assert [waiter.result(TIMEOUT) for waiter in waiters] == [None] * 3

        waiters = job.start(groups[1:])
        job.until_waiting(1, 2)
        server.kill()
        assert [failure_of([waiter]).missing_ranks for waiter in waiters] == [[2], [0, 1]]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_daemon_that_stops_just_after_a_release_leaves_nobody_waiting(box, number):
    daemon = box.serve(listen=f"{HOST}:0", gpu_capacity=0)
    with Job(box, re.search(rf"{HOST}:\d+", daemon.log)[0]) as job:
        *groups, last = job.ranks(3)
        waiters = job.start(groups)
        last.barrier()
        daemon.stop(number)
        errors = {type(waiter.exception(TIMEOUT)) for waiter in waiters}
        assert errors <= {type(None)} | ({ml.BarrierError} if number == signal.SIGKILL else set())
        assert "cannot go on with the coordinator" in str(failure_of(job.start(groups)))
    assert "Traceback" not in daemon.log and "anyone" not in daemon.log


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lost"), [("mm_server", 2), ("etcd", 2), ("etcd", 0)])
def test_a_node_that_is_lost_whole_is_named(box, prepare, kind, lost):
    coordinator, start = prepare(kind)
    start()
    with Job(box, coordinator) as job:
        members = {  # Over etcd the first node leads.
            rank: job.worker(rank, 4, {"MEMLEASE_TIMEOUT": "3"})
            if rank == lost
            else job.rank(rank, 4)
            for rank in (0, 2)
        }
        # One more comes to the lost node, after the other has last heard of it.
        assert job.rank(lost + 1, 4)._member.admitted
        waiters = job.start([members[2 - lost]])
        relay_of(members[lost]).kill()
        assert failure_of(waiters).missing_ranks == [lost, lost + 1]
        with pytest.raises(ml.BarrierError, match="relay has died"):
            members[lost](lambda: held("group").barrier())


@pytest.mark.parametrize("how", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
def test_a_group_survives_the_loss_of_the_etcd_member_that_it_was_given(box, need, how):
    need("etcd")
    with EtcdCluster(box.folder, 3) as etcd:
        index = etcd.start().leader()
        with Job(box, f"etcd://{etcd.addresses[index]}") as job:
            groups = job.ranks(3)
            waiters = job.start(groups[:2])
            job.until_waiting(0, 1)
            getattr(psutil.Process(etcd.processes[index].pid), how)()
            groups[2].barrier(TIMEOUT)
            assert [waiter.result(TIMEOUT) for waiter in waiters] == [None, None]
            assert job.run(groups, lambda group: group.broadcast(b"on")) == [b"on"] * 3
        etcd.processes[index].kill()
        etcd.processes[index].wait()
        wait_until(lambda: not etcd.keys(), "etcd to be empty")
        with Job(box, "etcd://" + ",".join(etcd.addresses[index:] + etcd.addresses[:index])) as job:
            assert job.run(job.ranks(2)) == [None, None]


def test_a_watch_may_be_the_last_answer_on_its_connection():
    class Stopping(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"result":{"events":[{"kv":{"key":"aw==","mod_revision":2}}]}}')

    with http.server.HTTPServer((HOST, 0), Stopping) as member:
        threading.Thread(target=member.handle_request, daemon=True).start()
        assert next(EtcdLease(f"etcd://{HOST}:{member.server_port}").watch("k", 1)) == ("k", b"")


@either
@pytest.mark.slow
def test_a_partition_fails_both_sides_and_they_meet_again_when_it_heals(
    box, hosts, prepare, monkeypatch, kind
):
    def meet(timeout):
        try:
            return held("group").barrier(timeout)
        except ml.BarrierError as error:
            return error.missing_ranks

    def rebuild():
        (old := held("group")).close()
        hold("group", ml.Group(old.name, old.size, old.rank, coordinator=old.coordinator))

    near, far, set_cable = hosts
    env = {"MEMLEASE_TIMEOUT": "3", "MEMLEASE_NETWORK_TOKEN": "secret"}
    for key, value in env.items():
        monkeypatch.setenv(key, value)
    coordinator, start = prepare(kind, "192.0.2.1", near)
    start()
    job = Job(box, coordinator)
    workers = [job.worker(0, 2, env, near), job.worker(1, 2, env, far, job.node(2))]

    def everyone(*timeouts):
        started = [worker.start(meet, each) for worker, each in zip(workers, timeouts, strict=True)]
        return [worker.result() for worker in started]

    # With no timeout, each side finds out by itself. With one, it does not wait for that.
    for timeout in math.inf, 0.1:
        assert everyone(TIMEOUT, TIMEOUT) == [None, None]
        set_cable("down")
        assert everyone(timeout, timeout) == [[1], [0]]
        set_cable("up")
        for worker in workers:
            worker(rebuild)
    assert everyone(TIMEOUT, TIMEOUT) == [None, None]


def test_a_relay_starts_without_numpy():
    modules = (f"memlease_server.relay.{each}" for each in ("__main__", "mm_client", "etcd_client"))
    check = f"import sys, {', '.join(modules)}; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


def test_a_round_costs_the_coordinator_one_message_from_each_node(box, address):
    with Job(box, address) as job:
        groups = [job.rank(rank, 16, job.node(rank % 2 * 2)) for rank in range(16)]
        before = stats_at(address).request_count
        job.run(groups, lambda group: [group.barrier() for _ in range(50)])
        assert 100 <= stats_at(address).request_count - before < 110  # Stragglers cost another.

        job.start(groups[1:])
        wait_until(lambda: stats_at(address).groups[0].missing_ranks == [0])
        shown = cli("groups", "--coordinator", address).stdout
        assert re.search(rf"{job.name} +16 +50 +1-15 +0 +\S+s +here", shown)


JOIN = MeetRequest(join=Join(name="bad", size=2, ranks=[0]))


@pytest.mark.parametrize(
    "requests",
    [
        [b"\xff"],
        [MeetRequest(arrival=Arrival(ranks=[0]))],
        [MeetRequest(join=Join(name="bad", size=2, ranks=[2]))],
        [MeetRequest(join=Join(name="bad", size=1 << 20, ranks=[0]))],
        [JOIN, MeetRequest(arrival=Arrival(ranks=[1]))],
        [
            JOIN,
            MeetRequest(arrival=Arrival(ranks=[0], payloads=Payloads(by_rank={0: bytes(65537)}))),
        ],
    ],
)
def test_a_node_that_makes_no_sense_is_told_so_and_is_forgotten(address, requests):
    channel = TcpChannel(address)
    channel.open("Meet", (r if isinstance(r, bytes) else r.SerializeToString() for r in requests))
    with pytest.raises(ValueError):
        while channel.read():
            pass
    assert "bad" not in [group.name for group in stats_at(address).groups]


def test_a_token_and_tls_keep_strangers_out(box, prepare, certificates, monkeypatch):
    (certificate, key), (other, other_key) = certificates
    monkeypatch.setenv("MEMLEASE_NETWORK_TOKEN", "open sesame")
    monkeypatch.setenv("MEMLEASE_TLS_CERT", str(certificate))
    monkeypatch.setenv("MEMLEASE_TLS_KEY", str(other_key))
    with pytest.raises(ml.Error, match="key of MEMLEASE_TLS_CERT"):
        ml.create_mm_server(HOST, 0)
    monkeypatch.setenv("MEMLEASE_TLS_KEY", str(key))
    coordinator, start = prepare("mm_server")
    start()
    port = int(coordinator.rpartition(":")[2])
    monkeypatch.delenv("MEMLEASE_TLS_CERT")
    monkeypatch.delenv("MEMLEASE_TLS_KEY")

    with pytest.raises(ml.BarrierError, match="TLS"):
        ml.group_barrier(HOST, port, 2, 0, timeout=0)
    monkeypatch.setenv("MEMLEASE_TLS_CA", str(key))
    with pytest.raises(ValueError, match=r"MEMLEASE_TLS_CA cannot be .* no certificate"):
        ml.group_barrier(HOST, port, 2, 0)
    monkeypatch.setenv("MEMLEASE_TLS_CA", str(other))
    with pytest.raises(ml.BarrierError, match="certificate verify failed"):
        ml.group_barrier(HOST, port, 2, 0)
    monkeypatch.setenv("MEMLEASE_TLS_CA", str(certificate))

    with Job(box, coordinator) as job:
        monkeypatch.setenv("MEMLEASE_NETWORK_TOKEN", "open barley")
        for call in (
            lambda: job.rank(0, 2),
            lambda: stats_at(coordinator),
            lambda: ml.group_barrier(HOST, port, 2, 0),
        ):
            with pytest.raises(ml.PermissionDeniedError, match="MEMLEASE_NETWORK_TOKEN"):
                call()
        monkeypatch.setenv("MEMLEASE_NETWORK_TOKEN", " open sesame\r\n")
        assert job.run(job.ranks(2)) == [None, None]
        assert job.run([0, 1], lambda rank: ml.group_barrier(HOST, port, 2, rank)) == [None, None]


@pytest.mark.slow
def test_etcd_over_tls_with_a_client_certificate(box, prepare, certificates, monkeypatch):
    certificate, key = certificates[0]
    coordinator, start = prepare("etcd", tls=(certificate, key))
    start()
    for name, path in {"CA": certificate, "CERT": certificate, "KEY": key}.items():
        monkeypatch.setenv(f"MEMLEASE_TLS_{name}", str(path))
    with Job(box, coordinator) as job:
        assert job.run(job.ranks(3), lambda group: group.broadcast(b"id")) == [b"id"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("trusted", "remedy"), [(1, "MEMLEASE_TLS_CA"), (0, "MEMLEASE_TLS_CERT")])
def test_a_certificate_that_fails_with_etcd_is_explained(
    box, prepare, certificates, monkeypatch, trusted, remedy
):
    coordinator, start = prepare("etcd", tls=certificates[0])
    start()
    monkeypatch.setenv("MEMLEASE_TLS_CA", str(certificates[trusted][0]))
    with Job(box, coordinator) as job, pytest.raises(ml.PermissionDeniedError, match=remedy):
        job.rank(0, 2).barrier(TIMEOUT)


def fill(etcd):
    """Until it raises its alarm, after which it refuses even the smallest write."""
    wait_until(lambda: "space exceeded" in etcd.control("put", "filler", "x" * 100_000).stderr)


def demand_users(etcd):
    for command in "user add root:secret", "user grant-role root root", "auth enable":
        assert etcd.control(*command.split()).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "kind", "remedy"),
    [(fill, ml.BarrierError, "alarm disarm"), (demand_users, ml.PermissionDeniedError, "a user")],
)
def test_etcds_refusal_reaches_every_node_with_its_remedy(box, need, spoil, kind, remedy):
    need("etcd")
    with EtcdCluster(box.folder) as etcd:
        etcd.start(**{"quota-backend-bytes": 1 << 20})
        with Job(box, etcd.coordinator) as job:
            groups = job.ranks(3)
            job.run(groups)
            spoil(etcd)
            assert remedy in str(failure_of(job.start(groups[:2])))
            # That node led. The other has had nothing to send.
            wait_until(lambda: not (seen := job.seen_from(2)) or seen.failure)
            assert remedy in str(failure_of(job.start(groups[2:])))
        with Job(box, etcd.coordinator) as job, pytest.raises(kind, match=remedy):
            job.rank(0, 2).barrier(TIMEOUT)


def test_listening_beyond_loopback_with_no_token_draws_a_warning(box, hosts):
    def warnings_for(host):
        with warnings.catch_warnings(record=True) as caught:
            ml.create_mm_server(host, 0)
        return [str(each.message) for each in caught]

    worker = box.bare_worker(prefix=hosts[0])
    assert worker(warnings_for, HOST) == []
    assert "MEMLEASE_NETWORK_TOKEN" in worker(warnings_for, "0.0.0.0")[0]
    worker(lambda: os.environ.update(MEMLEASE_NETWORK_TOKEN="secret"))
    assert worker(warnings_for, "192.0.2.1") == []
    daemon = box.serve(prefix=hosts[0], listen="0.0.0.0:0", gpu_capacity=0)
    assert "anyone who can reach" in daemon.log
