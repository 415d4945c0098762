"""How a call's arguments become a program's inputs, and its outputs the graph's."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from gaudi_compile.ir import facts, outputs, shape
from gaudi_compile.ir.graphs import inputs, outputs_by_role
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.roles import IN_SLABS, Argument, CrossCache, Recurrent, Returned, Role, State
from gaudi_compile.ir.sizes import SizeValues
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.passes.join import Joint
from gaudi_compile.runtime import results
from gaudi_compile.targets.launcher import Access

# From padded states with their true sizes to the caller's tensors, each under the same number.
HandOut = Callable[[Mapping[int, tuple[Tensor, Sequence[int]]]], Mapping[int, Tensor]]


@dataclass(frozen=True)
class Shapes:
    """The physical shapes of one bucket: of the inputs that are padded, and of the outputs."""

    inputs: list[list[int]]
    input_factors: list[results.Factors]
    output_factors: list[results.Factors]
    states: dict[int, list[int]]  # by their places among the inputs
    cross_caches: dict[int, list[int]]  # likewise


class Signature:
    """Maps a call's tensors to a program's inputs, and its outputs back to their true sizes.

    A call's tensors are its arguments, the constants, those of the ``supplied`` roles, and then the
    slabs. The program's last input holds the true sizes.
    """

    def __init__(self, plan: Plan, supplied: Sequence[Role], keys_on_offsets: bool) -> None:
        self._keys_on_offsets = keys_on_offsets
        self._axes, nodes = plan.axes, inputs(plan.graph)
        first = plan.calling.argument_count + len(plan.calling.constants)
        places = {role: place for place, role in enumerate([*supplied, *plan.slabs], first)}

        def place_of(role: Role) -> int:
            return role.index if isinstance(role, Argument) else places[role]

        self._sources = [place_of(facts.role(node)) for node in nodes]
        self._writes = plan.calling.writes
        self._padded = {
            position: node
            for position, node in enumerate(nodes)
            if not isinstance(facts.role(node), IN_SLABS) and not facts.is_weight(node)
        }
        self._states, self._cross_caches = (
            {at: node for at, node in enumerate(nodes) if isinstance(facts.role(node), kind)}
            for kind in (Recurrent, CrossCache)
        )
        self._merged = {
            position
            for position, node in self._padded.items()
            if not all(map(plan.axes.real_entries_lead, shape(node)))
        }
        self._outputs = outputs(plan.graph)
        self._orders = {
            place: role.order
            for place, role in enumerate(outputs_by_role(plan.graph))
            if isinstance(role, Returned) and role.order
        }

        self._new_states = [
            place
            for place, role in enumerate(outputs_by_role(plan.graph))
            if isinstance(role, Returned) and role.is_state
        ]
        self.access = [*map(self._access, nodes), Access.READ]
        # For each slab of each group: where among the call's tensors the cache's rows are.
        self.pasts = [
            [place_of(slab.past) if slab.past else None for slab in group.slabs]
            for group in plan.groups
        ]
        # For each result, by its number: its place among the plan's output roles.
        made = enumerate(plan.output_roles)
        numbers = {role.number: place for place, role in made if isinstance(role, Returned)}
        self.returned = [numbers[number] for number in range(len(numbers))]

    def joined_access(self, joint: Joint) -> list[Access]:
        """In a step that feeds itself every input stays in place, so a replay copies nothing."""
        unchanging = self._unchanging(joint)
        kinds = [
            Access.FIXED if kind is Access.FIXED or position in unchanging else Access.SLAB
            for position, kind in enumerate(self.access)
        ]
        return kinds + [Access.SLAB] * len(joint.slabs)

    def _unchanging(self, joint: Joint) -> list[int]:
        """The inputs that are never padded and that the step does not feed, such as buffers."""
        return [
            position
            for position, node in self._padded.items()
            if facts.role(node) not in (joint.tokens, joint.positions)
            and not any(map(is_symbolic, shape(node)))
        ]

    def _access(self, node: fx.Node) -> Access:
        role = facts.role(node)
        if isinstance(role, IN_SLABS):
            return Access.SLAB
        if role.is_weight:
            return Access.FIXED
        if not isinstance(role, State):
            return Access.READ
        return Access.UPDATED if any(map(self._axes.is_padded, shape(node))) else Access.FIXED

    def _factors(self, node: fx.Node, sizes: SizeValues) -> results.Factors:
        return results.factors(shape(node), self._axes, sizes)

    def shapes(self, buckets: SizeValues) -> Shapes:
        inputs = [self._factors(node, buckets) for node in self._padded.values()]
        made = [self._factors(node, buckets) for node in self._outputs]
        states, cross_caches = (
            {at: _sizes(self._factors(node, buckets)) for at, node in nodes.items()}
            for nodes in (self._states, self._cross_caches)
        )
        return Shapes(list(map(_sizes, inputs)), inputs, made, states, cross_caches)

    def inputs(self, args: Sequence[Tensor], shapes: Shapes, true: SizeValues) -> list[Tensor]:
        inputs = [args[source] for source in self._sources]
        placed = zip(self._padded.items(), shapes.inputs, shapes.input_factors, strict=True)
        for (position, node), sizes, factors in placed:
            if position in self._merged:
                real = self._factors(node, true)
                inputs[position] = results.spread(inputs[position], real, factors)
            else:
                inputs[position] = results.padded(inputs[position], sizes)
            is_moved = self._keys_on_offsets and inputs[position].storage_offset()
            if is_moved and self.access[position] is not Access.FIXED:
                inputs[position] = inputs[position].clone()
        return inputs

    def store_writes(
        self, args: Sequence[Tensor], inputs: Sequence[Tensor], shapes: Shapes, true: SizeValues
    ) -> None:
        """The program has written to its inputs, some of which were padded or contiguous copies."""
        if not self._writes:
            return
        for (position, node), factors in zip(
            self._padded.items(), shapes.input_factors, strict=True
        ):
            source = self._sources[position]
            if source in self._writes and inputs[position] is not args[source]:
                real = self._factors(node, true)
                args[source].copy_(results.unpadded(inputs[position], real, factors))
        # Generated code and replays write behind autograd's back.
        torch.autograd.graph.increment_version([args[source] for source in self._writes])

    def outputs(
        self, computed: Sequence[Tensor], shapes: Shapes, true: SizeValues, hand_out: HandOut
    ) -> list[Tensor]:
        """The graph's outputs at their true sizes."""
        real = [self._factors(node, true) for node in self._outputs]
        states = {at: (computed[at], _sizes(real[at])) for at in self._new_states}
        views = hand_out(states) if states else {}
        made = enumerate(zip(computed, real, shapes.output_factors, strict=True))
        tensors = [views[at] if at in views else results.unpadded(*each) for at, each in made]
        for index, order in self._orders.items():
            tensors[index] = results.with_stride_order(tensors[index], order)
        return tensors


def _sizes(factors: results.Factors) -> list[int]:
    return list(map(math.prod, factors))
