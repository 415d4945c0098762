"""Notices when Dynamo traces a function anew for each size, as for a Python loop over a length.

Each such graph has constants where sizes vary. It fits its bucket, and yet is of no use to a call
of any other size.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdRef

from gaudi_compile.caches import CACHES
from gaudi_compile.compat import dynamo_nodes, tracing
from gaudi_compile.ir.symbols import is_whole_size, to_size
from gaudi_compile.report.notes import GraphNotes

Shapes = list[tuple[int | None, ...]]
# The number of the function that was traced, and the modules among its arguments.
Place = tuple[int | None, Sequence[Module]]

# The graphs of one function, one model and one list of inputs.
_traced: dict[Hashable, list[tuple[Shapes, weakref.ref[GraphNotes]]]] = CACHES.add("traces", {})
_PARTS_OF_A_MODEL = ("._parameters[", "._buffers[")


@dataclass(frozen=True)
class Inputs:
    names: Sequence[str]
    shapes: Shapes
    kinds: Hashable  # equal for graphs that differ at most in the sizes of what is no weight

    @classmethod
    def of(cls, module: fx.GraphModule) -> Inputs:
        names, shapes, kinds = [], [], []
        for node in module.graph.find_nodes(op="placeholder"):
            for x in dynamo_nodes.tensors(node):
                name, sizes = tracing.input_name(node), tuple(map(_fixed, x.shape))
                is_part = any(part in name for part in _PARTS_OF_A_MODEL)
                kinds.append(
                    (name, x.dtype, sizes if is_part or isinstance(x, Parameter) else x.ndim)
                )
                names.append(name)
                shapes.append(sizes)
        # Dynamo keeps an int of 0 or 1 apart, as it does a size. That may fix a size that is a
        # multiple of it, though no further value would be traced again.
        numbers = tracing.arguments_of_frame().items()
        apart = tuple((name, x) for name, x in numbers if type(x) is int and x in (0, 1))
        return cls(names, shapes, (tuple(kinds), apart))


def earlier_sizes(
    inputs: Inputs, place: Place, options: Hashable, notes: GraphNotes
) -> list[tuple[str, GraphNotes]]:
    """Each input that an earlier graph fixed at another size, by name, and that graph's notes."""
    (function, modules), names, shapes = place, inputs.names, inputs.shapes
    if function is None:
        return []
    models = tuple(map(WeakIdRef, modules))
    earlier = _traced.setdefault((function, models, options, inputs.kinds), [])
    found = [
        (name, their_notes)
        for theirs, reference in earlier
        for name, ours, other in zip(names, shapes, theirs, strict=True)
        if _fixed_apart(ours, other) and (their_notes := reference())
    ]
    earlier.append((shapes, weakref.ref(notes)))
    return found


def _fixed(size: object) -> int | None:
    fixed = to_size(size) if not isinstance(size, torch.SymInt) or is_whole_size(size) else None
    return fixed if isinstance(fixed, int) else None


def _fixed_apart(first: Sequence[object], second: Sequence[object]) -> bool:
    """Dynamo always keeps the sizes 0 and 1 apart from the rest."""
    pairs = zip(first, second, strict=True)
    return any(
        isinstance(a, int) and isinstance(b, int) and 1 < min(a, b) < max(a, b) for a, b in pairs
    )
