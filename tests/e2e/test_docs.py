"""The code in the README and the docs, run as it is written."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import MiB, wait_until
from memlease_server import config

pytestmark = pytest.mark.operations

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    found = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


@pages_with("python")
def test_python(box, page):
    box.serve()
    script = "\n".join(blocks(page, "python"))
    result = subprocess.run([sys.executable, "-c", script], env=box.env(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pages_with("toml")
def test_toml(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "memlease.toml").write_text(text)
        assert config.load(tmp_path / "memlease.toml", {}, {}) != config.Settings()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in titles
            ], anchor


def test_the_readmes_grpcurl_command_shows_a_live_workers_bytes(box, need):
    need("grpcurl")
    (script,) = blocks(ROOT / "README.md", "sh")
    export, *lines = script.replace("/tmp/my-memlease", str(box.folder / "run")).splitlines()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = box.env(PATH=path, MEMLEASE_SWAP_DIR=str(box.folder / "swap"))
    jobs = []

    def run(line):
        return subprocess.check_output(
            ["sh", "-c", f"{export}; {line}"], cwd=ROOT, env=env, text=True
        )

    try:
        for line in lines:
            if line.endswith("&"):
                command = ["sh", "-c", f"{export}; exec {line[:-1]}"]
                jobs.append(subprocess.Popen(command, cwd=ROOT, env=env))
            elif line == "memlease ps":
                wait_until(lambda line=line: re.search("64 MiB +64 MiB", run(line)))
            elif line.startswith("grpcurl"):
                (lease,) = json.loads(run(line))["leases"]
            else:
                run(line)
        assert (lease["pid"], lease["liveBytes"]) == (jobs[1].pid, str(64 * MiB))
        assert jobs[0].wait(30) == 0
    finally:
        for job in jobs:
            job.send_signal(signal.SIGKILL)
            job.wait()
