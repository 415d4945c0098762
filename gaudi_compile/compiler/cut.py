"""Cuts a Dynamo graph around the nodes that cannot be captured.

The pieces keep the graph's order, so writes and random numbers stay as they were. Each piece is a
graph of its own, with the same symbolic sizes. The nodes between them run as they are.
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from gaudi_compile.compat import dynamo_nodes
from gaudi_compile.compat.dynamo_nodes import value
from gaudi_compile.compat.tensors import storage_id
from gaudi_compile.ir.graphs import ancestors
from gaudi_compile.ir.nodes import is_collective

MOST_PIECES = 512
_FEW_OPS = 2  # so few are not worth a compile


class Runner(enum.Enum):
    OURS = enum.auto()
    STOCK = enum.auto()  # the stock compiler
    PLAIN = enum.auto()


@dataclass(frozen=True)
class Piece:
    """One part of a cut graph, and what runs it.

    ``module`` goes from the values of the original nodes ``inputs`` to those of ``outputs``.
    """

    runner: Runner
    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def cut(module: fx.GraphModule, around: Collection[fx.Node]) -> list[Piece] | None:
    """Split the graph into pieces, in order, with the nodes ``around`` in pieces of their own.

    ``None`` if the graph cannot be cut, or not into few enough pieces.
    """
    if not around or any(map(dynamo_nodes.restrides, module.graph.nodes)):
        return None
    nodes = _in_order(module.graph)
    transformed = {n for _, inside in dynamo_nodes.transforms(module.graph) for n in inside}
    # These run uncompiled: a change of torch's state, such as autocast, must outlast its piece, and
    # a collective must have its true size, which a rank that runs the graph uncut expects.
    plain = {n for n in nodes if n not in transformed and (dynamo_nodes.is_switch(n) or talks(n))}
    plain -= {node for node in around if node.op == "get_attr"}
    apart = {*around, *plain}

    def runs() -> list[list[fx.Node]]:
        return [
            list(run) for _, run in itertools.groupby(nodes, lambda n: (n in apart, n in plain))
        ]

    while stuck := _cannot_pass(runs(), apart) - apart:
        apart |= stuck
    if len(found := runs()) > MOST_PIECES:
        return None
    return [_piece(module, run, _runner(run, apart, plain), apart) for run in found]


def talks(node: fx.Node) -> bool:
    return is_collective(node) or "c10d" in str(node.target)


def _in_order(graph: fx.Graph) -> list[fx.Node]:
    """The graph's work, with each entry of a tuple taken as soon as the tuple is made."""
    ordered: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            ordered[node] = None
            if isinstance(value(node), tuple | list):
                entries = (user for user in node.users if user.target is operator.getitem)
                ordered.update(dict.fromkeys(u for u in entries if len(u.all_input_nodes) == 1))
    return list(ordered)


def _is_float_argument(node: fx.Node, apart: Collection[fx.Node]) -> bool:
    """Whether ``node`` is a Python float that the call gives, or is computed from such floats. Each
    piece computes these for itself, and takes them for literals."""
    if node in apart or not isinstance(value(node), torch.SymFloat | float):
        return False
    return all(n.op == "placeholder" or _is_float_argument(n, apart) for n in node.all_input_nodes)


def _cannot_pass(runs: Sequence[list[fx.Node]], apart: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes whose values cannot pass from one run to another, and their users there.

    Only tensors and whole numbers enter or leave a compiled piece.
    """
    run_of = {node: index for index, run in enumerate(runs) for node in run}
    stuck = set()
    for node, index in run_of.items():
        elsewhere = [user for user in node.users if run_of.get(user) != index]
        passes = isinstance(value(node), torch.Tensor | torch.SymInt | int)
        is_copied = _is_float_argument(node, apart) and all(u.op != "output" for u in elsewhere)
        if elsewhere and not passes and not is_copied:
            stuck.update([node, *(user for user in elsewhere if user.op != "output")])
    return stuck


def _runner(run: list[fx.Node], apart: Collection[fx.Node], plain: Collection[fx.Node]) -> Runner:
    work = [
        node
        for node in run
        if dynamo_nodes.tensors(node)
        and not dynamo_nodes.is_transform_plumbing(node)
        and node.target is not operator.getitem
    ]
    if run[0] not in apart:
        has_tensors = any(map(dynamo_nodes.tensors, [*run, *_sources(run)]))
        return Runner.OURS if has_tensors else Runner.PLAIN
    is_heavy = len(work) > _FEW_OPS or any(map(dynamo_nodes.is_higher_order, run))
    is_laid_out = any("stride" in dynamo_nodes.name(node) for node in run)
    return Runner.STOCK if is_heavy and not is_laid_out and run[0] not in plain else Runner.PLAIN


def _sources(run: list[fx.Node]) -> list[fx.Node]:
    inside = set(run)
    return list(dict.fromkeys(s for node in run for s in node.all_input_nodes if s not in inside))


def _piece(
    module: fx.GraphModule, run: list[fx.Node], runner: Runner, apart: Collection[fx.Node]
) -> Piece:
    inside = set(run)
    outputs = [
        node
        for node in run
        if not inside.issuperset(node.users) and not _is_float_argument(node, apart)
    ]
    floats = ancestors(node for node in _sources(run) if _is_float_argument(node, apart))
    run = [node for node in floats if node.op != "placeholder"] + run
    inputs = _sources(run)
    if runner is Runner.OURS:
        # All the sizes, since an input's shape may hold only a product or a sum of them.
        given = module.graph.find_nodes(op="placeholder")
        sizes = [node for node in given if isinstance(value(node), torch.SymInt)]
        inputs = list(dict.fromkeys([*sizes, *inputs]))
        outputs += _bases(run, outputs, apart)
    graph, copies = fx.Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return Piece(runner, fx.GraphModule(module, graph), inputs, outputs)


def _bases(run: list[fx.Node], outputs: list[fx.Node], apart: Collection[fx.Node]) -> list[fx.Node]:
    """The base tensors of the views that uncaptured nodes read from this run.

    Returning them too keeps each view's strides.
    """
    tensors = [(node, x) for node in run if isinstance(x := value(node), torch.Tensor)]
    makers = {storage_id(x): node for node, x in reversed(tensors)}
    read = (x for node, x in tensors if any(user in apart for user in node.users))
    return [
        base for base in dict.fromkeys(makers[storage_id(x)] for x in read) if base not in outputs
    ]
