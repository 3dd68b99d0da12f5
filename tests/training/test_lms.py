"""Tests of LMS: its plans, the daemon's accounting, failures of a tier, and the public API."""

import signal

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import memlease as ml
from harness import MiB, wait_until
from memlease._internal.training.lms.plan import IdleSpan, Plan, Recording, Tick
from training.steps import LAYER, backward, batch, bits, mlp, outcome, plain_step

SIZE = 12 * LAYER


def reports_of(scheduler, depths):
    reports = []
    for depth in depths:
        same = outcome(mlp(depth), plain_step, scheduler) == outcome(mlp(depth), plain_step)
        assert same and scheduler.report().peak_bytes <= SIZE
        reports.append(scheduler.report())
    return reports


def test_the_second_step_follows_a_plan_and_prefetches(daemon):
    first, second = reports_of(ml.lms.lms_scheduler("cpu", True, SIZE), [24, 24])
    assert (first.planned, first.prefetches) == (False, 0)
    assert second.planned and second.prefetches > second.swap_ins // 2
    assert 12 < second.swap_outs < 24


def test_a_step_that_fits_swaps_nothing(daemon):
    for report in reports_of(ml.lms.lms_scheduler("cpu", True, SIZE), [4, 4]):
        assert report.swap_outs == 0


def test_only_a_lasting_change_is_recorded_anew(daemon):
    depths = [24, 24, 30, 24, 16, 16, 16]
    reports = reports_of(ml.lms.lms_scheduler("cpu", True, SIZE), depths)
    assert [each.planned for each in reports] == [False, True, False, True, False, False, True]


def test_no_plan_is_made_from_a_failed_step(daemon):
    scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size=SIZE)
    with pytest.raises(KeyError), scheduler:
        raise KeyError(mlp()(batch()).shape)
    assert [each.planned for each in reports_of(scheduler, [24, 24])] == [False, True]


def test_the_daemon_accounts_for_resident_and_swapped_bytes(daemon):
    with ml.lms.lms_scheduler("cpu", gpu_memory_size="12MiB"):
        loss = mlp()(batch(16 * 512)).sum()
        assert daemon.pool_stats("cpu")["swappedBytes"] > 11 * MiB
        assert 10 * MiB <= ml.stats()["leases"][0]["liveBytes"] <= 14 * MiB
        loss.backward()
    wait_until(lambda: not daemon.used("disk") and not ml.stats()["leases"][0]["liveBytes"])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_convolutions_input_waits_in_the_tier_while_its_gradient_is_computed(
    daemon, named, frozen
):
    """The input stays if the program can reach it. All else fits, so only the split can swap."""

    def step(model, _):
        x = torch.randn(16, 8, 32, 32, requires_grad=True)
        inputs = [x + 1]
        loss = model(inputs[0] if named else inputs.pop()).sum()
        return backward(loss), x.grad, inputs

    model = torch.nn.Conv2d(8, 2, 3).requires_grad_(not frozen)
    scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size="1800KiB")
    same = outcome(model, step, scheduler, steps=2) == outcome(model, step, steps=2)
    assert same and scheduler.report().swap_ins == (not named)


def test_a_full_tier_is_named_and_loses_nothing(box):
    with ml.connect(box.serve(swap_capacity=f"{4 * LAYER}B").address):
        scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size=SIZE)
        with pytest.raises(
            ml.OutOfMemoryError, match=r"the step (needs at least|used).*no tier has room"
        ):
            outcome(mlp(), plain_step, scheduler)
        wait_until(lambda: not box.used("disk"))
        reports_of(scheduler, [9])


def test_what_is_on_disk_comes_back_when_the_daemon_has_died(box):
    with ml.connect(box.serve().address):
        scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size=16 * LAYER)
        model = mlp()
        expected = outcome(model, plain_step)
        with scheduler:
            loss = model(batch()).square().mean()
        box.daemon.stop(signal.SIGKILL)
        loss.backward()
        same = bits([each.grad for each in model.parameters()]) == expected[1]
        assert same and scheduler.report().swap_ins


def test_a_damaged_swap_file_is_an_error(daemon):
    with ml.lms.lms_scheduler("cpu", gpu_memory_size=SIZE):
        loss = mlp()(batch()).sum()
        for path in daemon.swap_dir.iterdir():
            with path.open("r+b") as file:
                file.seek(8192)
                file.write(b"damage")
        with pytest.raises(ml.DataLossError, match="altered"):
            loss.backward()


@pytest.mark.parametrize("use_lms", [True, False])
def test_the_same_loop_over_arrays_works_with_and_without_lms(daemon, use_lms):
    scheduler = ml.lms.lms_scheduler("cpu", use_lms, 6 * LAYER, window_length=2 * LAYER)
    parts = [scheduler.put(np.full((3, LAYER // 24), each)) for each in range(12)]
    for _ in range(4):
        scheduler.start_scheduling()
        for at, part in enumerate(parts):
            scheduler.function_pre_hook(None)
            with ml.lms.schedule_scope(scheduler):
                part.get(writable=at < 6).sum()
                if at < 6:
                    part.get(writable=True)[...] += 100
            scheduler.function_post_hook(None)
        scheduler.end_scheduling()
    report = scheduler.report()
    assert [set(part.get().flat) for part in parts] == [{at + 400 * (at < 6)} for at in range(12)]
    if use_lms:
        assert report.planned and report.peak_bytes <= 6 * LAYER
        assert report.swap_outs <= 6 and 6 <= report.prefetches <= report.swap_ins < 12


def test_bad_arguments(daemon):
    with pytest.raises(ValueError, match="not a size"):
        ml.lms.lms_scheduler("cpu", False, "8 bananas")
    with pytest.raises(ValueError, match="not a size"):
        ml.lms.lms_scheduler("cpu", window_length=-1)
    with pytest.raises(ValueError, match="not a device"):
        ml.lms.lms_scheduler("cudnn")
    with pytest.raises(TypeError, match="NumPy or CuPy"):
        ml.lms.lms_scheduler("cpu").put([1])


@hypothesis.given(st.lists(st.integers(1, 9), min_size=2, max_size=20), st.integers(9, 60))
@pytest.mark.parametrize("window", [None, 1, 12, 100])
def test_a_plan_keeps_to_its_budget_and_its_window(window, sizes, budget):
    """The recording is of layers that are saved in order and used in reverse."""
    last = 2 * len(sizes) - 1
    spans = [IdleSpan(at, size, at + 1, last - at) for at, size in enumerate(sizes)]
    busy_bytes = sizes + sizes[::-1]
    plan = Plan(
        Recording([Tick(None, size) for size in busy_bytes], busy_bytes, spans), budget, window
    )
    swapped, ahead, widest = set(), set(), window or max(budget // 8, 2 * max(sizes))
    for tick, busy in enumerate(busy_bytes):
        swapped = (swapped | {*plan.swap_outs[tick]}) - {*plan.prefetches[tick]}
        ahead = {at for at in ahead | {*plan.prefetches[tick]} if tick < spans[at].end}
        idle = [
            span for span in spans if span.start <= tick < span.end and span.array_id not in swapped
        ]
        assert busy + sum(span.size for span in idle) <= budget
        assert len(ahead) == 1 or sum(sizes[at] for at in ahead) <= widest
    assert bool(any(plan.swap_outs.values())) == (sum(sizes) > budget)
