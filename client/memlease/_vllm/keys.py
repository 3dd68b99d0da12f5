"""The name and the version under which a worker's weights are stored.

Engines whose weights have different names keep separate copies. A new version replaces the old one.
"""

import dataclasses
import hashlib
import os
from typing import Any

import torch
import vllm.envs
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_inspection import collect_layer_backends
from vllm.preload.utils import build_weight_cache_key

from memlease_common.files import Identity, identity

PREFIX = "vllm/"


def name(config: Any) -> str:
    """Name the model, the worker's share of it, its device, and how it is processed."""
    model = config.model_config
    source = os.path.abspath(model.model) if os.path.isdir(model.model) else model.model
    settings = dataclasses.asdict(build_weight_cache_key(config, model))
    del settings["checkpoint"], settings["vllm_version"]  # The version covers these.
    on_gpu = config.device_config.device_type == "cuda"
    device = str(torch.cuda.get_device_properties().uuid) if on_gpu else "cpu"
    digest = _digest(source, device, settings, model.convert_type, config.lora_config is None)
    return f"{PREFIX}{os.path.basename(source)[:64]}/{digest}"


def version(config: Any, skeleton: Any, files: list[Identity]) -> str:
    """Identify all else that the weights depend on. `skeleton` is the model on the meta device."""
    return _digest(
        files,
        config.model_config.hf_config.to_json_string(),
        [
            (path, each.shape, each.dtype)
            for path, each in (*skeleton.named_parameters(), *skeleton.named_buffers())
        ],
        collect_layer_backends(skeleton),
        vllm.envs.compile_factors(),  # The environment variables that choose kernels.
        vllm.__version__,
        torch.__version__,
    )


def files(loader: Any, model_config: Any, model: Any) -> list[Identity]:
    """Identify the files that `loader` would read, and download those that are missing.

    vLLM's own key covers only their headers, which stay the same when a model is trained further.
    """
    primary = DefaultModelLoader.Source(
        model_config.model,
        model_config.revision,
        fall_back_to_pt=getattr(model, "fall_back_to_pt_during_load", True),
        allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
    )
    paths = []
    for each in primary, *getattr(model, "secondary_weights", ()):
        place = each.model_or_path, each.subfolder, each.revision
        patterns = each.fall_back_to_pt, each.allow_patterns_overrides
        paths += loader._prepare_weights(*place, *patterns)[1]
    return [identity(path) for path in sorted(paths)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
