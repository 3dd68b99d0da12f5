"""Starting, finding, inspecting and stopping a daemon, and its gRPC as others see it."""

import json
import os
import re
import signal
import stat
import subprocess

import grpc
import psutil
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_status import rpc_status

import memlease as ml
from harness import MiB, wait_until
from harness.daemon import cli
from harness.inside import hold
from memlease.v1 import memory_pb2, memory_pb2_grpc, stats_pb2, stats_pb2_grpc
from memlease_common import runtime

pytestmark = pytest.mark.operations


def test_the_demo_runs_on_the_gpu_if_there_is_one_and_says_which(box, device):
    env = box.env(MEMLEASE_QUOTA="8MiB", MEMLEASE_STATE_DIR=str(own := box.folder / "own"))
    result = cli("demo", env=env | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))
    assert result.returncode == 0 and not own.exists(), result.stderr
    assert result.stdout.startswith("Using the host" if device == "cpu" else "Using the GPU")
    story = " ".join(result.stdout.replace("|", "").split())
    (pid,) = re.findall(r"which is pid (\d+), leaked", story)
    for claim in (
        "A copy each would take 96 MiB. Memory in use is 3[24] MiB",
        f"The oldest moved to {'disk' if device == 'cpu' else 'pinned_host'}",
        f"OutOfMemoryError: cannot allocate 56 MiB .* Held by pid {pid} ",
        "BarrierError: group 'demo' is broken: rank 0 died",
        "fell from (128|130) MiB to 3[24] MiB",
        rf" eviction .* refusal .* death \S+ pid {pid} ",
        r" barrier \S+ group 'demo'",
        "every byte was right",
    ):
        assert re.search(claim, story), story


def test_stats_and_ps_show_a_worker(box):
    worker = box.worker(tenant="team.a")
    worker(lambda: hold("block", ml.alloc(3 * MiB, "cpu")))

    printed = json.loads(box.cli("stats", "--json").stdout)
    assert printed["daemonPid"] == box.daemon.pid
    (lease,) = printed["leases"]
    assert (lease["pid"], lease["tenant"], lease["liveBytes"]) == (worker.pid, "team.a", "3145728")
    assert printed["devices"][0]["name"] == "cpu0"
    assert printed["devices"][0]["swappedBytes"] == "0"

    def outline(value):
        if isinstance(value, dict):
            return {key: outline(each) for key, each in value.items()}
        return [outline(each) for each in value] if isinstance(value, list) else None

    returned = worker(ml.stats)
    assert outline(returned) == outline(printed)
    assert returned["leases"][0]["reservedBytes"] == 3 * MiB
    assert re.search(r"cpu0 +128 MiB +3 MiB", box.cli("stats").stdout)
    assert re.search(rf"{worker.pid} +team.a +3 MiB +3 MiB", box.cli("ps").stdout)


def test_a_second_daemon_refuses_and_harms_nothing(box, transport):
    daemon = box.serve(gpu_capacity=0)
    box.client().put("swapped", b"safe").swap_out()
    second = cli("serve", "--runtime-dir", daemon.address, "--swap-dir", daemon.swap_dir)
    assert second.returncode == 1
    assert "is running at" in second.stderr and "Traceback" not in second.stderr
    assert bytes(box.client().get("swapped")) == b"safe"


def test_health_and_stop(box):
    daemon = box.serve(gpu_capacity=0)
    assert box.cli("health").returncode == 0
    assert cli("stop", "--runtime-dir", daemon.address).returncode == 0
    assert daemon.process.wait(30) == 0
    for command in ["health", "--timeout", "0"], ["stop"], ["stats"]:
        result = box.cli(*command)
        assert result.returncode == 1
        assert result.stderr.startswith("memlease: no daemon answers")


