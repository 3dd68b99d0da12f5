"""Data-parallel training, with one copy of the data set on each node.

torchrun --standalone --nproc-per-node 2 examples/train_ddp.py
"""

import contextlib

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import memlease as ml


def make_data() -> dict[str, np.ndarray]:
    print("making the data set", flush=True)
    chance = np.random.default_rng(0)
    inputs = chance.standard_normal((2048, 16), np.float32)
    return {"inputs": inputs, "targets": inputs @ chance.standard_normal((16, 1), np.float32)}


def main() -> None:
    dist.init_process_group("gloo")
    with ml.Group.from_env() as group:
        # One rank of each node makes it. The others, and the loaders' workers, map its pages.
        name = f"{group.name}/data"
        data = ml.get_or_create(name, make_data, like="torch")
        dataset = TensorDataset(data["inputs"], data["targets"])
        sampler = DistributedSampler(dataset)
        loader = DataLoader(dataset, batch_size=64, sampler=sampler, num_workers=1)
        model = DistributedDataParallel(torch.nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

        for epoch in range(3):
            sampler.set_epoch(epoch)
            group.barrier(timeout=120)  # If a rank has died or is stuck, this names it.
            for inputs, targets in loader:
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            losses = [float(each) for each in group.all_gather(b"%f" % loss.item())]
            if group.rank == 0:
                print(f"epoch {epoch}: loss {np.mean(losses):.4f} on {len(losses)} ranks")

        with contextlib.suppress(ml.NotFoundError):  # Another rank of this node was quicker.
            ml.delete(name)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
