"""The daemon as a service, against systemd's side of the protocol."""

import os
import signal
import socket
import threading

import numpy as np
import pytest

import memlease as ml
from harness import MiB, tables, wait_until
from harness.inside import has_pattern, pattern
from memlease.v1.memory_pb2 import SetQuotaRequest
from memlease_common import wire

pytestmark = pytest.mark.operations

STORE = 6


class Systemd:
    """Like the real one, it drops what does not fit into its store, and does not say so."""

    def __init__(self, path):
        self.heard, self.stored = [], {}
        self.env = {"NOTIFY_SOCKET": str(path), "FDSTORE": str(STORE)}
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._sock.bind(str(path))
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        while (message := socket.recv_fds(self._sock, 4096, 8))[0]:
            said = dict(line.split("=", 1) for line in message[0].decode().splitlines())
            if "FDSTORE" in said and said["FDPOLL"] == "0" and len(self.stored) < STORE:
                self.stored[said["FDNAME"]] = message[1].pop()
            elif "FDSTOREREMOVE" in said:
                os.close(self.stored.pop(said["FDNAME"]))
            wire.close_all(message[1])
            self.heard += said

    def restart(self, daemon, number):
        status = daemon.stop(number)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(f"END{daemon.pid}=1".encode(), self.env["NOTIFY_SOCKET"])
        wait_until(lambda: f"END{daemon.pid}" in self.heard)
        daemon.start(stored=self.stored)
        return status

    def close(self):
        self._sock.shutdown(socket.SHUT_RDWR)
        wire.close_all(self.stored.values())


@pytest.fixture
def systemd(box):
    yield (systemd := Systemd(box.folder / "notify"))
    systemd.close()


def test_the_protocol_of_systemd(box, systemd):
    config = box.folder / "memlease.toml"
    config.write_text('[tenants.a]\nquota = "8MiB"\n[tenants.b]\nquota = "8MiB"\n')
    daemon = box.serve(systemd.env | {"WATCHDOG_USEC": "30000"}, config=config, gpu_capacity=0)
    wait_until(lambda: "READY" in systemd.heard and systemd.heard.count("WATCHDOG") > 2)
    assert daemon.pid == daemon.process.pid
    with box.client() as client:
        client.put("x", pattern(MiB))

    def quotas():
        tenants = daemon.stats()["tenants"]
        return {each["tenant"]: each["quotaBytes"] for each in tenants if "quotaBytes" in each}

    daemon.call("SetQuota", SetQuotaRequest(tenant="c", device="cpu0", quota_bytes=MiB))
    for text in '[tenants.a]\nquota = "4MiB"\n', "not TOML":
        config.write_text(text)
        ready = systemd.heard.count("READY")
        os.kill(daemon.pid, signal.SIGHUP)
        wait_until(lambda ready=ready: systemd.heard.count("READY") > ready)
        assert quotas() == {"a": 4 * MiB, "c": MiB}
    assert "RELOADING" in systemd.heard and "the quotas stay as they are" in daemon.log

    config.write_text('[tenants.a]\nquota = "2MiB"\n')
    assert systemd.restart(daemon, signal.SIGUSR2) == os.EX_TEMPFAIL
    assert "STOPPING" in systemd.heard and not daemon.swap_files()
    assert has_pattern(box.client().get("x")) and quotas() == {"a": 2 * MiB, "c": MiB}
    box.client().delete("x")
    wait_until(lambda: [*systemd.stored] == ["lock"])


def test_buffers_beyond_the_descriptor_store_outlast_a_kill(box, systemd, device):
    daemon, worker, count = box.serve(systemd.env), box.worker(), 3 * STORE

    def put():
        for seed in range(count):
            ml.put(str(seed), pattern([100, MiB][seed % 2], seed), device=device)

    def all_are_right():
        return all(has_pattern(ml.get(str(seed)), seed) for seed in range(count))

    worker(put)
    for _ in range(2):
        worker.kill()
        systemd.restart(daemon, signal.SIGKILL)
        worker = box.worker()
        assert worker(all_are_right)
    worker(lambda: [ml.delete(str(seed)) for seed in range(count)])
    wait_until(lambda: not daemon.swap_files())


def test_a_change_to_a_buffer_beyond_the_store_outlasts_a_kill(box, systemd):
    daemon = box.serve(systemd.env, gpu_capacity=0)
    with box.client() as client:
        for number in range(STORE + 1):
            client.put(str(number), pattern(MiB))
        before = set(daemon.swap_files())
        client.get(str(STORE), writable=True)[:] = pattern(MiB, 1)
    wait_until(lambda: not daemon.stats()["leases"] and set(daemon.swap_files()) - before)
    box.client().open(str(STORE)).swap_in()  # Which waits for the copy.
    systemd.restart(daemon, signal.SIGKILL)
    assert has_pattern(box.client().get(str(STORE)), 1)


def test_a_put_that_neither_the_store_nor_the_disk_can_keep_is_refused(box, systemd):
    box.serve(systemd.env, gpu_capacity=0, swap_capacity="1MiB")
    client = box.client()
    for number in range(STORE - 1):  # The lock has one place.
        client.put(str(number), pattern(2 * MiB))
    with pytest.raises(ml.OutOfMemoryError, match="descriptor store is full"):
        client.put("more", pattern(2 * MiB))
    assert len(client.list_buffers()) == STORE - 1


def test_a_service_with_no_store_supervises_itself_and_says_how_it_is(box, systemd):
    daemon = box.serve(systemd.env | {"FDSTORE": ""}, gpu_capacity=0)
    wait_until(lambda: "READY" in systemd.heard)
    with box.client() as client:
        client.put("x", pattern(MiB))
    daemon.restart()
    assert daemon.process.poll() is None and not systemd.stored
    assert daemon.stop(signal.SIGUSR2) == os.EX_TEMPFAIL
    daemon.start()
    assert "EXTEND_TIMEOUT_USEC" in systemd.heard and has_pattern(box.client().get("x"))


def test_small_values_that_return_from_disk_beyond_the_store_outlast_a_kill(box, systemd):
    daemon = box.serve(systemd.env, gpu_capacity=0, cpu_capacity=32 * MiB)
    with box.client() as client:
        tables.open_table(client)
        for name in "kept", "deleted", "changed":
            client.put(name, np.zeros(100, "u1"))
        client.alloc(32 * MiB - 128 * 1024, "cpu").free(direct=True)
        assert client.open("kept").state == "disk"
        for number in range(STORE):
            client.put(f"large {number}", pattern(2 * MiB))
        assert not client.get("kept").any()
        client.delete("deleted")
        client.get("changed", writable=True)[:] = 7
        client.put("new", np.ones(100, "u1"))
    wait_until(lambda: not daemon.stats()["leases"])
    box.client().open("changed").swap_in()  # Which waits for the copy.
    systemd.restart(daemon, signal.SIGKILL)
    client = box.client()
    assert [client.get(name)[99] for name in ("kept", "changed", "new")] == [0, 7, 1]
    assert "deleted" not in [each.name for each in client.list_buffers()]
