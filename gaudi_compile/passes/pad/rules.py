"""Finds and applies the padding rule for one node."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from gaudi_compile.errors import Unsupported
from gaudi_compile.ir import Size, Spec, aten, facts, is_op
from gaudi_compile.ir.nodes import (
    arguments,
    is_mutation,
    is_pointwise,
    op_name,
    overload_of,
    sizes_in,
    specs,
)
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import Gradient
from gaudi_compile.passes.pad import (  # noqa: F401
    collective_rules,
    fused_rules,
    gradient_rules,
    index_rules,
    loss_rules,
    math_rules,
    order_rules,
    pointwise,
    shape_rules,
    whole_axes,
    window_rules,
)
from gaudi_compile.passes.pad.context import RULES, Interleaved, PadContext, no_rule


def apply_rule(c: PadContext, node: fx.Node) -> Any:
    """The node's result at bucket sizes. Raises ``Unsupported`` if no rule covers the node."""
    try:
        return _checked(c, node)
    except Interleaved:
        if is_mutation(node):
            raise
        return _with_real_entries_first(c, node)


def covers(op: Any, a: dict[str, Any], varies: Callable[[Any], bool]) -> bool:
    """Whether there is a rule for this op, given its arguments as torch's tensors and sizes."""
    if op.overloadpacket in whole_axes.READS:
        crossed = whole_axes.sizes_read(op, a, lambda x: x.shape)
        if not any(map(varies, crossed)):
            return True
    return op.overloadpacket in RULES


def _apply(c: PadContext, node: fx.Node) -> Any:
    if is_op(node, Gradient.op):
        return gradient_rules.any_gradient(c, node, apply_rule)
    if is_op(node, aten.view_as_complex, aten.view.dtype):
        return shape_rules.reinterpret(c, node)
    has_segments = node.kwargs.get("bounds") is not None  # no kernel takes them, at any sizes
    is_static = not any(map(is_symbolic, _sizes_at(node))) and not has_segments
    if node.target is operator.getitem or is_static:
        return c.run(node)
    like = facts.result_specs(node)
    if isinstance(like, Spec) and 0 in like.shape and _only_computes(node):
        return torch.zeros(c.physical_shape(like.shape), dtype=like.dtype, device=like.device)
    if whole_axes.is_unaffected(node):
        return c.run(node)
    if rule := RULES.get(overload_of(node).overloadpacket):
        return rule(c, node, arguments(node))
    if is_pointwise(node):
        return pointwise.pointwise(c, node)
    raise no_rule(
        node, "along a padded axis" * (overload_of(node).overloadpacket in whole_axes.READS)
    )


def _only_computes(node: fx.Node) -> bool:
    return overload_of(node).namespace == "aten" and not is_mutation(node)


def _sizes_at(node: fx.Node) -> list[Size]:
    given = [size for source in node.all_input_nodes for s in specs(source) for size in s.shape]
    return [*sizes_in(node), *given]


def _with_real_entries_first(c: PadContext, node: fx.Node) -> Any:
    """Gather the real entries of merged axes to the front, apply the rule, and spread them out."""
    merged = [size for size in dict.fromkeys(_sizes_at(node)) if not c.axes.real_entries_lead(size)]

    def moved(value: Any, source: fx.Node, position: Callable[..., torch.Tensor]) -> Any:
        tensors = list(value) if isinstance(value, list | tuple) else [value]
        for index, like in enumerate(specs(source)):
            for axis, size in enumerate(like.shape):
                if size in merged:
                    places = position(c.arange(c.physical(size)), [size])
                    tensors[index] = c.take(tensors[index], axis, places)
        return tensors if isinstance(value, list | tuple) else tensors[0]

    inner = c.without_factors(merged)
    inner.tensors = {x: moved(c[x], x, c.physical_position) for x in node.all_input_nodes}
    return moved(_checked(inner, node), node, c.logical_position)


def _checked(c: PadContext, node: fx.Node) -> Any:
    """Apply the node's rule, and raise ``Unsupported`` if it gives the wrong shape or dtype.

    That, or a failure of an op with several inputs, means that equal sizes have two names.
    """
    try:
        result = _apply(c, node)
    except RuntimeError as error:
        if isinstance(error, Unsupported) or len(node.all_input_nodes) < 2:
            raise
        raise Unsupported(f"padding {op_name(node)} failed: {error}".splitlines()[0]) from error
    tensors = result if isinstance(result, list | tuple) else [result]
    for tensor, like in zip(tensors, specs(node), strict=False):
        if list(tensor.shape) != c.physical_shape(like.shape) or tensor.dtype != like.dtype:
            raise Unsupported(f"padding {op_name(node)} gave {Spec.of(tensor)} for {like}")
    return result
