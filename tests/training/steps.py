"""Small models, and comparing their training with plain training, bit for bit."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import memlease as ml

KiB = 1 << 10
ROWS, WIDTH = 512, 32
LAYER = 4 * ROWS * WIDTH  # The bytes of one activation of `mlp`.


def mlp(depth=24):
    torch.manual_seed(0)
    return nn.Sequential(*(each for _ in range(depth) for each in (nn.Linear(32, 32), nn.Tanh())))


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(rows))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.normalise = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.drop = nn.Dropout(0.2)

    def forward(self, x):
        y = self.normalise(self.convolve(x))
        y[:, :3].mul_(0.5)
        y += x
        return self.drop(y.relu_())


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 1), *(Residual() for _ in range(8)))


def bits(value):
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
        return value.shape, flat.view(torch.uint8).numpy().tobytes()
    return [bits(each) for each in value] if isinstance(value, list | tuple) else value


def outcome(model, step, context=None, steps=1):
    """Run steps on a copy of the model. Return the bits of results, gradients, state and RNG."""
    model, results = copy.deepcopy(model), []
    torch.manual_seed(1)
    for number in range(steps):
        with context or contextlib.nullcontext():
            results.append(step(model, number))
    gradients = [each.grad for each in model.parameters()]
    return bits([results, gradients, list(model.state_dict().values()), torch.get_rng_state()])


def check(model, step, limit, share=0.5, steps=1):
    """Assert that evictions keep a step within a share of its peak, with the same outcome."""
    unlimited = ml.dtr.budget("1TiB")
    outcome(model, step, unlimited)
    size = int(share * unlimited.report().peak_bytes)
    context = limit(size)
    same = outcome(model, step, context, steps) == outcome(model, step, None, steps)
    assert same
    assert context.report().evictions and context.report().peak_bytes <= size
    return context.report()


def in_least_memory(model, step, limit):
    """Run a step in the budget that an error suggests, and return the outcome and the report."""
    with pytest.raises(ml.OutOfMemoryError, match="would do") as caught:
        outcome(model, step, limit(LAYER))
    size = caught.value.requested_bytes
    found = outcome(model, step, context := limit(size))
    assert context.report().peak_bytes <= size
    return found, context.report()


def backward(loss):
    loss.backward()
    return loss.detach()


def plain_step(model, _=0):
    return backward(model(batch()).square().mean())
