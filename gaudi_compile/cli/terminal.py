"""All that the commands print. Results go to stdout; notices, progress and errors to stderr."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from gaudi_compile.distributed.rank import is_first_rank
from gaudi_compile.report.progress import counted

_Item = TypeVar("_Item")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, quiet=not is_first_rank())


def _text(value: object, style: str = "") -> Text:
    """Neither Rich's markup nor the terminal's control codes act."""
    return Text(_CONTROL.sub(lambda found: ascii(found.group())[1:-1], str(value)), style)


def say(line: object = "", style: str = "") -> None:
    _console().print(_text(line, style), soft_wrap=True)


def notice(line: object) -> None:
    _console(stderr=True).print(_text(f"note: {line}", "dim"), soft_wrap=True)


def error(line: str) -> None:
    """Printed by any rank, since it may be the only one that fails."""
    Console(stderr=True).print(_text(f"error: {line}", "red"), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in headings:
        grid.add_column(_text(heading), overflow="fold")
    for row in rows:
        grid.add_row(*map(_text, row))
    _console().print(grid)


def print_json(data: dict[str, Any]) -> None:
    if is_first_rank():
        print(json.dumps(data, indent=2))


def steps(what: str, items: Sequence[_Item]) -> Iterator[_Item]:
    return counted(_text(what).plain, items, _console(stderr=True))


@contextmanager
def working(what: str) -> Iterator[None]:
    """A spinner with the time so far on a terminal, and one line in a log."""
    console = _console(stderr=True)
    if not console.is_terminal:
        console.print(_text(f"{what} ..."), soft_wrap=True)
        yield
        return
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        progress.add_task(_text(what).plain, total=None)
        yield
