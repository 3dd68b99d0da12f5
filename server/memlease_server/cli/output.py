"""Tables, JSON and progress bars.

Text that comes from users, such as a buffer's name, is never interpreted as markup or as terminal
control codes.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator

from google.protobuf import json_format
from google.protobuf.message import Message
from rich.console import Console
from rich.table import Table
from rich.text import Text

from memlease_common.units import format_size
from memlease_common.v1.stats_pb2 import GetStatsResponse

Cell = str | Text | int  # An int is a size in bytes.


def printable(text: str) -> str:
    """Return `text` with control characters and other unprintable characters escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counts(stats: GetStatsResponse) -> str:
    """Return text such as "1 lease, 2 buffers"."""
    pairs = (len(stats.leases), "lease"), (stats.buffer_count, "buffer")
    return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in pairs)


def make_table(titles: str, rows: Iterable[Iterable[Cell]]) -> Table:
    """Build a table. `titles` holds the column titles, separated by spaces."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    rows = [list(row) for row in rows]
    first = next(iter(rows), ())
    sizes = {index for index, cell in enumerate(first) if isinstance(cell, int)}
    for index, title in enumerate(titles.split()):
        table.add_column(title, justify="right" if index in sizes else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(cell: Cell) -> Text:
    if isinstance(cell, Text):
        return cell
    return Text(format_size(cell) if isinstance(cell, int) else printable(cell))


def print_table(titles: str, rows: Iterable[Iterable[Cell]]) -> None:
    # Do not wrap rows when the output is piped, because scripts expect one row on each line.
    Console(width=None if sys.stdout.isatty() else 4000).print(make_table(titles, rows))


def print_json(message: Message) -> None:
    print(json_format.MessageToJson(message, always_print_fields_with_no_presence=True))


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if stderr is a terminal. Yield a function that advances it by N bytes."""
    from rich import progress

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
    )
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(printable(title), total=total)
        yield lambda size: bar.advance(task, size)
        bar.update(task, completed=total)
