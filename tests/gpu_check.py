"""Builds memlease, checks it against this machine's GPU, and writes one report.

It needs no network. It uses the packages that this Python has, and takes those that are missing
from build/wheels, which `make gpu-wheels` fills on a machine that has a network.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build" / "wheels"
WORK = ROOT / "build" / "gpu-check"
SITE = WORK / "site"

# Beside what pyproject.toml names. CuPy goes by several names, so any that starts so will do.
ALSO_NEEDED = [
    *["cloudpickle", "cuda-bindings", "cupy", "googleapis-common-protos", "hypothesis"],
    *["pip", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"],
]
OPTIONAL = ["accelerate", "torch", "transformers"]  # A test that lacks one is skipped.
# These say little or nothing about a GPU, and need time, programs and packages of their own.
LEFT_OUT = "coordinators deploying group* launchers lockstep models observing"

TOTAL_SECONDS = 450
STEP_SHARE = 0.25  # Of the total, for each step but the last, which gets all that is left.
GRACE_SECONDS = 10
INTERRUPTED, NO_TESTS = None, 5  # Statuses. The second is pytest's.

# An editable install's finder comes before PYTHONPATH, so every process has to drop it.
SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys

sys.meta_path[:] = [each for each in sys.meta_path if "memlease" not in each.__module__]
later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
if shadowed := importlib.machinery.PathFinder.find_spec("sitecustomize", later):
    shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))
"""
WHERE_FROM = """\
import memlease._core, memlease_server.daemon
for module in memlease, memlease._core, memlease_server.daemon:
    print(module.__file__)
"""


class CannotGoOn(Exception):
    """Its text is for the report."""


