"""Finds the programs that some calls lack, says how many there are, and builds them."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterable

from rich.console import Console

from gaudi_compile.compat.patching import holding
from gaudi_compile.report.progress import counted
from gaudi_compile.runtime.rehearsal import Rehearsal, current

Call = Callable[[], object]


class Programme:
    def __init__(self, console: Console, is_card: bool) -> None:
        self.rehearsal, self._console, self._is_card = Rehearsal(), console, is_card
        self._needed: list[tuple[Call, bool]] = []  # each with whether it may get blank results

    def survey(self, calls: Iterable[Call]) -> None:
        """Dynamo traces, and plans are made. A call is kept if it lacks a further program."""
        with holding(current, self.rehearsal):
            for call in calls:
                before = len(self.rehearsal.missing)
                call()
                if len(self.rehearsal.missing) > before:
                    self._needed.append((call, True))

    def run_in_full(self, calls: Iterable[Call]) -> None:
        self._needed += [(call, False) for call in calls]

    def build(self) -> None:
        missing, in_full = self.rehearsal.missing, sum(not is_blank for _, is_blank in self._needed)
        time = datetime.timedelta(seconds=round(sum(missing.values())))
        plan = f"up to {len(missing)} programs to build, in about {time}"
        plan += " plus the time of Intel's graph compiler" * self._is_card
        plan += f"; {in_full} requests need their results, and run in full" * bool(in_full)
        self._console.print(f"gaudi_compile: {plan}", soft_wrap=True)
        self.rehearsal.builds = True
        for call, is_blank in counted("gaudi_compile: program", self._needed, self._console):
            with holding(current, self.rehearsal if is_blank else None):
                call()
