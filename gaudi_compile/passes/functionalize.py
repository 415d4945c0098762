"""Removes mutation, so that every later pass may read a node as a value.

An in-place op becomes its out-of-place form. If it wrote to a view, the new value is scattered
back to the view's base, and other views of that base are taken afresh when they are next read.
The final value of a mutated input becomes an extra output; ``write_back.py`` stores it.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from gaudi_compile.compat.operators import (
    schema_of,
)
from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Builder, Size, aten, facts, is_op, origin, outputs, prune, shape, spec
from gaudi_compile.ir.graphs import inputs, set_outputs
from gaudi_compile.ir.nodes import (
    arguments,
    blamed,
    integer,
    is_mutation,
    is_split,
    listed,
    op_name,
    op_of,
    operand,
    overload_of,
    specs,
)
from gaudi_compile.ir.plan import Captured
from gaudi_compile.ir.results import Input, Output, Result, Value, View
from gaudi_compile.ir.roles import Returned, Role, State, Written
from gaudi_compile.passes.training.tracking import tracked_nodes

_RESHAPES = (
    aten.view, aten.reshape, aten._unsafe_view, aten.flatten, aten.unflatten, aten.squeeze,
    aten.unsqueeze, aten.alias, aten.detach, aten.to, aten.contiguous, aten.lift_fresh,
    aten.view_as, aten.reshape_as,
)  # fmt: skip
_KEEP_DTYPE = (aten.masked_fill, aten.copy, aten.fill)
_COMPARISONS = (
    aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge,
    aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not,
)  # fmt: skip
_OUT_OF_PLACE = {"zero_": "zeros_like", "__iand__": "__and__", "__ior__": "__or__"}


def _parent(node: fx.Node) -> fx.Node | None:
    """The node whose storage this one shares."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return source if facts.aliases(source) else None
    return source if is_mutation(node) or facts.aliases(node) else None


def _updates_statistics(node: fx.Node) -> bool:
    """Whether the node is a norm that updates its running statistics, which its schema hides."""
    if not is_op(node, aten.batch_norm, aten.native_batch_norm, aten.instance_norm):
        return False
    a = arguments(node)
    return bool(a["running_mean"] and a.get("training", a.get("use_input_stats")))


def _base(node: fx.Node) -> fx.Node:
    while (parent := _parent(node)) is not None:
        node = parent
    return node


class _Functionalizer:
    def __init__(self, trained: Sequence[int] | None) -> None:
        self.graph, self.trained = fx.Graph(), trained
        self.end = self.graph.output(())
        self.build = Builder(self.end)
        self.values: dict[fx.Node, fx.Node] = {}
        self.taken_from: dict[fx.Node, fx.Node] = {}  # a view's parent, as it was then

    def read(self, node: fx.Node) -> fx.Node:
        parent = _parent(node)
        if parent is not None and is_mutation(node):
            return self.read(parent)
        if parent is not None and self.taken_from.get(node) is not self.read(parent):
            self.taken_from[node] = self.read(parent)
            self.copy(node)
        return self.values[node]

    def copy(self, node: fx.Node) -> None:
        inputs = {source: self.read(source) for source in node.all_input_nodes}
        with self.graph.inserting_before(self.end):
            self.values[node] = self.graph.node_copy(node, inputs.__getitem__)

    def visit(self, node: fx.Node) -> None:
        origin.set(self.end, origin(node))
        if _updates_statistics(node):
            raise Unsupported(f"{op_name(node)} updates its running statistics")
        if not is_mutation(node):
            self.copy(node) if _parent(node) is None else self.read(node)
        elif not is_op(node, aten.detach_):
            value = self.out_of_place(node)  # it refuses an op that writes to anything else
            self.write(operand(node), value)
        else:
            self._refuse_if_tracked(operand(node), "detaches a tensor in place")

    def _refuse_if_tracked(self, node: fx.Node, what: str) -> None:
        if self.trained and self.read(node) in tracked_nodes(self.graph, self.trained):
            raise Unsupported(f"it {what}, and that tensor needs a gradient")

    def out_of_place(self, node: fx.Node) -> fx.Node:
        name, schema = op_name(node), schema_of(node.target)
        packet = getattr(aten, _OUT_OF_PLACE.get(name, name.removesuffix("_")), None)
        written = [a.alias_info is not None and a.alias_info.is_write for a in schema.arguments]
        names = [argument.name for argument in schema.arguments]
        candidates = (
            [getattr(packet, overload) for overload in packet.overloads()] if packet else []
        )
        for op in candidates:
            theirs = schema_of(op).arguments[: len(names)]
            same = [str(a.type) for a in theirs] == [str(a.type) for a in schema.arguments]
            is_plain = torch.Tag.inplace_view not in overload_of(node).tags and not any(written[1:])
            is_plain = is_plain and isinstance(node.args[0], fx.Node)
            if (
                same
                and is_plain
                and not schema_of(op).is_mutable
                and overload_of(node).namespace == "aten"
            ):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self.read)
                lacking = (a.name for a in theirs[len(args) :] if not a.has_default_value())
                defaults = {name: arguments(node)[name] for name in lacking}  # as for `bernoulli_`
                return self._in_own_dtype(op, args, {**defaults, **kwargs})
        raise Unsupported(f"it mutates a tensor with {name}, which has no out-of-place form")

    def _in_own_dtype(self, op: Any, args: Any, kwargs: Any) -> fx.Node:
        """Call ``op`` and cast back to the dtype of the tensor that is written to.

        ``bf16 += fp32`` sums in fp32 and stays bf16.
        """
        like = spec(args[0]).like()
        wide = like.dtype
        if torch.Tag.pointwise in op.tags and op.overloadpacket not in _KEEP_DTYPE:
            for other in args[1:]:
                if isinstance(other, fx.Node) and (shape(other) or not like.shape):
                    wide = torch.promote_types(wide, spec(other).dtype)
        if op.overloadpacket in _COMPARISONS:
            wide = torch.bool
        result = self.build.call(op, *args, like=like.like(dtype=wide), **kwargs)
        return self._cast(result, like.dtype)

    def _cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if spec(x).dtype == dtype:
            return x
        return self.build.call(
            aten._to_copy.default, x, dtype=dtype, like=spec(x).like(dtype=dtype)
        )

    def write(self, node: fx.Node, value: fx.Node) -> None:
        parent = _parent(node)
        if parent is None:
            self.values[node] = value
        elif is_split(parent):
            whole, axis = operand(parent), arguments(parent)["dim"]
            start = sum(piece.shape[axis] for piece in specs(parent)[: integer(node, 1)])
            self.write(whole, self._scatter_rows(whole, value, axis, start, shape(node)[axis]))
        elif is_mutation(node):
            self.write(parent, value)
        else:
            self.write(parent, self.scatter(node, parent, value))

    def _scatter_rows(
        self, whole: fx.Node, value: fx.Node, axis: int, start: Size, length: Size
    ) -> fx.Node:
        args = (self.read(whole), value, axis, start, start + length)
        return self.build.call(aten.slice_scatter.default, *args, like=spec(whole).like())

    def scatter(self, view: fx.Node, parent: fx.Node, value: fx.Node) -> fx.Node:
        """The value of ``parent`` once ``view`` holds ``value``."""
        call = self.build.call
        if is_op(view, aten.detach):
            self._refuse_if_tracked(parent, "writes to a tensor where autograd does not see it")
        if is_op(view, aten.slice, aten.select):
            op = aten.slice_scatter if is_op(view, aten.slice) else aten.select_scatter
            where = list(arguments(view).values())[1:]
            return call(op.default, self.read(parent), value, *where, like=spec(parent).like())
        if view.target is aten.narrow.default:
            axis, start, length = integer(view, 1), view.args[2], view.args[3]
            if isinstance(start, int) and start < 0:
                start += shape(parent)[axis]
            return self._scatter_rows(parent, value, axis, start, length)
        if is_op(view, aten.transpose, aten.t, aten.mT):
            return call(op_of(view), value, *view.args[1:], like=spec(parent).like())
        if is_op(view, aten.permute):
            order = [axis % len(shape(view)) for axis in listed(view, 1)]
            inverse = [order.index(axis) for axis in range(len(order))]
            return call(aten.permute.default, value, inverse, like=spec(parent).like())
        if is_op(view, *_RESHAPES) and spec(view).dtype == spec(parent).dtype:
            return call(aten.reshape.default, value, list(shape(parent)), like=spec(parent).like())
        raise Unsupported(f"it writes to a tensor through {op_name(view)}")


