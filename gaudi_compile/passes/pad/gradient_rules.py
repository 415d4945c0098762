"""Padding rules for backward ops.

A gradient's padding may hold anything, as any tensor's may. But a backward op sums over the axes
that its forward op spread over, and zero times a NaN is a NaN. So its operands are cleared first.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from gaudi_compile.compat.pullback import pull_back
from gaudi_compile.ir import facts, outputs, shape
from gaudi_compile.ir.graphs import inputs
from gaudi_compile.ir.nodes import is_pointwise, overload_of
from gaudi_compile.ops import Gradient, gaudi
from gaudi_compile.passes.pad.context import RULES, PadContext, along, no_rule, rule


@rule("dropout rope_backward", gaudi)
def _entrywise(c: PadContext, node: fx.Node, a: dict[str, Any]) -> object:
    return c.run(node)


@rule("token_losses token_losses_backward", gaudi)
def _token_losses(c: PadContext, node: fx.Node, a: dict[str, Any]) -> object:
    return c.run(node, classes=c.filled(a["classes"], 0))


@rule("rms_norm_backward", gaudi)
def _rms_norm(c: PadContext, node: fx.Node, a: dict[str, Any]) -> object:
    summed = ("x", "inverse", "dy") * a["trains_weight"]
    return c.run(node, **{name: c.filled(a[name], 0) for name in summed})


@rule("moe_backward", gaudi)
def _experts(c: PadContext, node: fx.Node, a: dict[str, Any]) -> object:
    cleared = {name: c.filled(a[name], 0) for name in ("x", "weights", "dy")}
    return c.run(node, ids=c.filled(a["ids"], shape(a["gate_up"])[0]), **cleared)


@rule("attention_backward", gaudi)
def _attention(c: PadContext, node: fx.Node, a: dict[str, Any]) -> object:
    """Padded queries are cleared, and then the keys are dealt with as in the forward op."""
    *by_query, _seed = a["kept"]
    cleared = copy.copy(c)
    cleared.tensors = dict(c.tensors)
    for x in filter(None, (a["q"], a["dy"], a["mask"], *by_query)):
        cleared.tensors[x] = c.filled(x, False if c[x].dtype == torch.bool else 0, [2])
    return RULES[gaudi.attention](cleared, node, a)


def any_gradient(
    c: PadContext, node: fx.Node, apply_rule: Callable[[PadContext, fx.Node], object]
) -> list[Tensor]:
    """Differentiate the op's own rule, whose real results depend on real entries alone.

    That gives the true gradient if the results' padding has none, and every derivative is finite.
    """
    call, alone = Gradient.of(node), facts.differentiated(node)
    assert alone
    (op,), given = outputs(alone), inputs(alone)
    is_entrywise = is_pointwise(op) and all(shape(given[at]) == shape(op) for at in call.wanted)
    is_ours = overload_of(op).namespace == "gaudi"  # to which a token of zeros is no token

    def cleared(x: fx.Node, is_zeroed: bool) -> Tensor:
        is_float = c[x].is_floating_point() or c[x].is_complex()
        if is_entrywise or not is_float:
            return c[x]
        return c.filled(x, 0 if is_zeroed else _harmless(c[x]))

    def padded_op(true_sizes: Tensor, *tensors: Tensor) -> object:
        inner = copy.copy(c)
        inner.runs_bodies = True
        inner.start(dict(zip(given, tensors, strict=True)), true_sizes)
        return apply_rule(inner, op)

    tensors = [c.true_sizes, *(cleared(x, is_ours) for x in call.inputs)]
    cotangents = [cleared(x, True) if x else None for x in call.cotangents]
    try:
        return pull_back(padded_op, tensors, [at + 1 for at in call.wanted], cotangents)
    except RuntimeError as error:  # as autograd refuses an op that has no formula
        raise no_rule(op, f"in a backward pass ({str(error).splitlines()[0]})") from error


def _harmless(like: Tensor) -> Tensor:
    """Between 0 and 1, where plain ops have derivatives, and with a variance for a norm to find."""
    axis = max((at for at, size in enumerate(like.shape) if size > 1), default=None)
    if axis is None:
        return like.new_full((), 0.5)
    is_odd = torch.arange(like.shape[axis], dtype=torch.int32, device=like.device) & 1
    return along((is_odd * 0.5 + 0.25).to(like.dtype), axis, like.ndim)
