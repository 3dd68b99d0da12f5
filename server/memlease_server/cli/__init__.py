"""The `memlease` command.

A command that needs the client imports it when it runs, so that the daemon never loads NumPy.
"""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from memlease_common.errors import Error, InvalidArgumentError
from memlease_server.cli import (
    buffers,
    doctor,
    groups,
    inspect,
    lifecycle,
    quota,
    run,
    swap,
    top,
    trace,
)
from memlease_server.cli.output import plain


def _demo() -> None:
    """Run workers through allocating, sharing, swapping and meeting, and kill one."""
    from memlease_server.cli.demo import run_demo

    run_demo()


app = typer.Typer(
    help="A per-node daemon for GPU and host memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(lifecycle.serve)
app.command("demo")(_demo)
for command in (
    inspect.stats,
    inspect.ps,
    top.top,
    trace.trace,
    doctor.doctor,
    groups.groups,
    buffers.ls,
    buffers.put,
    buffers.get,
    buffers.rm,
    swap.swap,
    quota.quota,
    lifecycle.health,
    lifecycle.token,
    lifecycle.stop,
):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(run.run)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"memlease {metadata.version('memlease')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the release.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape what the terminal's encoding lacks, as Python does on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="memlease")
    except Error as error:
        print(f"memlease: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
