"""Fills one graph's report, and turns what was not optimised into a warning or an error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from gaudi_compile.errors import GaudiCompileError
from gaudi_compile.report import events
from gaudi_compile.report.events import GraphReport, Refusal


class GraphNotes:
    """A graph that was cut is compiled in pieces, which all write to the same notes."""

    def __init__(self, report: GraphReport, strict: bool, source: str) -> None:
        """``source`` is the line to give for a refusal that has none of its own."""
        self.report, self.strict, self.source = report, strict, source
        self._can_be_bucketed = True
        self._rewrites: dict[Hashable, Mapping[str, int]] = {}
        self._kernels: dict[Hashable, Mapping[str, int]] = {}

    def refuse(self, refusal: Refusal, consequence: str) -> None:
        refusal = self._add(self.report.refusals, refusal)
        if self.strict:
            message = _message(refusal, consequence)
            raise GaudiCompileError(f"{message} (strict=True makes this an error)") from None
        self._warn(self.report.refusals, refusal, consequence)

    def rewritten(self, piece: Hashable, found: GraphReport) -> None:
        """``found`` is what the passes made of one piece."""
        self._rewrites[piece] = found.rewrites
        self.report.rewrites = _total(self._rewrites)
        for refusal in found.high_precision:
            self._add(self.report.high_precision, refusal)
        for refusal in found.refusals:
            self.refuse(refusal, _CONSEQUENCES.get(refusal.pattern, "{} is not fused"))

    def lowered(
        self,
        piece: Hashable,
        kernels: Mapping[str, int],
        without: Sequence[Refusal],
        failed: Sequence[Refusal],
    ) -> None:
        """Which of a piece's fused ops run as Gaudi kernels. The others are no error even under
        ``strict``: nothing was left undone, since the card has no kernel for them."""
        self._kernels[piece] = kernels
        self.report.kernels = _total(self._kernels)
        for refusal in failed:
            self._add(self.report.without_kernel, refusal)
        for refusal in without:
            refusal = self._add(self.report.without_kernel, refusal)
            self._warn(self.report.without_kernel, refusal, "{} gets no Gaudi kernel")

    def built(self) -> None:
        self.report.bucketed = self._can_be_bucketed

    def not_bucketed(self) -> None:
        self.report.bucketed = self._can_be_bucketed = False

    def _add(self, refusals: list[Refusal], refusal: Refusal) -> Refusal:
        refusal = refusal if refusal.source else replace(refusal, source=self.source)
        if refusal not in refusals:
            refusals.append(refusal)
        return refusal

    def _warn(self, refusals: list[Refusal], refusal: Refusal, consequence: str) -> None:
        """One warning stands for the same reason in every layer."""
        if next(other for other in refusals if other.reason == refusal.reason) == refusal:
            events.warn_once(_message(refusal, consequence), f"{refusal.pattern}: {refusal.reason}")


_CONSEQUENCES = {
    "trim": "a cache is not trimmed",
    "absorb": "a projection is not absorbed",
}


def _message(refusal: Refusal, consequence: str) -> str:
    place = refusal.module or refusal.source
    return f"{consequence.format(refusal.pattern)}{place and ' at ' + place}: {refusal.reason}"


def _total(counts: Mapping[Hashable, Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts.values()), Counter[str]()))
