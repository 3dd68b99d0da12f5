"""Tables, JSON and progress bars.

Text that comes from users, such as a buffer's name, is never interpreted as markup or as terminal
control codes.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message
from rich.cells import cell_len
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
    """Print one line for each row. Rich would take a minute for a hundred thousand rows."""
    size_text = functools.cache(format_size)
    columns, formats = [], []
    for title, *cells in zip(titles.split(), *rows, strict=True):
        is_size = bool(cells) and isinstance(cells[0], int)
        texts = [title, *map(size_text if is_size else str, cells)]
        if (joined := "".join(texts)).isascii() and joined.isprintable():
            formats.append(f"%{'' if is_size else '-'}{max(map(len, texts))}s")
        else:
            width = max(map(cell_len, texts := list(map(printable, texts))))
            texts = [each + " " * (width - cell_len(each)) for each in texts]
            formats.append("%s")
        columns.append(texts)
    line = "  ".join(formats)
    print("\n".join((line % cells).rstrip() for cells in zip(*columns, strict=True)))


def as_dict(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, always_print_fields_with_no_presence=True)


def print_json(message: Message) -> None:
    print(json.dumps(as_dict(message), indent=2))


def print_json_list(key: str, messages: Iterable[Message]) -> None:
    print(json.dumps({key: list(map(as_dict, messages))}, indent=2))


@contextlib.contextmanager
def progress_bar(
    title: str, total: int, *, in_bytes: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if stderr is a terminal. Yield a function that advances it."""
    from rich import progress

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn(),
        progress.TransferSpeedColumn() if in_bytes else progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(printable(title), total=total)
        yield lambda size: bar.advance(task, size)
        bar.update(task, completed=total)
