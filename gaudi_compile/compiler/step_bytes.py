"""What a decode step reads from memory, roughly. The default buckets are chosen from this."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import fx

from gaudi_compile.compiler.buckets import power_below
from gaudi_compile.ir import aten, facts, is_op, shape, spec
from gaudi_compile.ir.graphs import inputs, outputs_by_role
from gaudi_compile.ir.nodes import is_view
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.roles import Recurrent, Returned, Weight
from gaudi_compile.ops import EXPERTS
from gaudi_compile.quant.roles import QuantizedWeight, Transposed

# Even a step that reads nothing takes about as long as reading this much would.
FIXED_BYTES = 256 << 20


@dataclass(frozen=True)
class StepBytes:
    dense: int  # the weights that every step reads
    experts: int
    chosen: float  # the share of the experts that one token reads
    per_token: int  # of the cache, over all layers
    resident: int  # all the weights on the device
    per_row: int = 0  # of the recurrent states, which a step both reads and writes

    @classmethod
    def of(cls, plan: Plan, releases_weights: bool) -> StepBytes:
        dense = experts = resident = 0
        chosen = 1.0
        plain = (spec(n).dtype for n in inputs(plan.graph) if isinstance(facts.role(n), Weight))
        original = next(plain, torch.bfloat16).itemsize  # as wide as the weights that have no copy
        for node in filter(facts.is_weight, inputs(plan.graph)):
            entries, role = math.prod(shape(node)), facts.role(node)
            size, readers = entries * spec(node).dtype.itemsize, _readers(node)
            is_copy = isinstance(role, QuantizedWeight) and role.is_a_copy
            has_original = isinstance(role, Transposed) or (is_copy and not releases_weights)
            resident += size + original * entries * has_original
            if moe := next((n for n in readers if is_op(n, *EXPERTS)), None):
                experts, chosen = experts + size, shape(moe.args[1])[1] / shape(moe.args[3])[0]
            elif not all(is_op(reader, aten.embedding) for reader in readers):
                dense += size
        likes = [slab.like for group in plan.groups if not group.is_cross for slab in group.slabs]
        per_token = sum(like.shape[1] * like.shape[3] * like.dtype.itemsize for like in likes)
        return cls(dense, experts, chosen, per_token, resident, _state_bytes(plan.graph))

    def apart_from_cache(self, batch: int) -> int:
        """Rounded down to a power of two, so that a model's graphs agree on it."""
        return power_below(FIXED_BYTES + self.dense + self.experts * min(batch * self.chosen, 1))


def _state_bytes(graph: fx.Graph) -> int:
    """Of one row. A prefill returns the states that a step takes, so the two agree on this."""
    results = outputs_by_role(graph).items()
    states = [node for node in inputs(graph) if isinstance(facts.role(node), Recurrent)]
    states += [node for role, node in results if isinstance(role, Returned) and role.is_state]
    return sum(math.prod(shape(x)[1:]) * spec(x).dtype.itemsize for x in states if shape(x))


def _readers(node: fx.Node) -> list[fx.Node]:
    return [
        reader for user in node.users for reader in (_readers(user) if is_view(user) else [user])
    ]
