"""An unmodified transformers program under `memlease run`, against a plain run of it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import MiB
from harness.daemon import MEMLEASE

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune.py"
PROMPTS = "Errors should\nSimple is\n"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

pytestmark = pytest.mark.timeout(600)


class Job:
    """It trains, prints its losses, and then waits for prompts."""

    def __init__(self, command, env, log):
        self._log = log
        with log.open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = subprocess.Popen(
                command, env=env, text=True, start_new_session=True, **pipes
            )
        self.pid = self.process.pid

    def losses(self):
        line = self.process.stdout.readline()
        assert line, self.errors()
        return [float(each) for each in line.split()]

    def prompt(self):
        self.process.stdin.write(PROMPTS)
        self.process.stdin.close()

    def text(self):
        lines = self.process.stdout.readlines()
        assert self.process.wait() == 0 and len(lines) == 2, self.errors()
        return lines

    def errors(self):
        self.process.wait()
        return self._log.read_text()[-5000:]


@pytest.fixture
def start(box):
    """With a quota, or `served`, it runs under memlease."""
    jobs = []

    def start(*arguments, quota=None, served=False, **env):
        prefix = [*MEMLEASE, "run", "--tenant=jobs", *[f"--quota={quota}"] * bool(quota), "--"]
        command = [*prefix * bool(quota or served), sys.executable, SCRIPT, *arguments]
        jobs.append(Job(command, box.env(**env), box.folder / f"{len(jobs)}.log"))
        return jobs[-1]

    yield start
    for job in jobs:
        with job.process, contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)


@pytest.fixture
def untrained(box):
    """distilgpt2's layers with random weights, over bytes, for a machine with no network."""

    def save(folder):
        import tokenizers
        import transformers

        alphabet = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
        vocabulary = {token: number for number, token in enumerate(alphabet)}
        transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
        config = transformers.GPT2Config(
            n_layer=6, vocab_size=len(alphabet), bos_token_id=0, eos_token_id=0
        )
        transformers.set_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)

    worker = box.bare_worker(NO_GPU)
    worker(save, box.folder / "model")
    worker.kill()
    return box.folder / "model"


def reserved_in_ps(box, job):
    rows = (re.split(r"\s{2,}", line.strip()) for line in box.cli("ps").stdout.splitlines())
    (row,) = (row for row in rows if row[1:2] == [str(job.pid)])
    number, unit = row[3].split()
    return float(number) * {"MiB": MiB, "GiB": 1024 * MiB}[unit]


@pytest.mark.slow
def test_on_the_host_it_gives_the_same_results_and_half_its_quota_stops_it(box, start, distilgpt2):
    box.serve(cpu_capacity="4GiB")
    plain = start(distilgpt2, **NO_GPU)
    losses = plain.losses()
    ours = start(distilgpt2, quota="2GiB", **NO_GPU)
    assert ours.losses() == losses and losses[-1] < losses[0]
    assert 1024 * MiB < reserved_in_ps(box, ours) <= 2048 * MiB
    plain.prompt(), ours.prompt()
    assert ours.text() == plain.text()

    starved = start(distilgpt2, quota="1GiB", **NO_GPU)
    starved.prompt()
    assert re.search(r"memlease: cannot allocate .* on cpu0 \(quota\).* of 1 GiB", starved.errors())
    assert starved.process.returncode == 1


@pytest.mark.real_gpu
def test_on_a_gpu_it_gives_the_same_results_with_graphs_and_a_static_cache(box, start, untrained):
    box.serve(gpu_capacity="8GiB")
    arguments = untrained, "--compile=reduce-overhead", "--cache=static"
    plain, ours = start(*arguments), start(*arguments, quota="4GiB")
    starved = start(untrained, quota="400MiB")
    starved.prompt()
    assert ours.losses() == pytest.approx(plain.losses(), rel=1e-3)  # Atomic sums vary in order.
    assert 160 * MiB < reserved_in_ps(box, ours) <= 4096 * MiB
    plain.prompt(), ours.prompt()
    assert ours.text() == plain.text()
    assert re.search(r"OutOfMemoryError.*\nmemlease: .* on gpu0 \(quota\)", starved.errors())


@pytest.mark.parametrize(
    "where",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("gpu0", marks=pytest.mark.real_gpu)],
)
def test_two_jobs_take_turns_on_a_device_that_is_too_small_for_both(box, start, untrained, where):
    box.serve(cpu_capacity="4GiB", gpu_capacity="8GiB")
    options = {"served": True, **(NO_GPU if where == "cpu" else {})}
    first = start(untrained, "--cache=static", **options)
    losses, peak = first.losses(), box.used(where)
    assert box.cli("quota", "jobs", where, peak * 7 // 4).returncode == 0

    second = start(untrained, "--cache=static", **options)
    assert second.losses() == pytest.approx(losses, rel=1e-3)
    assert box.daemon.lease_of(first.pid)["reservedBytes"] < peak
    first.prompt(), second.prompt()
    assert first.text() == second.text()
