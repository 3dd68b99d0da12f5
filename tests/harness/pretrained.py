"""Tiny Hugging Face models, and facts about them. For use inside a worker."""

import hashlib
import logging.handlers
import re
from pathlib import Path

import cloudpickle

import memlease as ml


def llama(seed=0, **sizes):
    import torch
    import transformers as tf

    torch.manual_seed(seed)
    sizes = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 256} | sizes
    config = tf.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=True, **sizes
    )
    model = tf.LlamaForCausalLM(config)
    model.generation_config.max_new_tokens = model.generation_config.min_new_tokens = 7
    return model.eval()


def save_llama(folder, seed=0, sizes=None, **options):
    llama(seed, **sizes or {}).save_pretrained(folder, **options)
    return folder


def unet():
    import diffusers
    import torch

    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    return diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks).eval()


def lora(model):
    import peft
    import torch

    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def step(model):
    import torch

    tokens = torch.arange(5, device=model.device)[None]
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1).step()
    return model


def digest(tensor):
    return hashlib.sha256(tensor.detach().cpu().double().numpy().tobytes()).hexdigest()


def logits(model):
    import torch

    with torch.no_grad():
        return digest(model(torch.arange(5, device=model.device)[None]).logits)


def facts(model):
    tensors = [*model.named_parameters(), *model.named_buffers()]
    described = [
        (key, str(t.device), str(t.dtype), t.stride(), t.requires_grad, digest(t))
        for key, t in tensors
    ]
    return described, [module.training for module in model.modules()]


def is_shared(tensor):
    """Whether a tensor on the host is in the daemon's memory."""
    maps = Path("/proc/self/maps").read_text()
    ranges = re.findall(r"^(\w+)-(\w+) .*memfd:memlease", maps, re.MULTILINE)
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in ranges)


def run_pickled(program, address):
    """Gives the program's result, and what memlease logged. It is a plain run without `address`."""
    import torch

    torch.set_num_threads(1)  # A fork has none of its parent's threads.
    logging.getLogger("memlease").addHandler(log := logging.handlers.BufferingHandler(100))
    if address:
        ml.connect(address)
        ml.huggingface.install()
    return cloudpickle.loads(program)(), [record.getMessage() for record in log.buffer]
