"""Storing the weights that vLLM has processed, and building a model around the stored ones."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.compilation.wrapper import remove_bytecode_hooks
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader.base_loader import _has_online_quant
from vllm.model_executor.model_loader.utils import (
    build_model_from_processed_weights,
    initialize_model,
)
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.preload.protocol import check_ipc_quant_support
from vllm.preload.utils import collect_tensors, export_model_attrs
from vllm.preload.weight_seed.utils import build_manifest, rebuild_tensors
from vllm.utils.torch_utils import set_default_torch_dtype

# vLLM writes to a model's buffers and scales after loading, and a write to shared GPU memory is
# fatal. So each engine copies the buffers, and the parameters that are smaller than this.
_MIN_SHARED_BYTES = 64 << 10


class Unshareable(Exception):
    """Says why a model has to be loaded as usual."""


def skeleton(config: Any, prefix: str) -> Any:
    """Build the model on the meta device, and check that it accepts processed weights."""
    with _temporary_model(config), _on_failure_unshareable():
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"):
            model = initialize_model(config, prefix=prefix)
        remove_bytecode_hooks(model)
        check_ipc_quant_support(model)
    # A worker that loads would wait for ever for one that attaches.
    if config.parallel_config.world_size_across_dp > 1 and _has_online_quant(model):
        raise Unshareable("its workers quantise the weights together")
    return model


def load(loader: Any, config: Any, prefix: str) -> Any:
    """Load the model as usual, and return a module that is the only owner of its storages."""
    with _temporary_model(config):
        model = loader.load_model(config, config.model_config, prefix)
    tensors, kinds, aliases = collect_tensors(model)
    manifest, storages = build_manifest(tensors, kinds)
    stored = torch.nn.Module()
    stored.description = manifest, aliases, export_model_attrs(model)
    for index, storage in enumerate(storages):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        stored.register_buffer(str(index), as_bytes)
    _empty(model)
    with _temporary_model(config), _on_failure_unshareable(), _ReadOnly(stored):
        trial = build(stored, config, prefix)  # Nothing is stored that cannot be used.
    _empty(trial)
    _require_data(trial)
    return stored


def build(stored: Any, config: Any, prefix: str) -> Any:
    """Build the model around the storages that `load` has returned."""
    manifest, aliases, attributes = stored.description
    written = {each["storage"] for each in manifest["tensors"].values() if not each["is_param"]}
    storages = [
        each.clone() if index in written or each.nbytes < _MIN_SHARED_BYTES else each
        for index, each in enumerate(stored.buffers())
    ]
    parts = rebuild_tensors(manifest, storages), manifest, aliases, attributes
    return build_model_from_processed_weights(
        config, config.model_config, prefix, *parts, config.load_config
    )


def _empty(model: Any) -> None:
    """Take the storages away from a model, since vLLM may still refer to its layers."""
    remove_bytecode_hooks(model)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.new_empty(0)


def _require_data(model: Any) -> None:
    """vLLM fills in only the parameters and buffers, and not a tensor in another attribute."""
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            tensors = filter(torch.is_tensor, tree_leaves(value))
            if any(each.is_meta and each.numel() for each in tensors):
                raise Unshareable(f"{path}.{key} is neither a parameter nor a buffer")


class _ReadOnly(TorchDispatchMode):  # type: ignore[misc]
    """Stops an operator before it writes to the stored weights."""

    def __init__(self, stored: Any) -> None:
        super().__init__()
        self._addresses = {each.untyped_storage().data_ptr() for each in stored.buffers()} - {0}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(operator._schema.arguments):
            if argument.is_write and torch.Tag.inplace_view not in operator.tags:
                value = args[index] if index < len(args) else kwargs.get(argument.name)
                for tensor in filter(torch.is_tensor, tree_leaves(value)):
                    if tensor.untyped_storage().data_ptr() in self._addresses:
                        raise ValueError(f"the model changes its weights in place, with {operator}")
        return operator(*args, **kwargs)


@contextlib.contextmanager
def _temporary_model(config: Any) -> Iterator[None]:
    """Leave no trace of the model that the block builds, so that vLLM can build it again."""
    model = config.model_config
    originals = model.hf_config, model.hf_text_config, config.quant_config  # Models change these.
    model.hf_config, model.hf_text_config, config.quant_config = copy.deepcopy(originals)
    try:
        with JitWarmupRegistry(config).activate():
            yield
    finally:
        model.hf_config, model.hf_text_config, config.quant_config = originals
        config.compilation_config.static_forward_context.clear()
        config.compilation_config.static_all_moe_layers.clear()
        _ROPE_DICT.clear()


@contextlib.contextmanager
def _on_failure_unshareable() -> Iterator[None]:
    """Not every model's code works on the meta device, or with weights that are processed."""
    try:
        yield
    except Exception as error:
        raise Unshareable(str(error)) from error