def functionalize(captured: Captured) -> Captured:
    old, state = captured.graph, _Functionalizer(captured.calling.trained)
    for node in old.nodes:
        try:
            if node.op != "output":
                state.visit(node)
        except Unsupported as reason:
            raise Unsupported(str(reason), blamed(node)) from None

    returned = outputs(old)
    sharing = Counter(_base(node) for node in set(returned) if isinstance(node, fx.Node))
    tensors: dict[fx.Node, int] = {}

    def result(node: fx.Node | Size) -> Result:
        if not isinstance(node, fx.Node):
            return Value(node)
        parent, base = _parent(node), _base(node)
        if parent is not None and is_mutation(node):
            return result(parent)
        if node.op == "placeholder":
            return Input(facts.argument_of(node))
        if parent is not None and (base.op == "placeholder" or sharing[base] > 1):
            if is_op(node, aten.view_as, aten.reshape_as, aten.expand_as):
                own = aten.expand.default if is_op(node, aten.expand_as) else aten.reshape.default
                return View(result(parent), own, (list(shape(node)),), {})
            if len(node.all_input_nodes) > 1:
                raise Unsupported(f"it returns a view taken by {op_name(node)}", blamed(node))
            op = aten.reshape.default if node.target is aten.view.default else op_of(node)
            return View(result(parent), op, node.args[1:], dict(node.kwargs))
        return Output(tensors.setdefault(node, len(tensors)))

    results = [result(node) for node in returned]
    written = [n for n in old.find_nodes(op="placeholder") if state.read(n).op != "placeholder"]
    by_role: dict[Role, fx.Node] = {
        Returned(number, facts.stride_order(node)): state.read(node)
        for node, number in tensors.items()
    }
    writes = [facts.argument_of(node) for node in written]
    states = {i: State(i, facts.is_weight(node)) for i, node in zip(writes, written, strict=True)}
    for node in inputs(state.graph):
        facts.role.set(node, states.get(facts.argument_of(node), facts.role(node)))
    by_role |= {Written(states[facts.argument_of(node)]): state.read(node) for node in written}
    set_outputs(state.graph, by_role)
    prune(state.graph)
    mutations = (node for node in old.nodes if is_mutation(node) and _base(node) in written)
    steps = [step for node in mutations for step in blamed(node)]
    if writes and captured.calling.trained is not None:
        raise Unsupported("it writes to an input while gradients are enabled", steps)
    return Captured(state.graph, replace(captured.calling, results=results, writes=writes), steps)
