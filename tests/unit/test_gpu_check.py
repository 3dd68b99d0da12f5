"""The GPU check's report and verdict, with a small suite in place of the real one."""

import argparse
import shutil
import threading
from pathlib import Path

import psutil
import pytest

import gpu_check
from harness import wait_until

CONFTEST = """
from gpu_stages import Stage

def pytest_addoption(parser):
    for name in "--stage", "--results", "--optional":
        parser.addoption(name)

def pytest_configure(config):
    config.pluginmanager.register(Stage(config))
"""
SUITE = """
import signal
import pytest

@pytest.mark.gpu_first
def test_marked(): pass

def test_host_only(): pass

def test_gpu0_passes(): assert {passes}

def test_gpu0_hangs(): signal.pause()

def test_gpu0_comes_last(): pass
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "WORK", tmp_path)
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 0)
    shutil.copy(Path(gpu_check.__file__).with_name("gpu_stages.py"), tmp_path)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    report = tmp_path / "report.md"
    return gpu_check.Check(argparse.Namespace(report=report, stand_in=True, k=None, time_limit=99))


@pytest.mark.parametrize(("required", "passes"), [(False, True), (True, True), (False, False)])
def test_running_out_of_time(check, tmp_path, required, passes):
    def results():
        report = check.options.report
        lines = report.read_text().splitlines() if report.exists() else []
        rows = [line.strip("| ").split("` | ") for line in lines if line.startswith("| `")]
        return {test.partition("::test_")[2]: state for test, state in rows}

    (tmp_path / "test_suite.py").write_text(SUITE.format(passes=passes))
    check.sections.append(stage := check.tests("rest", 1, "test_suite.py", required=required))
    expected = {
        "gpu0_passes": "passed" if passes else "failed",
        "gpu0_hangs": "not finished",
        "gpu0_comes_last": "not reached",
    }
    (thread := threading.Thread(target=check.run, args=[stage])).start()
    try:
        wait_until(lambda: results() == expected)  # So a kill would leave this much.
    finally:
        check.start -= check.options.time_limit
        thread.join()
    check.finished = True
    assert results() == expected
    if passes and not required:
        assert check.verdict().startswith("Passed") and "Not reached" in check.verdict()
    else:
        assert check.verdict().startswith("FAILED (Tests: rest)")


def test_a_step_leaves_no_process_in_any_group(check):
    code = "import subprocess as s; print(s.Popen(['sleep', '600'], process_group=0).pid)"
    check.run(step := gpu_check.Step("Leaving a process", "-c", code))

    def has_ended():
        try:
            return psutil.Process(int(step.output)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended)


def test_the_first_stage_has_what_is_marked(check, tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE.format(passes=True))
    check.run(stage := check.tests("first", 1, "test_suite.py"))
    assert [*stage.having("passed")] == [*stage.tests] == ["test_suite.py::test_marked"]
    assert not stage.failed


def test_a_package_that_is_too_old_counts_as_missing(monkeypatch):
    installed = dict.fromkeys(gpu_check.needed_packages(), "100.0") | {"protobuf": "5.9.1"}
    del installed["xxhash"]
    monkeypatch.setattr(gpu_check, "installed_packages", lambda: installed)
    assert gpu_check.missing_packages() == ["protobuf", "xxhash"]
