"""Which sizes in a graph get a bucket of their own, and which are products of others."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import sympy
from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.ir import facts
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import aten, is_op, shape, specs
from gaudi_compile.ir.roles import Cotangent
from gaudi_compile.ir.spec import Size, is_symbolic, tidy


@dataclass(frozen=True)
class Axes:
    """``atoms`` are the sizes that are rounded up to a bucket.

    An axis that a reshape has ``merged`` keeps its factors: ``batch * length`` is as long as the
    product of their buckets, and has padding after each row. ``exact`` symbols are never padded.
    """

    atoms: list[Size]
    merged: dict[Size, tuple[Size, ...]]
    exact: frozenset[sympy.Symbol]

    @classmethod
    def of(cls, graph: fx.Graph, exact: Collection[sympy.Symbol] = ()) -> Axes:
        axes = cls([], {}, frozenset(exact))
        arguments = [n for n in inputs(graph) if not isinstance(facts.role(n), Cotangent)]
        given = {size for node in arguments for s in specs(node) for size in s.shape}
        for node in graph.nodes:
            if is_op(node, aten.reshape):
                axes._learn(shape(node.args[0]), shape(node), given)
        sizes = dict.fromkeys(n for node in graph.nodes for s in specs(node) for n in s.shape)
        atoms = [factor for size in sizes for factor in axes.factors(size) if is_symbolic(factor)]
        return replace(axes, atoms=list(dict.fromkeys(atoms)))

    def factors(self, size: Size) -> tuple[Size, ...]:
        return self.merged.get(size, (size,))

    def is_padded(self, size: Size) -> bool:
        return any(
            is_symbolic(factor) and not factor.free_symbols <= self.exact
            for factor in self.factors(size)
        )

    def real_entries_lead(self, size: Size) -> bool:
        return not any(map(self.is_padded, self.factors(size)[1:]))

    def without_factors(self, sizes: Collection[Size]) -> Axes:
        """These axes, but with the real entries first in each of ``sizes``."""
        merged = {size: found for size, found in self.merged.items() if size not in sizes}
        return replace(self, merged=merged)

    def layout(self, sizes: Sequence[Size]) -> list[Size]:
        """The factors of a shape, outermost first, with neighbouring constants multiplied."""
        result: list[Size] = []
        for factor in (factor for size in sizes for factor in self.factors(size) if factor != 1):
            if result and not is_symbolic(factor) and not is_symbolic(result[-1]):
                result[-1] *= factor
            else:
                result.append(factor)
        return result

    def _learn(self, before: Sequence[Size], after: Sequence[Size], given: set[Size]) -> None:
        """Share out the factors of ``before`` among the axes of ``after``.

        ``given`` are the sizes of the graph's inputs.
        """
        pending = self.layout(before)
        for size in after:
            taken: list[Size] = []
            needed = size
            while pending and needed != 1:
                factor = pending.pop(0)
                are_numbers = not is_symbolic(factor) and not is_symbolic(needed)
                if are_numbers and 0 < needed < factor and factor % needed == 0:
                    pending.insert(0, factor // needed)
                    factor = needed
                if factor == 0:
                    return
                taken.append(factor)
                needed = _quotient(needed, factor)
            if needed != 1:
                return  # the rule for reshape moves the entries
            is_factor = any(size in factors for factors in self.merged.values())
            if size in given and any(map(self.is_padded, taken[1:])):
                continue  # an input arrives with its real entries first
            if len(taken) > 1 and is_symbolic(size) and not is_factor:
                self.merged.setdefault(size, tuple(taken))


@CACHES.memo(1024)
def _quotient(size: Size, factor: Size) -> Size:
    return 1 if size == factor else tidy(sympy.cancel(sympy.S(size) / factor))
