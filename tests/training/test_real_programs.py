"""Kernels, threads, flags and compilers give plain gradients in a budget, or else an error."""

import concurrent.futures
import functools
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import memlease as ml
from memlease._internal.training.pytorch.backend import column_sums
from training.ingredients import UNUSUAL, at_address, random_program
from training.steps import (
    LAYER,
    backward,
    batch,
    bits,
    check,
    in_least_memory,
    mlp,
    outcome,
    plain_step,
)


@pytest.mark.parametrize("name", UNUSUAL)
def test_each_ingredient(limit, name):
    def step(model, _):
        x = model[0](batch())
        for layer in model[::2]:
            x = UNUSUAL[name](x, x, layer).sin().cos()
        return backward(x.square().mean())

    check(mlp(8), step, limit, 0.75)


def test_random_programs(limit):
    evicting = 0
    for seed in range(30):
        model, step = mlp(1)[0], random_program(seed)
        expected, (found, report) = outcome(model, step), in_least_memory(model, step, limit)
        same = found == expected
        assert same, seed
        evicting += report.evictions > 0 and expected[0] != bits(["modified"])
    assert evicting >= 10


def test_a_change_that_nothing_sees_raises_before_a_gradient_uses_it():
    model, used = mlp(), []
    windows = [at_address(layer.bias.data_ptr(), layer.bias) for layer in model[::2]]
    for layer in model[::2]:
        layer.weight.register_hook(used.append)
    plain_step(model)
    expected, used[:] = bits(used), []
    with ml.dtr.budget(12 * LAYER):
        loss = model(batch()).square().mean()
        for window in windows:
            window += 1e-3
        with pytest.raises(
            ml.dtr.RecomputeError, match=r"aten\.tanh.*another result.*memlease.lms"
        ):
            loss.backward()
    same = bits(used) == expected[: len(used)]
    assert same and len(used) < len(expected)


