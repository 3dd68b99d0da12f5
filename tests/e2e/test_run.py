"""`memlease run`. PyTorch under it is in test_torch_hook.py."""

import json
import os
import signal
import subprocess
import sys

import pytest

from harness import MiB
from harness.daemon import MEMLEASE

LEASE = """
import json, os, memlease
(lease,) = [each for each in memlease.stats()["leases"] if each["pid"] == os.getpid()]
print(json.dumps([lease[key] for key in ("liveBytes", "tenant", "priority", "quotaBytes")]))
"""
OPTIONS = "--quota", "32MiB", "--tenant", "batch", "--priority", "-3"


def run(box, *arguments, program):
    result = box.cli("run", *arguments, "--", sys.executable, "-c", program)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_program_and_its_child_allocate_from_the_daemon(box):
    child = f"import numpy, cupy; a = cupy.empty(1000, 'u1'), numpy.empty(50, 'u1'){LEASE}"
    program = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert run(box, *OPTIONS, program=program) == [[1000, "batch", -3, 32 * MiB]]


@pytest.mark.parametrize("first", ["numpy", "memlease", "memlease.numpy"])
def test_numpy_on_request_whichever_is_imported_first(box, first):
    program = f"import {first}, numpy; a = numpy.empty({MiB}, 'u1'){LEASE}"
    ((live, *_),) = run(box, "--numpy", *OPTIONS, program=program)
    assert MiB <= live < MiB + 10_000  # NumPy keeps a few arrays of its own.


def test_a_program_can_only_tighten_its_quota(box):
    program = "".join(
        f"import memlease\nwith memlease.connect(quota={size!r}): exec({LEASE!r})\n"
        for size in ("1GiB", "1MiB")
    )
    assert [lease[3] for lease in run(box, *OPTIONS, program=program)] == [32 * MiB, MiB]


QUOTAS = LEASE.replace(
    '[lease[key] for key in ("liveBytes", "tenant", "priority", "quotaBytes")]',
    '{each["device"]: each["quotaBytes"] >> 20 for each in lease["quotas"]}',
)


@pytest.mark.standin
@pytest.mark.parametrize(
    ("quota", "env", "expected"),
    [
        ("8MiB", {}, {"gpu0": 8, "gpu1": 8, "gpu2": 8, "gpu3": 8}),
        ("8MiB", {"CUDA_VISIBLE_DEVICES": ""}, {"cpu0": 8}),
        ("cpu=32MiB", {}, {"cpu0": 32}),
        ("cuda:0=4MiB, CPU = 32MiB", {"CUDA_VISIBLE_DEVICES": "2"}, {"cpu0": 32, "gpu2": 4}),
        ("gpu1=4MiB", {"MEMLEASE_QUOTA": "6MiB"}, {"gpu0": 6, "gpu1": 4, "gpu2": 6, "gpu3": 6}),
    ],
)
def test_a_quota_caps_the_devices_that_it_means(box, quota, env, expected):
    result = box.cli("run", "--quota", quota, "--", sys.executable, "-c", QUOTAS, **env)
    assert json.loads(result.stdout) == expected, result.stderr


def test_numpy_counts_where_the_tenant_has_a_quota_on_the_host(box):
    box.serve()
    assert box.cli("quota", "batch", "cpu", "8MiB").returncode == 0
    program = "import numpy; numpy.empty(16 << 20, 'u1')"
    result = box.cli("run", "--tenant", "batch", "--", sys.executable, "-c", program)
    assert result.returncode == 1 and "16 MiB on cpu0 (quota)" in result.stderr


def test_until_a_framework_is_imported_the_program_sees_no_change(box):
    (box.folder / "sitecustomize.py").write_text("mine = True")
    program = "import sitecustomize, sys; print(sitecustomize.mine, sys.argv[1:], sys.path)"
    program += "; print('memlease' in sys.modules, sys.stdin.read()); sys.exit(42)"
    command, env = [sys.executable, "-c", program, "--quota", "a b"], box.env(PYTHONPATH=box.folder)
    plain, ours = (
        subprocess.run([*prefix, *command], env=env, input=b"text", capture_output=True)
        for prefix in ([], [*MEMLEASE, "run"])
    )
    assert (ours.returncode, ours.stdout, ours.stderr) == (42, plain.stdout, b"")
    assert b"True ['--quota', 'a b']" in ours.stdout


