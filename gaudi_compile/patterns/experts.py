"""What every spelling of a mixture of experts has: two projections, and an activation between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from gaudi_compile import ops
from gaudi_compile.ir import Builder, aten, is_op, shape, spec
from gaudi_compile.ir.nodes import (
    is_pointwise,
)
from gaudi_compile.patterns.activation import Gating, read_gating
from gaudi_compile.patterns.base import (
    require,
    require_precision,
)


@dataclass(frozen=True)
class Projection:
    """``weight[e] @ x + bias[e]`` for each row's expert e."""

    x: fx.Node
    weight: fx.Node
    is_in_by_out: bool  # the weight is [E, in, out]
    dtype: torch.dtype  # of the product; under autocast it is not the weight's
    bias: fx.Node | None = None
    routing: Any = None  # the group offsets, or each row's expert
    bias_routing: Any = None
    masks: tuple[Any, Any] = (None, None)  # of the rows that are zeroed, before and after


@dataclass(frozen=True)
class Experts:
    gate_up: Projection
    gating: Gating
    down: Projection

    def emit(self, b: Builder, x: fx.Node, ids: fx.Node, weights: fx.Node) -> fx.Node:
        both, g, dtype = (self.gate_up, self.down), self.gating, self.down.dtype
        matrices = [b.transpose(p.weight) if p.is_in_by_out else p.weight for p in both]
        gate_up, down = (b.cast(matrix, dtype) for matrix in matrices)
        gate_up_bias, down_bias = (p.bias and b.cast(p.bias, dtype) for p in both)
        x, ids = b.cast(x, dtype), b.cast(ids, torch.int64)
        gating = (g.activation, g.interleaved, g.alpha, g.limit)
        fused = ops.Moe(x, ids, weights, gate_up, down, gate_up_bias, down_bias, *gating)
        return fused.emit(b, spec(x).like())

    def check_casts(self, root: fx.Node, *inputs: fx.Node) -> None:
        """Refuse a cast between ``inputs`` and ``root`` that is coarser than the experts' dtype.

        The fused op replaces all that lies between them, casts included.
        """
        seen = {*inputs, *(t for p in (self.gate_up, self.down) for t in (p.weight, p.bias))}
        between, pending = [], list(root.all_input_nodes)
        while pending:
            node = pending.pop()
            if node not in seen and spec(node).dtype.is_floating_point:
                seen.add(node)
                between.append(node)
                pending += node.all_input_nodes
        require(spec(root).dtype.is_floating_point, "the experts' outputs are summed as integers")
        require_precision(between, self.down.dtype, "values inside the experts")


def read_experts(y: Any, read: Callable[[Any], Projection | None]) -> Experts | None:
    down = read(y)
    if down is None:
        return None
    gating = read_gating(down.x, read)
    gate_up: Any = read(gating.projected)
    require(gate_up, "the gate and up projections are not made as the down projection is")
    require(gate_up.routing is down.routing, "the two projections are routed differently")
    require(gate_up.dtype == down.dtype, "the two projections differ in dtype")
    tables = [table for p in (gate_up, down) for table in (p.weight, p.bias) if table]
    require(
        len({shape(t)[0] for t in tables}) == 1, "the weights differ in their number of experts"
    )
    width, made = shape(gate_up.weight)[1:][:: 1 if gate_up.is_in_by_out else -1]
    require(shape(gating.projected)[-1] == made, "an expert's output is reshaped into several rows")
    require(
        shape(down.weight)[2 if down.is_in_by_out else 1] == width, "the experts change the width"
    )
    return Experts(gate_up, gating, down)


def projections_before(
    x: fx.Node, read: Callable[[fx.Node], Projection | None]
) -> list[Projection]:
    """The projections from which elementwise steps lead to ``x``."""
    pending, seen, found = [x], {x}, []
    while pending:
        if projection := read(step := pending.pop()):
            found.append(projection)
        elif is_pointwise(step) or is_op(step, aten.slice, aten._to_copy):
            pending += [source for source in step.all_input_nodes if source not in seen]
            seen.update(pending)
    return found
