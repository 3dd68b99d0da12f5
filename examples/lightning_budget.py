"""Trains a deep network with Lightning, within a memory budget, and prints the losses.

python lightning_budget.py 40MiB
"""

import argparse

import lightning
import torch
from torch import nn

import memlease as ml


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(32))
        self.layers, self.losses = nn.Sequential(*blocks), []

    def training_step(self, batch, number):
        loss = nn.functional.mse_loss(self.layers(batch), batch.sin())
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("budget", nargs="?", default="auto", help='a size, "auto" or "none"')
options = parser.parse_args()

torch.manual_seed(0)
model = Regression()
trainer = lightning.Trainer(
    callbacks=[] if options.budget == "none" else [ml.lightning.BudgetCallback(options.budget)],
    devices=1,
    max_epochs=1,
    accumulate_grad_batches=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(6, 4096, 64), batch_size=None))
print(*model.losses)
