"""What is public, which is promised for ever, and the pages that describe it."""

import ast
import importlib
import inspect
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import memlease as ml

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def generate():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generate.py")))


def test_the_names_signatures_commands_and_settings_are_those_that_are_pinned(generate):
    assert generate.surface() == generate.PIN.read_text().splitlines(), "run `make reference`"


def test_the_reference_pages_are_current(generate):
    for path, text in generate.pages().items():
        assert path.read_text() == text, "run `make reference`"


def test_every_public_function_and_class_has_a_docstring(generate):
    entries = [entry for section in generate.python_surface().values() for entry in section]
    called = [each for each in entries if each.form.startswith(("(", " <"))]
    assert [each.name for each in called if not each.doc and "__" not in each.name] == []


def test_a_module_shows_and_defines_no_public_name_that_it_does_not_export(generate):
    assert set(dir(ml)) == {*ml.__all__, *ml._ON_DEMAND, "v1"}
    for module in generate.MODULES[1:]:
        assert dir(module) == sorted(module.__all__)
        defined = set()
        for node in ast.parse(inspect.getsource(module)).body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            defined |= {getattr(each, "name", getattr(each, "id", "_")) for each in targets}
        assert {name for name in defined if name[0] != "_"} <= set(module.__all__)


def test_the_rpc_page_has_every_call_and_field(generate):
    page = (ROOT / "docs/rpcs.md").read_text()
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL))
    for stem in generate.PROTOS:
        file = importlib.import_module(f"memlease.v1.{stem}_pb2").DESCRIPTOR
        parts = {name: each.fields for name, each in file.message_types_by_name.items()}
        parts |= {name: each.values for name, each in file.enum_types_by_name.items()}
        parts |= {name: each.methods for name, each in file.services_by_name.items()}
        for name, members in parts.items():
            listed = re.findall(r"^\| `(\w+)`", sections[name], re.MULTILINE)
            assert listed == [each.name for each in members]


def test_every_counterpart_of_an_older_librarys_name_exists():
    pinned = (ROOT / "tests/release/surface.txt").read_text()
    rows = re.findall(r"^\|.*?\|(.*?)\|.*\|$", (ROOT / "docs/lineage.md").read_text(), re.MULTILINE)
    counterparts = re.findall(r"`(.*?)`", "".join(rows))
    assert len(counterparts) > 50
    for each in counterparts:
        name, _, arguments = each.partition("(")
        keywords = "".join(rf".*\b{word}\b" for word in re.findall(r"(\w+)=", arguments))
        assert re.search(rf"^(setting )?{re.escape(name)}\b{keywords}", pinned, re.MULTILINE), each


def test_the_charts_are_drawn_from_the_results():
    for name, picture in runpy.run_path(str(ROOT / "docs/pictures/charts.py"))["charts"]().items():
        assert (ROOT / "docs/pictures" / name).read_text() == picture, "run charts.py"
