"""Wrapping the step of `from_pretrained` that fills a model, in transformers and in diffusers.

By then the library has found the files and built an empty model. Afterwards it ties the weights,
initialises what the checkpoint lacks, and adds generation settings and adapters, in every process.
"""

import functools
import inspect
import sys
from typing import Any

import torch

from memlease._internal.imports import when_imported
from memlease.huggingface import _sharing
from memlease.huggingface._sharing import CannotShare

_RANDOM_FILLS = {
    *(torch.Tensor.normal_, torch.Tensor.uniform_),
    *(torch.nn.init.normal_, torch.nn.init.uniform_, torch.nn.init.kaiming_uniform_),
}


def patch_transformers(module: Any) -> None:
    base = module.PreTrainedModel
    original = base._load_pretrained_model

    @functools.wraps(original)
    def load(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        expected_keys: Any = None,
    ) -> Any:
        def fill() -> Any:
            info, _ = original(model, None, checkpoint_files, load_config)
            if info.error_msgs or info.conversion_errors:
                raise CannotShare("its checkpoint has errors")
            _tie_duplicates(model)
            return info, model._weight_conversions  # `save_pretrained` undoes the conversions.

        if expected_keys is None:  # Otherwise this is an adapter for a model that is loaded.
            try:
                _check(model, load_config.hf_quantizer, load_config.device_mesh)
                if module.is_deepspeed_zero3_enabled() or module.is_fsdp_enabled():
                    raise CannotShare("DeepSpeed or FSDP is loading it")
                if state_dict is not None or not checkpoint_files:
                    raise CannotShare("its weights come from a state dict")
                settings = _transformers_settings(model, load_config)
                info, model._weight_conversions = _sharing.load(
                    model, checkpoint_files, settings, fill
                )
                return info, None
            except CannotShare as reason:
                _sharing.report(type(model), reason)
        return original(model, state_dict, checkpoint_files, load_config, expected_keys)

    base._load_pretrained_model = staticmethod(load)
    if hasattr(base, name := "_load_and_finalize_distributed_pretrained_model"):
        _report_calls(base, name, "it is a distributed checkpoint")
    _share_conversions(base)
    contexts = base.get_init_context.__func__
    base.get_init_context = classmethod(
        functools.wraps(contexts)(lambda *a, **k: [*contexts(*a, **k), _SkipRandomFills()])
    )


class _SkipRandomFills(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """An empty model has no data to fill, but PyTorch takes up to a millisecond for each tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta and type(tensor) in (torch.Tensor, torch.nn.Parameter):
                return tensor
        return func(*args, **kwargs or {})


def _transformers_settings(model: Any, config: Any) -> object:
    mapping = config.weight_mapping or []
    steps = [
        (type(step).__name__, step.source_patterns, step.target_patterns, step.scope_prefix)
        for step in mapping
    ]
    # Renaming cannot depend on the model's configuration, but another operation can.
    operations = [
        type(each).__name__ for step in mapping for each in getattr(step, "operations", ())
    ]
    configuration = model.config.to_dict() | {"_name_or_path": ""} if operations else None
    return [
        sys.modules["transformers"].__version__,
        _devices(config.device_map),
        (config.dtype, sorted((config.dtype_plan or {}).items()), config.weights_only),
        (steps, operations, configuration, sorted(_ties(model).items())),
    ]


def _ties(model: Any) -> dict[str, str]:
    return getattr(model, "all_tied_weights_keys", {})


def _tie_duplicates(model: Any) -> None:
    """Tie now what transformers is about to, if the checkpoint has the same weights twice."""
    for paths in _ties(model).items():
        target, source = map(model.get_parameter_or_buffer, paths)
        alike = (target.device, target.dtype) == (source.device, source.dtype)
        if alike and not source.is_meta and torch.equal(target, source):
            parent, _, key = paths[0].rpartition(".")
            setattr(model.get_submodule(parent), key, source)


def patch_diffusers(module: Any) -> None:
    base = module.ModelMixin
    original = base._load_pretrained_model.__func__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def load(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        call.apply_defaults()
        given = call.arguments
        model, files, state_dict = given["model"], given["resolved_model_file"], given["state_dict"]

        def load_plainly() -> Any:
            if state_dict is None or state_dict:
                return original(**given)
            fresh = module.load_state_dict(files[0], disable_mmap=given["disable_mmap"])
            model._fix_state_dict_keys_on_load(fresh)
            return original(**given | {"state_dict": fresh})

        def fill() -> Any:
            _, missing, unexpected, mismatched, *rest = load_plainly()
            if missing or mismatched:
                raise CannotShare("its checkpoint does not have all of its weights")
            return missing, unexpected, mismatched, *rest

        try:
            _check(model, given["hf_quantizer"], given.get("tp_shard_specs"))
            if not given["low_cpu_mem_usage"]:
                raise CannotShare("low_cpu_mem_usage is off, or accelerate is not installed")
            settings = [
                sys.modules["diffusers"].__version__,
                _devices(given["device_map"]),
                (given["dtype"], given["keep_in_fp32_modules"], sorted(given["loaded_keys"])),
            ]
            # diffusers has read a single file already, and the file may have been replaced since.
            if state_dict is not None:
                state_dict.clear()
            return model, *_sharing.load(model, files, settings, fill)
        except CannotShare as reason:
            _sharing.report(type(model), reason)
        return load_plainly()

    base._load_pretrained_model = classmethod(load)
    _report_calls(base, "from_pretrained", "it is in FlashPack's format", keyword="use_flashpack")
    when_imported("diffusers.loaders.single_file_model", _patch_single_files)
    _share_conversions(base)


def _patch_single_files(module: Any) -> None:
    _report_calls(module.FromOriginalModelMixin, "from_single_file", "from_single_file loads it")


def _report_calls(owner: type, name: str, reason: str, keyword: str | None = None) -> None:
    """Report the calls of a method that fills a model by itself, or does so given `keyword`."""
    found = inspect.getattr_static(owner, name)
    original = getattr(found, "__func__", found)

    @functools.wraps(original)
    def load(first: Any, *arguments: Any, **keywords: Any) -> Any:
        if keyword is None or keywords.get(keyword):
            _sharing.report(first if isinstance(first, type) else type(first), reason)
        return original(first, *arguments, **keywords)

    setattr(owner, name, classmethod(load) if isinstance(found, classmethod) else load)


def _check(model: Any, quantizer: object, mesh: object) -> None:
    if quantizer is not None:
        raise CannotShare("it is quantised")
    if mesh is not None:
        raise CannotShare("it is split among ranks")
    usual = torch.nn.Module.set_extra_state
    if any(type(each).set_extra_state is not usual for each in model.modules()):
        raise CannotShare("its checkpoint has state that is not a parameter or a buffer")


def _devices(device_map: dict[str, Any] | None) -> object:
    if "disk" in (device_map or {}).values():
        raise CannotShare("its device map offloads to disk")
    names = {path: _sharing.device_name(each) for path, each in (device_map or {"": "cpu"}).items()}
    if "cpu" in names.values() and len(set(names.values())) > 1:
        raise CannotShare("its device map offloads to the host")
    return sorted(names.items())


def _share_conversions(base: Any) -> None:
    """`to`, `cuda` and `half` all reach `_apply`, also when they are called on a parent module."""

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        apply = functools.partial(super(base, self)._apply, recurse=recurse)
        if recurse:
            _sharing.convert(self, fn, apply)
        else:
            apply(fn)
        return self

    base._apply = _apply
