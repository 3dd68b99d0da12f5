"""Tests of DTR: settings, thresholds, quotas, the choice to swap, and NumPy arrays."""

import time

import numpy as np
import pytest
import torch

import memlease as ml
from harness import MiB
from training.steps import LAYER, backward, batch, mlp, outcome, plain_step


def test_sizes_are_read_strictly():
    assert (ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size) == (0, MiB)
    for text, size in {"2 gb": 2 << 30, "1.5KB": 1536, ".5GB": 1 << 29, "1024": 1024}.items():
        ml.dtr.eviction_threshold = ml.dtr.evictee_minimum_size = text
        assert ml.dtr.eviction_threshold == ml.dtr.evictee_minimum_size == size
    for bad in "-1GB", "1,024MB", "1e3MB", "8Gbit", "1GB 512MB", "2.GB", -1, True, 1.5:
        with pytest.raises(ValueError, match="not a size"):
            ml.dtr.eviction_threshold = bad
        with pytest.raises(ValueError, match="not a size"):
            ml.dtr.budget(bad)
    assert ml.dtr.eviction_threshold == 1024
    with pytest.raises(ValueError, match="True or False"):
        ml.dtr.enable_sqrt_sampling = "no"
    with pytest.raises(AttributeError, match="not one of the settings"):
        ml.dtr.eviction_treshold = 0


def enabled(model, step):
    ml.dtr.enable()
    ml.dtr.enable()
    same = outcome(model, step, steps=2)
    ml.dtr.disable()
    same = same == outcome(model, step, steps=2)
    assert same
    return ml.dtr._enabled.report


@pytest.mark.parametrize("sampling", [False, True])
def test_a_threshold(sampling):
    ml.dtr.eviction_threshold, ml.dtr.enable_sqrt_sampling = 14 * LAYER, sampling
    ml.dtr.evictee_minimum_size = LAYER
    assert enabled(mlp(), plain_step).evictions == 0
    ml.dtr.evictee_minimum_size = LAYER - 1
    report = enabled(mlp(), plain_step)
    assert report.recomputations and report.peak_bytes <= 14 * LAYER


def test_a_threshold_that_cannot_be_met_is_only_a_hint():
    ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size = 1, 0
    assert 0 < enabled(mlp(40), plain_step).recomputations < 2 * 80 * 40


def test_what_was_evicted_comes_back_after_disable():
    def step(model, _):
        ml.dtr.enable()
        loss = model(batch()).square().mean()
        ml.dtr.disable()
        return backward(loss)

    ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size = 8 * LAYER, 0
    same = outcome(mlp(), step) == outcome(mlp(), plain_step)
    assert same and ml.dtr._enabled.report.recomputations


def test_a_budget_takes_over_from_a_threshold_and_cannot_nest_in_itself():
    ml.dtr.eviction_threshold = "1GiB"
    ml.dtr.enable()
    with ml.dtr.budget(12 * LAYER) as step:
        plain_step(mlp())
        with pytest.raises(ml.InUseError, match="begun already"), step:
            pass
    assert step.report().evictions and not ml.dtr._enabled.report.peak_bytes


def test_with_no_threshold_it_evicts_when_the_quota_runs_out(box):
    def step(model, _):
        return backward(model(batch(16 * 512)).sum())

    ml.dtr.evictee_minimum_size = "1KiB"
    with ml.connect(box.daemon.address):
        assert enabled(mlp(), step).evictions == 0
    with ml.connect(box.daemon.address, quota="16MiB"):
        report = enabled(mlp(), step)
        assert report.evictions and report.peak_bytes <= 16 * MiB
        ml.dtr.enable()
        with pytest.raises(ml.OutOfMemoryError) as caught:
            torch.ones(5 * MiB)
        assert caught.value.cause == "quota"
        ml.dtr.disable()
        del caught


def test_history_does_not_pile_up():
    ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size = "1GiB", 0
    model, state = mlp(2), batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ml.dtr.enable()
    peaks = []
    for _ in range(20):
        state = model(state.detach() + torch.from_numpy(batch().numpy()))
        state.sum().backward()
        optimizer.step()
        peaks.append(ml.dtr._enabled.report.peak_bytes)
    assert peaks[3] == peaks[-1]


def counting(calls, seconds):
    def function(x):
        calls.append(None)
        time.sleep(seconds)  # This sets the cost of recomputing.
        return x + 1

    return function


@pytest.mark.parametrize("swap", [None, False])
def test_what_is_slow_to_compute_is_swapped_and_the_rest_recomputed(daemon, swap):
    slow, quick = [], []
    with ml.dtr.budget(5 * LAYER, swap=swap) as step:
        source = np.zeros(LAYER // 8)
        results = [
            ml.dtr.array(counting(slow, 0.3), source),
            *(ml.dtr.array(counting(quick, 0), source) for _ in range(4)),
        ]
        held = [ml.dtr.array(np.copy, source).get() for _ in range(5)]
        assert not any(each.resident for each in results)
        assert (daemon.used("disk") > 0) == (swap is None)
        del held
        assert all((each.get() == 1).all() for each in results)
    assert len(slow) == (1 if swap is None else 2) and len(quick) > 4
    assert step.report().peak_bytes == 5 * LAYER


def test_arrays_of_any_form_come_back_the_same():
    functions = [np.sin, np.transpose, lambda x: x[::2, ::-1], lambda x: x, np.float32, np.sum]
    functions += [lambda x: np.full(3, x, "f4,f8"), lambda x: x[:0]]
    source = np.random.default_rng(0).random((64, 128))
    with ml.dtr.budget(4 * source.nbytes) as step:
        arrays, expected = [ml.dtr.array(np.copy, source)], [source]
        for function in functions:
            arrays.append(ml.dtr.array(function, arrays[-1]))
            expected.append(function(expected[-1]).copy())
    for array, values in zip(arrays, expected, strict=True):
        assert array.get().tobytes() == values.tobytes() and array.shape == values.shape
        assert not array.get().flags.writeable
    assert step.report().recomputations


def test_mistakes_with_arrays():
    with pytest.raises(ValueError, match="call this inside"):
        ml.dtr.array(np.ones, 4)
    with ml.dtr.budget("1MiB"):
        other = ml.dtr.array(np.ones, 4)
        with pytest.raises(TypeError, match="not list"):
            ml.dtr.array(list, other)
        with pytest.raises(ml.OutOfMemoryError, match=r"the step (needs at least|used)"):
            ml.dtr.array(np.ones, MiB)
    with ml.dtr.budget("1MiB"), pytest.raises(ValueError, match="another budget"):
        ml.dtr.array(np.sin, other)
