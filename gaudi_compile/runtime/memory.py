"""Refuses slabs and programs that cannot fit in memory.

Each estimate is a lower bound, so that what could have run is not refused.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, fx

from gaudi_compile.compat import fakes
from gaudi_compile.ir import Size, Spec, aten, facts, is_op, shape
from gaudi_compile.ir.nodes import is_mutation, is_view, specs
from gaudi_compile.ops import gaudi
from gaudi_compile.targets import Target
from gaudi_compile.targets.memory import ALWAYS_FITS, check

_PRODUCTS = (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.convolution)


def size_of(specs: Iterable[Spec]) -> int:
    return sum(math.prod(like.shape) * like.dtype.itemsize for like in specs)


def check_slabs(slabs: Sequence[Spec]) -> None:
    if (count := size_of(slabs)) > ALWAYS_FITS:
        batch, _, rows, _ = slabs[0].shape
        advice = "use a smaller batch, max_length or bucket size"
        check(count, slabs[0].device, f"a KV cache of {rows} tokens for batch {batch}", advice)


def check_states(slabs: Sequence[Spec]) -> None:
    if (count := size_of(slabs)) > ALWAYS_FITS:
        check(count, slabs[0].device, "the recurrent states", "use a smaller batch")


def check_program(static: fx.Graph, args: Sequence[object], target: Target, name: str) -> None:
    """``static`` is a graph that was padded for a call with ``args``."""
    if not fakes.are_in_use(args):
        fuses = target.capabilities.fuses_pointwise
        given = {tuple(arg.shape) for arg in args if isinstance(arg, Tensor)}
        advice = "use smaller inputs, or smaller buckets (bucket_size, buckets, batch_buckets)"
        check(peak(static, given, fuses), target.device, f"the padded program ({name})", advice)


def peak(
    static: fx.Graph,
    given: set[tuple[int, ...]],
    fuses: bool,
    physical: Callable[[Size], int] = int,
) -> int:
    """The most bytes that are in use at once, beyond the tensors that exist before the call.

    A compiler that ``fuses`` need store only inputs, outputs and what a kernel reads or writes.
    ``physical`` gives the value of a size, if they are still symbols.
    """
    nodes = list(static.nodes)
    bases: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, int] = {}
    stored, written = set(), set()
    for place, node in enumerate(nodes):
        reads = [bases[source] for source in node.all_input_nodes]
        shares = is_view(node) or is_mutation(node) or node.target is operator.getitem
        base = bases[node] = reads[0] if shares and reads else node
        last_use.update(dict.fromkeys([base, *reads], place))
        if is_mutation(node):
            written.add(base)
        is_kernel = getattr(node.target, "namespace", "") == "gaudi" or is_op(node, *_PRODUCTS)
        if not fuses or is_kernel or node.op != "call_function":
            stored.update([base, *reads])

    changes = [0] * (len(nodes) + 1)
    for place, node in enumerate(nodes):
        likes = [like.like(map(physical, like.shape)) for like in specs(node)]
        is_input = node.op == "placeholder"
        exists = is_input and (node in written or all(like.shape in given for like in likes))
        if node in stored and not exists and not facts.is_weight(node):
            changes[place] += size_of(likes)
            changes[-1 if is_input else last_use[node] + 1] -= size_of(likes)
        if not fuses and is_op(node, gaudi.attention):  # its scores and their softmax, in float32
            q, k = (shape(each) for each in node.args[:2])
            scratch = 2 * 4 * math.prod(q[:3]) * k[2]
            changes[place] += scratch
            changes[place + 1] -= scratch
    return max(itertools.accumulate(changes))
