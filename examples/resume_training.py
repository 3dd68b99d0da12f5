"""Trains a small model, and resumes from memory whenever torchrun restarts it.

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1    # Or Gloo may fail to connect after a restart.
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/resume_training.py fsdp

Pass ddp in place of fsdp for DistributedDataParallel, and add a folder to write each save there
too. Kill a rank at any moment, and the job still ends with the same weights.
"""

import sys
import zlib

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import memlease as ml

STEPS = 20


def make_model(kind):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 513), torch.nn.Tanh(), torch.nn.Linear(513, 64)
    model = torch.nn.Sequential(*layers)
    if kind == "ddp":
        return DistributedDataParallel(model)
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def train(kind, folder=None):
    model = make_model(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    writer = ml.torch.CheckpointWriter("example", folder=folder)
    reader = ml.torch.CheckpointReader("example", folder=folder)

    def state_at(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optim": moments, "step": step}

    step, saving = 0, None
    if reader.exists():
        state = state_at(0)
        dcp.load(state, storage_reader=reader)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
        step = state["step"]
    report(f"starting at step {step}")

    # A save in the background needs its own group, or its messages would mix with training's.
    group = dist.new_group(backend="gloo")
    while step < STEPS:
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = torch.randn(8, 64)
        (model(batch) - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if saving:
            saving.result()
        saving = dcp.async_save(state_at(step), storage_writer=writer, process_group=group)
    if saving:
        saving.result()

    weights = [each.full_tensor() if kind == "fsdp" else each for each in model.parameters()]
    flat = torch.cat([each.detach().flatten() for each in weights])
    report(f"the weights have the checksum {zlib.crc32(flat.numpy()):08x}")
    writer.release()  # Otherwise the daemon would keep the last two saves.


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(*sys.argv[1:])
    dist.destroy_process_group()
