"""The command line's errors advise only what someone at a shell can do."""

import re

import numpy as np
import pytest
import typer

from harness import MiB
from memlease_server.cli import app

COMMANDS = typer.main.get_command(app).commands
# A quota such as gpu0=8GiB is the command line's own syntax.
PYTHON_SYNTAX = re.compile(
    r"\b(?![a-z]pu\d*=)\w+=|\w\(|\b(?:ml|memlease|math)\.\w|\b(?:True|None)\b"
)

# Each command line, and a part of the error that it must print.
FAILURES = {
    "put taken small.npy": "--replace",
    "put draft small.npy": "is being created",
    "put large large.npy": "(capacity)",
    "put name small.npy --tenant capped": "(quota)",
    "put name small.npy --device gpu99": "gpu99",
    "put name small.npy --device tpu": "tpu",
    "put name small.npy --tenant no-such-user/team": "no-such-user",
    "put name absent.npy": "no such file",
    "get absent out.npy": "no buffer 'absent'",
    "get draft out.npy": "not published yet",
    "get taken out.txt": "must end in",
    "rm absent": "no buffer 'absent'",
    "swap in absent": "no buffer 'absent'",
    "swap out viewed": "has a live view",
    "swap out taken": "(tier)",
    "quota team cpu": "--priority",
    "quota team cpu lots": "lots",
    "run --quota tpu=1GiB true": "tpu",
    "groups --coordinator nonsense": "nonsense",
    "ls --runtime-dir nowhere": "no daemon",
    "health --runtime-dir nowhere --timeout 0": "no daemon",
    "health --timeout -1": "--timeout cannot be",
    "trace out.json --seconds -1": "--seconds cannot be",
    "quota team tpu 1GiB": "gpu or all",
    "top --interval 0": "--interval",
    "doctor": "memlease serve --supervise",
}


def flags_of(command):
    params = COMMANDS[command].params
    return {flag for param in params for flag in (*param.opts, *param.secondary_opts)}


def unknown_flags(command, message):
    """A flag belongs to the command that was run, unless it is quoted with another command."""
    quoted = re.compile(r"`memlease (\w+)([^`]*)`")
    parts = [*quoted.findall(message), (command, re.sub(r"`[^`]*`", "", message))]
    return [
        flag
        for owner, text in parts
        for flag in re.findall(r"--[a-z][a-z-]*", text)
        if flag not in flags_of(owner)
    ]


@pytest.mark.parametrize(
    "advice", ["wait with timeout=", "call share()", "use replace=True", "see ml.get"]
)
def test_python_syntax_is_recognised(advice):
    assert PYTHON_SYNTAX.search(advice)


def test_a_flag_of_another_command_is_recognised():
    assert unknown_flags("put", "use --replace, --force or `memlease ls --lost`") == ["--force"]


def test_no_error_advises_python_or_a_flag_that_its_command_lacks(box, run, monkeypatch):
    daemon = box.serve(cpu_capacity=8 * MiB, swap_capacity=0, supervise=False)
    monkeypatch.setenv("MEMLEASE_ADDRESS", str(daemon.address))
    np.save("small.npy", np.ones(MiB // 4))
    np.lib.format.open_memmap("large.npy", "w+", "u1", (16 * MiB,))
    client = box.client()
    client.put("taken", b"bytes")
    client.put("viewed", b"bytes")
    held = client.get("viewed"), client.create("draft", 1)
    assert run("quota", "capped", "cpu", "1MiB")[0] == 0

    outcomes = {line: run(*line.split()) for line in FAILURES}
    del held

    for line, (status, message) in outcomes.items():
        command, expected = line.split()[0], FAILURES[line]
        assert expected in message and (status or command == "doctor"), line
        assert not PYTHON_SYNTAX.search(message), line
        assert not unknown_flags(command, message), line
