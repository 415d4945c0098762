"""Finds the heights and widths that are better left exact, as a denoiser's are.

Padding both sides of a picture can make four times the patches, and sixteen times the attention
scores. Every convolution and group norm would also have to mask it. So a graph that both convolves
a picture and attends gets a program for each size, which a pipeline then runs for many steps.
"""

from __future__ import annotations

import sympy
from torch import fx

from gaudi_compile.ir import aten, is_op, shape
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import is_tensor, operand
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.passes.pad.window_rules import CONVOLUTIONS
from gaudi_compile.passes.unify import Equalities


def pin_picture_sides(graph: fx.Graph, equal: Equalities) -> bool | None:
    """Gives whether other sizes are likely, as they are not for a ViT. ``None`` if it pins none."""
    if not any(is_op(n, aten.scaled_dot_product_attention, aten.softmax) for n in graph.nodes):
        return None
    convolved = [operand(node) for node in graph.nodes if is_op(node, *CONVOLUTIONS)]
    sides = _sides(convolved) & _sides(list(filter(is_tensor, inputs(graph))))
    equal.pin(sorted(sides, key=str))
    if not sides:
        return None
    # Dynamo makes a symbol of the width only once it has changed.
    return len(sides) > 1 or len(convolved) > 1


def _sides(tensors: list[fx.Node]) -> set[sympy.Symbol]:
    """A spectrogram has one channel, and its length is padded as any other is."""
    pictures = [sizes for sizes in map(shape, tensors) if len(sizes) >= 4 and sizes[1] != 1]
    sides = (size for sizes in pictures for size in sizes[2:] if is_symbolic(size))
    return {symbol for size in sides for symbol in size.free_symbols}