def test_a_function_that_gives_another_array_raises_each_time():
    with ml.dtr.budget(3 * LAYER):
        noise = ml.dtr.array(np.random.default_rng(0).random, LAYER // 8)
        held = [ml.dtr.array(np.zeros, LAYER // 8).get() for _ in range(3)]
        del held
        for _ in range(2):
            with pytest.raises(ml.dtr.RecomputeError, match="the function random"):
                noise.get()


@pytest.mark.parametrize("size", [5, 8 * 1021, 100_003])
def test_the_fingerprint_for_gpus_tells_values_and_orders_apart(size):
    def of(tensor):
        return column_sums(tensor.clone().untyped_storage()).tolist()

    x = torch.randn(size, generator=torch.Generator().manual_seed(0))
    changed = [-x, 2 * x, x.flip(0), x.roll(1), x.roll(2), x.sort()[0]]
    changed += [x.index_put([torch.tensor(at)], x[at].nextafter(x[at] + 1)) for at in (0, -1)]
    assert of(x) == of(x) and all(of(each) != of(x) for each in changed)


def test_another_thread_draws_from_the_global_generator():
    def augment():
        while not done.is_set():
            torch.rand(64)

    done, step = threading.Event(), ml.dtr.budget(12 * LAYER)
    thread = threading.Thread(target=augment)
    thread.start()
    try:
        for _ in range(5):
            x = torch.ones(LAYER // 4, requires_grad=True)
            with step:
                sums = [functional.dropout(x, 0.5).sum() for _ in range(24)]
                total = backward(sum(sums))
            # The loss is linear in `x`, and every sum is exact.
            assert x.grad.sum() == total and step.report().recomputations
            assert len({each.item() for each in sums}) > 12
    finally:
        done.set()
        thread.join()


def test_what_cannot_be_recomputed_starts_a_daemon_to_swap_to(box):
    def train():
        from training.ingredients import UNUSUAL
        from training.steps import backward, batch, check, mlp, plain_step

        def step(model, _):
            x = batch()
            for layer in model[::2]:
                x = UNUSUAL["a kernel that writes by operator"](x, x, layer)
            return backward(x.sum())

        check(mlp(), plain_step, ml.dtr.budget)
        assert not ml._internal.default.connected()
        return check(mlp(), step, ml.dtr.budget, 0.4).swap_outs

    own = {"MEMLEASE_RUNTIME_DIR": f"{box.folder}/run", "MEMLEASE_SWAP_DIR": f"{box.folder}/swap"}
    try:
        assert box.bare_worker(own | {"MEMLEASE_ADDRESS": ""})(train)
    finally:
        box.cli("stop", MEMLEASE_ADDRESS=own["MEMLEASE_RUNTIME_DIR"])


def test_an_array_that_is_written_though_read_only_keeps_the_change(daemon):
    scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size=4 * LAYER)
    parts = [scheduler.put(np.zeros(LAYER // 8)) for _ in range(8)]
    for _ in range(3):
        with scheduler:
            for part in parts:
                array = part.get()
                at_address(array.ctypes.data, torch.empty(1))[0] += 1
    assert [part.get().view(np.float32)[0] for part in parts] == [3] * 8


def test_pytorchs_methods_are_its_own_again_after_a_step():
    def methods():
        return torch.Tensor.data, torch.Tensor.numpy, torch.UntypedStorage.resize_

    before = methods()
    with ml.dtr.budget("1GiB"):
        x = batch().sin()
        assert methods() != before and torch._C._is_cow_tensor(x)
    assert methods() == before and not torch._C._is_cow_tensor(x)


def test_a_saved_tensor_keeps_an_attribute_and_data_that_it_is_given_later(limit):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.saved_tensors[0].scale

    weight = torch.ones(LAYER // 4, requires_grad=True)
    with limit(8 * LAYER):
        x, y = weight + 1, weight + 2
        loss = Scale.apply(x).sum() + (y * y).sum()
        x.scale = 5
        del x
    y.data = torch.full_like(y, 10)
    del y
    loss.backward()
    assert (weight.grad == 5 + 2 * 10).all()


def test_a_custom_operator_may_wait_for_threads_that_take_addresses(limit):
    @torch.library.custom_op("memlease_tests::in_threads", mutates_args=())
    def in_threads(x: torch.Tensor) -> torch.Tensor:
        return torch.tensor(pool.submit(lambda: x.numpy().sum()).result(60))

    with concurrent.futures.ThreadPoolExecutor() as pool, limit(8 * LAYER):
        assert in_threads(torch.ones(LAYER // 4)) == LAYER // 4


def test_a_kernel_that_takes_addresses_in_its_threads(limit):
    def step(model, _):
        scores = model(batch()).view(64, 8, 32).log_softmax(-1)
        labels = torch.ones(8, 4, dtype=torch.int64)
        return backward(functional.ctc_loss(scores, labels, [64] * 8, [4] * 8))

    check(mlp(), step, limit)


def test_denormals_are_flushed_as_they_first_were(limit):
    def step(model, _):
        torch.set_flush_denormal(True)
        try:
            loss = sum((layer(batch()) * 80).softmax(-1).square().sum() for layer in model[::2])
        finally:
            torch.set_flush_denormal(False)
        return backward(loss)

    check(mlp(), step, limit)


def test_hooks_round_the_step_see_what_is_saved(limit, daemon):
    model, context = mlp(), limit(8 * LAYER)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        same = outcome(model, plain_step, context) == outcome(model, plain_step)
    assert same and context.report().evictions


def test_cond(limit):
    def step(model, _):
        x = model[:24](batch())
        x = torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))
        return backward(model[24:](x).sum())

    check(mlp(), step, limit)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_torchscript(limit):
    model = mlp(12)
    for layer in list(model[::2]):
        model.extend([torch.nn.Dropout(0.1), layer])
    script, context = functools.cache(torch.jit.script), limit(16 * LAYER)
    found = outcome(model, lambda model, _: plain_step(script(model)), context, steps=4)
    same = found == outcome(model, plain_step, steps=4)
    assert same and context.report().evictions


def test_a_compiled_region_runs_compiled_in_a_step_and_after_it(limit):
    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(None) or graph(*inputs)

    torch.compiler.reset()
    graphs, runs, model = [], [], mlp()
    compiled = torch.compile(lambda x: model(x).square().mean(), backend=backend, fullgraph=True)
    with limit(12 * LAYER) as context:
        compiled(batch()).backward()
    found = bits([each.grad for each in model.parameters()])
    compiled(batch())
    same = found == outcome(mlp(), plain_step)[1]
    assert same and context.report().evictions and (len(graphs), len(runs)) == (1, 2)


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")
def test_what_inductor_saves_is_counted_and_swapped(daemon):
    @torch.compile(fullgraph=True)
    def block(x, weight):
        return functional.dropout((x @ weight).tanh() @ weight, 0.1) + x

    def step(model, _):
        x = batch().requires_grad_()
        for layer in model[::2]:
            x = block(x, layer.weight)
        return backward(x.square().mean())

    for limit in ml.dtr.budget, lambda size: ml.lms.lms_scheduler("cpu", True, size):
        assert check(mlp(), step, limit, 0.4, steps=2).swap_outs >= 24
    with ml.dtr.budget("1GiB") as context:
        step(mlp(), 0)
    assert context.report().peak_bytes > 2 * 24 * LAYER