IDIOMS = """
import os, resource, threading, numpy
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
array, room = numpy.ones(10), bytes(2 << 30)
for thread in set(threading.enumerate()) - {threading.current_thread()}:
    thread.join()
try:
    os.wait()
except ChildProcessError:
    print("done")
"""


def test_a_program_may_limit_its_addresses_and_wait_for_every_thread_and_child(box):
    own = {"MEMLEASE_RUNTIME_DIR": box.folder / "run", "MEMLEASE_SWAP_DIR": box.folder / "swap"}
    env = {key: str(value) for key, value in own.items()} | {"CUDA_VISIBLE_DEVICES": ""}
    try:
        result = box.cli("run", "--", sys.executable, "-c", IDIOMS, MEMLEASE_ADDRESS="", **env)
    finally:
        box.cli("stop", "--runtime-dir", box.folder / "run")
    assert result.stdout == "done\n", result.stderr


def test_signals_reach_the_program(box):
    command = [*MEMLEASE, "run", "--", "sh", "-c", "grep SigIgn /proc/self/status; exec sleep 60"]
    with subprocess.Popen(command, env=box.env(), stdout=subprocess.PIPE) as process:
        ignored = int(process.stdout.readline().split()[1], 16)
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert not ignored >> signal.SIGPIPE - 1 & 1


def test_a_python_that_has_no_memlease_says_so_and_runs(box):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", box.folder / "env"], check=True)
    (box.folder / "numpy.py").write_text("print('imported')")
    command = [*MEMLEASE, "run", "--numpy", box.folder / "env/bin/python", "-c", "import numpy"]
    result = subprocess.run(
        ["env", "-u", "PYTHONPATH", *command[:1], "-P", *command[1:]],
        env=box.env(),
        cwd=box.folder,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "imported\n")
    assert "has no memlease, so numpy keeps its own allocator" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--quota", "lots", "true"], 2, "'lots' is not a size"),
        (["--quota", "tpu=1GiB", "true"], 2, "write a quota as in"),
        (["--quota", "gpu63=1GiB", "true"], 2, "the quota names gpu63"),
        (["no-such-program"], 127, "cannot run 'no-such-program': No such file"),
        ([os.devnull], 126, "Permission denied"),
    ],
)
def test_mistakes(box, arguments, status, message):
    result = box.cli("run", *arguments)
    assert (result.returncode, message in result.stderr) == (status, True)


@pytest.mark.parametrize("entry", ["cli", "mm_server"])
def test_the_daemon_has_no_blas_threads_and_a_program_keeps_its_own(box, entry):
    env = box.env()
    del env["OPENBLAS_NUM_THREADS"]
    count = f"import memlease_server.{entry}, os; print(len(os.listdir('/proc/self/task')))"
    assert subprocess.check_output([sys.executable, "-c", count], env=env) == b"1\n"
    shown = subprocess.check_output([*MEMLEASE, "run", "--", "env"], env=env)
    assert b"OPENBLAS_NUM_THREADS" not in shown


def test_a_runtime_directory_may_start_with_a_tilde(box):
    address = box.daemon.address
    command = [*MEMLEASE, "run", f"--runtime-dir=~/{address.name}", "printenv", "MEMLEASE_ADDRESS"]
    printed = subprocess.check_output(command, env=box.env(HOME=str(address.parent)), text=True)
    assert printed == f"{address}\n"


def test_a_relay_starts_without_numpy():
    program = "import sys, memlease_server.relay.__main__; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("flags", ["-I", "-u -sE", "-u"])
def test_it_says_when_python_will_ignore_the_hooks(box, flags):
    done = box.cli("run", "--", sys.executable, *flags.split(), "-c", "print('ran')", "-I")
    assert (done.stdout, "ignore PYTHONPATH" in done.stderr) == ("ran\n", flags != "-u")
