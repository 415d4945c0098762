"""Padding rules for arithmetic. Padding is replaced by ``where``: a product would keep a NaN."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import aten, is_op, shape, spec
from gaudi_compile.ir.nodes import op_name
from gaudi_compile.ir.spec import is_symbolic, product
from gaudi_compile.passes.pad.context import Context, highest, lowest, no_rule, rule

_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


def pointwise(c: Context, node: Any) -> Any:
    like = spec(node)
    args = list(c[node.args])
    divisor = node.args[1] if is_op(node, *_DIVISIONS) else None
    if isinstance(divisor, fx.Node) and not spec(divisor).dtype.is_floating_point:
        args[1] = c.filled(divisor, 1)  # an integer division by zero raises
    if any(map(is_symbolic, node.kwargs.values())):
        raise no_rule(node, "with a size as an argument")
    if not any(map(is_symbolic, args)):
        return node.target(*args, **c[node.kwargs])
    if is_op(node, aten.clamp):  # its bounds are both numbers or both tensors
        args[1:] = [
            torch.full((), bound, device=like.device) if isinstance(bound, int | float) else bound
            for bound in args[1:]
        ]
    args = [c.value(arg, like.device) for arg in args]
    return node.target.overloadpacket(*args, **c[node.kwargs]).to(like.dtype)


def _reduced_axes(node: Any, a: dict[str, Any]) -> list[int]:
    axes = a.get("dim")
    if isinstance(axes, int):
        return [axes] if shape(node.args[0]) else []
    return list(axes or range(len(shape(node.args[0]))))


def _neutral(name: str, dtype: torch.dtype) -> Any:
    if name in ("sum", "nansum", "mean", "any", "count_nonzero", "cumsum"):
        return 0
    if name in ("prod", "all", "cumprod"):
        return 1
    return highest(dtype) if "min" in name else lowest(dtype)


@rule(
    "sum nansum prod any all count_nonzero amax amin logsumexp softmax log_softmax cumsum cumprod"
)
def _reduce(c: Context, node: Any, a: dict[str, Any]) -> Any:
    value = _neutral(op_name(node), spec(a["self"]).dtype)
    return c.run(node, self=c.filled(a["self"], value, _reduced_axes(node, a)))


@rule("max min argmax argmin cummax cummin")
def _extreme(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """A tie goes to the first entry, which is a real one."""
    if "other" in a:
        return pointwise(c, node)
    sizes = [shape(a["self"])[axis] for axis in _reduced_axes(node, a)]
    if "dim" in a and (len(sizes) > 1 and any(map(c.axes.is_padded, sizes[1:]))):
        raise no_rule(node, "of a flattened tensor")
    c.need_real_first(node, *(sizes if "dim" in a else ()))
    return _reduce(c, node, a)


@rule("mean")
def _mean(c: Context, node: Any, a: dict[str, Any]) -> Any:
    axes, like = _reduced_axes(node, a), spec(node)
    if not any(c.is_padded(a["self"], axis) for axis in axes):
        return c.run(node)
    wide = torch.promote_types(like.dtype, torch.float32)
    total = c.filled(a["self"], 0, axes).sum(axes, a.get("keepdim", False), dtype=wide)
    return (total / c.value(product(shape(a["self"])[axis] for axis in axes))).to(like.dtype)


@rule("var std")
def _spread(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, axes, like = a["self"], _reduced_axes(node, a), spec(node)
    if spec(x).dtype.is_complex or not any(c.is_padded(x, axis) for axis in axes):
        return _along_whole_axes(c, node, a)
    correction = a.get("correction", a.get("unbiased"))
    count = c.value(product(shape(x)[axis] for axis in axes), like.device)
    wide = c.filled(x, 0, axes).to(torch.promote_types(like.dtype, torch.float32))
    centred = c.fill(wide - wide.sum(axes, True) / count, shape(x), 0, axes)
    freedom = (count - (1 if correction is None else float(correction))).clamp(min=0)
    variance = centred.square().sum(axes, a.get("keepdim", False)) / freedom
    return (variance.sqrt() if is_op(node, aten.std) else variance).to(like.dtype)


@rule("linalg_vector_norm")
def _vector_norm(c: Context, node: Any, a: dict[str, Any]) -> Any:
    neutral = math.inf if a["ord"] < 0 else 0
    return c.run(node, self=c.filled(a["self"], neutral, _reduced_axes(node, a)))


@rule("linalg_norm norm var_mean std_mean median glu")
def _along_whole_axes(c: Context, node: Any, a: dict[str, Any]) -> Any:
    if any(c.is_padded(a["self"], axis) for axis in _reduced_axes(node, a)):
        raise no_rule(node, "along a padded axis")
    return c.run(node)


@rule("sort argsort topk")
def _sort(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, axis = a["self"], a["dim"]
    if not c.is_padded(x, axis):
        return c.run(node)
    c.need_real_first(node, shape(x)[axis], a.get("k", 1))
    dtype, descending = spec(x).dtype, bool(a.get("descending", a.get("largest")))
    last = lowest(dtype) if descending else math.nan if dtype.is_floating_point else highest(dtype)
    result = torch.sort(c.filled(x, last, [axis]), stable=True, dim=axis, descending=descending)
    if is_op(node, aten.topk):
        return [c.fit(part, axis, c.physical(a["k"])) for part in result]
    return result.indices if is_op(node, aten.argsort) else tuple(result)


@rule("matmul")
def _matmul(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, y = node.args
    return c.filled(x, 0, [-1]) @ c.filled(y, 0, [-2 if len(shape(y)) > 1 else 0])


@rule("linear")
def _linear(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node, **{name: c.filled(a[name], 0, [-1]) for name in ("input", "weight")})


@rule("einsum")
def _einsum(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node, tensors=[c.filled(x, 0) for x in a["tensors"]])


@rule("layer_norm rms_norm")
def _normalise(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node)  # which refuses a `normalized_shape` that is symbolic


@rule("conv1d conv2d conv3d")
def _convolve(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """Zeros in the padding stand for the convolution's own zero padding."""
    x, spatial = a["input"], range(2 - len(shape(a["weight"])), 0)
    varies = any(c.is_padded(x, axis) for axis in spatial)
    if any(map(is_symbolic, shape(a["weight"]))) or (varies and isinstance(a["padding"], str)):
        raise no_rule(node, "of this form")
    c.need_real_first(node, *(shape(n)[axis] for n in (x, node) for axis in spatial))
    result = c.run(node, input=c.filled(x, 0, spatial))
    for axis in spatial:
        result = c.fit(result, axis, c.physical(shape(node)[axis]))
    return result


@rule("group_norm batch_norm max_pool2d avg_pool2d adaptive_avg_pool2d avg_pool1d")
def _per_sample(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x = node.args[0]
    is_batched = len(shape(x)) == 4 or "pool2d" not in op_name(node)
    if a.get("training") or not is_batched or any(map(c.axes.is_padded, shape(x)[1:])):
        raise no_rule(node, "along a padded axis")
    return c.run(node)


@rule("cross_entropy_loss nll_loss_nd nll_loss")
def _loss(c: Context, node: Any, a: dict[str, Any]) -> Any:
    logits, target = a["self"], a["target"]
    if spec(target).dtype.is_floating_point or c.is_padded(logits, min(1, len(shape(logits)) - 1)):
        raise no_rule(node, "of this form")
    return c.run(node, self=c.filled(logits, 0), target=c.filled(target, a["ignore_index"]))
