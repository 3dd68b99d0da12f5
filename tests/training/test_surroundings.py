"""Tests of a step when memory runs out, when the daemon restarts, and with PyTorch's quirks."""

import numpy as np
import pytest
import torch

import memlease as ml
from training.steps import LAYER, backward, batch, bits, check, mlp, outcome, plain_step


def test_an_operator_that_has_half_written_is_not_run_again():
    failures = [MemoryError()]

    @torch.library.custom_op("memlease_tests::count", mutates_args=["counter"])
    def count(counter: torch.Tensor) -> None:
        counter += 1
        if failures:
            raise failures.pop()

    counter = torch.zeros(1)
    with ml.dtr.budget(100 * LAYER):
        loss = mlp()(batch()).sum()
        with pytest.raises(MemoryError):
            count(counter)
        loss.backward()
    assert counter.item() == 1


def test_the_daemon_restarts_in_mid_step(limit, box):
    def step(model, number):
        x = model[:24](batch())
        if number == 1 and torch._C._len_torch_dispatch_stack():
            box.daemon.restart()
        return backward(model[24:](x).square().mean())

    context, expected = limit(12 * LAYER), outcome(mlp(), step, None, 3)
    same = outcome(mlp(), step, context, 3) == expected
    assert same and context.report().evictions


def test_scheduled_arrays_outlast_the_daemon(daemon):
    scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size=4 * LAYER)
    parts = [scheduler.put(np.full(LAYER // 8, each)) for each in range(8)]
    for number in range(3):
        with scheduler:
            for at, part in enumerate(parts):
                if (number, at) == (1, 4):
                    daemon.restart()
                part.get(writable=True)[:] += 10
    assert [set(part.get()) for part in parts] == [{at + 30} for at in range(8)]


def test_functional_gradients_are_refused_and_the_next_step_works(limit):
    context = limit(12 * LAYER)
    with pytest.raises(RuntimeError, match="saved tensor hooks"), context:
        torch.func.grad(torch.sum)(batch())
    same = outcome(mlp(), plain_step, context) == outcome(mlp(), plain_step)
    assert same


def gradient(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sin().sum(), x)[0]


ROUNDED_DIFFERENTLY = {
    "prod": lambda x: gradient(lambda x: x.prod(1), x / 9 + 1),
    "cumprod": lambda x: gradient(lambda x: x.cumprod(1), x / 99 + 1),
    "masked_fill": lambda x: gradient(lambda value: x.masked_fill(x > 0, value), x[0, 0]),
    "svdvals": torch.linalg.svdvals,
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x[:32] / 9),
}


@pytest.mark.parametrize("name", ROUNDED_DIFFERENTLY)
def test_what_pytorch_rounds_differently_is_as_under_any_dispatch_mode(name):
    class Idle(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    compute = ROUNDED_DIFFERENTLY[name]
    with Idle():
        expected = compute(batch())
    with ml.dtr.budget("1GiB"):
        found = compute(batch())
    same = bits(found) == bits(expected)
    assert same
    torch.testing.assert_close(found, compute(batch()))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_distilgpt2_with_its_real_weights(limit, distilgpt2):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(distilgpt2).train()
    for name, parameter in model.named_parameters():
        # Most weights are frozen, because gradients cannot be evicted.
        parameter.requires_grad_(parameter.dim() == 1 or "wpe" in name)
    tokens = torch.arange(64).view(2, 32) * 499

    def step(model, _):
        return backward(model(tokens, labels=tokens, use_cache=False).loss)

    check(model, step, limit, 0.7)
