import contextlib
import os
import subprocess
import sys

import pytest

from harness import MiB
from harness.tensors import HookedWorkers, connect_to
from memlease_server import cli


@pytest.fixture(scope="session")
def hooked_workers(pool):
    with contextlib.closing(HookedWorkers(pool.env)) as workers:
        yield workers


@pytest.fixture
def hooked(box, hooked_workers):
    """Connects a worker that has PyTorch's CUDA hook, and these settings of its allocator."""
    with contextlib.ExitStack() as workers:

        def connect(settings="", **options):
            worker = workers.enter_context(hooked_workers.borrowed(settings))
            worker(connect_to, box.daemon.address, {"transport": box.transport, **options})
            return worker

        yield connect


@pytest.fixture
def run(box, monkeypatch, capsys):
    """Runs a command in this process, which is quicker. Gives its status and what it printed."""
    monkeypatch.setenv("MEMLEASE_ADDRESS", str(box.daemon.address))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    monkeypatch.chdir(box.folder)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["memlease", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def roomy(box):
    """For cuBLAS's and cuDNN's workspaces, and for transformers' warm-up."""
    box.serve(gpu_capacity=1024 * MiB)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def hosts(need, stack):
    """Two network namespaces with a cable between: their commands' prefixes, and its switch."""

    def ip(text):
        subprocess.run(["ip", *text.split()], check=True)

    need("ip")
    need("root", os.geteuid() == 0)
    near, far = names = [f"memlease-{os.getpid()}-{end}" for end in ("near", "far")]
    for name in names:
        ip(f"netns add {name}")
        stack.callback(ip, f"netns delete {name}")
    ip(f"link add cable netns {near} type veth peer name cable netns {far}")
    for number, name in enumerate(names, 1):
        ip(f"-n {name} address add 192.0.2.{number}/24 dev cable")
        ip(f"-n {name} link set lo up")
        ip(f"-n {name} link set cable up")
    prefixes = [["ip", "netns", "exec", name] for name in names]
    return *prefixes, lambda state: ip(f"-n {near} link set cable {state}")
