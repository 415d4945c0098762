"""Serves a plan's fp8 roles: its extra inputs before a program, and its outputs after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.fakes import is_fake
from gaudi_compile.ir import facts, shape
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.plan import Plan
from gaudi_compile.ir.roles import Argument, Role
from gaudi_compile.ir.spec import KnownValue
from gaudi_compile.ops.fp8_casts import saturating_cast
from gaudi_compile.quant import observers, weights
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.roles import (
    HALVES,
    Expanded,
    Fp8Entry,
    Observation,
    QuantizedPast,
    QuantizedWeight,
    Scale,
    StoredWeight,
    Transposed,
)
from gaudi_compile.quant.settings import scale_tensor
from gaudi_compile.quant.tensor import Fp8Tensor

_values = CACHES.add("scale values", WeakIdKeyDictionary())


class QuantBindings:
    """``roles`` are those that ``supply`` gives tensors for, in its order.

    With ``reads_scales``, ``known`` has the values of the static per-tensor scales that it last
    gave, and ``known_number`` tells one set of them from another.
    """

    def __init__(
        self,
        plan: Plan,
        config: QuantConfig | None,
        chip: str,
        releases_weights: bool,
        reads_scales: bool,
    ) -> None:
        self._config, self._is_decode = config, plan.is_decode
        given, made = list(dict.fromkeys(plan.input_roles)), list(enumerate(plan.output_roles))
        # The first kind changes only when a weight does, and the second is read at every call.
        self._lasting = [
            role for role in given if isinstance(role, Scale | QuantizedWeight | Transposed)
        ]
        self._fresh = [r for r in given if isinstance(r, StoredWeight | Expanded | QuantizedPast)]
        self.roles: list[Role] = [*self._lasting, *self._fresh]
        self._entries = [(place, role) for place, role in made if isinstance(role, Fp8Entry)]
        self._observed = [(place, role) for place, role in made if isinstance(role, Observation)]

        scales = [role for role in given if isinstance(role, Scale)]
        scales += [role.scale for role in given if isinstance(role, QuantizedPast)]
        scales += [role.scale for _, role in self._entries]
        self._scales = {scale: scale_tensor(scale.values, scale.device) for scale in scales}
        copies = [role.copy for role in given if isinstance(role, QuantizedWeight)]
        self._own = {copy: weights.OwnWeight(copy) for copy in copies if not copy.scale_method}
        copies = [copy for copy in copies if copy.scale_method]
        self._weights = {copy: weights.Fp8Weight(copy, config, chip) for copy in copies if config}
        moved = [role for role in given if isinstance(role, Transposed)]
        self._transposed = {role: weights.TransposedWeight(role.argument) for role in moved}
        self._derived = [*self._weights.values(), *self._transposed.values()]
        self._single, self._reads_scales = _single_scales(plan), reads_scales
        self._numbers: dict[tuple[KnownValue, ...], int] = {}
        self.known: dict[Role, KnownValue] = {}
        self.known_number = 0
        # A weight can be freed only if the graph reads it through its copy alone.
        read = {role.index for role in given if isinstance(role, Argument)}
        read |= {role.argument for role in self._fresh}
        unread = [weight for weight in self._weights.values() if weight.index not in read]
        self._released = unread if releases_weights else []

    def supply(self, args: Sequence[Any]) -> list[Tensor]:
        if not self.roles:
            return []
        if self._derived and not self._is_decode:
            weights.forget_changed(self._derived, args)
        originals = [args[weight.index] for weight in (*self._derived, *self._own.values())]
        lasting = weights.gathered(self, originals, lambda: self._gather(args))
        return [*lasting, *[self._read(role, args[role.argument]) for role in self._fresh]]

    def _gather(self, args: Sequence[Any]) -> list[Tensor]:
        def tensor_of(role: Scale | QuantizedWeight | Transposed) -> Tensor:
            if isinstance(role, QuantizedWeight):
                weight = self._own.get(role.copy) or self._weights[role.copy]
                return weight(args)[HALVES.index(role.half)]
            return self._scales[role] if isinstance(role, Scale) else self._transposed[role](args)

        tensors = list(map(tensor_of, self._lasting))
        weights.warn_of_another_model(self._weights.values(), args)
        if self._reads_scales:
            self.known = {
                role: role.values if isinstance(role, Scale) else _value_of(tensor)
                for role, tensor in zip(self._lasting, tensors, strict=True)
                if role in self._single
            }
            values = tuple(self.known.values())
            self.known_number = self._numbers.setdefault(values, len(self._numbers))
        return tensors

    def _read(self, role: StoredWeight | Expanded | QuantizedPast, held: Any) -> Tensor:
        if isinstance(role, StoredWeight):
            return getattr(held.mT if role.transposed else held, role.part)
        if isinstance(role, Expanded):
            return held.dequantize()
        scale = self._scales[role.scale]
        if isinstance(held, Fp8Tensor):
            if held.scale is scale and held.fp8_max == role.limit:
                return held.qdata
            held = held.dequantize()
        return saturating_cast(held, scale, role.limit)

    def finish(self, args: Sequence[Any], made: list[Tensor]) -> None:
        """``made`` has a tensor for each of the plan's output roles. Cache entries are wrapped."""
        for place, entry in self._entries:
            data, context = made[place], (entry.dtype, None, entry.limit, None, None)
            scale = self._scales[entry.scale]
            made[place] = Fp8Tensor.unchecked(data, scale, context, data.shape, data.stride())
        if self._observed and self._config:
            for place, seen in self._observed:
                observers.observe(self._config, seen.module, seen.field, seen.position, made[place])
            modules = {seen.module: seen.weights for _, seen in self._observed if seen.weights}
            for module, indices in modules.items():
                observers.observe_weights(self._config, module, [args[i] for i in indices])

    def release(self, args: Sequence[Any]) -> None:
        """Free the weights that ``release_weights`` asks for. Call it once a program is certain."""
        for weight in self._released:
            weight.release(args)


def _single_scales(plan: Plan) -> set[Role]:
    """The scales that are one number for a whole tensor, or for each expert."""
    ranks = {facts.role(node): len(shape(node)) for node in inputs(plan.graph)}
    return {
        role
        for role, rank in ranks.items()
        if isinstance(role, Scale)
        or (isinstance(role, QuantizedWeight) and ranks[replace(role, half="data")] == rank + 2)
    }


def _value_of(scale: Tensor) -> KnownValue:
    """Read from the device once. A fake scale has no value, and any will do."""
    if scale not in _values:
        values = torch.ones(scale.shape).tolist() if is_fake(scale) else scale.tolist()
        _values[scale] = tuple(values) if scale.ndim else values
    return _values[scale]
