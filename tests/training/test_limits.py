"""Tests of automatic and suggested budgets, and of the resident size within a budget."""

import pytest
import torch

import memlease as ml
from harness import MiB
from memlease_common.drivers.ram import available_memory
from training.steps import (
    LAYER,
    backward,
    batch,
    convnet,
    in_least_memory,
    mlp,
    outcome,
    plain_step,
)


def with_a_large_end(model, _):
    """Need the most memory long after it first exceeds a small budget."""
    return backward(model(batch()).repeat(1, 6).log_softmax(1).sum())


def convolving(model, _):
    return backward(model(torch.randn(8, 3, 16, 16)).square().mean())


@pytest.mark.parametrize(
    ("make", "step"), [(lambda: mlp(64), with_a_large_end), (convnet, convolving)]
)
def test_a_budget_that_is_too_small_names_one_that_would_do(limit, make, step):
    outcome(make(), step, unlimited := ml.dtr.budget("1TiB"))
    found, report = in_least_memory(make(), step, limit)
    same = found == outcome(make(), step)
    assert same and report.limit_bytes < 0.5 * unlimited.report().peak_bytes


def test_a_loop_inside_a_budget_that_is_too_small_is_stopped(limit):
    model, steps = mlp(), 0
    with pytest.raises(ml.OutOfMemoryError, match="would do"), limit(2 * LAYER):
        for steps in range(100):  # noqa: B007
            plain_step(model)
    assert steps <= 3


def test_a_step_does_not_go_on_past_its_quota(box):
    with ml.connect(box.daemon.address, quota="8MiB"):
        step = ml.dtr.budget("1MiB")
        with pytest.raises(ml.OutOfMemoryError, match="step needs at least 16 MiB"), step:
            torch.ones(4 * MiB)
        assert not step.report().peak_bytes


@pytest.mark.parametrize("way", ["dtr", "lms"])
@pytest.mark.parametrize("bound", ["capacity", "quota"])
def test_auto_follows_its_neighbours(box, way, bound):
    def train(model, _):
        return backward(model(batch(16 * 512)).sum())  # It takes 26 MiB.

    def report():
        same = outcome(mlp(), train, step) == expected
        assert same and step.report().peak_bytes <= step.report().limit_bytes
        return step.report()

    expected = outcome(mlp(), train)
    daemon = box.serve(cpu_capacity="48MiB" if bound == "capacity" else "1GiB")
    with ml.connect(daemon.address, quota="48MiB" if bound == "quota" else None) as client:
        step = ml.dtr.budget("auto") if way == "dtr" else ml.lms.lms_scheduler("cpu", True, " Auto")
        alone = report()
        neighbour = client if bound == "quota" else ml.Client(daemon.address)
        block = neighbour.alloc(30 * MiB, "cpu")
        crowded = report()
        del block
        neighbour.release_all()
        again = report()
        neighbour.close()
    assert 40 * MiB < alone.limit_bytes < 48 * MiB and not alone.evictions
    assert 12 * MiB < crowded.limit_bytes < 18 * MiB and crowded.evictions
    assert again.limit_bytes > 40 * MiB and not again.evictions


def test_auto_needs_no_daemon():
    with ml.dtr.budget("auto") as step:
        plain_step(mlp())
    assert 0.5 < step.report().limit_bytes / available_memory() < 1.2


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job", ["memory.max", "memory.current", "inactive_file"]),
        (
            "4:memory:/job",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_auto_keeps_within_a_cgroup(tmp_path, line, files):
    (tmp_path / "cgroup").write_text(line)
    (cgroup := tmp_path / line.split(":")[1] / "job").mkdir(parents=True)
    (cgroup / files[0]).write_text("9000\n")
    (cgroup / files[1]).write_text("5000\n")
    (cgroup / "memory.stat").write_text(f"active_file 7\n{files[2]} 300\n")
    assert available_memory(tmp_path / "cgroup", tmp_path) == 4300


@pytest.mark.timeout(600)
@pytest.mark.parametrize("way", ["dtr", "lms", "dtr on the cpu heap", "lms with batch norm"])
def test_the_resident_size_keeps_to_the_budget_in_every_step(box, way):
    def train():
        import re
        from pathlib import Path

        import torch

        def status(field):
            text = Path("/proc/self/status").read_text()
            return int(re.search(rf"{field}:\s*(\d+)", text)[1]) << 10

        def run(rows):
            with step:
                model(x[:rows]).sum().backward()
            model.zero_grad()

        torch.set_num_threads(1)  # Extra threads would spin while they wait on a busy machine.
        if "heap" in way:
            ml.torch.install("cpu")
        widths = [32, 48, 24, 88, 40] * 8
        model = torch.nn.Sequential()
        for inputs, outputs in zip(widths, widths[1:], strict=False):  # noqa: RUF007
            model.extend([torch.nn.Linear(inputs, outputs), torch.nn.Tanh()])
        x, step = torch.randn(1 << 14, 32), ml.dtr.budget("64MiB", swap=False)
        step = ml.lms.lms_scheduler("cpu", True, "64MiB") if "lms" in way else step
        if "batch norm" in way:  # Its backward pass allocates more than it touches.
            model = torch.nn.Sequential(*(torch.nn.BatchNorm1d(160) for _ in range(10)))
            x = torch.randn(1 << 14, 160)
        run(512)  # This makes the kernels' code resident.
        before, rises = status("VmRSS"), []
        for number in range(6):
            Path("/proc/self/clear_refs").write_text("5")
            run(len(x) - 700 * number)
            rises.append(status("VmHWM") - before)
        return rises, status("VmRSS") - before

    rises, left = box.worker(fresh=True)(train)
    assert min(rises) > 48 * MiB and max(rises) <= 1.05 * 64 * MiB
    assert left < 8 * MiB or "heap" in way
