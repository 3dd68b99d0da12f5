"""The Grafana dashboard's queries, against a real Prometheus that scrapes a busy daemon."""

import json
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.groups import free_ports
from harness.inside import held, hold, pattern

pytestmark = pytest.mark.operations

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/prometheus/dashboard.json").read_text())
# The queries of every other panel must each find something above zero.
ZERO_IF_HEALTHY = {"Lost buffers", "Catalogue"}


@pytest.fixture
def prometheus(box, need):
    """Starts a daemon and scrapes it. Gives a function that calls Prometheus's API."""
    need("prometheus")
    daemon = box.serve(metrics="127.0.0.1:0")
    (target,) = re.findall(r"serving metrics on (\S+:\d+)", daemon.log)
    job = {"job_name": "memlease", "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}
    (box.folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **parameters):
        assert server.poll() is None
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with direct.open(url) as answer:
                return json.load(answer)["data"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, error.read()
        except urllib.error.URLError:
            pass
        return None  # It is still starting.

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += [f"--web.listen-address={address}", "--log.level=warn"]
    with subprocess.Popen(command, cwd=box.folder) as server:
        try:
            yield ask
        finally:
            server.kill()


def keep_busy(box, victim, waiter):
    client, closed = box.client(tenant="team"), box.client()
    client.put("archive", pattern(4 * MiB)).swap_out()
    client.put("weights", pattern(4 * MiB)).swap_out()
    client.put("scratch", pattern(2 * MiB))
    hold("blocks", [client.get("weights"), client.alloc(MiB, "cpu"), closed.alloc(MiB, "cpu")])
    closed.close()  # Its block is now unmanaged.
    client.delete("scratch")
    assert client.alloc(2**40, "cpu", failsafe=True) is None
    victim(lambda: hold("group", ml.Group("pair", 2, 1)))
    waiter(lambda: hold("group", ml.Group("pair", 2, 0)))
    victim.kill()
    with pytest.raises(ml.BarrierError):
        waiter(lambda: held("group").barrier())
    waiter.start(lambda: ml.Group("stalled", 2, 0).barrier())


def test_each_query_finds_what_a_busy_daemon_has_done(box, prometheus):
    workers = box.worker(fresh=True), box.worker(fresh=True)
    assert box.cli("quota", "team", "cpu", "64MiB").returncode == 0
    _, choice = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", choice["query"]).groups()
    (instance,) = wait_until(lambda: prometheus(f"label/{label}/values", **{"match[]": metric}))
    keep_busy(box, *workers)  # Only now, because a rate needs a sample from before.

    def found(panel, target):
        query = target["expr"].replace(f"${choice['name']}", instance)
        series = prometheus("query", query=query.replace("$__rate_interval", "1m"))["result"]
        healthy = panel["title"] in ZERO_IF_HEALTHY
        return any(healthy or float(each["value"][1]) > 0 for each in series) and series

    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            series = wait_until(lambda p=panel, t=target: found(p, t), target["expr"])
            labels = re.findall(r"{{(\w+)}}", target["legendFormat"])
            legends = {tuple(each["metric"][name] for name in labels) for each in series}
            assert len(legends) == len(series), f"two lines of {panel['title']} have one name"
