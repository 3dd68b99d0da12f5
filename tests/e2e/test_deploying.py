"""What is under deploy/: linted, and its commands run in namespaces as a runtime would run them."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import yaml

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.inside import fill, has_pattern, held, hold, pattern
from memlease_server import config

pytestmark = pytest.mark.operations

DEPLOY = Path(__file__).parents[2] / "deploy"
BIN = Path(sys.executable).parent
PATH = f"{BIN}:{os.environ['PATH']}"


def run(need, program, *arguments):
    need(program, shutil.which(program, path=PATH) or False)
    env = os.environ | {"PATH": PATH, "XDG_RUNTIME_DIR": "/run"}
    result = subprocess.run([program, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("kind", ["system", "user"])
def test_a_unit_passes_systemds_checks(need, tmp_path, kind):
    unit = tmp_path / "memlease.service"
    text = (DEPLOY / "systemd" / kind / unit.name).read_text()
    unit.write_text(re.sub(r"ExecStart=\S+", f"ExecStart={BIN}/memlease", text))
    run(need, "systemd-analyze", f"--{kind}", "verify", "--recursive-errors=no", unit)
    if kind == "system":
        run(need, "systemd-analyze", "security", "--offline=true", "--threshold=25", unit)
        assert config.load(DEPLOY / "memlease.toml", {}, {}).metrics


def test_the_containers_files_pass_their_linters(need, tmp_path):
    run(need, "hadolint", DEPLOY / "Dockerfile")
    run(need, "docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--quiet")
    (tmp_path / "nri.yaml").write_text(run(need, "kustomize", "build", DEPLOY / "kubernetes"))
    manifests = [DEPLOY / "kubernetes" / name for name in ("daemonset.yaml", "sidecar.yaml")]
    manifests.append(tmp_path / "nri.yaml")
    said = run(need, "kubernetes-validate", "--strict", "--kubernetes-version=1.34", *manifests)
    assert said.count("INFO") == 8 and "WARN" not in said, said


def test_the_daemonset_has_a_quota_for_its_priority_and_needs_no_runtime_class_under_nri(need):
    built = yaml.safe_load_all(run(need, "kustomize", "build", DEPLOY / "kubernetes"))
    specs = {document["kind"]: document["spec"] for document in built}
    (scope,) = specs["ResourceQuota"]["scopeSelector"]["matchExpressions"]
    assert scope["values"] == [specs["DaemonSet"]["template"]["spec"]["priorityClassName"]]
    for pod in specs["DaemonSet"]["template"], specs["Job"]["template"]:
        assert "runtimeClassName" not in pod["spec"]
        for container in pod["spec"]["containers"]:
            key = f"nvidia.cdi.k8s.io/container.{container['name']}"
            assert pod["metadata"]["annotations"][key] == "management.nvidia.com/gpu=all"


class Container(NamedTuple):
    command: list
    uid: int
    groups: list
    env: dict
    mounts: dict  # Volumes by path.
    probe: list | None = None


def image():
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    last = dict(line.split(" ", 1) for line in text.splitlines() if line[:1].isupper())
    env = dict(each.split("=") for each in last["ENV"].split()) | {"PATH": PATH}
    probe = json.loads(last["HEALTHCHECK"].partition("CMD")[2])
    return Container(json.loads(last["CMD"]), int(last["USER"].split(":")[0]), [], env, {}, probe)


def of_compose():
    for service in yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values():
        mounts = dict(volume.split(":")[::-1] for volume in service["volumes"])
        uid, probe = int(service["user"].split(":")[0]), service.get("healthcheck", {"test": []})
        yield Container(
            service["command"], uid, [], service.get("environment", {}), mounts, probe["test"][1:]
        )


def of_kubernetes(file):
    for document in yaml.safe_load_all((DEPLOY / "kubernetes" / file).read_text()):
        pod = document["spec"].get("template", {}).get("spec", {})
        for each in pod.get("initContainers", []) + pod.get("containers", []):
            security = pod["securityContext"] | each.get("securityContext", {})
            yield Container(
                each["command"],
                security["runAsUser"],
                security.get("supplementalGroups", []),
                {variable["name"]: variable["value"] for variable in each.get("env", [])},
                {mount["mountPath"]: mount["name"] for mount in each["volumeMounts"]},
                each.get("startupProbe", {}).get("exec", {}).get("command"),
            )


def inside(container, volumes):
    """A prefix. It may read any file, since Python may be in root's home."""
    steps = ["mount -t tmpfs none /run", "mount -t tmpfs none /var/lib"]
    for path, name in container.mounts.items():
        steps += [f"mkdir {path}", f"mount --bind {shlex.quote(str(volumes / name))} {path}"]
    uid, right = container.uid, "+dac_read_search"
    return [
        *("unshare", "--pid", "--ipc", "--mount", "--net", "--mount-proc", "--kill-child"),
        *("sh", "-c", " && ".join([*steps, 'exec "$@"']), "-"),
        *("setpriv", f"--reuid={uid}", f"--regid={uid}", "--pdeathsig=keep"),
        f"--groups={','.join(map(str, [uid, *container.groups]))}",
        *(f"--inh-caps={right}", f"--ambient-caps={right}", "env"),
        *(f"{key}={value}" for key, value in (image().env | container.env).items()),
    ]


@pytest.mark.parametrize(
    ("containers", "owner", "mode"),
    [
        (of_compose, 10001, 0o750),  # A new volume is as the image's directory.
        (lambda: of_kubernetes("sidecar.yaml"), 0, 0o777),
        (lambda: of_kubernetes("daemonset.yaml"), 0, 0o755),
    ],
    ids=["compose", "sidecar", "daemonset"],
)
def test_a_manifests_own_commands_work_across_namespaces(box, need, containers, owner, mode):
    need("root", os.geteuid() == 0)
    *first, daemon, job = containers()
    assert daemon.uid == image().uid != 0 and daemon.command[:2] == image().command
    assert [*job.mounts] == [image().env["MEMLEASE_ADDRESS"]] and daemon.probe == image().probe
    for volume in daemon.mounts.values():
        (box.folder / volume).mkdir()
        (box.folder / volume).chmod(mode)
        os.chown(box.folder / volume, owner, owner)

    def start(container, command):
        prefix = inside(container, box.folder)
        return subprocess.Popen([*prefix, *command], env=box.env(), stdout=subprocess.PIPE)

    for each in first:
        assert start(each, each.command).wait(TIMEOUT) == 0
    with contextlib.ExitStack() as stack:
        outer = stack.enter_context(start(daemon, daemon.command))
        stack.callback(outer.kill)
        wait_until(lambda: start(daemon, daemon.probe).communicate()[0])
        assert start(job, job.command).communicate()[0] == b"b'world'\n"

        worker = box.bare_worker(prefix=inside(job, box.folder))
        worker(lambda: hold("own", fill(ml.empty(MiB, "uint8", "gpu0"))))
        worker(lambda: ml.put("x", pattern(MiB), device="gpu0") and None)
        supervisor, served = psutil.Process(outer.pid).children(recursive=True)
        served.kill()
        wait_until(lambda: not served.is_running())
        assert worker(lambda: has_pattern(held("own")) and has_pattern(ml.get("x")))
        assert [each["liveBytes"] for each in worker(ml.stats)["leases"]] == [MiB]
        supervisor.send_signal(signal.SIGTERM)
        assert outer.wait(TIMEOUT) == 0
