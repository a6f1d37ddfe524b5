"""Printing. Trace text is untrusted, so nothing here reads markup or passes control codes on."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click
from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from afterrun.model.values import escape_controls

Command = TypeVar("Command", bound=Callable[..., Any])

VERDICT_STYLES = {
    "pass": "green",
    "fail": "red",
    "unknown": "yellow",
    "inconclusive": "yellow",
    "error": "magenta",
}

STDOUT = sys.stdout


def format_option(*others: str) -> Callable[[Command], Command]:
    choices = click.Choice(["table", "json", *others], case_sensitive=False)
    return click.option("--format", "form", type=choices, default="table", help="Output format.")


def divert_prints() -> None:
    """From here on, what the user's graders print cannot get into the command's output."""
    sys.stdout = sys.stderr


def styled(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style)


def verdict(word: str) -> Text:
    return styled(word, VERDICT_STYLES.get(word, ""))


def say(*parts: str | Text) -> None:
    line = Text.assemble(
        *(escape_controls(part) if isinstance(part, str) else part for part in parts)
    )
    _console().print(line, soft_wrap=True)


def note(text: str) -> None:
    """A line for the person, kept out of the data."""
    print(escape_controls(" ".join(text.splitlines())), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(escape_controls(to_json(value, indent=2).decode()), file=STDOUT)


def print_table(headers: Sequence[str] | None, rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(
        box=box.SIMPLE_HEAD if headers else None,
        show_header=bool(headers),
        show_edge=False,
        pad_edge=False,
    )
    cells = [[styled(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    for header in headers or [""] * max(map(len, cells), default=0):
        table.add_column(styled(header), overflow="fold")
    for row in cells:
        table.add_row(*row)
    console = _console()
    with console.capture() as captured:
        console.print(table)
    print(
        *(line.rstrip() for line in captured.get().splitlines()), sep="\n", file=STDOUT, flush=True
    )


@contextmanager
def progress_bars() -> Iterator[Callable[[str], Callable[[int, int], None]]]:
    """Gives a maker of bars. They show only on a terminal, and vanish when the work is done."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def bar(label: str) -> Callable[[int, int], None]:
            task = bars.add_task(label, total=None)
            return lambda done, total: bars.update(task, completed=done, total=total)

        yield bar


def _console() -> Console:
    return Console(file=STDOUT, width=None if STDOUT.isatty() else 1000, highlight=False)
