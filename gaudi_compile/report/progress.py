"""Shows how far a long job is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track
from rich.text import Text

_Item = TypeVar("_Item")


def counted(what: str, items: Sequence[_Item], console: Console) -> Iterator[_Item]:
    """A bar on a terminal, and at most ten lines in a log."""
    if console.is_terminal:
        yield from track(items, what, console=console, transient=True)
        return
    for done, item in enumerate(items):
        if done % -(-len(items) // 10) == 0:
            console.print(Text(f"{what} {done + 1} of {len(items)} ..."), soft_wrap=True)
        yield item
