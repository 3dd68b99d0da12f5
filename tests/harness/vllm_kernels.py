"""Lets vLLM's official wheel, which has only CUDA kernels, run on the host or over the stand-in.

For use inside a worker. Nothing here touches memlease's plug-in, which vLLM finds by itself.
"""

import functools
import itertools
import os
import sys

SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def on_host():
    """Decoding is greedy, whatever a request asks for."""
    import torch
    import vllm
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends import cpu_attn

    CpuPlatform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)  # Needs no Triton.
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.accelerator.current_device_index = lambda: 0
    utils.check_cpu_sgl_kernel = lambda *_: False
    cpu_attn._get_attn_isa = lambda *_: "vec"
    for name, operator in vars(_Operators).items():
        if not name.startswith("_"):
            setattr(_cpu_ops, name, operator)

    from vllm.v1.worker.cpu_worker import CPUWorker

    # vLLM has no sleep mode on the host. These pass the engine's calls on to the back end.
    CpuPlatform.is_sleep_mode_available = lambda _: True
    CPUWorker.sleep = lambda worker, level: worker.sleep_mode_backend.suspend()
    CPUWorker.wake_up = lambda worker, tags: worker.sleep_mode_backend.resume(tags)

    vllm.LLM = functools.partial(vllm.LLM, **SETTINGS, kv_cache_memory_bytes=32 << 20)
    _register_models()


def on_standin():
    """The GPU's own worker then loads, sleeps and wakes, but every kernel does nothing."""
    import torch
    import vllm.platforms

    sys.setdlopenflags(os.RTLD_LAZY)  # The kernels refer to a function that the stand-in lacks.
    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    platform = type(vllm.platforms.current_platform)
    platform.dist_backend = "gloo"
    platform.get_accelerator_view_from_cpu_tensor = staticmethod(torch.Tensor.cuda)

    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    # cuBLAS cannot start, so the model is never called.
    torch.mm = torch.nn.functional.linear = lambda *_: None
    GPUModelRunner.profile_run = lambda *_, **__: None
    GPUModelRunner.profile_cudagraph_memory = lambda _: 0
    gpu_worker.Worker.compile_or_warm_up_model = lambda _: gpu_worker.CompilationTimes(0, 0)
    vllm.LLM = functools.partial(vllm.LLM, **SETTINGS)
    _register_models()


def _register_models():
    """Otherwise vLLM starts another process, only to inspect the class."""
    from vllm import ModelRegistry
    from vllm.model_executor.models import llama, mixtral

    for kind in llama.LlamaForCausalLM, mixtral.MixtralForCausalLM:
        ModelRegistry.register_model(kind.__name__, kind)


def _requests(indices, starts):
    """Each request's row in the engine's tables, and its slice of the batch's tokens."""
    slices = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(indices.tolist(), slices, strict=False)


def _locate(blocks, positions, block_size):
    return blocks[positions // block_size].long(), positions % block_size


class _Operators:
    """What the host's model runner expects of vLLM's build for CPUs."""

    def gather_block_table_cpu(table, gathered, indices, *_):
        gathered[: len(indices)] = table.index_select(0, indices)

    def compute_slot_mapping_cpu(table, slots, indices, starts, positions, block_size, _, padding):
        slots[:] = padding
        for row, part in _requests(indices, starts):
            block, offset = _locate(table[row], positions[part], block_size)
            slots[part] = block * block_size + offset

    def prepare_prefill_inputs_cpu(inputs, _, indices, starts, history, prompt_sizes, computed):
        for row, part in _requests(indices, starts):
            if computed[row] < prompt_sizes[row]:
                inputs[part] = history[row].narrow(0, int(computed[row]), len(inputs[part]))

    def prepare_pos_seq_lens_cpu(indices, starts, computed, positions, lengths):
        lengths[:] = 0
        lengths[: len(indices)] = computed[indices] + starts.diff()[: len(indices)]
        for row, part in _requests(indices, starts):
            first = int(computed[row])
            positions[part] = positions.new_tensor(range(first, first + len(positions[part])))

    def combine_sampled_and_draft_tokens_cpu(inputs, indices, latest, starts, lengths, sizes, *_):
        ends = starts[1:][: len(indices)].long() - 1
        decoding = lengths[: len(indices)] > sizes[indices]
        inputs[ends[decoding]] = latest[indices[decoding]].flatten().to(inputs.dtype)
        return ends

    def gumbel_sample_cpu(logits, *_):
        return logits.max(dim=1).indices

    def post_update_cpu(indices, computed, latest, _, sampled, counts, __, starts, history, sizes):
        computed[indices] += starts.diff()[: len(indices)]
        for row, tokens, count in zip(indices.tolist(), sampled, counts, strict=False):
            for token in tokens[:count].tolist():
                latest[row] = history[row, sizes[row]] = token
                sizes[row] += 1

    def cpu_attn_get_scheduler_metadata(**_):
        pass

    def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                block, offset = divmod(slot, key_cache.size(2))
                key_cache[block, :, offset], value_cache[block, :, offset] = (
                    key[token],
                    value[token],
                )

    def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, **batch):
        import torch

        requests = _requests(batch["seq_lens"], batch["query_start_loc"])
        for blocks, (length, part) in zip(batch["block_table"], requests, strict=False):
            block, offset = _locate(blocks, torch.arange(length), key_cache.size(2))
            group = query.size(1) // key_cache.size(1)
            keys = key_cache[block, :, offset].repeat_interleave(group, 1)
            values = value_cache[block, :, offset].repeat_interleave(group, 1)
            scores = torch.einsum("qhd,khd->hqk", query[part], keys) * batch["scale"]
            scores += torch.full_like(scores, -torch.inf).triu(length - len(query[part]) + 1)
            output[part] = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)