class Check:
    def __init__(self, options):
        self.options = options
        self.sections, self.failed = [], []
        self.start = time.monotonic()
        self.env = os.environ | {
            "PYTHONPATH": prepend(SITE, "PYTHONPATH"),
            "PATH": prepend(SITE / "bin", "PATH"),
            "HF_HUB_OFFLINE": "1",
        }

    def run_all(self):
        shutil.rmtree(WORK, ignore_errors=True)
        SITE.mkdir(parents=True)
        try:
            self.add("GPU", "None: the stand-in." if self.options.stand_in else find_gpus())
            self.install()
        except CannotGoOn as reason:
            self.add("Setting up", str(reason), failed=True)
            return
        ran = self.test("conformance")
        for name in "gpu", "frameworks":
            self.benchmark(name)
        # Every worker makes a CUDA context, so one test at a time would take too long.
        ran += self.test("e2e", "-m", "alone", title="e2e-alone")
        jobs = str(min(max(len(os.sched_getaffinity(0)) // 2, 2), 8))
        ran += self.test("e2e", "-m", "not alone", "-n", jobs, share=1)
        if not ran:
            self.add("Tests", "Not one test ran.", failed=True)

    def install(self):
        pip = ["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index"]
        pip += ["--target", SITE]
        if wheels := wheels_for(missing_packages()):
            self.require("wheels", *pip, *wheels)
        self.require("build", *pip, ROOT)
        (SITE / "sitecustomize.py").write_text(SITECUSTOMIZE)
        files = re.findall(r"^/.*\.(?:py|so)$", self.require("import", "-c", WHERE_FROM), re.M)
        if not files or not all(Path(file).is_relative_to(SITE) for file in files):
            raise CannotGoOn(f"Another copy of memlease hides the one just built: {files}")
        self.add("Versions", versions())

    def test(self, suite, *selection, title=None, share=STEP_SHARE):
        """Gives the number of tests that ran."""
        title = title or suite
        junit = WORK / f"{title}.xml"
        command = ["-m", "pytest", f"tests/{suite}", "-q", f"--junitxml={junit}", *selection]
        command += [f"--ignore-glob=tests/e2e/test_{name}.py" for name in LEFT_OUT.split()]
        command += [f"--optional={name}" for name in OPTIONAL]
        command += [] if self.options.stand_in else ["--real-gpu"]
        command += ["-k", self.options.k] if self.options.k else []
        status, output = self.python(title, *command, share=share)

        cases = read_cases(junit)
        counts = collections.Counter(map(outcome, cases))
        summary = ", ".join(f"{count} {name}" for name, count in counts.items()) or "No test ran"
        parts = [f"{summary}.", *failures(cases), *skips(cases), *recorded_values(cases)]
        failed = status not in (0, NO_TESTS)
        if status is INTERRUPTED or (failed and not counts["failed"]):
            parts.insert(1, explain(status, output))
        self.add(f"Tests: {title}", *parts, failed=failed)
        return counts["passed"] + counts["failed"]

    def benchmark(self, name):
        command = ["benchmarks/run.py", name, "--json", WORK / f"benchmark-{name}.json"]
        command += ["--stand-in", "--quick"] if self.options.stand_in else []
        status, output = self.python(f"benchmark-{name}", *command)
        failed = status != 0
        self.add(f"Benchmark: {name}", explain(status, output) if failed else output, failed=failed)

    def require(self, step, *arguments):
        status, output = self.python(step, *arguments)
        if status != 0:
            raise CannotGoOn(f"The step `{step}` failed. {explain(status, output)}")
        return output

    def python(self, step, *arguments, share=STEP_SHARE):
        """Runs this Python under a time limit. Gives the status and the output."""
        total = self.options.time_limit
        limit = min(share * total, self.start + total - time.monotonic())
        log = WORK / f"{step}.log"
        print(f"{step}: for up to {max(limit, 0):.0f} s, writing to {log}", flush=True)
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=ROOT,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return wait_for(process, limit), log.read_text(errors="replace").strip()

    def add(self, title, *parts, failed=False):
        self.sections += [f"## {title}{': FAILED' if failed else ''}", *parts]
        if failed:
            self.failed.append(title)
            print(*parts[:2], sep="\n", file=sys.stderr)

    def verdict(self):
        result = f"FAILED ({', '.join(self.failed)})" if self.failed else "Passed"
        return f"{result}, in {time.monotonic() - self.start:.0f} s."

    def report(self):
        top = ["# memlease GPU check"]
        if self.options.stand_in:
            top.append("**This ran over the stand-in driver. It says nothing about a real GPU.**")
        top.append(f"{self.verdict()} {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}.")
        if self.options.k:
            top.append(f"Only the tests that match `{self.options.k}` were run.")
        return "\n\n".join(top + self.sections) + "\n"


# Processes


def wait_for(process, limit):
    """Gives its status. Nothing of its process group is left afterwards."""
    try:
        return process.wait(limit)
    except subprocess.TimeoutExpired:
        return INTERRUPTED
    finally:
        process.send_signal(signal.SIGINT)  # pytest then still writes down what it has.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def explain(status, output):
    how = "It ran out of time" if status is INTERRUPTED else f"It ended with status {status}"
    return f"{how}. Its last lines:\n\n{last_lines(output)}"


def prepend(path, variable):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


# The machine and its packages


def find_gpus():
    columns = ["index", "name", "memory.total", "driver_version"]
    query = ["nvidia-smi", f"--query-gpu={','.join(columns)}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        raise CannotGoOn(
            f"No GPU was found: {error}. To try this check without one, pass `--stand-in`."
        ) from None
    if not answer.stdout.strip():
        raise CannotGoOn("No GPU was found: nvidia-smi lists none.")
    return table(columns, [line.split(", ") for line in answer.stdout.splitlines()])


def needed_packages():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = project["build-system"]["requires"] + project["project"]["dependencies"]
    return sorted({canonical(re.match(r"[\w.-]+", each)[0]) for each in requirements + ALSO_NEEDED})


def installed_packages():
    """Versions by name, of the copies that the steps will import."""
    found = {}
    for each in importlib.metadata.distributions(path=[str(SITE), *sys.path]):
        found.setdefault(canonical(each.name or ""), each.version)
    return found


def missing_packages():
    present = set(map(family, installed_packages()))
    return [name for name in needed_packages() if name not in present]


def wheels_for(names):
    wheels = {family(path.name.split("-")[0]): path for path in sorted(WHEELS.glob("*.whl"))}
    if lacking := [name for name in names if name not in wheels]:
        raise CannotGoOn(
            f"Neither {sys.executable} nor {WHEELS} has: {', '.join(lacking)}.\n\n"
            "On a machine with a network, run `make gpu-wheels` and bring build/wheels here. "
            "That fetches what requirements/gpu-check.txt lists. For any other package, add "
            f"`pip download --only-binary=:all: --python-version {platform.python_version()} "
            "--dest build/wheels NAME`. CuPy's name is cupy-cuda13x, or cupy-cuda12x for CUDA 12."
        )
    return [wheels[name] for name in names]


def versions():
    shown = {"memlease", *needed_packages(), *OPTIONAL}
    rows = [["Python", platform.python_version()], ["Linux", platform.release()]]
    rows += sorted(each for each in installed_packages().items() if family(each[0]) in shown)
    return table(["name", "version"], rows)


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def family(name):
    return "cupy" if name.startswith("cupy") else canonical(name)


# pytest's JUnit reports


def read_cases(junit):
    try:
        # The test that an interrupt cut short is there too, with no name.
        return ElementTree.parse(junit).findall(".//testcase[@name]")
    except (OSError, ElementTree.ParseError):
        return []


def faults(case):
    return case.findall("failure") + case.findall("error")


def outcome(case):
    return "failed" if faults(case) else "skipped" if case.findall("skipped") else "passed"


def failures(cases):
    return [
        f"### Failed: `{case.get('classname')}::{case.get('name')}`\n\n{last_lines(fault.text)}"
        for case in cases
        for fault in faults(case)
    ]


def skips(cases):
    reasons = [skip.get("message") for case in cases for skip in case.findall("skipped")]
    rows = collections.Counter(reasons).items()
    return [table(["skipped because", "tests"], rows)] if rows else []


def recorded_values(cases):
    rows = [
        [case.get("name"), each.get("name"), f"`{each.get('value')}`"]
        for case in cases
        for each in case.iter("property")
    ]
    return ["### What the driver did", table(["test", "what", "value"], rows)] if rows else []


# Markdown


def table(header, rows):
    def cell(value):
        return " ".join(str(value).split()).replace("|", "\\|")

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def last_lines(text):
    return "\n".join(["````", *(text or "").splitlines()[-40:], "````"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=WORK / "report.md", metavar="FILE")
    parser.add_argument("--stand-in", action="store_true", help="use the stand-in, not a GPU")
    parser.add_argument("-k", metavar="EXPR", help="run only the tests that pytest's -k selects")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=TOTAL_SECONDS,
        metavar="SECONDS",
        help="for all steps together (default: %(default)s)",
    )
    options = parser.parse_args()

    check = Check(options)
    try:
        check.run_all()
    except KeyboardInterrupt:
        check.add("Finishing", "It was interrupted.", failed=True)
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text(check.report())
    print(f"{check.verdict()} The report is {options.report}")
    return 1 if check.failed else 0


if __name__ == "__main__":
    sys.exit(main())
