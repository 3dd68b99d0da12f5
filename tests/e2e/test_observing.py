"""Events, metrics, logs, `top`, `trace` and `doctor`."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.daemon import MEMLEASE, cli
from harness.inside import held, hold, pattern
from memlease.v1 import stats_pb2 as pb
from memlease_server.core.events import Events, Kind
from memlease_server.core.scheduler import Scheduler

pytestmark = pytest.mark.operations

RULES = Path(__file__).parents[2] / "deploy/prometheus"
NASTY = '[red]\x1b[2J"\n'


def do_everything(client):
    client.put(NASTY, pattern(MiB)).swap_out()
    client.get(NASTY)
    client.delete(NASTY)
    with client.region("model", "cpu") as region:
        _block = client.alloc(2 * MiB, "cpu")
    region.sleep()
    region.wake()
    assert client.alloc(2**62, "cpu", failsafe=True) is None
    client.close()


def test_watch_streams_each_event_to_grpcurl(box, need):
    need("grpcurl")
    daemon = box.serve(gpu_capacity=0)
    command = ["grpcurl", "-plaintext", f"unix://{daemon.address}/grpc.sock"]
    command.append("memlease.v1.StatsService/Watch")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert watcher.stdout.readline() == "{\n"  # The first response has no events.
            do_everything(box.client())
            kinds = []
            while "LEASE_ENDED" not in kinds:
                kinds += re.findall(r"EVENT_KIND_(\w+)", watcher.stdout.readline())
        finally:
            watcher.kill()
    assert " ".join(kinds) == (
        "LEASE_OPENED BUFFER_PUBLISHED SWAPPED_OUT SWAPPED_IN BUFFER_DELETED REGION_SLEPT "
        "REGION_WOKE OUT_OF_MEMORY LEASE_ENDED"
    )
    (swap,) = daemon.call("Watch", pb.WatchRequest(after_sequence=3)).events[:1]
    assert (swap.name, swap.size_bytes, swap.device, swap.detail) == (NASTY, MiB, "cpu0", "disk")
    assert swap.duration_seconds > 0


def test_a_slow_watcher_gets_the_oldest_events_that_are_kept():
    events = Events(Scheduler(pytest.fail))
    for _ in range(10_500):
        events.note(Kind.LEASE_OPENED, None)
    with pytest.raises(StopIteration) as stop:
        events.after(0).send(None)
    assert [event.sequence for event in stop.value.value] == [*range(501, 1501)]


def test_metrics_pass_promtool_and_have_all_that_the_alerts_use(box, need):
    need("promtool")
    daemon = box.serve(metrics="127.0.0.1:0", log_format="json")
    entries = [json.loads(line) for line in daemon.log.splitlines()]
    assert {(entry["level"], entry["pid"]) for entry in entries} == {("info", daemon.pid)}
    (port,) = re.findall(r"serving metrics on 127.0.0.1:(\d+)", daemon.log)
    _kept = box.client(tenant="a").alloc(4 * MiB, "cpu")
    box.client(tenant="cold").put("archive", pattern(2 * MiB)).swap_out()
    do_everything(box.client())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    text = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)

    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    values = {(s.name, *sorted(s.labels.values())): s.value for s in samples}
    assert values["memlease_device_used_bytes", "cpu0"] == 4 * MiB
    assert values["memlease_tenant_used_bytes", "a", "cpu0"] == 4 * MiB
    assert values["memlease_out_of_memory_total", "capacity", "cpu0"] == 1
    assert values["memlease_out_of_memory_total", "gpu0", "quota"] == 0
    assert values["memlease_swap_bytes_total", "cpu0", "disk", "out"] == 5 * MiB
    assert values["memlease_tenant_swapped_bytes", "cold", "disk"] == 2 * MiB
    assert ("memlease_tenant_used_bytes", "cold", "disk") not in values
    assert values["memlease_worker_deaths_total",] == 0

    subprocess.run(["promtool", "check", "rules", RULES / "alerts.yaml"], check=True)
    subprocess.run(["promtool", "test", "rules", RULES / "alerts_test.yaml"], check=True)
    (group,) = yaml.safe_load((RULES / "alerts.yaml").read_text())["groups"]
    used = re.findall(r"(?:memlease|process)_\w+", " ".join(e["expr"] for e in group["rules"]))
    assert set(used) <= {sample.name for sample in samples}
    second = ["--runtime-dir", box.folder, "--swap-dir", box.folder, "--gpu-capacity=0"]
    assert "Choose another --metrics" in cli("serve", *second, f"--metrics=:{port}").stderr


def test_idle_connections_do_not_hold_up_a_scrape(box):
    daemon = box.serve(metrics="127.0.0.1:0", gpu_capacity=0)
    (port,) = re.findall(r"serving metrics on 127.0.0.1:(\d+)", daemon.log)
    with contextlib.ExitStack() as stack:
        address = "127.0.0.1", int(port)
        *idle, scraper = [
            stack.enter_context(socket.create_connection(address, TIMEOUT)) for _ in range(40)
        ]
        for connection in scraper, idle[-1]:  # The second would be gone had it been waited out.
            connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            with connection.makefile("rb") as answer:
                assert b"memlease_leases" in answer.read()
        assert idle[0].recv(1) == b""


def test_top_draws_each_holders_share(box):
    daemon, worker, client = (
        box.serve(gpu_capacity=0, swap_capacity=64 * MiB),
        box.worker(),
        box.client(),
    )
    worker(lambda: hold("block", ml.alloc(64 * MiB, "cpu")))
    _block = client.alloc(32 * MiB, "cpu")
    client.put("out", pattern(16 * MiB)).swap_out()
    client.put("in", pattern(16 * MiB))
    shown = box.cli("top").stdout
    bars = dict(re.findall(r"^(cpu0|disk) +(\S+)", shown, re.MULTILINE))
    shares = {name: [bar.count(key) / len(bar) for key in "AB#."] for name, bar in bars.items()}
    assert shares["cpu0"] == pytest.approx([1 / 2, 1 / 4, 1 / 8, 1 / 8], abs=0.03)
    assert shares["disk"] == pytest.approx([0, 0, 1 / 4, 3 / 4], abs=0.03)
    assert re.search(rf"^A +{worker.pid} .* 64 MiB", shown, re.MULTILINE)

    ours, theirs = pty.openpty()
    env = box.env(TERM="xterm", COLUMNS="100", LINES="30")
    with subprocess.Popen([*MEMLEASE, "top", "--interval=0.05"], stdout=theirs, env=env) as live:
        os.close(theirs)
        try:
            wait_until(lambda: b"2 buffers" in os.read(ours, 1 << 16))
            daemon.restart()
            wait_until(lambda: b"pid %d" % daemon.pid in os.read(ours, 1 << 16))
        finally:
            live.send_signal(signal.SIGINT)
        wait_until(lambda: b"\x1b[?1049l" in os.read(ours, 1 << 16), "the screen to be restored")
    os.close(ours)
    assert live.returncode == 0


def test_trace_shows_memory_swaps_and_barrier_waits(box):
    box.serve(gpu_capacity=0)
    file, client, worker = box.folder / "trace.json", box.client(), box.worker()
    worker(lambda: hold("block", ml.alloc(8 * MiB, "cpu")))
    worker(lambda: hold("ranks", [ml.Group("job", 2, rank) for rank in range(2)]))

    def stall():
        hold("wait", ThreadPoolExecutor().submit(held("ranks")[0].barrier))

    worker(stall)
    wait_until(lambda: any(group["waitingRanks"] for group in box.daemon.stats()["groups"]))
    command = [*MEMLEASE, "trace", file, "--interval=0.01"]
    with subprocess.Popen(command, env=box.env(), stderr=subprocess.PIPE) as tracer:
        assert b"recording" in tracer.stderr.readline()
        do_everything(client)
        wait_until(lambda: "lease ended" in file.read_text())
        tracer.send_signal(signal.SIGINT)
    assert tracer.returncode == 0

    events = json.loads(file.read_text())["traceEvents"]
    assert all({"ph", "name", "pid", "tid", "ts"} <= event.keys() for event in events)
    (process,) = [
        e["pid"] for e in events if f"pid {worker.pid} " in e.get("args", {}).get("name", "")
    ]
    assert [e["args"]["live"] for e in events if (e["ph"], e["pid"]) == ("C", process)] == [8 * MiB]
    begins, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "be")
    assert all(begins[key]["ts"] < ends[key]["ts"] for key in begins | ends)
    spans = {event["name"] for event in begins.values()}
    assert spans >= {f"swapped out {NASTY}", f"swapped in {NASTY}", "job waits for rank 1"}


def findings(result):
    lines = re.findall(r"^(ok|warn|FAIL) +(\w+) +(.*)\n(?: +-> (.*))?", result.stdout, re.MULTILINE)
    assert all(remedy for verdict, _, _, remedy in lines if verdict != "ok"), result.stdout
    assert result.returncode == any(line[0] == "FAIL" for line in lines), result.stderr
    return {(verdict, subject) for verdict, subject, _, _ in lines}


@pytest.mark.standin
def test_doctor_finds_each_trouble_and_gives_its_remedy(box):
    daemon = box.serve(supervise=True)
    subjects = "driver", "bindings", "limits", "permissions", "daemon", "swap"
    healthy = {each for each in findings(box.cli("doctor")) if each[1] != "limits"}
    assert healthy == {("ok", subject) for subject in subjects if subject != "limits"}

    daemon.address.chmod(0o777)
    (daemon.swap_dir / "earlier-1.swap").touch()
    command = ["prlimit", "--nofile=500", *MEMLEASE, "doctor", "--config=/absent.toml"]
    env = box.env(CUDA_VISIBLE_DEVICES="")
    assert findings(subprocess.run(command, env=env, capture_output=True, text=True)) >= {
        *[("FAIL", subject) for subject in ("settings", "driver")],
        *[("warn", subject) for subject in ("limits", "permissions", "swap")],
    }

    (old := box.folder / "cuda_bindings-12.9.0.dist-info").mkdir()
    (old / "METADATA").write_text("Name: cuda-bindings\nVersion: 12.9.0\n")
    assert ("FAIL", "bindings") in findings(cli("doctor", env=box.env(PYTHONPATH=str(box.folder))))

    env = box.env(MEMLEASE_ADDRESS=str(box.folder / "none"), MEMLEASE_SWAP_DIR="/proc/swap")
    assert findings(cli("doctor", env=env)) >= {("warn", "daemon"), ("FAIL", "swap")}
