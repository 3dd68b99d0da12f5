"""The `memlease` command.

lifecycle   serve, health, token, stop
inspect     stats, ps
listing     ls, describe
buffers     put, get
cleaning    rm, expire
demo, doctor, events, groups, quota, run, swap, top, trace
            the command of the same name
daemons     finds and calls the daemon, and defines the options that commands share
files       reads and writes .safetensors and .npy files
model_files finds a model's weights in a folder or on the Hub
tensor_files
            the safetensors format
durations   reads and prints lengths of time
output      tables, JSON and progress bars
help        keeps Python's type names out of --help

A command that needs the client package or NumPy imports it only when the command runs, so that
`memlease serve` never loads them. A command's docstring is its help text.
"""

import gc
import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from memlease_common.errors import Error, InvalidArgumentError
from memlease_server.cli import (
    buffers,
    cleaning,
    doctor,
    events,
    groups,
    inspect,
    lifecycle,
    listing,
    quota,
    run,
    swap,
    top,
    trace,
)
from memlease_server.cli.help import Command, Group
from memlease_server.cli.output import printable


def _demo() -> None:
    """Run a short demonstration with a temporary daemon.

    Three workers share one copy of a value, and the daemon keeps more data than fits. One worker
    then leaks memory, is named in an out-of-memory error, and is killed.
    """
    from memlease_server.cli.demo import run_demo

    run_demo()


app = typer.Typer(
    cls=Group,
    help="Run, inspect and control memlease, a per-node daemon for GPU and host memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=Command)(lifecycle.serve)
app.command("demo", cls=Command)(_demo)
for command in (
    inspect.stats,
    inspect.ps,
    top.top,
    events.events,
    trace.trace,
    doctor.doctor,
    groups.groups,
    listing.ls,
    listing.describe,
    buffers.put,
    buffers.get,
    cleaning.rm,
    cleaning.expire,
    swap.swap,
    quota.quota,
    lifecycle.health,
    lifecycle.token,
    lifecycle.stop,
):
    app.command(cls=Command)(command)
app.command(cls=Command, context_settings={"allow_interspersed_args": False})(run.run)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"memlease {metadata.version('memlease')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. A memlease error exits with 2 for bad input, and otherwise with 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape characters that the terminal's encoding lacks, as Python does on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["ls"]:  # The collector would examine every row many times over.
        gc.disable()
    try:
        app(prog_name="memlease")
    except Error as error:
        print(f"memlease: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
