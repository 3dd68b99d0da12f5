"""Fine-tunes a language model to tell real sentences from shuffled ones, within a memory budget.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py

The ranks on each node share one copy of the data set. You can restart the daemon at any moment, and
the job continues.

This example needs PyTorch and transformers, and downloads about 350 MB on its first run.
"""

import pydoc_data.topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import memlease as ml

MODEL = "distilbert/distilgpt2"


def make_data():
    print("making the data set", flush=True)
    text = " ".join(pydoc_data.topics.topics["objects"].split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL).encode(text)[:256]).view(8, 32)
    shuffled = tokens[:, torch.randperm(32)]
    return {"tokens": torch.cat([tokens, shuffled]), "labels": torch.tensor([0] * 8 + [1] * 8)}


def train(group):
    # One rank on each node creates the data set. The other ranks and the DataLoader workers map it.
    data = ml.get_or_create("shuffled sentences", make_data, persistent=False)
    dataset = TensorDataset(data["tokens"], data["labels"])
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset), num_workers=2)

    model = AutoModelForSequenceClassification.from_pretrained(MODEL, pad_token_id=0)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name.endswith(("bias", "score.weight"))
    model = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    budget = ml.dtr.budget("32MiB")

    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        total = 0
        for tokens, labels in loader:
            with budget:
                loss = model(tokens, labels=labels, use_cache=False).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        totals = group.all_gather(b"%f" % total)  # Its error names any dead or stuck rank.
        if group.rank == 0:
            mean, report = sum(map(float, totals)) / group.size / len(loader), budget.report()
            peak = f"{report.peak_bytes >> 20} MiB at the peak, {report.evictions} evictions"
            print(f"epoch {epoch}: loss {mean:.3f}, {peak}", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    with ml.Group.from_env() as group:
        train(group)
    dist.destroy_process_group()
