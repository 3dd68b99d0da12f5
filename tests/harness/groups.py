"""Coordinators, and nodes whose ranks are the test's own threads or its workers."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil

import memlease as ml
from harness import TIMEOUT, wait_until
from harness.inside import hold
from memlease_common.groups import page_files

HOST = "127.0.0.1"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in listeners]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class EtcdCluster:
    """Real members. `tls` is a certificate for `host` and its key, which clients must show too."""

    def __init__(self, directory, count=1, host=HOST, prefix=(), tls=None):
        self._directory, self._prefix, self._tls = directory, prefix, tls
        ports = free_ports(2 * count)
        self.addresses = [f"{host}:{port}" for port in ports[:count]]
        self._peers = [f"http://{HOST}:{port}" for port in ports[count:]]
        self._urls = [f"http{'s' * bool(tls)}://{address}" for address in self.addresses]
        self.coordinator = f"etcd://{self.addresses[0]}"
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self, **more):
        for index, (url, peer) in enumerate(zip(self._urls, self._peers, strict=True)):
            flags = {
                "name": index,
                "data-dir": self._directory / f"etcd{index}",
                "listen-client-urls": url,
                "advertise-client-urls": url,
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": ",".join(f"{n}={each}" for n, each in enumerate(self._peers)),
                **more,
            }
            if self._tls:
                certificate, key = self._tls
                flags |= {"cert-file": certificate, "key-file": key}
                flags |= {"trusted-ca-file": certificate, "client-cert-auth": "true"}
            command = [*self._prefix, "etcd", *(f"--{key}={each}" for key, each in flags.items())]
            env = {"PATH": os.environ["PATH"]}  # With no web proxy.
            with (self._directory / f"etcd{index}.log").open("w") as log:
                self.processes.append(subprocess.Popen(command, stderr=log, env=env))
        wait_until(lambda: self.control("endpoint", "health").returncode == 0, "etcd to start")
        return self

    def control(self, *arguments):
        alive = [url for url, p in zip(self._urls, self.processes, strict=True) if p.poll() is None]
        command = [*self._prefix, "etcdctl", f"--endpoints={','.join(alive)}", *arguments]
        if self._tls:
            command += [
                f"--cacert={self._tls[0]}",
                f"--cert={self._tls[0]}",
                f"--key={self._tls[1]}",
            ]
        env = {"PATH": os.environ["PATH"]}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=TIMEOUT)

    def leader(self):
        """Its index, while all are up."""
        report = json.loads(self.control("endpoint", "status", "--write-out=json").stdout)
        statuses = [each["Status"] for each in report]
        return [each["header"]["member_id"] for each in statuses].index(statuses[0]["leader"])

    def keys(self):
        result = self.control("get", "", "--from-key", "--keys-only")
        assert result.returncode == 0, result.stderr
        return result.stdout.split()


class Job:
    """One group's ranks. With a coordinator, ranks 0 and 1 are on one node, 2 and 3 on the next."""

    def __init__(self, box, coordinator=None):
        self.box, self.coordinator = box, coordinator
        self.name = f"job/{secrets.token_hex(4)}"
        self.threads = ThreadPoolExecutor(64)
        self._groups = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for group in self._groups:
            group.close()
        self.threads.shutdown()

    def node(self, rank):
        return self.box.folder / f"node{rank // 2 if self.coordinator else 0}"

    def rank(self, rank, size, node=None):
        """In the test's process."""
        with mock.patch.dict(os.environ, MEMLEASE_ADDRESS=str(node or self.node(rank))):
            self._groups.append(ml.Group(self.name, size, rank, coordinator=self.coordinator))
        return self._groups[-1]

    def ranks(self, size, only=None):
        return [self.rank(rank, size) for rank in only or range(size)]

    def worker(self, rank, size, env=(), prefix=(), node=None):
        """A new process, which holds its rank as "group"."""
        worker = self.box.bare_worker(
            {"MEMLEASE_ADDRESS": str(node or self.node(rank)), **dict(env)}, prefix
        )
        name, coordinator = self.name, self.coordinator
        worker(lambda: hold("group", ml.Group(name, size, rank, coordinator=coordinator)))
        return worker

    def start(self, groups, call=ml.Group.barrier):
        return [self.threads.submit(call, group) for group in groups]

    def run(self, groups, call=ml.Group.barrier):
        return [future.result(4 * TIMEOUT) for future in self.start(groups, call)]

    def seen_from(self, rank):
        return next(
            (each for each in page_files.show(self.node(rank)) if each.name == self.name), None
        )

    def until_waiting(self, *ranks):
        for rank in ranks:
            wait_until(lambda rank=rank: rank in self.seen_from(rank).waiting_ranks)


def failure_of(futures):
    """The error that all of them raise."""
    errors = [future.exception(TIMEOUT) for future in futures]
    assert all(isinstance(error, ml.BarrierError) for error in errors), errors
    assert len({(str(error), tuple(error.missing_ranks)) for error in errors}) == 1, errors
    return errors[0]
