"""Builds memlease, checks it against this machine's GPU, and writes a report as it goes.

It needs no network. It uses the packages that this Python has, and takes those that are missing
from build/wheels, which `make gpu-wheels` fills on a machine that has a network.
"""

import argparse
import collections
import contextlib
import importlib.metadata
import importlib.util
import json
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

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build" / "wheels"
WORK = ROOT / "build" / "gpu-check"
SITE = WORK / "site"

# Beside what pyproject.toml names. CuPy goes by several names, so any that starts so will do.
ALSO_NEEDED = [
    *["cloudpickle", "cuda-bindings", "cupy", "googleapis-common-protos", "hypothesis"],
    *["pip", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist>=3.2"],
    *["hpack", "hyperframe"],  # For h2.
]
# A test that lacks one of these is skipped.
OPTIONAL = ["accelerate", "diffusers", "peft", "sentence_transformers", "torch", "transformers"]
# These say little or nothing about a GPU, and need time, programs and packages of their own.
LEFT_OUT = "coordinators deploying group* launchers http2 models observing torch_host"
LONG = ROOT / "tests/e2e/test_fine_tuning.py"
PLUGINS = ["pytest_asyncio.plugin", "pytest_timeout", "xdist.plugin"]  # Whatever else is there.

TOTAL_SECONDS = 540
FIRST_SHARE = 0.75  # Of the total, by which the first tests must have ended.
BENCHMARK_SHARE = 0.15  # Of the total, for each.
GRACE_SECONDS = 5
NO_TESTS = 5  # A status of pytest's.

# An editable install's finder comes before PYTHONPATH, so every process has to drop it.
SITECUSTOMIZE = """\
import importlib.machinery, importlib.util, os, sys

sys.meta_path[:] = [each for each in sys.meta_path if "memlease" not in each.__module__]
later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
if shadowed := importlib.machinery.PathFinder.find_spec("sitecustomize", later):
    shadowed.loader.exec_module(importlib.util.module_from_spec(shadowed))
"""
WHERE_FROM = """\
import memlease._internal.native, memlease_server.daemon
for module in memlease, memlease._internal.native, memlease_server.daemon:
    print(module.__file__)
"""


class CannotGoOn(Exception):
    """Its text is for the report."""


class Note:
    """A section of the report that is complete."""

    unfinished = False

    def __init__(self, title, *parts, failed=False):
        self.title, self.failed, self._parts = title, failed, parts

    def parts(self):
        return self._parts


class Step:
    """A run of this Python, which is a section of the report from its start."""

    def __init__(self, title, *arguments, required=True):
        """It is a failure to run out of time for one that is `required`."""
        self.title, self.arguments, self.required = title, arguments, required
        self.log = WORK / f"{canonical(title.replace(': ', '-'))}.log"
        self.log.touch()
        self.process = self.status = None
        self.out_of_time = False
        self.seconds = 0

    def start(self, env):
        self._began = time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, self.arguments)],
                cwd=ROOT,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def update(self):
        if self.process and self.status is None:
            self.status, self.seconds = self.process.poll(), time.monotonic() - self._began

    def interrupt(self):
        if self.process:
            self.process.send_signal(signal.SIGINT)

    def stop(self, deadline):
        """Nothing of its session is left afterwards."""
        if self.process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(max(deadline - time.monotonic(), 0))
            for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
                with contextlib.suppress(ProcessLookupError):
                    if os.getsid(pid) == self.process.pid:
                        os.killpg(os.getpgid(pid), signal.SIGKILL)

    @property
    def output(self):
        return self.log.read_text(errors="replace").strip()

    @property
    def unfinished(self):
        return self.status is None

    @property
    def failed(self):
        return bool(self.status) or (self.required and self.out_of_time)

    def parts(self):
        if self.status is not None:
            return [self.output if self.status == 0 else self.explain()]
        if not self.process:
            return ["Not reached."]
        return [self.explain()]

    def explain(self):
        how = "It has not ended" if self.status is None else f"It ended with status {self.status}"
        how = "It ran out of time" if self.out_of_time else how
        return f"{how} after {self.seconds:.0f} s. Its last lines:\n\n{last_lines(self.output)}"


