"""Gives one name to sizes that are equal.

Dynamo names equal sizes apart: each layer's keys and values have a length of their own, and the
mask's batch is not the ids' batch. Sizes that meet in an op, and are equal in this call, are
replaced by one of them; a constant wins. The runtime checks each such equality at every call, and
makes another plan for a call that breaks one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import sympy
from torch import fx

from gaudi_compile.caches import CACHES
from gaudi_compile.ir import Size, Spec, aten, facts, is_op, shape
from gaudi_compile.ir.axes import Axes
from gaudi_compile.ir.nodes import (
    arguments,
    integer,
    is_pointwise,
    is_tensor,
    operand,
    operand_list,
)
from gaudi_compile.ir.spec import is_symbolic, tidy
from gaudi_compile.ops import Attention
from gaudi_compile.passes.pad.index_rules import put_shapes
from gaudi_compile.passes.pad.window_rules import CONVOLUTIONS, fixed_sizes, input_axis_of_kernel

_ROW_WRITES = (aten.index_copy, aten.index_add, aten.index_reduce)
_SCATTERS = (aten.scatter, aten.scatter_add, aten.scatter_reduce)


class Equalities:
    def __init__(self, values: Mapping[sympy.Symbol, int]) -> None:
        self.values = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        self.pairs: list[tuple[Size, Size]] = []  # (replaced, replacement), in order
        self._resolved: dict[Size, tuple[Size, int]] = {}

    def resolve(self, size: Size) -> Size:
        if not is_symbolic(size):
            return size
        current, done = self._resolved.get(size, (size, 0))
        for old, new in self.pairs[done:]:
            if is_symbolic(current) and _symbols(old) <= _symbols(current):
                current = tidy(sympy.sympify(current.xreplace({old: sympy.sympify(new)})))
        self._resolved[size] = (current, len(self.pairs))
        return current

    def value(self, size: Size) -> int:
        return int(size.xreplace(self.values)) if is_symbolic(size) else size

    def join(self, a: Size, b: Size) -> None:
        a, b = self.resolve(a), self.resolve(b)
        if a == b or self.value(a) != self.value(b):
            return
        terms = [sorted(sympy.Add.make_args(size), key=self.value) for size in (a, b)]
        is_alike = len(terms[0]) > 1 and [*map(self.value, terms[0])] == [
            *map(self.value, terms[1])
        ]
        if is_alike and all(term.is_Symbol for term in terms[0] + terms[1]):
            for pair in zip(*terms, strict=True):  # as in two sequences that are each joined
                self.join(*pair)
            return
        difference = sympy.expand(a - b)
        bare = [size for size in (b, a) if isinstance(size, sympy.Symbol)]
        # Solving `s + t == 8` for s would hide the constant, so only a lone symbol is solved for.
        for symbol in bare + (list(_symbols(difference)) if len(_symbols(difference)) == 1 else []):
            for sign in (1, -1):
                rest = tidy(symbol - sign * difference)
                if symbol not in _symbols(rest):
                    self.pairs.append((symbol, rest))
                    return
        simple, involved = sorted(
            (a, b), key=lambda size: (is_symbolic(size), sympy.count_ops(size))
        )
        constant, term = involved.as_coeff_Add() if is_symbolic(involved) else (0, involved)
        if constant and not is_symbolic(simple) and not term.is_Add:  # later sizes hold it alone
            involved, simple = term, simple - int(constant)
        self.pairs.append((involved, simple))

    def pin(self, sizes: Iterable[Size]) -> None:
        """Make the symbols in ``sizes`` constants."""
        for size in sizes:
            for symbol in sorted(_symbols(self.resolve(size)), key=str):
                self.join(symbol, self.value(symbol))


@CACHES.memo(4096)
def _symbols(size: Size) -> frozenset[sympy.Symbol]:
    return frozenset(size.free_symbols if is_symbolic(size) else ())


def unify(graph: fx.Graph, equal: Equalities) -> None:
    """Add the equalities that the dataflow shows to ``equal``, and apply them all."""
    pasts: dict[tuple[Any, ...], Size] = {}
    for node in graph.nodes:
        if is_op(node, aten.cat) and node.args[1] == 2 and len(shape(node)) == 4:
            # Nothing forces two layers' caches to be equally long, but they nearly always are.
            past, *new = operand_list(node)
            if past.op == "placeholder":
                length = shape(past)[2]
                equal.join(pasts.setdefault((equal.value(length),), length), length)
                # A cache that is held in fp8 has a second name for its length: that of its data.
                equal.join(length, shape(node)[2] - sum(shape(part)[2] for part in new))
        equal.pin(fixed_sizes(node))
        if is_op(node, Attention.op):  # padded heads would be grouped with other keys
            equal.pin(size for at in range(3) for size in shape(operand(node, at))[1::2])
    axes = Axes.of(graph)
    for node in graph.nodes:
        for a, b in _meeting(node):
            if a != b and b != 1 and equal.value(b) == 1 and (a == 1 or equal.value(a) != 1):
                equal.join(b, 1)  # such as `n // 4`, which is broadcast only while it is 1
            elif a != 1 and equal.value(a) == 1 != equal.value(b):
                equal.join(a, 1)
            elif a != b and 1 not in (a, b):
                # Two axes that each merge a batch and a length are equal factor by factor.
                left, right = axes.factors(a), axes.factors(b)
                is_alike = list(map(equal.value, left)) == list(map(equal.value, right))
                for pair in zip(left, right, strict=True) if is_alike else [(a, b)]:
                    equal.join(*pair)
    resolve_sizes(graph, equal)


def resolve_sizes(graph: fx.Graph, equal: Equalities) -> None:
    def resolved(like: Spec) -> Spec:
        return replace(like, shape=tuple(map(equal.resolve, like.shape)))

    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), equal.resolve)
        facts.result_specs.set(node, facts.map_specs(facts.result_specs(node), resolved))


def _aligned(a: Any, b: Any) -> Iterator[tuple[Size, Size]]:
    return zip(reversed(a), reversed(b), strict=False)


def _meeting(node: fx.Node) -> Iterator[tuple[Size, Size]]:
    """Pairs of sizes that the op needs to be equal, unless one is broadcast."""
    shapes = [shape(x) for x in node.all_input_nodes if is_tensor(x)]
    if not is_tensor(node):
        return
    if is_pointwise(node) or is_op(node, aten.expand):
        for sizes in shapes:
            yield from _aligned(shape(node), sizes)
    elif is_op(node, aten.cat, aten.gather, *_ROW_WRITES, *_SCATTERS):
        axis = integer(node, 1) % max(1, len(shape(node)))
        for sizes in shapes:
            if len(sizes) == len(shape(node)):
                pairs = enumerate(zip(shape(node), sizes, strict=True))
                yield from (pair for index, pair in pairs if index != axis)
        if is_op(node, *_ROW_WRITES) and shape(node.args[2]) and shape(node.args[3]):
            yield shape(node.args[2])[0], shape(node.args[3])[axis]
    elif is_op(node, aten.diagonal_scatter):
        a = arguments(node)
        crossed = {a[name] % len(shape(node)) for name in ("dim1", "dim2")}
        others = [size for axis, size in enumerate(shape(node)) if axis not in crossed]
        yield from zip(others, shape(a["src"]), strict=False)
    elif is_op(node, aten.index_put):
        yield from found[2] if (found := put_shapes(node)) else ()
    elif is_op(node, aten.searchsorted):
        yield from zip(shapes[0][:-1], shape(node), strict=False)
    elif is_op(node, aten.matmul):
        x, y = map(shape, node.args)
        yield x[-1], y[-2 if len(y) > 1 else 0]
        yield from _aligned(x[:-2], y[:-2])
    elif is_op(node, aten.linear):
        yield shape(node.args[0])[-1], shape(node.args[1])[-1]
        yield from _aligned(shape(node), shapes[2] if len(shapes) == 3 else ())
    elif is_op(node, *CONVOLUTIONS):
        a = arguments(node)
        kernel, axis = shape(a["weight"]), 1 - len(shape(a["weight"]))
        yield shape(a["input"])[axis], kernel[input_axis_of_kernel(a)]
        yield from zip([shape(node)[axis]], shape(a["bias"]) if a["bias"] else (), strict=False)
    elif is_op(node, aten.batch_norm, aten.instance_norm):
        yield from ((shape(node)[1], sizes[0]) for sizes in shapes[1:])
    elif is_op(node, aten.scaled_dot_product_attention):
        q, k, v = map(shape, node.args[:3])
        yield q[-1], k[-1]
        yield from _aligned(q[:-2], k[:-2])
        yield from _aligned(k[:-1], v[:-1])
        for mask in set(node.all_input_nodes) - set(node.args[:3]):
            yield from _aligned((*q[:-1], k[-2]), shape(mask))
    elif is_op(node, aten.cross_entropy_loss, aten.nll_loss_nd, aten.nll_loss):
        a, axis = arguments(node), min(1, len(shapes[0]) - 1)
        scores, target = shapes[0], shape(a["target"])
        rows = scores if len(target) == len(scores) else scores[:axis] + scores[axis + 1 :]
        yield from zip(rows, target, strict=False)
        yield from zip([scores[axis]], shape(a["weight"]) if a["weight"] else (), strict=False)
