"""How the folder `format2` was written. Run as root on a machine with no GPU, with that path."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import memlease as ml

state, memlease = Path(sys.argv[1]).resolve(), [sys.executable, "-m", "memlease_server"]
os.environ |= {"MEMLEASE_ADDRESS": tempfile.mkdtemp(), "MEMLEASE_TENANT": "blue"}
daemon = subprocess.Popen([*memlease, "serve", "--swap-dir", state, "--state-dir", state])


def load():
    model = torch.nn.Linear(2, 1)
    model.weight.data, model.bias.data = torch.tensor([[1.0, 2.0]]), torch.zeros(1)
    model.bias.grad = torch.ones(1)
    return torch.nn.utils.parametrizations.weight_norm(model)


for number in range(40):
    ml.put(f"small {number}", b"%d" % number)
ml.delete("small 0")
ml.put("viewed", np.array([7]))
view = ml.get("viewed", writable=True)  # So that the catalogue has it, in its slot.
grid = np.arange(4).reshape(2, 2)
views = [grid, grid.T]
ml.put("plain", {("key", 1): views, "again": views, "rest": [b"x", 1j, {2**70}]}).swap_out()
quantised = torch.quantize_per_tensor(torch.tensor([0.5]), 0.5, 0, torch.qint8)
value = {"masked": np.ma.masked_less([5, 7], 6), "range": range(3), "quantised": quantised}
ml.put("pickled", value).swap_out()
ml.torch.shared_model("model", load, version=3)
gc.collect()  # A parametrised module refers to itself.
ml.open("model").swap_out()
subprocess.run([*memlease, "stop"], check=True)
daemon.wait()
next(state.glob("catalogue-*.db")).rename(state / "catalogue.db")
next(state.glob("history-*.db")).unlink()
os._exit(0)
