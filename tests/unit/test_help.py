"""Every command and parameter has help, and no help screen shows a Python type."""

import re

import pytest
import typer
from typer.testing import CliRunner

from memlease_server.cli import app


def walk(command, words=()):
    yield pytest.param(words, command, id=" ".join(["memlease", *words]))
    for name, child in getattr(command, "commands", {}).items():
        yield from walk(child, (*words, name))


COMMANDS = list(walk(typer.main.get_command(app)))


@pytest.mark.parametrize(("words", "command"), COMMANDS)
def test_every_parameter_has_help_and_every_value_has_a_metavar(words, command):
    assert command.help
    for param in command.params:
        assert param.help, param.name
        assert getattr(param, "is_flag", False) or param.metavar, param.name


@pytest.mark.parametrize(("words", "command"), COMMANDS)
def test_no_help_screen_shows_a_python_type(words, command):
    result = CliRunner().invoke(app, [*words, "--help"], env={"COLUMNS": "200"})
    assert result.exit_code == 0 and "Usage:" in result.output
    assert re.findall(r"<\S+>|\b(?:BOOL|BOOLEAN|TEXT|INTEGER|FLOAT)\b", result.output) == []
