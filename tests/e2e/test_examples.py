"""The examples of real use, run as their first lines say."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import memlease as ml
from harness import TIMEOUT, wait_until
from harness.groups import HOST, free_ports

pytestmark = pytest.mark.operations

ROOT = Path(__file__).parents[2]
# Over the stand-in, PyTorch can compute nothing.
places = pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.real_gpu)],
)


@pytest.fixture
def start(box):
    """Starts an example. Whatever is left of it and of its children is killed afterwards."""
    started = []

    def start(name, *arguments, launcher=(), **env):
        with (box.folder / "errors").open("a") as errors:
            process = subprocess.Popen(
                [sys.executable, *launcher, ROOT / "examples" / name, *arguments],
                env=box.env(**env),
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,
            )
        started.append(process)
        return process

    yield start
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def output(box, process):
    printed = process.stdout.read()
    assert process.wait() == 0, (box.folder / "errors").read_text()
    return printed


@pytest.mark.timeout(600)
@places
def test_four_workers_serve_one_model_and_a_killed_one_only_attaches(box, start, distilgpt2, where):
    box.serve(cpu_capacity="256MiB", gpu_capacity="256MiB")  # One copy takes 156 MiB.
    printed = output(box, start("shared_model.py", where))
    assert printed.count("loading the weights") == 1
    pids, answers = zip(*re.findall(r"pid (\d+): '(Four workers share .+)'", printed), strict=True)
    assert len(set(pids)) == 5 and pids[1:4] == pids[5:] and len(set(answers)) == 1
    assert 156 <= int(re.search(r"together they use (\d+) MiB", printed)[1]) <= 160
    assert box.daemon.stats()["bufferCount"] == 0


@pytest.mark.timeout(600)
@places
def test_a_trainer_and_a_generator_take_turns(box, start, distilgpt2, where):
    box.serve(cpu_capacity="360MiB", gpu_capacity="360MiB", pinned_capacity="1GiB")
    printed = output(box, start("take_turns.py", where))
    # Both fit until the optimizer has made its state.
    assert re.findall(r"the generator was (\w+)", printed) == ["parked", "asleep", "asleep"]
    turns = re.findall(r"the trainer was (\w+), and has loss (\S+)", printed)
    assert [state for state, _ in turns] == ["parked", "asleep", "asleep"]
    first, second, third = (float(loss) for _, loss in turns)
    assert first > second > third


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_fine_tuning_under_torchrun_goes_on_through_restarts_of_the_daemon(box, start, distilgpt2):
    daemon = box.serve(cpu_capacity="256MiB", gpu_capacity=0)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += [f"--master-addr={HOST}", f"--master-port={free_ports(1)[0]}"]
    job = start(
        "train_ddp.py",
        launcher=torchrun,
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
        MEMLEASE_TIMEOUT=str(4 * TIMEOUT),
        # With a coordinator, the DataLoaders fork beside a relay too.
        MEMLEASE_COORDINATOR=f"{HOST}:{ml.create_mm_server(HOST, 0)}",
    )
    printed = ""
    for epoch, number in enumerate([signal.SIGKILL, signal.SIGTERM]):
        while f"epoch {epoch}" not in printed and (line := job.stdout.readline()):
            printed += line
        daemon.restart(number)
    printed += output(box, job)

    assert printed.count("making the data set") == 1
    epochs = re.findall(r"loss (\S+), (\d+) MiB at the peak, (\d+) evictions", printed)
    assert len(epochs) == 3 and float(epochs[2][0]) < float(epochs[0][0])
    assert all(int(peak) <= 32 and int(evictions) for _, peak, evictions in epochs)
    wait_until(lambda: daemon.stats()["bufferCount"] == 0)


@pytest.mark.parametrize("first", ["consumer", "producer"])
def test_a_cupy_pipeline_loses_no_frame_on_a_gpu_that_holds_few(box, start, first):
    box.serve(gpu_capacity="32MiB")  # Of the 16 frames, five.
    if first == "consumer":
        consumer = start("cupy_pipeline.py", "consume")
    output(box, start("cupy_pipeline.py", "produce"))
    if first == "producer":
        assert box.daemon.used("pinned_host")
        consumer = start("cupy_pipeline.py", "consume")

    sums = [zlib.crc32(bytes([number]) * (1080 * 1920 * 3)) for number in range(16)]
    expected = [f"frame {at}: (1080, 1920, 3), checksum {each:08x}" for at, each in enumerate(sums)]
    assert output(box, consumer).splitlines() == expected
    box.wait_for_used(0, "gpu0")


def test_an_operator_finds_the_holder_and_the_stall_and_lowers_the_quota(box, start):
    box.serve(cpu_capacity="1GiB", gpu_capacity=0)
    page = (ROOT / "docs/inspecting.md").read_text().partition("## When a job is in trouble")[2]
    ps, groups, quota = map(shlex.split, re.findall(r"^\$ memlease (.*)", page, re.MULTILINE))
    job = start("stalled_job.py")

    def shown(command, pattern):
        return wait_until(lambda: re.search(pattern, box.cli(*command).stdout), pattern)

    wait_until(lambda: box.daemon.used("cpu0") > 48 << 20)
    pid = shown(groups, r"\ntrainers +4 +1 +0-1,3 +2 \(pid (\d+)\)")[1]
    shown(ps, rf"COMMAND *\n\d+ +{pid} +training .* cpu0 +- +python")
    shown(["top"], rf"group trainers has waited \d+ s for rank 2 \(pid {pid}\)")

    assert re.search(r"training is .* MiB over on cpu0", box.cli(*quota).stdout)
    output(box, job)
    errors = (box.folder / "errors").read_text()
    assert f"of its quota of 16 MiB. Held by pid {pid} of tenant training" in errors
    assert errors.count("group 'trainers' is broken: rank 2 closed it") == 3
