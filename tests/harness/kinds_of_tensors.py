"""Every kind of tensor and parameter that PyTorch has, and all that can be told of one."""

import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torchao.quantization import Int8WeightOnlyConfig, quantize_


class Subclass(torch.Tensor):
    pass


class ParameterSubclass(nn.Parameter):
    pass


DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype)},
    key=str,
)
DTYPES = [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")]


def of_dtype(base, chance):
    dtype = chance.choice(DTYPES)
    raw = torch.randint(
        2 if dtype is torch.bool else 256, (3, 2 * dtype.itemsize), dtype=torch.uint8
    )
    return raw.view(dtype)


def with_attribute(tensor):
    tensor.note = {"shard": 3}
    return tensor


def inference(base):
    with torch.inference_mode():
        return base.clone()


def int8_weights(base):
    layer = nn.Linear(32, 32)
    quantize_(layer, Int8WeightOnlyConfig())
    return layer.weight


def per_channel(base):
    scales, zeros = torch.rand(4, dtype=torch.double) + 0.1, torch.zeros(4, dtype=torch.long)
    return torch.quantize_per_channel(base, scales, zeros, 0, torch.qint8)


# Each makes a tensor from a 4 by 6 matrix, which others may be views of too.
KINDS = {
    "itself": lambda base: base,
    "a copy": torch.clone,
    "transposed": lambda base: base.T,
    "rows": lambda base: base[1:3],
    "strided": lambda base: base[1:, ::2],
    "expanded": lambda base: base[0].expand(3, 6),
    "windows": lambda base: base.view(-1).unfold(0, 4, 2),
    "as bytes": lambda base: base.view(torch.uint8),
    "scalar": lambda base: base[1, 2],
    "empty": lambda base: base[:0],
    "channels last": lambda base: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "1 by 1 filters": lambda base: torch.rand(2, 3, 1, 1).to(memory_format=torch.channels_last),
    "conjugate": lambda base: torch.view_as_complex(base.view(4, 3, 2)).conj(),
    "negative": lambda base: torch.view_as_complex(base.view(4, 3, 2)).conj().imag,
    "needing a gradient": lambda base: base.clone().requires_grad_(),
    "with an attribute": lambda base: with_attribute(base.clone()),
    "for inference": inference,
    "a subclass": lambda base: with_attribute(base.as_subclass(Subclass)),
    "a wrapper": lambda base: TwoTensor(base, base + 1),
    "torchao": int8_weights,
    "quantised": lambda base: torch.quantize_per_tensor(base, 0.01, 3, torch.quint8),
    "quantised by channel": per_channel,
    "COO": lambda base: base.to_sparse(),
    "uncoalesced": lambda base: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
    "CSR": lambda base: base.to_sparse_csr(),
    "CSC": lambda base: base.to_sparse_csc(),
    "BSR": lambda base: base.to_sparse_bsr(2),
    "BSC": lambda base: base.to_sparse_bsc(2),
    "nested": lambda base: torch.nested.nested_tensor([base, base[:2]]),
    "jagged": lambda base: torch.nested.nested_tensor([base, base[:2]], layout=torch.jagged),
    "MKL-DNN": lambda base: base.to_mkldnn(),
    "a parameter": nn.Parameter,
    "a frozen parameter": lambda base: nn.Parameter(base.T, requires_grad=False),
    "a parameter with an attribute": lambda base: with_attribute(nn.Parameter(base)),
    "a parameter's subclass": lambda base: with_attribute(ParameterSubclass(base)),
    "a sparse parameter": lambda base: nn.Parameter(base.to_sparse()),
    "a lazy parameter": lambda base: nn.UninitializedParameter(),
    "a lazy buffer": lambda base: nn.UninitializedBuffer(),
    "a buffer": lambda base: nn.Buffer(base.clone(), persistent=False),
}


def model_of(kinds, chance):
    torch.manual_seed(chance.randrange(1000))
    model, base = nn.Module(), torch.rand(4, 6)
    for index, kind in enumerate(kinds):
        tensor = of_dtype(base, chance) if kind == "any dtype" else KINDS[kind](base)
        where = "parameter" if isinstance(tensor, nn.Parameter) else chance.choice("abc")
        if where == "parameter":
            model.register_parameter(f"t{index}", tensor)
        elif where == "a" and not hasattr(tensor, "_is_buffer"):
            setattr(model, f"t{index}", tensor)
        else:
            model.register_buffer(f"t{index}", tensor, persistent=where == "b")
    return model


def tensors_of(model, count):
    return [getattr(model, f"t{index}") for index in range(count)]


def is_dense(tensor):
    wraps = hasattr(tensor, "__tensor_flatten__") or nn.parameter.is_lazy(tensor)
    return not wraps and tensor.layout is torch.strided and not tensor.is_nested


def facts(tensor, strides=True):
    if nn.parameter.is_lazy(tensor):
        return type(tensor), tensor.requires_grad
    known = [type(tensor), tensor.dtype, tensor.layout, tensor.requires_grad]
    known += [isinstance(tensor, nn.Parameter), getattr(tensor, "note", None)]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [name for name in tensor.__tensor_flatten__()[0] if "seqlen" not in name]
        return known, [facts(getattr(tensor, name)) for name in inner]
    data = tensor.detach()
    if tensor.is_nested:
        return known, [each.tolist() for each in data.unbind()]
    if tensor.layout is not torch.strided:
        return known, tensor.is_sparse and tensor.is_coalesced(), data.to_dense().tolist()
    if tensor.is_quantized:
        return known, data.qscheme(), data.int_repr().tolist(), data.dequantize().tolist()
    data = data.resolve_conj().resolve_neg()
    raw = data.contiguous().reshape(-1).as_strided([data.numel()], [1]).view(torch.uint8)
    return known, tensor.shape, strides and tensor.stride(), raw.tolist()


def relations(tensors):
    """Which are the same object, and how far apart in memory those that overlap are."""
    spans = [
        (each.data_ptr(), each.data_ptr() + each.nbytes)
        if is_dense(each) and not each.is_quantized and each.is_contiguous() and each.numel()
        else None
        for each in tensors
    ]
    return [
        (
            a is b,
            first
            and second
            and first[0] < second[1]
            and second[0] < first[1]
            and first[0] - second[0],
        )
        for a, first in zip(tensors, spans, strict=True)
        for b, second in zip(tensors, spans, strict=True)
    ]
