"""Tests of the example programs, and of replaying operator logs."""

import gzip
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import memlease as ml

ROOT = Path(__file__).parents[2]


def run(script, *arguments, env=None):
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "printed", "limit"),
    [("recompute_arrays", "64 MiB of states", 12), ("out_of_core", "1024, from 32 MiB", 8)],
)
def test_the_examples(box, name, printed, limit):
    result = run(f"examples/{name}.py", env=box.env())
    assert result.returncode == 0, result.stderr
    assert int(re.search(rf"{printed} in (\d+) MiB", result.stdout)[1]) <= limit


@pytest.mark.parametrize("name", ["trainer_budget", "lightning_budget"])
def test_one_line_gives_a_framework_a_budget(box, name):
    def train(budget):
        return run(f"examples/{name}.py", budget, env=box.env(OMP_NUM_THREADS="1"))

    plain, refused = train("none"), train("1MiB")
    assert plain.returncode == 0 and len(plain.stdout.split()) > 2, plain.stderr
    enough = int(re.search(r"OutOfMemoryError.*\((\d+) bytes\) would do", refused.stderr)[1])
    assert enough < 40 << 20 and train(enough).stdout == plain.stdout


def test_a_trainers_own_training_step_stays_and_a_second_budget_replaces_the_first():
    trainer = types.SimpleNamespace(training_step=lambda: torch.ones(256).sum())
    first, second = ml.dtr.budget("1MiB"), ml.dtr.budget("2MiB")
    for budget in first, second:
        ml.huggingface.set_budget(trainer, budget)
    assert trainer.training_step() == 256
    assert second.report().peak_bytes and not first.report().peak_bytes


def test_every_pass_of_lbfgs_is_in_lightnings_budget(box):
    def train():
        import lightning
        import torch

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                inside.append(torch._C._len_torch_dispatch_stack())
                return self.layer(batch).cos().sum()

            def configure_optimizers(self):
                return torch.optim.LBFGS(self.parameters(), max_iter=3)

        torch.manual_seed(0)
        inside, module = [], Module()
        module.layer = torch.nn.Linear(4, 4)
        options = {"max_epochs": 1, "barebones": True, "accelerator": "cpu"}
        trainer = lightning.Trainer(callbacks=[ml.lightning.BudgetCallback("1MiB")], **options)
        own, calls = trainer.strategy.training_step, []
        trainer.strategy.training_step = lambda *args: calls.append(None) or own(*args)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(2, 4)))
        assert len(calls) == len(inside)
        return inside

    inside = box.worker(fresh=True)(train)
    assert len(inside) > 2 and all(inside)


def call(name, arguments, time, size=100, alias=-1):
    return [
        {
            "INSTRUCTION": "CALL",
            "NAME": "f",
            "ARGS": arguments,
            "RESULT": [name],
            "TIME": str(time),
        },
        {"INSTRUCTION": "MEMORY", "NAME": name, "MEMORY": str(size)},
        {"INSTRUCTION": "ALIAS", "NAME": name, "ALIAS": str(alias)},
    ]


# The peak is 400 bytes. Within 300, `a` is evicted for `c`, and later recomputed with its view.
LOG = [
    {"INSTRUCTION": "ANNOTATE", "ANNOTATION": "START"},
    {"INSTRUCTION": "CONSTANT", "NAME": "w"},
    {"INSTRUCTION": "MEMORY", "NAME": "w", "MEMORY": "100"},
    *call("a", ["w"], 20),
    *call("view", ["a"], 5, alias=0),
    *call("b", ["w"], 25),
    {"INSTRUCTION": "MUTATE", "NAME": "f_", "ARGS": ["b"], "MUTATE": [0], "TIME": "25"},
    {"INSTRUCTION": "COPY", "DST": "c", "SRC": "b"},
    {"INSTRUCTION": "RELEASE", "NAME": "b"},
    {"INSTRUCTION": "RELEASE", "NAME": "c"},
    *call("d", ["view"], 25),
]
TEXT = "\r\n".join(map(json.dumps, LOG)).encode("utf-8-sig")


@pytest.mark.parametrize(("budget", "ratio"), [(1, 1), (0.75, 1.25), (0.5, None)])
def test_a_log_is_replayed(tmp_path, budget, ratio):
    (tmp_path / "log").write_bytes(gzip.compress(TEXT) if ratio else TEXT)
    result = run("benchmarks/dtr_replay.py", tmp_path / "log", "--budget", budget, "--json")
    assert json.loads(result.stdout) == {"compute_ratio": ratio}


@pytest.mark.parametrize("damaged", [gzip.compress(TEXT)[:-9], TEXT[:100], b"[]"], ids=range(3))
def test_a_damaged_log_is_refused(tmp_path, damaged):
    (tmp_path / "log").write_bytes(damaged)
    result = run("benchmarks/dtr_replay.py", tmp_path / "log", "--budget", 0.5)
    assert result.returncode == 2 and "Traceback" not in result.stderr


def test_a_recorded_log_is_replayed_beside_the_papers_heuristic(tmp_path):
    name = "held_out/unrolled_8_deep"
    assert run("benchmarks/dtr_record.py", name, "--into", tmp_path).returncode == 0
    result = run("benchmarks/dtr_replay.py", tmp_path / f"{name}.jsonl.gz", "--budget=.6", "--json")
    assert 1 < json.loads(result.stdout)["compute_ratio"] < 1.5
    result = run("benchmarks/run.py", "--quick", "replay", "--json", tmp_path / "figures.json")
    worst, mean = json.loads((tmp_path / "figures.json").read_text())["benchmarks"]["replay"][
        "figures"
    ]
    assert worst["met"] and 0.9 < mean["value"] <= 1.01


def test_a_tree_is_recomputed_without_thrashing():
    log = ROOT / "benchmarks/logs/tuning/balanced_tree.jsonl.gz"
    result = run("benchmarks/dtr_replay.py", log, "--budget", 0.4, "--json")
    assert json.loads(result.stdout)["compute_ratio"] < 1.35
