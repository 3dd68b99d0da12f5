"""Which tests each stage of the GPU check runs, and their results one at a time."""

import inspect
import json
import re

import pytest

LONG = "test_fine_tuning.py"  # Its tests compile, for minutes.
_USES_A_GPU = re.compile(r"gpu\d|gpus|cuda|cupy|pinned|legacy", re.IGNORECASE)


def stage_of(item):
    """None for a test that says nothing about a GPU."""
    source = inspect.getsource(item.function)
    marks = {mark.name for mark in item.iter_markers()}
    if item.path.name == LONG:
        return "long"
    if "conformance" in item.path.parts:  # Other processes would change the GPU's free memory.
        return "alone" if "free_bytes()" in inspect.getsource(item.module) else "first"
    first = marks & {"gpu_first", "real_gpu"}
    if not (first or "torch_cuda" in marks or _USES_A_GPU.search(item.nodeid + source)):
        return None
    return "alone" if "alone" in marks else "first" if first else "rest"


class Stage:
    """A pytest plugin. It appends a line of JSON to --results for each thing that happens."""

    def __init__(self, config):
        self._name = config.getoption("--stage")
        # A worker of xdist's passes its reports on, so only the controller writes.
        self._results = None if hasattr(config, "workerinput") else config.getoption("--results")

    def _write(self, test, state, text="", values=()):
        if self._results:
            with open(self._results, "a") as file:
                print(json.dumps([test, state, text, values], default=str), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        def order(item):
            return [not item.get_closest_marker(mark) for mark in ("real_gpu", "torch_cuda")]

        items[:] = sorted((item for item in items if stage_of(item) == self._name), key=order)

    def pytest_xdist_node_collection_finished(self, node, ids):
        if node.gateway.id == "gw0":
            for test in ids:
                self._write(test, "not reached")

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report.nodeid, "failed", report.longreprtext)

    def pytest_runtest_logstart(self, nodeid):
        self._write(nodeid, "not finished")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._write(report.nodeid, "failed", report.longreprtext)
        elif report.skipped:
            reason = getattr(report, "wasxfail", None)
            self._write(report.nodeid, "skipped", report.longrepr[2] if reason is None else reason)
        elif report.when == "call":
            self._write(report.nodeid, "passed", values=report.user_properties)
