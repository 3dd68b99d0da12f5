"""Tenants' quotas and priorities, from the config file and changed live."""

import os
import re

import pytest

import memlease as ml
from harness import MiB
from harness.inside import fill, has_pattern, held, hold, pattern
from memlease.v1.memory_pb2 import SetQuotaRequest

CONFIG = """
[tenants.small]
quota = { all = "1MiB", gpu0 = "16 MiB", cpu = "16MiB" }

[tenants.precious]
priority = 5
"""


@pytest.fixture
def daemon(box):
    (box.folder / "memlease.toml").write_text(CONFIG)
    return box.serve(config=box.folder / "memlease.toml")


def test_one_quota_covers_a_tenants_leases_and_buffers(box, daemon, device):
    first, second, other = (box.worker(tenant=name) for name in ("small", "small", "other"))
    first(lambda: hold("block", ml.alloc(6 * MiB, device)))
    first(lambda: ml.put("x", pattern(6 * MiB), device=device) and hold("view", ml.get("x")))
    with pytest.raises(ml.OutOfMemoryError, match="tenant small has 4 MiB left") as caught:
        second(ml.alloc, 6 * MiB, device)
    assert (caught.value.cause, caught.value.free_bytes) == ("quota", 4 * MiB)
    assert other(lambda: ml.alloc(50 * MiB, device).size) == 50 * MiB
    first(ml.delete, "x")


def test_idle_memory_never_causes_a_quota_error(box, daemon, device):
    first, second = box.worker(tenant="small"), box.worker(tenant="small")

    def leave_things_idle():
        ml.put("x", pattern(4 * MiB), device=device, persistent=False)
        with ml.region("model", device) as region:
            hold("array", fill(ml.empty(4 * MiB, "uint8", device)))
        region.park()
        ml.alloc(8 * MiB, device).free()

    first(leave_things_idle)
    assert second(lambda: ml.alloc(16 * MiB, device).size) == 16 * MiB
    assert first(lambda: ml.region("model").wake() or has_pattern(held("array")))
    assert first(lambda: has_pattern(ml.get("x")))


def test_a_clients_own_quota_cannot_loosen_its_tenants(box, daemon):
    with pytest.raises(ml.OutOfMemoryError, match="quota of 16 MiB"):
        box.client(tenant="small", quota="1GiB").alloc("17MiB", "cpu")


def test_lowering_takes_back_what_is_idle_refuses_growth_and_kills_nobody(box, daemon, device):
    worker = box.worker(tenant="team")
    worker(lambda: hold("array", fill(ml.empty(20 * MiB, "uint8", device))))
    worker(lambda: ml.put("x", pattern(20 * MiB), device=device, persistent=False) and None)
    worker(lambda: ml.alloc(40 * MiB, device).free())

    shown = box.cli("quota", f"{os.geteuid()}/team", device, "10MiB").stdout
    assert re.search(r"team +\wpu0 +20 MiB +10 MiB +0", shown)
    assert box.used() == 20 * MiB
    assert worker(lambda: has_pattern(held("array")))
    assert worker(lambda: ml.alloc(MiB, device, failsafe=True)) is None

    worker.start(lambda: ml.alloc(4 * MiB, device, timeout=60).size)
    assert box.cli("quota", "team", device, "none").returncode == 0
    assert worker.result() == 4 * MiB
    assert worker(lambda: has_pattern(ml.get("x")))


@pytest.mark.parametrize("live", [False, True])
def test_a_higher_priority_moves_out_later(box, daemon, live):
    older = box.client(tenant="precious").put("x", pattern(50 * MiB), persistent=False)
    younger = box.client(tenant="plain").put("x", pattern(50 * MiB), persistent=False)
    if live:
        assert box.cli("quota", "plain", "all", "--priority", "6").returncode == 0
    box.client().alloc(50 * MiB, "cpu")
    assert [older.state, younger.state] == ["resident", "disk"][:: -1 if live else 1]


def test_over_grpc_and_for_the_tenant_with_no_label(box, daemon):
    box.transport = "grpc"
    client = box.client()
    request = SetQuotaRequest(device="cpu0", quota_bytes=MiB)
    client._connector.session().call("SetQuota", request)
    assert client.alloc(2 * MiB, "cpu", failsafe=True) is None
    uid = client.stats()["leases"][0]["tenant"]
    assert re.search(rf"{uid} +cpu0 +0 B +1 MiB", box.cli("quota", uid).stdout)
    box.cli("quota", uid, "cpu", "2MiB")
    assert client.alloc(2 * MiB, "cpu").size == 2 * MiB


def test_mistakes_on_the_command_line(box):
    for arguments, complaint in [
        (["nobody"], "has no memory or quota"),
        (["team", "cpu"], "give TENANT DEVICE"),
        (["team", "cpu", "lots"], "is not a size"),
        (["team", "gpu63", "1"], "has no device gpu63"),
        (["a team", "cpu", "1"], "cannot be a tenant"),
        (["team", "cpu", "--priority", "high"], "is not a priority"),
    ]:
        result = box.cli("quota", *arguments)
        assert result.returncode and complaint in result.stderr
