"""What `make dist` has built, installed outside the checkout.

Compiling is the cost. So the wheel serves its own Python, and each of the others compiles the
source distribution once. The last of those does so with the oldest build tools.
"""

import os
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness import scratch_directory

pytestmark = [pytest.mark.dist, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PYTHONS = [each.split()[-1] for each in PROJECT["project"]["classifiers"] if "Python ::" in each]
OWN = "{}.{}".format(*sys.version_info)
UV = [ROOT / "build/uv/bin/uv", "--quiet", "--no-python-downloads"]


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def oldest(requirements):
    """Exactly the lower bounds, which a resolver would be free to pass over."""
    return [each.split(",")[0].replace(">=", "==") for each in requirements]


@pytest.fixture
def folder():
    with scratch_directory() as folder:
        shutil.copy(Path(__file__).with_name("user_program.py"), folder)
        yield folder


def install(folder, python, *more):
    (built,) = ROOT.glob("dist/*.whl" if python == OWN else "dist/*.tar.gz")
    run(*UV, "venv", "--python", python, cwd=folder)
    run(*UV, "pip", "install", "--python", ".venv", built, *more, cwd=folder)


def use(folder):
    """The demo, and then what that leaves out."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        metrics = f"127.0.0.1:{probe.getsockname()[1]}"
    address = folder / "run"
    env = os.environ | {"MEMLEASE_ADDRESS": str(address), "PYTHONWARNINGS": "error::UserWarning"}

    def memlease(*arguments):
        return run(".venv/bin/memlease", *arguments, cwd=folder, env=env)

    assert "every byte was right" in memlease("demo")
    assert "--cpu-capacity" in memlease("serve", "--help")
    flags = ["--runtime-dir", address, "--swap-dir", folder / "swap", "--metrics", metrics]
    with subprocess.Popen([folder / ".venv/bin/memlease", "serve", *flags], env=env) as daemon:
        try:
            memlease("health", "--timeout", "120")
            run(".venv/bin/python", "user_program.py", address, f"http://{metrics}", cwd=folder)
            memlease("get", "value", "value.safetensors")
            memlease("put", "copy", "value.safetensors")
            assert "cpu0" in memlease("top", "--once")
        finally:
            daemon.terminate()


@pytest.mark.parametrize("python", PYTHONS)
def test_it_runs_on_each_python(folder, python):
    tools = oldest(PROJECT["build-system"]["requires"]) if python == PYTHONS[-1] else []
    (folder / "tools.txt").write_text("\n".join(tools))
    install(folder, python, "--build-constraints", "tools.txt", "pytest")
    use(folder)
    shutil.copy(
        ROOT / "tests/unit/test_arrays.py", folder
    )  # Each Python refers to objects its way.
    run(".venv/bin/pytest", "test_arrays.py", cwd=folder)


def test_it_refuses_to_run_without_the_gil(folder):
    """gRPC has no wheel for a free-threaded Python, so this is the client alone."""
    (source,) = ROOT.glob("dist/*.tar.gz")
    run(*UV, "venv", "--python", f"{PYTHONS[-1]}t", cwd=folder)
    packages = [source, "ml-dtypes", "numpy", "protobuf", "xxhash"]
    run(*UV, "pip", "install", "--python", ".venv", "--no-deps", *packages, cwd=folder)
    program = "import memlease, sys; print(sys._is_gil_enabled())"
    assert run(".venv/bin/python", "-c", program, cwd=folder) == "True\n"
    with pytest.raises(AssertionError, match="ImportError: memlease needs the GIL"):
        run(".venv/bin/python", "-X", "gil=0", "-c", program, cwd=folder)


def test_it_runs_with_the_oldest_dependencies(folder):
    project = PROJECT["project"]
    bounds = oldest(project["dependencies"] + project["optional-dependencies"]["etcd"])
    install(folder, PYTHONS[0], *bounds)
    use(folder)
    run(".venv/bin/python", "-c", "import memlease_server.relay.etcd_lease", cwd=folder)


def test_a_strict_mypy_sees_the_wheels_types(folder):
    install(folder, OWN)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", ".venv/bin/python"]
    run(*mypy, "user_program.py", cwd=folder)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_cibuildwheel_would_build_for_each_python(machine):
    flags = ["--print-build-identifiers", "--platform", "linux", "--archs", machine]
    found = run(*UV, "tool", "run", "cibuildwheel", *flags, cwd=ROOT)
    assert found.split() == [f"cp{each.replace('.', '')}-manylinux_{machine}" for each in PYTHONS]
