"""What the load format changes in vLLM's worker, which has no hooks for these things.

Only a process that uses the load format is changed, and each method still behaves as before for an
engine that does not use it.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import memlease as ml
from memlease._vllm import sleep


def refuse_update(*_: object, **__: object) -> NoReturn:
    raise ml.PermissionDeniedError(
        "this engine's weights are shared through memlease, so they cannot be changed in place: "
        "restart it on the new checkpoint, or start it with --weight-transfer-config or "
        "another --load-format"
    )


@functools.cache
def install() -> None:
    from vllm.v1.worker.gpu_worker import Worker

    for replacement in _REPLACEMENTS:
        original = getattr(Worker, replacement.__name__)
        setattr(Worker, replacement.__name__, _wrapped(original, replacement))


def _wrapped(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(worker: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(worker, functools.partial(original, worker), *args, **kwargs)

    return method


def _uses_regions(worker: Any) -> bool:
    model = worker.model_config
    is_chosen = worker.load_config.load_format == model.sleep_mode_backend == "memlease"
    return bool(is_chosen and model.enable_sleep_mode and worker.device.type == "cuda")


def _maybe_get_memory_pool_context(worker: Any, original: Any, tag: str) -> Any:
    if not _uses_regions(worker):
        return original(tag)
    return sleep.pool(sleep.region(tag, f"gpu{worker.device.index}"))


def extensible_kv_cache_unsupported_reason(worker: Any, original: Any) -> Any:
    """That cache comes straight from the driver, and forgets its size if a wake finds no room."""
    return "memlease keeps the KV cache in a region" if _uses_regions(worker) else original()


def determine_available_memory(worker: Any, original: Any) -> Any:
    # vLLM measures from its start, when a copy that has since been replaced was still there.
    charges = worker._external_weight_charges
    replaced, charges.fallback_bytes = charges.fallback_bytes, 0
    worker.init_snapshot.free_memory += replaced
    if worker.cache_config.enable_extensible_kv_cache:
        worker.init_free_memory += replaced
    size = original()
    if not _uses_regions(worker) or worker.cache_config.kv_cache_memory_bytes:
        return size
    # The daemon grants less than the whole GPU, and the other regions still grow a little.
    capacity, free = ml.device.get_mem_status_bytes(f"gpu{worker.device.index}")
    return min(size, free - max(capacity // 100, 32 << 20))


def reload_weights(
    worker: Any,
    original: Any,
    weights_iterator: object = None,
    weights_path: str | None = None,
    is_checkpoint_format: bool = True,
) -> None:
    has_source = weights_iterator is not None or weights_path is not None
    if has_source and worker.get_model() in sleep.shared_weights:
        refuse_update()
    original(weights_iterator, weights_path, is_checkpoint_format)


def reset_weights(worker: Any, original: Any) -> None:
    if worker.get_model() in sleep.shared_weights:
        refuse_update()
    original()


_REPLACEMENTS: list[Callable[..., Any]] = [
    _maybe_get_memory_pool_context,
    extensible_kv_cache_unsupported_reason,
    determine_available_memory,
    reload_weights,
    reset_weights,
]
