"""Breaks a copy of the core or the heap in one place at a time. The tests must notice each."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MUTANTS = tomllib.loads((ROOT / "tests" / "mutants.toml").read_text())
OPTIONS = "-qx", "--tb=no", "--timeout=120", "--hypothesis-profile=unshrunk"
# The quickest first, since the first failure ends a run.
SUITES = [
    [f"tests/unit/test_{name}.py" for name in ("core_names", "core_decisions", "heap_model")],
    ["tests/unit", "--ignore=tests/unit/test_mutants.py"],
    ["tests/e2e/test_hooks.py", "tests/e2e/test_group_barrier.py"],
    ["tests/e2e", "-n", "3", "-m", "not (alone or pytorch)"],
]


class Copy:
    """The checkout, installed in an environment that borrows this one's packages."""

    def __init__(self, folder):
        self.folder = folder
        for name in run("git", "ls-files", cwd=ROOT).stdout.splitlines():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
        run(sys.executable, "-m", "venv", "--without-pip", folder / ".venv")
        self._python = folder / ".venv" / "bin" / "python"
        site = Path(sysconfig.get_path("purelib", vars={"base": folder / ".venv"}))
        borrowed = [path for path in sys.path if path.endswith("site-packages")]
        (site / "borrowed.pth").write_text("\n".join(borrowed))
        self.build()

    def build(self):
        options = "--no-deps", "--no-build-isolation", "--config-settings=build-dir=build/native"
        run(self._python, "-m", "pip", "install", *options, "--editable", self.folder)

    def first_failure(self, suites):
        for suite in suites:
            command = self._python, "-m", "pytest", *OPTIONS, *suite
            result = run(*command, cwd=self.folder, check=False)
            if failed := re.search(r"^(?:FAILED|ERROR) (\S+::\S+)", result.stdout, re.MULTILINE):
                return failed[1]
            if result.returncode < 0:
                return f"signal {-result.returncode} in {suite[0]}"
            if result.returncode:
                sys.exit(f"The tests did not run:\n{result.stdout}{result.stderr}")
        return None

    def noticed_by(self, file, old, new):
        path = self.folder / file
        sound, native = path.read_text(), path.suffix != ".py"
        path.write_text(sound.replace(old, new))
        try:
            if native:
                self.build()
            return self.first_failure(SUITES)
        finally:
            path.write_text(sound)
            if native:
                self.build()


def run(*command, check=True, **options):
    return subprocess.run(command, check=check, capture_output=True, text=True, **options)


def main(names):
    unnoticed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(Path(folder))
        if failure := copy.first_failure(SUITES[:2]):
            sys.exit(f"{failure} fails with nothing broken.")
        for name in names or MUTANTS:
            failure = copy.noticed_by(*MUTANTS[name])
            unnoticed += not failure
            print(f"{name}: {failure or 'NOT NOTICED'}", flush=True)
    return bool(unnoticed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
