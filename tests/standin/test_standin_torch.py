"""PyTorch's CUDA build over the stand-in. Only the tests' own processes import it."""

import pytest
from cuda.bindings import driver as cu

from conformance import gpu
from conformance.gpu import MIB, check
from conformance.isolation import isolated

pytestmark = [pytest.mark.standin, pytest.mark.torch_cuda]


@isolated
def test_tensors_move_between_host_and_devices():
    import torch

    assert torch.cuda.device_count() == 2
    values = torch.arange(4)
    first = values.to("cuda:0")
    second = first.clone().to("cuda:1")
    first.copy_(values * 2)
    assert (first.cpu().tolist(), second.cpu().tolist()) == ([0, 2, 4, 6], [0, 1, 2, 3])

    torch.cuda.set_device(1)
    assert int(check(cu.cuCtxGetDevice())) == 1
    assert torch.cuda.mem_get_info()[0] == gpu.free_bytes()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2 << 30, dtype=torch.uint8, device="cuda")


@isolated
def test_streams_are_the_drivers():
    import torch

    tensor = torch.zeros(4).cuda()
    ones = torch.ones(4).pin_memory()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        tensor.copy_(ones, non_blocking=True)
    tensor.record_stream(side)
    assert gpu.status(cu.cuStreamQuery(side.cuda_stream)) == gpu.Status.CUDA_ERROR_NOT_READY
    assert not tensor.cpu().any()

    torch.cuda.current_stream().wait_stream(side)
    assert tensor.cpu().all()

    copied = side.record_event()
    assert not copied.query()
    torch.cuda.synchronize()
    assert copied.query()


@isolated
def test_torch_and_cupy_share_virtual_memory():
    import cupy
    import torch

    gpu.start(1)
    address = gpu.map_new(2 * MIB, device=1)
    gpu.write(address, bytes([1, 2, 3, 4]))
    memory = cupy.cuda.UnownedMemory(address, 2 * MIB, owner=None)
    array = cupy.ndarray(4, "uint8", cupy.cuda.MemoryPointer(memory, 0))

    for tensor in (torch.from_dlpack(array.__dlpack__()), torch.as_tensor(array)):
        assert (tensor.data_ptr(), tensor.device.index) == (address, 1)
        assert tensor.cpu().tolist() == [1, 2, 3, 4]

    tensor.copy_(torch.tensor([5, 6, 7, 8], dtype=torch.uint8))
    assert cupy.from_dlpack(tensor).get().tolist() == [5, 6, 7, 8]


@isolated
def test_a_transformers_model_moves_to_the_device():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1))
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, tensor in model.to("cuda").state_dict().items():
        assert tensor.is_cuda
        assert torch.equal(tensor.cpu(), expected[name])


@isolated
def test_a_cupy_kernel_raises_where_torch_has_brought_a_compiler():
    import cupy

    with pytest.raises(NotImplementedError, match="no kernels"):
        cupy.ones(3)
