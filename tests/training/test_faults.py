"""Tests of unusual things that a program may do during a step, and of interruptions."""

import contextlib
import gc
import io
import pickle
import random
import signal
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import memlease as ml
from harness import wait_until
from memlease._internal.training.arrays.backend import ArrayBackend
from memlease._internal.training.dtr.recipes import Recipe
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.storage.backend import HOST
from training.steps import LAYER, backward, batch, bits, check, mlp, outcome, plain_step

SIZE = 12 * LAYER


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results.pop()


def saved_and_loaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_every_way_of_reading_a_tensor_gives_its_data(limit):
    def step(model, _):
        early = model[:2](batch())
        middle = model[2:4](early)
        part, node = middle[3:5].detach(), model[4:6](middle).grad_fn
        loss = model[4:](middle).sum()
        del middle

        def read():
            return [
                *(repr(early), part.tolist(), saved_and_loaded(early), node._saved_result.clone()),
                *(np.from_dlpack(part).tobytes(), pickle.loads(pickle.dumps(part))),
            ]

        return in_a_thread(read), read(), backward(loss)

    check(mlp(48), step, limit)


def test_a_storage_that_is_held_without_its_tensor_stays(limit):
    def step(model, _):
        early = model[:2](batch())
        storage, node = early.untyped_storage(), early.grad_fn
        loss = model[2:](early).sum()
        del early
        other = model(batch()).sum()
        assert node._saved_result.untyped_storage() is storage
        return backward(loss + other)

    check(mlp(8), step, limit)


@pytest.mark.parametrize("rows", [1, 512])
def test_a_change_to_a_saved_tensor_is_caught(limit, rows):
    model = mlp()
    with limit(SIZE):
        early = model[:2](batch(rows))
        loss = model[2:](early).sum()
        early[0].add_(1)
        del early
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_change_is_caught_when_the_first_eviction_came_in_inference_mode():
    model = mlp(8)
    with ml.dtr.budget(SIZE) as step:
        early = model[:2](batch())
        loss = model[2:](early).sum()
        with torch.inference_mode():
            torch.empty(8 * LAYER, dtype=torch.uint8)
        assert step.report().evictions
        early.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("how", ["from_numpy", "numpy", "in place", "another thread"])
def test_an_input_that_changes_after_its_use(limit, how):
    def step(model, _):
        x = torch.from_numpy(batch().numpy()) if how == "from_numpy" else inputs.pop()
        loss = model((x + model[0].bias).sin()).sum()
        if how == "another thread":
            in_a_thread(x.zero_)
        elif how == "in place":
            x.zero_()
        else:
            x.numpy()[:] = 0
        return backward(loss)

    inputs = [batch() for _ in range(3)]
    check(mlp(), step, limit)


def test_a_parameter_that_changes_unseen_is_not_recomputed_from():
    model = mlp()
    with ml.dtr.budget(SIZE):
        loss = model(batch()).sum()
    for layer in model[::2]:
        layer.bias.detach().zero_()
    with pytest.raises(RuntimeError, match="needed to recompute"):
        loss.backward()


def test_a_saved_tensor_whose_storage_was_freed_is_not_swapped(limit):
    def step(model, _):
        with torch.no_grad():
            x = batch(500) + 1
        _unused = model[0](x)
        x.untyped_storage().resize_(0)
        del x
        return plain_step(model)

    check(mlp(), step, limit)


@pytest.mark.parametrize("gradients", [False, True])
def test_an_input_whose_storage_was_freed(limit, gradients):
    """With gradients enabled, the input has a recipe of its own."""

    def step(model, _):
        with torch.set_grad_enabled(gradients):
            x = batch() + 1
        loss = model(x + model[0].bias).sum()
        x.untyped_storage().resize_(0)
        return backward(loss), x.untyped_storage().nbytes()

    check(mlp(), step, limit)


def test_a_parameter_that_is_freed_after_the_step_is_not_recomputed_from():
    model = mlp()
    with ml.dtr.budget(SIZE):
        loss = model(batch()).sum()
    for layer in model[::2]:
        layer.bias.untyped_storage().resize_(0)
    with pytest.raises(ml.dtr.RecomputeError, match=r"needed to recompute.*has been resized"):
        loss.backward()


class Doubled(torch.autograd.Function):
    """Writes its result without the dispatcher, as a custom kernel does."""

    @staticmethod
    def forward(_, x):
        result = torch.zeros_like(x)
        np.from_dlpack(result)[:] = 2 * np.from_dlpack(x.detach())
        return result

    @staticmethod
    def backward(_, gradient):
        return 2 * gradient


def test_a_custom_kernels_result_is_not_recomputed(limit):
    def step(model, _):
        return backward(model[2:](Doubled.apply(model[:2](batch()))).sum())

    check(mlp(), step, limit)


@pytest.mark.parametrize("inside", [False, True])
def test_the_backward_pass_may_come_later(limit, inside):
    model, context = mlp(), limit(SIZE)

    def step(model, _, context=contextlib.nullcontext()):  # noqa: B008
        with context:
            early = model[:2](batch()) + 1
            loss = model[2:](early * 2).sum()
        early.detach().zero_()
        with context if inside else contextlib.nullcontext():
            return backward(loss)

    same = outcome(model, lambda *each: step(*each, context)) == outcome(model, step)
    assert same and (inside or context.report().peak_bytes <= SIZE)


