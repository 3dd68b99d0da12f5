"""NumPy's own array and ufunc tests, which must not notice the hook."""

import collections
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness.daemon import MEMLEASE

MODULES = ["multiarray", "numeric", "indexing", "nditer", "item_selection", "ufunc", "umath"]
PROGRAM = """
import sys, numpy, pytest
handler, *arguments = sys.argv[1:]
assert numpy._core.multiarray.get_handler_name(numpy.empty(1)) == handler
sys.exit(pytest.main(arguments))
"""


def start(box, handler, *prefix):
    folder = box.folder / handler
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = slow")
    command = [*prefix, sys.executable, "-c", PROGRAM, handler, "-c", "pytest.ini", "-q"]
    command += ["-m", "not slow", "-p", "no:cacheprovider", "--junitxml=results.xml", "--pyargs"]
    command += [f"numpy._core.tests.test_{name}" for name in MODULES]
    return subprocess.Popen(command, env=box.env(), cwd=folder)


def outcomes(file):
    """Without the parameters, some of which have an address in their names."""
    endings = {"failure", "error", "skipped"}
    return [
        (case.get("name").partition("[")[0], *sorted(endings & {each.tag for each in case}))
        for case in ElementTree.parse(file).iter("testcase")
    ]


@pytest.mark.numpy_suite
@pytest.mark.timeout(1500)
def test_the_results_are_the_same(box):
    box.serve(cpu_capacity="16GiB", gpu_capacity=0)
    with (
        start(box, "default_allocator") as plain,
        start(box, "memlease", *MEMLEASE, "run", "--numpy") as hooked,
    ):
        assert hooked.wait() == plain.wait()
    ours, theirs = (
        collections.Counter(outcomes(box.folder / name / "results.xml"))
        for name in ("memlease", "default_allocator")
    )
    assert ours == theirs
    assert sum(count for outcome, count in ours.items() if len(outcome) == 1) > 10_000
