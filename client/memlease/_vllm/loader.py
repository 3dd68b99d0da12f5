"""`--load-format memlease`: the first engine loads the weights, and later engines attach them."""

import contextlib
import dataclasses
import gc
from typing import Any

import torch
from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader
from vllm.model_executor.model_loader.base_loader import bind_model_loader
from vllm.model_executor.offloader import NoopOffloader, get_offloader
from vllm.preload.utils import record_external_weight_charge, record_external_weight_fallback

import memlease as ml
from memlease._vllm import keys, logger, sleep, weights, worker


class Loader(BaseModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        self._default = DefaultModelLoader(dataclasses.replace(load_config, load_format="auto"))
        worker.install()

    def download_model(self, model_config: Any) -> None:
        self._default.download_model(model_config)

    def get_all_weights(self, model_config: Any, model: Any) -> Any:
        return self._default.get_all_weights(model_config, model)

    def load_weights(self, model: Any, model_config: Any) -> None:
        self._default.load_weights(model, model_config)

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """A GPU's worker calls this before it allocates anything, or measures the free memory."""
        _select_sleep_backend(vllm_config.model_config)
        name, device = keys.name(vllm_config), _device(vllm_config)
        _release_idle(device)  # What an earlier engine in this process has left.
        ours = [each for each in ml.list_buffers() if each.name.startswith(keys.PREFIX)]
        here = {
            each.name: each for each in ours if (each.device, each.state) == (device, "resident")
        }
        size = here.pop(name).size if name in here else 0
        # vLLM would not start if the weights of stopped engines were in the way.
        share = vllm_config.cache_config.resolved_gpu_memory_utilization
        for buffer in here.values():
            free, total = torch.cuda.mem_get_info()
            if min(free, ml.device.get_mem_status_bytes(device)[1]) + size < share * total:
                with contextlib.suppress(ml.InUseError, ml.NotFoundError, ml.OutOfMemoryError):
                    buffer.swap_out()
        record_external_weight_charge(name, size)
        return size

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        _select_sleep_backend(model_config)
        try:
            _require_shareable(vllm_config, model_config)
            return self._attach(vllm_config, prefix)
        except weights.Unshareable as reason:
            logger.warning("Loading %s without sharing it: %s", model_config.model, str(reason))
        _release_idle(_device(vllm_config))
        return self._default.load_model(vllm_config, model_config, prefix)

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **options: Any) -> None:
        """Programs reload after a sleep of level 2, through which shared weights have been kept."""
        if model not in sleep.shared_weights:
            self._default.reload_model(vllm_config, model_config, model, **options)
        elif sleep.shared_weights[model].files != keys.files(self._default, model_config, model):
            worker.refuse_update()

    def _attach(self, config: Any, prefix: str) -> Any:
        name, action = keys.name(config), "Attached"

        def load() -> Any:
            nonlocal action
            action = "Loaded and shared"
            record_external_weight_fallback(name)  # Any older copy has been deleted.
            with _charged(_device(config)):
                return weights.load(self._default, config, prefix)

        skeleton = weights.skeleton(config, prefix)
        files = keys.files(self._default, config.model_config, skeleton)
        version = keys.version(config, skeleton, files)
        source = files[0].path if files else None
        stored = ml.torch.shared_model(name, load, version=version, source=source, swappable=False)
        _release_idle(_device(config))
        model = weights.build(stored, config, prefix)
        model.load_weights = worker.refuse_update  # Trainers' worker extensions call it directly.
        sleep.shared_weights[model] = sleep.SharedWeights(stored, files)
        bind_model_loader(model, self)
        logger.info("%s the weights %s", action, name)
        return model


def _device(config: Any) -> str:
    on_gpu = config.device_config.device_type == "cuda"
    return f"gpu{torch.cuda.current_device()}" if on_gpu else "cpu"


def _release_idle(device: str) -> None:
    if device != "cpu":
        gc.collect()
        torch.cuda.empty_cache()
        ml.release_all(device)


def _charged(device: str) -> contextlib.AbstractContextManager[None]:
    """Allocate through the daemon, which can make room, as PyTorch's own allocator cannot."""
    if device == "cpu":
        return contextlib.nullcontext()
    return sleep.pool(ml.region(f"vllm/loading on {device}", device))


def _select_sleep_backend(model_config: Any) -> None:
    """vLLM's default back end would leave the shared weights on the GPU."""
    if model_config.enable_sleep_mode and model_config.sleep_mode_backend == "cumem":
        model_config.sleep_mode_backend = "memlease"


def _require_shareable(config: Any, model_config: Any) -> None:
    has_layers = bool(config.compilation_config.static_forward_context)
    obstacles = {
        "it is a draft model": has_layers or model_config is not config.model_config,
        "weight transfer changes the weights": config.weight_transfer_config is not None,
        "expert load balancing moves the weights": config.parallel_config.enable_eplb,
        "elastic expert parallelism moves the weights": config.parallel_config.enable_elastic_ep,
        "some weights are offloaded": not isinstance(get_offloader(), NoopOffloader),
        "it has Engram tables": config.engram_config is not None,
        "it is for another device": config.device_config.device_type not in ("cpu", "cuda"),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise weights.Unshareable(reason)
