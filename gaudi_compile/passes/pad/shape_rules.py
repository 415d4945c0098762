"""Padding rules for ops that make tensors or move their entries."""

from __future__ import annotations

from typing import Any

import torch

from gaudi_compile.ir import aten, is_op, shape, spec
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.passes.pad.context import Context, no_rule, rule


@rule("full")
def _full(c: Context, node: Any, a: dict[str, Any]) -> Any:
    like, sizes = spec(node), c.physical_shape(shape(node))
    if is_symbolic(a["fill_value"]):
        return c.value(a["fill_value"], like.device).to(like.dtype).expand(sizes)
    return c.run(node, size=sizes)


@rule("arange")
def _arange(c: Context, node: Any, a: dict[str, Any]) -> Any:
    like = spec(node)
    c.need_real_first(node, like.shape[0])
    result = c.arange(c.physical(like.shape[0]), like.device)
    if like.dtype == torch.float64:
        result = result.to(like.dtype)
    if a["step"] != 1:
        result = result * c.value(a["step"], like.device)
    if a["start"] != 0:
        result = result + c.value(a["start"], like.device)
    return result if result.dtype == like.dtype else result.to(like.dtype)


@rule("reshape")
def _reshape(c: Context, node: Any, a: dict[str, Any]) -> Any:
    if c.axes.layout(shape(a["self"])) != c.axes.layout(shape(node)):
        raise no_rule(node, "that splits or reorders a padded axis")
    return c.run(node, shape=c.physical_shape(shape(node)))


@rule("expand")
def _expand(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node, size=c.physical_shape(shape(node)))


@rule("permute clone copy_ view_as_real real imag")
def _unchanged(c: Context, node: Any, a: dict[str, Any]) -> Any:
    return c.run(node)


def reinterpret(c: Context, node: Any) -> Any:
    """A view as another dtype needs the layout that the user's ``contiguous()`` gave it."""
    x = node.args[0]
    if shape(x) != shape(node):
        c.need_real_first(node, shape(x)[-1])
    return c.run(node, self=c[x].clone(memory_format=torch.contiguous_format))


@rule("slice")
def _slice(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, axis, start, step = c[a["self"]], a["dim"], a["start"], a["step"]
    c.need_real_first(node, shape(a["self"])[axis], shape(node)[axis])
    length = c.physical(shape(node)[axis])
    if length == 0:
        return x.narrow(axis, 0, 0)
    if is_symbolic(start) or is_symbolic(step):
        return c.take(x, axis, c.arange(length, x.device) * c.value(step) + c.value(start))
    part = aten.slice.Tensor(x, axis, start, start + (length - 1) * step + 1, step)
    return x if (start, step, length) == (0, 1, x.shape[axis]) else c.fit(part, axis, length)


@rule("slice_scatter")
def _scatter_strided(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """Canonicalisation has made a ``cat`` of one with no stride."""
    if c.is_padded(node, a["dim"]) or c.is_padded(a["src"], a["dim"]):
        raise no_rule(node, "along a padded axis")
    return c.run(node)


@rule("cat")
def _cat(c: Context, node: Any, a: dict[str, Any]) -> Any:
    parts, axis = a["tensors"], a["dim"]
    sizes = [shape(part)[axis] for part in parts]
    c.need_real_first(node, *sizes, shape(node)[axis])
    joined, length = torch.cat(c[parts], axis), c.physical(shape(node)[axis])
    if not any(map(c.axes.is_padded, sizes[:-1])):
        return c.fit(joined, axis, length)
    # Each entry skips the padding of the parts before it.
    position = index = c.arange(length, joined.device)
    for count, size in enumerate(sizes[:-1], 1):
        is_later = position >= c.value(sum(sizes[:count]))
        index = index + is_later * (c.physical(size) - c.value(size))
    return c.take(joined, axis, index)


@rule("pad constant_pad_nd")
def _pad_or_crop(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """An amount may be negative: canonicalisation has made a ``cat`` of any other constant pad."""
    x, sizes, amounts = c[a["self"]], shape(a["self"]), a["pad"]
    axes = range(-1, -1 - len(amounts) // 2, -1)
    if a.get("mode", "constant") != "constant":
        if any(c.is_padded(a["self"], axis) for axis in axes):
            raise no_rule(node, "along a padded axis")
        return c.run(node)
    for axis, before in zip(axes, amounts[::2], strict=True):
        c.need_real_first(node, sizes[axis], shape(node)[axis])
        index = c.arange(c.physical(shape(node)[axis]), x.device) - c.value(before, x.device)
        inside = (index >= 0) & (index < c.value(sizes[axis], x.device))
        inside = inside.reshape(-1, *[1] * (-1 - axis))
        x = torch.where(inside, c.take(x, axis, index), x.new_full((), a["value"] or 0))
    return x


@rule("unfold")
def _unfold(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x, size, step = c[a["self"]], a["size"], a["step"]
    axis = a["dimension"] % x.ndim
    if is_symbolic(size) or is_symbolic(step):
        raise no_rule(node, "with a size as an argument")
    c.need_real_first(node, shape(a["self"])[axis], shape(node)[axis])
    windows = c.physical(shape(node)[axis])
    return c.fit(x, axis, (windows - 1) * step + size).unfold(axis, size, step)


@rule("flip")
def _flip(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x = c[a["self"]]
    for axis in a["dims"]:
        size = shape(node)[axis]
        c.need_real_first(node, size)
        if c.is_padded(node, axis):
            x = c.take(x, axis, c.value(size) - 1 - c.arange(x.shape[axis], x.device))
        else:
            x = x.flip(axis)
    return x


@rule("roll")
def _roll(c: Context, node: Any, a: dict[str, Any]) -> Any:
    x = c[a["self"]]
    if not a["dims"]:
        raise no_rule(node, "of a flattened tensor")
    for shift, axis in zip(a["shifts"], a["dims"], strict=True):
        size = shape(node)[axis]
        c.need_real_first(node, size)
        index = (c.arange(x.shape[axis], x.device) - c.value(shift)) % c.value(size)
        x = c.take(x, axis, index)
    return x


@rule("tril triu")
def _triangle(c: Context, node: Any, a: dict[str, Any]) -> Any:
    c.need_real_first(node, *shape(node)[-2:])
    if not is_symbolic(a["diagonal"]):
        return c.run(node)
    x = c[a["self"]]
    gap = c.arange(x.shape[-1], x.device) - c.arange(x.shape[-2], x.device).unsqueeze(1)
    diagonal = c.value(a["diagonal"])
    keep = gap <= diagonal if is_op(node, aten.tril) else gap >= diagonal
    return torch.where(keep, x, x.new_zeros(()))
