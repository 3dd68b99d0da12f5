"""Runs the benchmarks, and prints each figure beside its target.

A missed target is reported. Only a broken benchmark makes the exit status non-zero.
"""

import argparse
import importlib
import importlib.metadata
import json
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

from figures import size_text, version_list
from remote import Remote, RemoteError
from rig import PAGE

# Each is a module here, with a function `run(quick)` that gives `Findings`.
BENCHMARKS = ["allocation", "fragmentation", "footprint", "cycle", "lookup", "swap", "model", "gpu"]
BENCHMARKS += ["entry_points", "calls", "frameworks", "barriers", "cluster", "restart", "scale"]
BENCHMARKS += ["tenfold", "replay", "budget", "batch", "llama", "operators", "host_tensors"]
BENCHMARKS += ["large_values", "small_values", "loader", "idle_model"]
BENCHMARKS += ["checkpoints", "pretrained"]
_ON_REQUEST = ["soak", "gpu_models"]
_PACKAGES = re.compile(r"memlease|numpy|torch|transformers|safetensors|cupy.*|cuda.bindings")


def main() -> int:
    options = _parse_options()
    for name in [name for name in os.environ if name.startswith("MEMLEASE_")]:
        del os.environ[name]  # The user's own settings must not reach the private daemons.
    # An installed package has its bytecode. Without it, each start would time the compiler.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    machine, versions = _machine(), _versions()
    print(f"Machine: {machine}.\n\nVersions: {version_list(versions)}.\n")
    if options.quick:
        print("This is the quick form. It shows that the benchmarks work: do not quote it.\n")
    env = {"BENCHMARK_STAND_IN": "1"} if options.stand_in else {}
    if options.dtr_logs:
        env["BENCHMARK_DTR_LOGS"] = str(options.dtr_logs)
    results = {name: _run(name, options.quick, env) for name in options.names or BENCHMARKS}

    verdicts = [each["met"] for result in results.values() for each in result["figures"]]
    broken = [name for name, result in results.items() if result["error"]]
    print(f"Targets met: {verdicts.count(True)}. Missed: {verdicts.count(False)}.")
    if broken:
        print(f"Broken: {', '.join(broken)}.")
    if options.json:
        about = {"machine": machine, "versions": versions, "quick": options.quick}
        options.json.write_text(json.dumps(about | {"benchmarks": results}, indent=2) + "\n")
    return 1 if broken else 0


def _parse_options() -> argparse.Namespace:
    known = BENCHMARKS + _ON_REQUEST
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="small sizes, and no downloads")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    parser.add_argument(
        "--stand-in", action="store_true", help="run `gpu` over the stand-in, even beside a GPU"
    )
    parser.add_argument("--dtr-logs", type=Path, metavar="DIR", help="more logs for `replay`")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]!r}: choose from {', '.join(known)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no directory {str(options.json.parent)!r}")
    return options


def _run(name: str, quick: bool, env: dict[str, str]) -> dict[str, Any]:
    """In a process of its own, so that none inherits the state of another's allocators."""
    start = time.monotonic()
    try:
        with Remote(importlib.import_module, name, env=env) as benchmark:
            findings = benchmark.run(quick)
    except RemoteError as error:
        print(f"### {name}: BROKEN\n\n```\n{str(error).strip()}\n```\n", flush=True)
        return {"figures": [], "error": str(error)}
    took = time.monotonic() - start
    print(f"### {name}: {findings.title} ({took:.0f} s)\n\n{findings.as_markdown()}\n", flush=True)
    return findings.as_json() | {"error": None}


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{size_text(os.sysconf('SC_PHYS_PAGES') * PAGE)}, Linux {platform.release()}, "
        f"load {os.getloadavg()[0]:.1f} at the start"
    )


def _versions() -> dict[str, str]:
    installed = {each.name for each in importlib.metadata.distributions() if each.name}
    names = sorted(filter(_PACKAGES.fullmatch, installed))
    found = {name: importlib.metadata.version(name) for name in names}
    return {"Python": platform.python_version(), **found}


if __name__ == "__main__":
    sys.exit(main())
