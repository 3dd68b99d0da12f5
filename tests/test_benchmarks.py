"""The benchmarks work, in their quick form. No test here looks at a speed."""

import functools
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import scratch_directory

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RUN = Path(__file__).parents[1] / "benchmarks" / "run.py"

# Of each benchmark: how many figures it gives, and how many of them have a target.
# `llama` is not tested, since compiling its model takes minutes.
SHAPES = {
    "allocation": (11, 11),
    "fragmentation": (6, 6),
    "footprint": (4, 3),
    "cycle": (17, 3),
    "large_values": (2, 0),
    "small_values": (5, 5),
    "idle_model": (3, 2),
    "loader": (1, 1),
    "checkpoints": (6, 3),
    "lookup": (4, 4),
    "swap": (7, 5),
    "restart": (4, 4),
    "scale": (6, 5),
    "soak": (5, 5),
    "gpu": (13, 0),
    "frameworks": (6, 6),
    "entry_points": (4, 4),
    "calls": (3, 2),
    "tenfold": (8, 0),
    "operators": (4, 2),
    "host_tensors": (2, 2),
}


def run(*arguments, **env):
    command = [sys.executable, RUN, "--quick", "--stand-in", *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@functools.cache
def quick(name):
    """Return what a benchmark printed, and what it wrote."""
    with scratch_directory() as folder:
        file = folder / "figures.json"
        result = run(name, "--json", file, MEMLEASE_CONFIG="/the/user's/own.toml")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout, json.loads(file.read_text())


def figures(name):
    return quick(name)[1]["benchmarks"][name]["figures"]


@pytest.mark.parametrize("name", SHAPES)
def test_every_figure_is_printed_with_its_verdict(name):
    judged = [each for each in figures(name) if each["target"]]
    assert (len(figures(name)), len(judged)) == SHAPES[name]
    for figure in figures(name):
        assert math.isfinite(figure["value"])
        assert (figure["met"] is None) == (figure["target"] is None)
        (row,) = [row for row in table_rows(quick(name)[0]) if row[0] == figure["what"]]
        assert row[3] == {True: "met", False: "MISSED", None: ""}[figure["met"]]


def table_rows(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_the_output_says_what_it_is():
    printed, written = quick("lookup")
    assert written["quick"] and "quick form" in printed
    assert written["machine"] in printed
    assert f"numpy {written['versions']['numpy']}" in printed
    assert "NOT GPU FIGURES" in quick("gpu")[0]


def test_a_warm_heap_sends_no_message():
    (messages,) = [each for each in figures("allocation") if "messages" in each["what"]]
    assert messages["value"] == 0


@pytest.mark.parametrize("device", ["cpu", "gpu0"])
def test_a_heap_reserves_little_more_than_is_live(device):
    ratios = {each["what"]: each["value"] for each in figures("fragmentation")}
    assert 1 <= ratios[f"{device}: distilgpt2_generate_kv_cpu"] <= 1.10
    assert 1 <= ratios[f"{device}: gpt2mini_train_varlen_cpu"] <= 1.10
    assert ratios[f"{device}: geometric mean"] <= 1.05


@pytest.mark.parametrize(("name", "figures_of_faults"), [("restart", 3), ("soak", 2)])
def test_kills_leave_no_error_no_wrong_byte_and_exact_accounting(name, figures_of_faults):
    counts = [each for each in figures(name) if each["target"] == ["at most", 0]]
    assert [each["value"] for each in counts] == [0] * figures_of_faults, counts


def test_a_broken_benchmark_is_an_error(tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('broken on purpose')")
    result = run("footprint", PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert "broken on purpose" in result.stdout and "Broken: footprint" in result.stdout


def test_a_node_that_fails_shows_its_error():
    measure = "import cluster; cluster._measure('nowhere', 2, 1, 1, 0, int)"
    command = [sys.executable, "-c", measure]
    result = subprocess.run(command, cwd=RUN.parent, capture_output=True, text=True)
    assert "is not a coordinator" in result.stderr.partition("node 0 failed")[2]


def test_an_unknown_name_gets_the_list_of_names():
    result = run("alloc")
    assert result.returncode == 2
    assert all(name in result.stderr for name in SHAPES)


def test_the_benchmarks_of_groups_work(need):
    need("etcd")
    assert (len(figures("barriers")), len(figures("cluster"))) == (7, 8)


@pytest.mark.parametrize("name", ["model", "pretrained", "replay", "budget", "batch"])
def test_the_benchmarks_of_models_work(name):
    assert figures(name) and all(math.isfinite(each["value"]) for each in figures(name))


def test_a_ratios_spread_comes_from_the_ratios_of_its_rounds(monkeypatch):
    monkeypatch.syspath_prepend(RUN.parent)
    from figures import Median, duration, ratio

    ours, theirs = Median.of([1, 2, 3, 4, 5]), Median.of([2, 4, 6, 8, 10])
    assert duration("alone", ours).cells()[1] == "3.000 s ± 33%"
    assert ratio("beside a peer that slows down too", ours, theirs).cells()[1] == "0.500 x ± 0%"
    assert duration("in one round", Median.of([3])).spread is None