class Tests(Step):
    """One stage of tests/gpu_stages.py."""

    def __init__(self, stage, *arguments, required=True):
        self._results = WORK / f"{stage}.jsonl"
        self._results.touch()
        self.tests = {}  # The state of each, its text and its recorded values.
        pytest = ["-m", "pytest", "-q", f"--stage={stage}", f"--results={self._results}"]
        super().__init__(f"Tests: {stage}", *pytest, *arguments, required=required)

    def update(self):
        super().update()
        self.status = 0 if self.status == NO_TESTS else self.status
        self.tests = {}
        for line in self._results.read_text().split("\n")[:-1]:  # The last may be half written.
            test, *result = json.loads(line)
            if self.tests.get(test, [""])[0] != "failed":
                self.tests[test] = result

    def having(self, state):
        return {test: text for test, (found, text, _) in self.tests.items() if found == state}

    @property
    def failed(self):
        return super().failed or bool(self.having("failed"))

    def parts(self):
        counts = collections.Counter(state for state, _, _ in self.tests.values())
        if not counts:
            return ["No test was selected."] if self.status == 0 else super().parts()
        parts = [", ".join(f"{n} {state}" for state, n in counts.items())]
        parts[0] += f", in {self.seconds:.0f} s."
        if self.status and (
            counts["not reached"] or counts["not finished"] or not counts["failed"]
        ):
            parts.append(self.explain())
        for test, text in self.having("failed").items():
            parts.append(f"### Failed: `{test}`\n\n{last_lines(text)}")
        values = [
            [test.rpartition("::")[2], name, f"`{value}`"]
            for test, (_, _, recorded) in self.tests.items()
            for name, value in recorded
        ]
        if values:
            parts += ["### Recorded values", table(["test", "what", "value"], values)]
        rows = [
            [f"`{test}`", f"{state} ({text})" if state == "skipped" else state]
            for test, (state, text, _) in self.tests.items()
        ]
        return [*parts, "### Each test", table(["test", "result"], rows)]


