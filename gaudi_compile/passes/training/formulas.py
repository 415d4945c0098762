"""The gradients of one node's inputs, as further nodes.

The fused ops have backward ops, and the commonest plain ops have short formulas here. Any other op
gets a ``gradient`` node, whose padding rule differentiates the op's own padding rule.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Builder, Spec, aten, facts, is_op, shape, spec
from gaudi_compile.ir.builder import resized
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import (
    arguments,
    blamed,
    integer,
    listed,
    op_name,
    operand,
    operand_list,
    refusal,
)
from gaudi_compile.ir.spec import is_symbolic, product
from gaudi_compile.ops import (
    RECURRENT,
    Attention,
    AttentionBackward,
    AttentionForward,
    Dropout,
    FusedOp,
    Gradient,
    Moe,
    MoeBackward,
    RmsNorm,
    RmsNormBackward,
    RmsNormForward,
    Rope,
    RopeBackward,
    TokenLosses,
    TokenLossesBackward,
)
from gaudi_compile.passes.outline import describe
from gaudi_compile.report import GraphReport

Pairs = Sequence[tuple[fx.Node, fx.Node]]  # each of an input and its gradient


@dataclass(frozen=True)
class Step:
    b: Builder
    node: fx.Node
    cotangents: Sequence[fx.Node | None]  # the gradient of each result that has one
    tracked: Collection[fx.Node]
    findings: GraphReport

    @property
    def dy(self) -> fx.Node:
        assert self.cotangents[0]
        return self.cotangents[0]

    def through(self, call: FusedOp, sources: Sequence[fx.Node]) -> Pairs:
        """``call`` gives a gradient for each of ``sources``."""
        made = call.emit(self.b, tuple(spec(x).like() for x in sources))
        return list(zip(sources, _items(self.b, made), strict=True))


# A formula gives `None` for a form of its op that it does not cover.
Formula = Callable[[Step], Pairs | None]
_FORMULAS: dict[object, Formula] = {}


def _formula(*ops: object) -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(ops, function))
        return function

    return register


def pull(step: Step) -> Pairs:
    formula = _FORMULAS.get(step.node.target)
    pairs = formula(step) if formula else None
    return [pair for pair in (_any_op(step) if pairs is None else pairs) if pair[0] in step.tracked]


def _items(b: Builder, node: fx.Node) -> list[fx.Node]:
    likes = facts.result_specs(node)
    assert isinstance(likes, tuple)
    return [b.call(operator.getitem, node, at, like=like) for at, like in enumerate(likes)]


def _any_op(s: Step) -> Pairs:
    sources, alone = s.node.all_input_nodes, fx.Graph()
    if not all(isinstance(facts.result_specs(x), Spec) for x in sources):
        raise Unsupported(f"{op_name(s.node)} has no backward that we know", blamed(s.node))
    for setting in ("sparse", "sparse_grad", "scale_grad_by_freq"):  # the last would count padding
        if arguments(s.node).get(setting):
            raise Unsupported(f"{op_name(s.node)} has {setting}=True", blamed(s.node))
    if reason := _why_plain(s.node, s.tracked):
        s.findings.without_kernel.append(refusal(f"{op_name(s.node)}_backward", s.node, reason))
    copies = {source: alone.placeholder("x") for source in sources}
    for source, copy in copies.items():
        facts.result_specs.set(copy, spec(source).like())
    call = alone.node_copy(s.node, copies.__getitem__)
    alone.output((call,))
    wanted = [at for at, source in enumerate(sources) if source in s.tracked]
    gradient = Gradient(s.cotangents, sources, wanted, describe(inputs(alone), [call], []))
    pairs = s.through(gradient, [sources[at] for at in wanted])
    for _, item in pairs[:1]:
        facts.differentiated.set(operand(item), alone)
        facts.step.set(operand(item), facts.step(s.node))
    return pairs


def _why_plain(node: fx.Node, tracked: Collection[fx.Node]) -> str | None:
    """For a fused op that has no backward op in this form."""
    if is_op(node, Attention.op):
        call = Attention.of(node)
        lacks = {
            "has no soft cap": call.softcap is not None,
            "gives a learned bias no gradient": call.mask in tracked,
            "has no sinks": call.sinks is not None,
            "takes no packed segments": call.bounds is not None,
        }
        return next((f"the kernel {words}" for words, is_so in lacks.items() if is_so), None)
    if is_op(node, Rope.op) and any(table in tracked for table in node.args[1:3]):
        return "the kernel gives learned tables no gradient"
    if is_op(node, Moe.op) and (Moe.of(node).gate_up_bias or Moe.of(node).down_bias):
        return "the kernel has no backward for experts with biases, so all run on every token"
    return "the kernel has no backward" if is_op(node, *RECURRENT) else None


def use_forward_ops(graph: fx.Graph, tracked: Collection[fx.Node]) -> None:
    """Where a backward op will need more than the result, take the op that gives more."""
    for node in [n for n in graph.nodes if n in tracked and is_op(n, Attention.op, RmsNorm.op)]:
        b, like = Builder(node), spec(node)
        row = like.like(resized(like.shape, -1, 1), torch.promote_types(like.dtype, torch.float32))
        if is_op(node, RmsNorm.op):
            made = RmsNormForward(**vars(RmsNorm.of(node))).emit(b, (like, row))
        elif not _why_plain(node, tracked):
            row, seed = row.like(dtype=torch.float32), like.like((1,), torch.int32)
            made = AttentionForward(**vars(Attention.of(node))).emit(b, (like, row, row, seed))
        else:
            continue
        node.replace_all_uses_with(_items(b, made)[0])
        graph.erase_node(node)


@_formula(AttentionForward.op)
def _attention(s: Step) -> Pairs:
    call = AttentionForward.of(s.node)
    backward = AttentionBackward.after(call, _items(s.b, s.node), s.dy)
    return s.through(backward, [call.q, call.k, call.v])


@_formula(RmsNormForward.op)
def _rms_norm(s: Step) -> Pairs:
    call, (_, inverse) = RmsNormForward.of(s.node), _items(s.b, s.node)
    weights = [call.weight] if call.weight and call.weight in s.tracked else []
    backward = RmsNormBackward(call.x, call.weight, inverse, s.dy, bool(weights))
    return s.through(backward, [call.x, *weights])


@_formula(Rope.op)
def _rope(s: Step) -> Pairs | None:
    call = Rope.of(s.node)
    if _why_plain(s.node, s.tracked):
        return None
    return [(call.x, RopeBackward(s.dy, call.cos, call.sin, call.pairs).emit(s.b, spec(s.dy)))]


@_formula(Moe.op)
def _experts(s: Step) -> Pairs | None:
    call = Moe.of(s.node)
    if _why_plain(s.node, s.tracked):
        return None
    trains_experts = call.gate_up in s.tracked or call.down in s.tracked
    backward = MoeBackward(**vars(call), dy=s.dy, trains_experts=trains_experts)
    return s.through(backward, backward.trained)


@_formula(Dropout.op)
def _dropout(s: Step) -> Pairs:
    return [(operand(s.node), replace(Dropout.of(s.node), x=s.dy).emit(s.b, spec(s.dy)))]


@_formula(TokenLosses.op)
def _losses(s: Step) -> Pairs:
    call, (_, totals) = TokenLosses.of(s.node), _items(s.b, s.node)
    backward = TokenLossesBackward(call.logits, call.classes, totals, s.dy)
    return [(call.logits, backward.emit(s.b, spec(call.logits).like()))]


@_formula(aten.linear.default)
def _linear(s: Step) -> Pairs | None:
    x, weight, bias = arguments(s.node).values()
    is_plain = len(shape(weight)) == 2 and (not bias or shape(bias) == shape(weight)[:1])
    if not is_plain or spec(x).dtype.is_complex:
        return None

    def rows(x: fx.Node) -> fx.Node:
        return s.b.reshape(x, (product(shape(x)[:-1]), shape(x)[-1]))

    pairs = [(x, s.b.linear(s.dy, s.b.transpose(weight), None))]
    if weight in s.tracked:
        pairs.append((weight, s.b.linear(s.b.transpose(rows(s.dy)), s.b.transpose(rows(x)), None)))
    if bias in s.tracked:
        pairs.append(
            (bias, s.b.call(aten.sum.dim_IntList, rows(s.dy), [0], like=spec(bias).like()))
        )
    return pairs


@_formula(aten.add.Tensor)
def _add(s: Step) -> Pairs | None:
    terms = [x for x in s.node.args if isinstance(x, fx.Node) and x in s.tracked]
    is_plain = all(spec(x).like() == spec(s.dy).like() for x in terms) and not s.node.kwargs
    return [(x, s.dy) for x in terms] if is_plain else None


@_formula(aten._to_copy.default)
def _cast(s: Step) -> Pairs | None:
    x = operand(s.node)
    is_plain = "device" not in s.node.kwargs and not spec(s.node).dtype.is_complex
    return [(x, s.b.cast(s.dy, spec(x).dtype))] if is_plain else None


@_formula(aten.reshape.default)
def _reshape(s: Step) -> Pairs:
    return [(operand(s.node), s.b.reshape(s.dy, shape(operand(s.node))))]


@_formula(aten.permute.default)
def _permute(s: Step) -> Pairs:
    order = list(listed(s.node, 1))
    return [(operand(s.node), s.b.permute(s.dy, [order.index(at) for at in range(len(order))]))]


@_formula(aten.slice.Tensor)
def _slice(s: Step) -> Pairs | None:
    x, axis, start = operand(s.node), integer(s.node, 1), arguments(s.node)["start"]
    after = shape(x)[axis] - start - shape(s.dy)[axis]
    if s.node.args[4] != 1 or any(map(is_symbolic, (start, shape(x)[axis], after))) or after < 0:
        return None
    zeros = [s.b.full(spec(x).like(resized(shape(x), axis, n)), 0) for n in (start, after)]
    return [(x, s.b.cat([zeros[0], s.dy, zeros[1]], axis))]


@_formula(aten.cat.default)
def _cat(s: Step) -> Pairs:
    axis, start, pairs = integer(s.node, 1), 0, []
    for part in operand_list(s.node):
        pairs.append((part, s.b.slice(s.dy, axis, start, shape(part)[axis])))
        start += shape(part)[axis]
    return pairs
