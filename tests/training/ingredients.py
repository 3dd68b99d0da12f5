"""Operations that real programs do between layers. Each takes two activations and a layer."""

import contextlib
import ctypes
import random

import numpy as np
import torch
from torch.nn import functional

from training.steps import backward, batch


def at_address(address, tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


def by_capsule(tensor):
    """Take the address in C++, as an extension does."""
    return torch.from_dlpack(torch._C._to_dlpack(tensor.detach())).numpy()


@torch.library.custom_op("memlease_tests::halve", mutates_args=())
def halve(tensor: torch.Tensor) -> None:
    """Write to its argument without declaring it in its schema, as a collective does."""
    by_capsule(tensor)[...] *= 0.5


def through(window):
    return lambda tensor: window(tensor).__imul__(0.5)


WRITES = {
    "pointer": through(lambda x: at_address(x.data_ptr(), x)),
    "storage": through(lambda x: at_address(x.untyped_storage().data_ptr(), x)),
    "numpy": through(lambda x: x.detach().numpy()),
    "dlpack": through(lambda x: np.from_dlpack(x.detach())),
    "capsule": through(lambda x: torch.from_dlpack(torch.to_dlpack(x.detach())).numpy()),
    "data": lambda x: x.data.mul_(0.5),
    "operator": lambda x: halve(x.detach()),
}


class InPlaceKernel(torch.autograd.Function):
    @staticmethod
    def forward(_, x, write):
        write(x)
        return x

    @staticmethod
    def backward(_, gradient):
        return 0.5 * gradient, None


class Square(torch.autograd.Function):
    """Overwrites its saved tensor in the backward pass, as fused kernels do."""

    @staticmethod
    def forward(context, x, ruin):
        context.save_for_backward(x)
        context.ruin = ruin
        return x * x

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gradient = 2 * x * gradient
        context.ruin(x)
        return gradient, None


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        context.weight = weight
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        assert weight is context.weight
        return gradient @ weight.t(), x.t() @ gradient * weight.scale


def free(tensor):
    tensor.untyped_storage().resize_(0)


def after_use(make, write):
    """Use a tensor as a recipe's input both before and after a write to it."""

    def ingredient(a, b, layer):
        x = make(a, layer)
        before = (x + b).sin()
        write(x)
        return before + (x + a).cos()

    return ingredient


def in_a_kernel(write):
    return lambda a, b, layer: (InPlaceKernel.apply(layer(a), write) + b).tanh()


TARGETS = {
    "an activation": lambda a, layer: layer(a),
    "a tensor with no recipe": lambda a, layer: torch.no_grad()(torch.cos)(a),
    "a bias": lambda a, layer: layer.bias,
}


def freed_and_grown(a, b, layer):
    with torch.no_grad():
        x = b.cos()
    y = (a + x).sin()
    size = x.untyped_storage().nbytes()
    free(x)
    x.untyped_storage().resize_(size)
    return y + x.fill_(0.25)


def reassigned(a, b, layer):
    x = layer(a)
    y, z = x.sin(), x.tanh()
    # Autograd sees the new data of an input that it has saved, but not that of a result.
    x.data, z.data = x.data.round(), z.data.round()
    return y + z


def with_an_attribute(a, b, layer):
    layer.weight.scale = 0.5
    return Scaled.apply(a, layer.weight).sin()


@contextlib.contextmanager
def other_flags():
    torch.backends.mkldnn.enabled = False
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True
        torch.set_default_dtype(torch.float32)


@other_flags()
def with_other_flags(a, b, layer):
    kernel = layer.weight.view(-1)[:144].view(4, 4, 3, 3)
    x = functional.conv2d(a.reshape(4, 4, 32, 32), kernel, padding=1).view(a.shape)
    return functional.gelu(x * ((b > 0) / 3)).float()


def half_filled(a, b, layer):
    x = torch.empty_like(a)
    x[:100] = b[:100]
    return torch.cat([x[:100].sin(), a[100:]])


UNUSUAL = {
    **{
        f"{target} written by {how}": after_use(make, write)
        for target, make in TARGETS.items()
        for how, write in WRITES.items()
    },
    **{f"a kernel that writes by {how}": in_a_kernel(write) for how, write in WRITES.items()},
    "an activation written by C++": after_use(TARGETS["an activation"], through(by_capsule)),
    "a weight written by numpy": lambda a, b, layer: (
        functional.linear(a.detach(), layer.weight).sin() + b,
        WRITES["numpy"](layer.weight),
    )[0],
    "a saved tensor freed": lambda a, b, layer: Square.apply(layer(a), free).sin(),
    "a saved tensor overwritten": lambda a, b, layer: Square.apply(
        layer(a), WRITES["pointer"]
    ).sin(),
    "a storage freed and grown": freed_and_grown,
    "new data": reassigned,
    "a parameter's attribute": with_an_attribute,
    "other flags": with_other_flags,
    "a half-filled tensor": half_filled,
}

USUAL = [
    lambda a, b, layer: a.sin(),
    lambda a, b, layer: (a * b).tanh(),
    lambda a, b, layer: a + b,
    lambda a, b, layer: (a @ layer.weight).sigmoid(),
    lambda a, b, layer: functional.dropout(a, 0.3),
    lambda a, b, layer: torch.native_dropout(a, 0.3, True)[0],
    lambda a, b, layer: a * torch.rand(a.shape) + torch.randn_like(a),
    lambda a, b, layer: functional.layer_norm(a, [32], layer.weight[0]),
    lambda a, b, layer: torch.cat([a[:100], b[100:]]),
    lambda a, b, layer: a.sort(0)[0],
    lambda a, b, layer: a.detach(),
    lambda a, b, layer: a.t().contiguous().t(),
    lambda a, b, layer: a.add_(b),
    lambda a, b, layer: a.relu_(),
    lambda a, b, layer: (a[3:9].mul_(2), a)[1],
    lambda a, b, layer: (a[::2].copy_(b[1::2].cos()), a)[1],
    lambda a, b, layer: (a.data.mul_(0.5), a)[1],
    lambda a, b, layer: (layer.weight.data.mul_(0.9), a)[1],
    lambda a, b, layer: a * torch.empty_like(a).uniform_(),
    lambda a, b, layer: a * torch.no_grad()(torch.exp)(-b.abs()),
    lambda a, b, layer: a * torch.neg(b.detach(), out=torch.empty(0)),
]


def random_program(seed, extra=()):
    """Return a step function that takes a linear layer."""
    draws, unusual = random.Random(seed), [*UNUSUAL.values(), *extra]
    program = [
        (draws.choice(draws.choice([USUAL, unusual])), draws.randrange(4), draws.randrange(4))
        for _ in range(draws.randint(12, 30))
    ]

    def step(layer, _):
        values = [layer(batch()) for _ in range(4)]
        try:
            for ingredient, first, second in program:
                values = [ingredient(values[first], values[second], layer), *values]
                values = [values[0], values[1].cos(), *values[2:4]]
            return backward(sum(values).sum())
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            layer.zero_grad()
            return "modified"

    return step