def test_sigterm_answers_those_who_wait(box, transport):
    daemon, worker = box.serve(gpu_capacity=0), box.worker()
    before = daemon.stats()["requestCount"]
    worker.start(lambda: ml.get("never", timeout=99))
    wait_until(lambda: daemon.stats()["requestCount"] > before)
    assert daemon.stop() == 0
    with pytest.raises(ml.DaemonUnavailableError):
        worker.result()


def test_the_runtime_directory_is_private(box):
    address = box.client() and box.daemon.address
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in [address, *address.iterdir()]}
    assert modes == {"run": 0o700, "leases": 0o700} | dict.fromkeys(
        ["grpc.sock", "local.sock", "lock"], 0o600
    )


def test_a_runtime_directory_with_odd_characters(box, transport):
    address = box.folder / "a b%41?#é"
    daemon = box.serve(runtime_dir=address, gpu_capacity=0)
    assert box.client().stats()["daemonPid"] == daemon.pid
    assert (address / "grpc.sock").exists()


def test_settings_that_cannot_work_are_explained(box):
    (box.folder / "typo.toml").write_text("cpu_capcity = 1\n")
    (box.folder / "file").touch()
    base = ["--runtime-dir", box.folder / "run", "--swap-dir", box.folder / "swap"]
    for arguments, complaint in [
        (["--runtime-dir", box.folder / ("x" * 100)], "too long"),
        (["--runtime-dir", box.folder / "file"], "cannot use the runtime directory"),
        (["--swap-dir", box.folder / "file"], "cannot make the swap directory"),
        (["--config", box.folder / "typo.toml"], "did you mean cpu_capacity?"),
        (["--cpu-capacity", "-1"], "--cpu-capacity cannot be '-1'"),
    ]:
        result = cli("serve", *base, *arguments)
        assert result.returncode != 0
        assert complaint in result.stderr and "Traceback" not in result.stderr
    with pytest.raises(ValueError, match="too long"):
        ml.Client(box.folder / ("x" * 100))


def test_capacities_come_from_the_file_the_environment_and_the_machine(box):
    (box.folder / "memlease.toml").write_text('swap_capacity = "3 MiB"\n')
    unset = dict.fromkeys(["cpu_capacity", "pinned_capacity"])
    env = {"MEMLEASE_PINNED_CAPACITY": "5MiB"}
    daemon = box.serve(env, config=box.folder / "memlease.toml", **unset)
    assert daemon.pool_stats("disk")["capacityBytes"] == 3 * MiB
    assert daemon.pool_stats("pinned_host")["capacityBytes"] == 5 * MiB
    assert 0 < daemon.pool_stats("cpu")["capacityBytes"] <= psutil.virtual_memory().total / 2


@pytest.mark.standin
@pytest.mark.parametrize(("flag", "capacity"), [(None, 1536), ("0.5", 1024), ("1TiB", 2048)])
def test_a_gpus_capacity_leaves_headroom_by_default(box, flag, capacity):
    assert box.serve(gpu_capacity=flag).pool_stats("gpu3")["capacityBytes"] == capacity * MiB


def test_first_use_starts_one_private_daemon_which_leaves_when_idle_and_empty(box, need):
    need("no system daemon", not runtime.is_locked(runtime.SYSTEM_RUNTIME_DIR))
    env = {
        "MEMLEASE_ADDRESS": "",
        "MEMLEASE_RUNTIME_DIR": str(box.folder / "memlease"),
        "MEMLEASE_SWAP_DIR": str(box.folder / "swap"),
        "MEMLEASE_IDLE_EXIT": "1",
    }
    workers = [box.bare_worker(env) for _ in range(3)]
    for worker in workers:
        worker.start(lambda: ml.stats()["daemonPid"])
    (pid,) = {worker.result() for worker in workers}
    try:
        workers[0](lambda: ml.put("kept", b"x") and None)
        for worker in workers:
            worker.kill()
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(pid).wait(1.5)
        assert cli("rm", "kept", env=os.environ | env).returncode == 0
        wait_until(lambda: not runtime.is_locked(box.folder / "memlease"))
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise


