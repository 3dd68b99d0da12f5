"""PyTorch's own samples of every operator that has a gradient, with everything evicted."""

import pytest

# PyTorch has another formula for these gradients under a dispatch mode. The rest have plain bits.
ROUNDED_DIFFERENTLY = "prod", "masked_fill"


@pytest.mark.slow
def test_every_operator_gives_plain_gradients(box):
    def differing(part, inexact):
        import itertools
        import warnings

        import torch
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.utils._pytree import tree_leaves, tree_map

        import memlease as ml

        def is_learned(value):
            return torch.is_tensor(value) and value.requires_grad and value.layout == torch.strided

        def gradients(operator, sample):
            def intermediate(value):
                if not is_learned(value):
                    return value
                leaves.append(value.detach().clone().requires_grad_())
                return leaves[-1] * 1

            torch.manual_seed(0)
            leaves, inputs = [], ((sample.input, *sample.args), sample.kwargs)
            args, kwargs = tree_map(intermediate, inputs)
            results = filter(is_learned, tree_leaves(operator.op(*args, **kwargs)))
            loss = sum(each.abs().square().sum() for each in results) + torch.zeros(())
            del args, kwargs, results
            if not (leaves and loss.requires_grad):
                return []
            return torch.autograd.grad(loss.sin(), leaves, allow_unused=True)

        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size = 1, 0
        faults, compared = {}, 0
        for operator in op_db[part::5]:
            supported = operator.supports_autograd and operator.supports_dtype(torch.float32, "cpu")
            if not supported or "lstsq" in operator.name:  # lstsq varies between plain runs.
                continue
            tolerance = {} if operator.name.endswith(inexact) else {"rtol": 0, "atol": 0}
            samples = operator.sample_inputs("cpu", torch.float32, requires_grad=True)
            for sample in itertools.islice(samples, 0, 20, 5):
                try:
                    expected = gradients(operator, sample)
                except (RuntimeError, TypeError):
                    continue
                ml.dtr.enable()
                try:
                    found = gradients(operator, sample)
                    torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)
                except (RuntimeError, AssertionError) as error:
                    faults[operator.name] = str(error)
                ml.dtr.disable()
                compared += 1
        return faults, compared

    worker = box.worker(fresh=True)
    for part in range(5):
        faults, compared = worker(differing, part, ROUNDED_DIFFERENTLY)
        assert not faults and compared > 150