class Check:
    def __init__(self, options):
        self.options = options
        self.sections = []
        self.finished = False
        self.start = time.monotonic()
        self.env = os.environ | {
            "PYTHONPATH": prepend(SITE, "PYTHONPATH"),
            "PATH": prepend(SITE / "bin", "PATH"),
            "HF_HUB_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }

    def run_all(self):
        shutil.rmtree(WORK, ignore_errors=True)
        SITE.mkdir(parents=True)
        self.write()
        gpus = "None: the stand-in." if self.options.stand_in else find_gpus()
        self.sections.append(Note("GPU", gpus))
        self.install()

        # Every worker makes a CUDA context, so one test at a time would take too long.
        jobs = min(max(len(os.sched_getaffinity(0)) // 2, 2), 8)
        suites = "tests/conformance", "tests/e2e"
        first = [self.tests("long", 2, LONG)] if LONG.exists() else []
        first.append(self.tests("first", jobs, *suites))
        alone = self.tests("alone", 1, *suites)
        names = ["gpu", "frameworks"] + ([] if self.options.stand_in else ["gpu_models"])
        benchmarks = [self.benchmark(name) for name in names]
        rest = self.tests("rest", jobs, "tests/e2e", required=False)
        self.sections += [*first, alone, *benchmarks, rest]

        self.run(*first, until=FIRST_SHARE)
        self.run(alone)
        for benchmark in benchmarks:
            self.run(benchmark, until=self.elapsed / self.options.time_limit + BENCHMARK_SHARE)
        self.run(rest)
        if not any(each.having("passed") for each in [*first, alone, rest]):
            self.sections.append(Note("Tests", "Not one test passed.", failed=True))

    def install(self):
        pip = ["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index"]
        pip += ["--upgrade", "--target", SITE]
        if wheels := wheels_for(missing_packages()):
            self.require(Step("Wheels", *pip, *wheels))
        self.require(Step("Build", *pip, ROOT))
        (SITE / "sitecustomize.py").write_text(SITECUSTOMIZE)
        output = self.require(Step("Import", "-c", WHERE_FROM))
        files = re.findall(r"^/.*\.(?:py|so)$", output, re.M)
        if not files or not all(Path(file).is_relative_to(SITE) for file in files):
            raise CannotGoOn(f"Another copy of memlease hides the one just built: {files}")
        self.sections.append(Note("Versions", versions(), f"Set up in {self.elapsed:.0f} s."))

    def require(self, step):
        """Gives its output. It stays in the report only if it fails."""
        self.sections.append(step)
        self.run(step)
        if step.failed:
            raise CannotGoOn("No test can run.")
        return self.sections.pop().output

    def tests(self, stage, jobs, *paths, required=True):
        command = [*paths, f"-n{jobs}", "--maxschedchunk=1", "--continue-on-collection-errors"]
        command += [f"-p{name}" for name in PLUGINS]
        command += [f"--ignore-glob=tests/e2e/test_{name}.py" for name in LEFT_OUT.split()]
        command += [f"--optional={name}" for name in OPTIONAL]
        command += [] if has_cuda_torch() else ["-m", "not torch_cuda"]
        command += [] if self.options.stand_in else ["--real-gpu"]
        command += ["-k", self.options.k] if self.options.k else []
        return Tests(stage, *command, required=required)

    def benchmark(self, name):
        command = ["benchmarks/run.py", name, "--json", WORK / f"benchmark-{name}.json"]
        command += ["--stand-in", "--quick"] if self.options.stand_in else []
        return Step(f"Benchmark: {name}", *command, required=False)

    @property
    def elapsed(self):
        return time.monotonic() - self.start

    def run(self, *steps, until=1):
        """Side by side, until they end or this share of the time limit has passed."""
        limit = min(until, 1) * self.options.time_limit
        try:
            for step in steps if self.elapsed < limit else ():
                print(f"{self.elapsed:3.0f} s: {step.title}, writing to {step.log}", flush=True)
                step.start(self.env)
            while self.elapsed < limit and any(step.unfinished for step in steps):
                time.sleep(0.2)
                for step in steps:
                    step.update()
                self.write()
            for step in steps:
                step.out_of_time = step.unfinished
            self.write()
        finally:  # What they say from here on is the interruption's doing, and is not read.
            deadline = time.monotonic() + GRACE_SECONDS
            for step in steps:
                step.interrupt()
            for step in steps:
                step.stop(deadline)

    def failed(self):
        return [each for each in self.sections if each.failed]

    def verdict(self):
        result = "Passed" if self.finished else "Not finished"
        if failed := ", ".join(each.title for each in self.failed()):
            result = f"FAILED ({failed})" if self.finished else f"{result}, and FAILED ({failed})"
        late = [each.title for each in self.sections if each.unfinished and not each.failed]
        late = f" Not reached, in whole or in part: {', '.join(late)}." if late else ""
        return f"{result}, in {self.elapsed:.0f} s.{late}"

    def write(self):
        """All at once, so that a kill leaves a whole report."""
        parts = ["# memlease GPU check"]
        if self.options.stand_in:
            parts.append("**This ran over the stand-in driver. It says nothing about a real GPU.**")
        parts.append(f"{self.verdict()} {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}.")
        if self.options.k:
            parts.append(f"Only the tests that match `{self.options.k}` were run.")
        for each in self.sections:
            parts += [f"## {each.title}{': FAILED' if each.failed else ''}", *each.parts()]
        report = self.options.report
        report.parent.mkdir(parents=True, exist_ok=True)
        draft = report.with_name(f"{report.name}.new")
        draft.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        draft.replace(report)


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


def has_cuda_torch():
    found = importlib.util.find_spec("torch")
    return bool(found) and (Path(found.origin).parent / "lib/libc10_cuda.so").exists()


def needed_packages():
    """The least version of each, by name."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    requirements = project["build-system"]["requires"] + project["project"]["dependencies"]
    parts = (each.partition(">=") for each in requirements + ALSO_NEEDED)
    return {canonical(name): numbers(least) for name, _, least in parts}


def numbers(version):
    return [int(each) for each in re.findall(r"\d+", version)]


def installed_packages():
    """Versions by name, of the copies that the steps will import."""
    found = {}
    for each in importlib.metadata.distributions(path=[str(SITE), *sys.path]):
        found.setdefault(canonical(each.name or ""), each.version)
    return found


def missing_packages():
    present = {family(name): numbers(version) for name, version in installed_packages().items()}
    needed = needed_packages().items()
    return [name for name, least in needed if name not in present or present[name] < least]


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
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        check.run_all()
    except CannotGoOn as reason:
        check.sections.append(Note("Setting up", str(reason), failed=True))
    except KeyboardInterrupt:
        check.sections.append(Note("Finishing", "It was interrupted.", failed=True))
    check.finished = True
    check.write()
    for each in check.failed():
        print(each.title, *each.parts()[:2], sep="\n", file=sys.stderr)
    print(f"{check.verdict()} The report is {options.report}")
    return 1 if check.failed() else 0


if __name__ == "__main__":
    sys.exit(main())
