"""All that the commands print. Models are not trusted, so their text is never markup."""

import io
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxc.tools.wording import printable

_UNLIMITED_WIDTH = 10_000
# What could drive a terminal or reorder its text. Joiners and other spaces belong to the language.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_what_cannot_be_encoded() -> None:
    """On Windows, output that goes to a file or a pipe is in a code page that lacks most names."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str = "", style: str = "") -> None:
    _console().print(_text(text, style), soft_wrap=True)


def write(text: str) -> None:
    """Show a part of a text at once."""
    sys.stdout.write(_CONTROLS.sub(lambda found: printable(found[0]), text))
    sys.stdout.flush()


def note(text: str) -> None:
    """Say something that is not the command's result."""
    _console(stderr=True).print(_text(text, "dim"), soft_wrap=True)


def complain(kind: str, text: str) -> None:
    message = Text.assemble((f"{kind}: ", "bold red"), _text(text))
    _console(stderr=True).print(message, soft_wrap=True)


class Warnings(logging.Handler):
    """Shows what the library warns of, and once, though a command may compile many times."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._shown:
            self._shown.add(text)
            complain("warning", text)


def show_json(contents: object) -> None:
    print(json.dumps(contents, indent=2, allow_nan=False))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" aligns its column to the right."""
    has_headings = any(heading.lstrip(">") for heading in headings)
    console = _console()
    style = "" if console.legacy_windows else "bold"  # where it would be written as escapes
    table = Table(box=None, pad_edge=False, show_header=has_headings, header_style=style)
    for heading in headings:
        if heading.startswith(">"):
            table.add_column(Text(heading[1:]), justify="right", no_wrap=True)
        else:
            table.add_column(Text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    with console.capture() as capture:
        console.print(table)
    console.file.writelines(f"{line.rstrip()}\n" for line in capture.get().splitlines())


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of what is being done, and how much of how much is done."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console = _console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda what, done, total: bar.update(
            task, description=printable(what), completed=done, total=total
        )


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH  # one row to a line, for grep
    return console


def _text(text: str, style: str = "") -> Text:
    return Text("\n".join(map(printable, text.split("\n"))), style)