def test_what_would_not_fit_is_never_allocated(limit):
    with limit("1MiB") as step, pytest.raises(ml.OutOfMemoryError, match="4 TiB"):
        torch.zeros(1 << 40)
    assert step.report().peak_bytes == 0


def test_a_budget_that_would_thrash_raises():
    x = batch().requires_grad_()
    with pytest.raises(ml.OutOfMemoryError, match="times over"), ml.dtr.budget(6 * LAYER) as step:
        for _ in range(200):
            x = x.sin()
        x.sum().backward()
    assert step.report().recomputations < 50 * 200


def test_an_exception_leaks_nothing(limit, request):
    model, context, storages = mlp(), limit(SIZE), []
    for layer in model:
        layer.register_forward_hook(
            lambda *call: storages.append(weakref.ref(call[2].untyped_storage()))
        )
    gc.disable()  # Reference counting alone must free everything.
    try:
        with contextlib.suppress(KeyError), context:
            survivor = model[:2](batch()).detach()
            loss = model(survivor).sum()
            loss.register_hook(lambda _: {}[0])
            loss.backward()
        del loss
        assert [each() for each in storages if each()] == [survivor.untyped_storage()]
        assert not context._scope.trackers
        if "daemon" in request.fixturenames:
            daemon = request.getfixturevalue("daemon")
            wait_until(lambda: not daemon.used("disk") and not ml.stats()["leases"][0]["liveBytes"])
    finally:
        gc.enable()
    assert bits(survivor) == bits(model[:2](batch()))


def test_ctrl_c_at_any_line(limit):
    """A trace function raises KeyboardInterrupt at a random line, as a signal handler could."""
    model, context, draws = mlp(10), limit(8 * LAYER), random.Random(0)
    expected, lines = outcome(model, plain_step), [0]

    def trace(frame, event, _):
        if "memlease/_internal/training" not in frame.f_code.co_filename:
            return None
        if event != "line":  # No signal handler runs at other events, such as a generator's exit.
            return trace
        lines[0] -= 1
        if not lines[0]:
            raise KeyboardInterrupt
        return trace

    def traced(model, _):
        survivors.append(model[:2](batch()))
        sys.settrace(trace)
        try:
            return plain_step(model)
        finally:
            sys.settrace(None)

    survivors = []
    outcome(model, traced, context, steps=2)
    total = -lines[0] // 2
    for _ in range(15):
        lines[0] = draws.randrange(1, total // 2)
        with pytest.raises(KeyboardInterrupt):
            outcome(model, traced, context)
        assert bits(survivors[-1]) == bits(survivors[0])
        survivors[1:] = []
        same = outcome(model, plain_step, context) == expected
        assert same and context.report().peak_bytes <= 8 * LAYER


def test_a_real_signal_in_the_backward_pass(limit):
    def step(model, _):
        middle = model[:24](batch())
        middle.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
        backward(model[24:](middle).sum())

    context = limit(SIZE)
    with pytest.raises(KeyboardInterrupt):
        outcome(mlp(), step, context)
    same = outcome(mlp(), plain_step, context) == outcome(mlp(), plain_step)
    assert same


def test_a_chain_that_is_longer_than_the_stack_is_recomputed():
    weight, length = torch.ones(256, requires_grad=True), 2 * sys.getrecursionlimit()
    with ml.dtr.budget(16 * weight.nbytes) as step:
        x, _graph = torch.zeros(256), weight.exp()
        for _ in range(length):
            x = x + 1
        loss = (x * weight).sum()
        del x
        torch.empty(14 * 256 + 128)  # This evicts the end of the chain.
        loss.backward()
    assert weight.grad.tolist() == [length] * 256
    assert step.report().recomputations == length + 1


@pytest.mark.timeout(600)
def test_a_chain_of_100_000_operators_is_recomputed_and_freed():
    """This drives the policy directly, because the same chain takes a minute through PyTorch."""
    policy, backend = Rematerialiser(4, 0), ArrayBackend(HOST)
    _history = policy.keep_history()
    last = policy.handle_for(policy.track(result := np.zeros(1, int), 1), backend)
    first = weakref.ref(last.value)

    def add_one(inputs):
        return [inputs[0] + 1]

    for _ in range(100_000):
        (result,) = add_one([result])
        recipe = Recipe(add_one, backend, [last.value], [] if last.value.recipe else [last])
        policy.record(recipe, [entry := policy.track(result, 1)], 1e-6, 1)
        last = policy.handle_for(entry, backend)
    del result, recipe, entry
    policy.make_room(3)
    assert policy.fetch(last).tolist() == [100_000] == [policy.report.recomputations]
    del last
    policy.end(completed=True)
    assert first() is None


def test_a_dataloaders_workers_are_not_tracked(limit):
    def step(model, _):
        rows = torch.utils.data.TensorDataset(batch())
        loader = torch.utils.data.DataLoader(rows, 512, num_workers=1, collate_fn=wasteful)
        return [backward(model(x).sum()) for x in loader]

    def wasteful(rows):
        return torch.stack([row for (row,) in rows]).repeat(100, 1)[:512].clone()

    check(mlp(), step, limit)
