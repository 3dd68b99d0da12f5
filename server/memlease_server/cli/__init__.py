"""The `memlease` command."""

import sys

import typer

from memlease.common.errors import Error, InvalidArgumentError
from memlease_server.cli import (
    buffers,
    demo,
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

app = typer.Typer(
    help="A per-node daemon for GPU and host memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    lifecycle.serve,
    demo.demo,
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


def main() -> None:
    try:
        app(prog_name="memlease")
    except Error as error:
        print(f"memlease: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
