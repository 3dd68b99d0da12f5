"""Training under a limit gives what plain training does, to the last bit."""

import pytest
import torch

from training.steps import backward, batch, check, convnet, mlp


def images(number=0):
    return torch.randn(8 - 2 * (number % 2), 3, 16, 16)


def loss_of(model, number=0):
    return model(images(number)).float().square().mean()


def simply(model, _):
    return backward(loss_of(model))


def with_autocast(model, _):
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    return backward(loss)


def accumulating(model, _):
    return [backward(loss_of(model)) for _ in range(2)]


def backward_twice(model, _):
    loss = loss_of(model)
    loss.backward(retain_graph=True)
    return backward(loss)


def with_a_gradient_penalty(model, _):
    x = images().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return backward(gradient.square().mean())


def with_changing_shapes(model, number):
    return backward(loss_of(model, number))


def with_an_optimizer(model, _):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    return [(simply(model, 0), optimizer.step(), optimizer.zero_grad()) for _ in range(2)]


def with_checkpoints(model, _):
    x = torch.utils.checkpoint.checkpoint(model[:2], images(), use_reentrant=False)
    return backward(model[2:](x).mean())


@pytest.mark.parametrize(
    "step",
    [
        *(simply, with_autocast, accumulating, backward_twice, with_a_gradient_penalty),
        *(with_changing_shapes, with_an_optimizer, with_checkpoints),
    ],
)
def test_dropout_batch_norm_and_writes_to_views(limit, step):
    check(convnet(), step, limit, 0.6, steps=3 if step is with_changing_shapes else 2)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "resnet"])
def test_hugging_face_models(limit, name):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "vocab_size": 64}
    sizes |= {"intermediate_size": 64, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    if name == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32, 32], depths=[4, 3])
        model = transformers.ResNetForImageClassification(config)
        inputs = {"pixel_values": torch.randn(8, 3, 48, 48), "labels": torch.arange(8) % 2}
    else:
        kind = "AutoModelForMaskedLM" if name == "bert" else "AutoModelForCausalLM"
        config = transformers.AutoConfig.for_model(name, **sizes)
        model = getattr(transformers, kind).from_config(config)
        inputs = dict.fromkeys(["input_ids", "labels"], torch.randint(64, (4, 64)))
    check(model.train(), lambda model, _: backward(model(**inputs).loss), limit, steps=2)


def test_a_recurrent_layer_and_a_generator_of_ones_own(limit):
    def step(model, _):
        generator, x = torch.Generator().manual_seed(5), batch().view(16, 32, 32)
        for layer in model:
            x = layer(x)[0] * torch.rand(x.shape, generator=generator)
            x = x.sin().sin().sin().sin()
        return backward(x.sum()), generator.get_state()

    check(torch.nn.ModuleList(torch.nn.LSTM(32, 32) for _ in range(6)), step, limit)


def test_tensors_that_are_more_than_a_storage(limit):
    def step(model, _):
        x = model[:24](batch())
        x = torch.sparse.mm(torch.eye(512)[:256].to_sparse(), x)
        z = torch.complex(x, x.cos())
        x = (z.conj() * z.conj().imag).real + torch.empty(4, device="meta").numel()
        return backward(model[24:](x[x[:, 0] > -9]).sum())

    check(mlp(48), step, limit, 0.7)


def with_tangents(model, _):
    """Run forward-mode AD, in which the weights' tangents are zero tensors with no memory."""
    result, tangent = torch.func.jvp(model, (batch(),), (batch(),))
    return backward((result * tangent).sum())


def with_batched_gradients(model, _):
    x = batch().requires_grad_()
    return torch.autograd.grad(model(x).sum(0), x, torch.eye(32)[:2], is_grads_batched=True)


def with_gradients_under_vmap(model, _):
    y = model(x := batch().requires_grad_()).sum(0)
    return torch.vmap(lambda row: torch.autograd.grad(y, x, row))(torch.eye(32)[:2])


def backward_in_inference_mode(model, _):
    loss = model(batch()).sum()
    with torch.inference_mode():
        loss.backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    "step",
    [with_tangents, with_batched_gradients, with_gradients_under_vmap, backward_in_inference_mode],
)
def test_other_ways_of_differentiating(limit, step):
    model = mlp(12)
    for layer in list(model[::2]):
        model.extend([torch.nn.Dropout(0.1), layer])
    check(model, step, limit, 0.5)