def test_a_private_daemon_that_cannot_start_says_why(box, need):
    need("no system daemon", not runtime.is_locked(runtime.SYSTEM_RUNTIME_DIR))
    worker = box.bare_worker(
        {
            "MEMLEASE_ADDRESS": "",
            "MEMLEASE_RUNTIME_DIR": str(box.folder / "memlease"),
            "MEMLEASE_CPU_CAPACITY": "lots",
        }
    )
    with pytest.raises(ml.DaemonUnavailableError, match="MEMLEASE_CPU_CAPACITY cannot be 'lots'"):
        worker(ml.stats)


async def services_of(channel, version="v1"):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    )
    (body,) = [each async for each in stub(iter([request.SerializeToString()]))]
    response = reflection_pb2.ServerReflectionResponse.FromString(body)
    names = [service.name for service in response.list_services_response.service]
    return [name.removeprefix("memlease.v1.") for name in names if name.startswith("memlease")]


async def test_grpc_has_reflection_health_and_error_details(box):
    async with grpc.aio.insecure_channel(f"unix:{box.daemon.address}/grpc.sock") as channel:
        assert await services_of(channel) == ["BarrierService", "MemoryService", "StatsService"]
        assert await services_of(channel, "v1alpha") == await services_of(channel)
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING

        request = memory_pb2.CreateBufferRequest(name="huge", size_bytes=1 << 50)
        call = memory_pb2_grpc.MemoryServiceStub(channel).CreateBuffer(request)
        assert await call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        info = error_details_pb2.ErrorInfo()
        assert (await rpc_status.aio.from_call(call)).details[0].Unpack(info)
        assert (info.reason, info.domain) == ("OUT_OF_MEMORY", "memlease")
        assert info.metadata["requested_bytes"] == str(1 << 50)


def test_every_service_that_reflection_lists_is_described(box, need):
    need("grpcurl")
    command = ["grpcurl", "-plaintext", f"unix://{box.daemon.address}/grpc.sock", "describe"]
    described = subprocess.check_output(command, text=True)
    for version in "v1", "v1alpha":
        assert f"stream .grpc.reflection.{version}.ServerReflectionRequest" in described


async def test_tcp_serves_barriers_and_stats_and_never_memory(box):
    daemon = box.serve(listen="127.0.0.1:0", gpu_capacity=0)
    target = re.search(r"127\.0\.0\.1:\d+", daemon.log)[0]
    async with grpc.aio.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        assert await services_of(channel) == ["BarrierService", "StatsService"]
        stats = await stats_pb2_grpc.StatsServiceStub(channel).GetStats(stats_pb2.GetStatsRequest())
        assert stats.daemon_pid == daemon.pid
        call = memory_pb2_grpc.MemoryServiceStub(channel).ListBuffers(
            memory_pb2.ListBuffersRequest()
        )
        assert await call.code() is grpc.StatusCode.UNIMPLEMENTED

    taken = cli(
        "serve", "--runtime-dir", box.folder / "2", "--swap-dir", box.folder, "--listen", target
    )
    assert taken.returncode == 1 and "cannot listen" in taken.stderr


def test_grpcurl_prints_an_errors_details(box, need):
    need("grpcurl")
    target = f"unix://{box.daemon.address}/grpc.sock"
    command = ["grpcurl", "-plaintext", "-d", '{"name": "absent"}', target]
    result = subprocess.run(
        [*command, "memlease.v1.MemoryService/GetBuffer"], capture_output=True, text=True
    )
    assert result.returncode == 64 + grpc.StatusCode.NOT_FOUND.value[0]
    assert '"reason": "NOT_FOUND"' in result.stderr


def test_stats_name_the_kinds_of_event_as_the_command_does(box):
    both = box.client().stats(), json.loads(box.cli("stats", "--json").stdout)
    ours, printed = ({each["kind"] for each in stats["eventTotals"]} for stats in both)
    assert ours == printed >= {"EVENT_KIND_LEASE_OPENED"}
