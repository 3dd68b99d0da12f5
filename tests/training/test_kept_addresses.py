"""A backward pass may use an address that the forward pass took, as it can without a budget."""

import importlib.util
import multiprocessing
import subprocess
import sysconfig
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils import cpp_extension
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import memlease as ml
from training.steps import LAYER, backward, batch, check, mlp

ADDRESSES = {
    "pointer": lambda x: x.data_ptr(),
    "const pointer": lambda x: x.const_data_ptr(),
    "typed storage": lambda x: x.storage().data_ptr(),
    "imported to_dlpack": lambda x: torch.from_dlpack(to_dlpack(x.detach())).data_ptr(),
    "numpy": lambda x: np.asarray(x.detach()).ctypes.data,
    "dlpack": lambda x: np.from_dlpack(x.detach()).ctypes.data,
}

EXTENSION = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>
using namespace torch::autograd;

int64_t address(const at::Tensor& x) { return int64_t(x.const_data_ptr()); }

struct Square : Function<Square> {
  static at::Tensor forward(AutogradContext* context, at::Tensor x) {
    context->save_for_backward({x});
    context->saved_data["address"] = address(x);
    return x.mul(x);
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    at::Tensor x = context->get_saved_variables()[0];
    TORCH_CHECK(address(x) == context->saved_data["address"].toInt(), "it has moved");
    return {x.mul(gradients[0]).mul(2)};
  }
};

TORCH_LIBRARY(keeper, library) {
  library.def("square", [](at::Tensor x) { return Square::apply(x); });
}

PYBIND11_MODULE(keeper, module) {
  module.def("address", address);
  module.def("square", [](at::Tensor x) { return Square::apply(x); });
}
"""


@torch.library.custom_op("memlease_tests::square", mutates_args=())
def square_operator(x: torch.Tensor) -> torch.Tensor:
    return x * x


def squaring(address, kernel=torch.square):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            context.address = address(x)
            return kernel(x)

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            assert address(x) == context.address
            return 2 * x * gradient

    return Square.apply


def check_first_layer(square, limit):
    check(mlp(), lambda model, _: backward(model[1:](square(model[0](batch()))).sum()), limit)


def check_all_are_evictable(function):
    budget, x = ml.lms.lms_scheduler("cpu", gpu_memory_size=8 * LAYER), batch().requires_grad_()
    with budget:
        for _ in range(24):
            x = function(x.sin())
        x.sum().backward()
    assert budget.report().peak_bytes <= 8 * LAYER


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("way", ADDRESSES)
def test_a_tensor_whose_address_python_has_taken_stays_there(limit, way):
    check_first_layer(squaring(ADDRESSES[way]), limit)


def test_a_plain_function_and_an_export_keep_nothing_in_memory(daemon):
    check_all_are_evictable(squaring(lambda x: None))
    check_all_are_evictable(lambda x: x.cos() + x.detach().numpy().item(0))


def test_pytorchs_own_functions_keep_nothing_in_memory(daemon):
    def exporting(x):
        return x.cos() + x.detach().numpy().item(0)

    check_all_are_evictable(lambda x: checkpoint(exporting, x, use_reentrant=True))


def with_extension(library, address):
    torch.set_num_threads(1)
    with ml.connect(address):
        check_all_are_evictable(squaring(lambda x: None))
        spec = importlib.util.spec_from_file_location("keeper", library)
        spec.loader.exec_module(keeper := importlib.util.module_from_spec(spec))
        for limit in ml.dtr.budget, lambda size: ml.lms.lms_scheduler("cpu", gpu_memory_size=size):
            for square in squaring(keeper.address), keeper.square, torch.ops.keeper.square:
                check_first_layer(square, limit)
        check_all_are_evictable(torch.cos)
        check_all_are_evictable(squaring(lambda x: None, square_operator))


@pytest.mark.slow
def test_a_tensor_whose_address_an_extension_has_taken_stays_there(box):
    library = box.folder / "keeper.so"
    headers = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    command = ["c++", "-xc++", "-", "-std=c++20", "-shared", "-fPIC", "-o", library]
    command += [f"-I{each}" for each in headers] + [f"-L{cpp_extension.library_paths()[0]}"]
    command += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    # Another process loads it, since it would change the other tests' budgets.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        child.submit(with_extension, library, box.daemon.address).result()
