"""Splits the mask of a padded prompt into the causal rule and a mask over the keys alone.

    mask[b, i, j] = (j <= i) and is_token[b, j]   ->   causal=True, mask[b, 1, j] = is_token[b, j]

The full mask has an entry for each query and key, which for long prompts is gigabytes. It also
keeps a kernel from using its causal mode, which does half the work. An encoder's mask has no causal
part, and becomes the mask over the keys.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from gaudi_compile.compat.operators import OpOverload
from gaudi_compile.ir import Builder, Size, aten, is_op, prune, shape, spec
from gaudi_compile.ir.builder import resized
from gaudi_compile.ir.graphs import merge_repeats
from gaudi_compile.ir.nodes import operand
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import Attention
from gaudi_compile.patterns.base import holds, is_cast, is_plain, number
from gaudi_compile.patterns.causal import COLUMN, HIDING, ROW, band_edge


@dataclass
class _Parts:
    """What a mask is made of. A key is visible if every part says so."""

    is_causal: bool = False
    window: int | None = None
    flags: list[tuple[fx.Node, bool]] = field(default_factory=list)  # with the value for "visible"
    biases: list[fx.Node] = field(default_factory=list)
    hides_with_a_number: bool = False  # and not with -inf


def split_causal_masks(graph: fx.Graph, is_training: bool = False) -> None:
    for node in Attention.find(graph):
        call, parts, length = Attention.of(node), _Parts(), shape(node)[2]
        if call.mask is None or call.causal or length == 1:
            continue
        if shape(call.mask)[2:] != (length, shape(call.k)[2]) or not _read(call.mask, parts):
            continue
        if parts.window and not is_symbolic(length):
            if parts.window < length:
                continue
            parts.window = None
        if is_training and parts.hides_with_a_number and parts.flags:
            continue  # a query that sees no key has a gradient, which the mean below would not give
        is_flags = spec(call.mask).dtype == torch.bool and not parts.window
        if shape(call.k)[2] == length if parts.is_causal else is_flags:
            _replace(node, call, parts)
    prune(graph)
    merge_repeats(graph)


def _unexpanded(node: fx.Node) -> fx.Node:
    """Before the steps that broadcasting would make anyway."""
    while is_op(node, aten.expand) or (
        is_op(node, aten.reshape) and _four_axes(operand(node)) == _four_axes(node)
    ):
        node = operand(node)
    return node


def _four_axes(node: fx.Node) -> tuple[object, ...]:
    return (1,) * (4 - len(shape(node))) + shape(node)


def _is_per_key(node: fx.Node) -> bool:
    return _four_axes(node)[2] == 1


def _read(mask: fx.Node, parts: _Parts) -> bool:
    """Add a mask's parts to ``parts``. Returns whether all of it was understood."""
    mask = _unexpanded(mask)
    if spec(mask).dtype == torch.bool:
        return _read_flags(mask, True, parts)
    if number(mask) == 0:
        return True
    if _is_per_key(mask):
        parts.biases.append(mask)
        return True
    if is_cast(mask) and holds(spec(mask).dtype, spec(operand(mask)).dtype):
        return _read(operand(mask), parts)
    if is_plain(mask, aten.add) and all(isinstance(arg, fx.Node) for arg in mask.args):
        return all(_read(source, parts) for source in (operand(mask, 0), operand(mask, 1)))
    if is_op(mask, aten.where):
        flags, *choices = mask.args
        for is_visible, (kept, hidden) in ((True, choices), (False, choices[::-1])):
            fill = number(hidden)
            if fill is not None and fill <= HIDING and isinstance(flags, fx.Node):
                parts.hides_with_a_number |= fill != -torch.inf
                is_read = _read(kept, parts) if isinstance(kept, fx.Node) else number(kept) == 0
                return is_read and _read_flags(flags, is_visible, parts)
    return False


def _read_flags(flags: fx.Node, is_visible: bool, parts: _Parts) -> bool:
    """``flags`` is True for the visible keys or, unless ``is_visible``, for the hidden ones."""
    flags = _unexpanded(flags)
    if number(flags) == is_visible:
        return True
    if _is_per_key(flags):
        parts.flags.append((flags, is_visible))
        return True
    sources = flags.all_input_nodes
    if all(spec(source).dtype == torch.bool for source in sources):
        both = (aten.bitwise_and, aten.logical_and)
        either = (aten.bitwise_or, aten.logical_or)
        if is_op(flags, *(both if is_visible else either)) and len(sources) == 2:
            return all(_read_flags(source, is_visible, parts) for source in sources)
        if is_op(flags, aten.bitwise_not, aten.logical_not):
            return _read_flags(sources[0], not is_visible, parts)
    if is_op(flags, aten._to_copy) and is_op(added := sources[0], aten.where):  # additive, as flags
        if number(added.args[1]) == 0 and number(added.args[2]):
            return _read_flags(operand(added), not is_visible, parts)
        return False
    return _read_band(flags, is_visible, parts)


def _read_band(flags: fx.Node, is_visible: bool, parts: _Parts) -> bool:
    if _four_axes(flags)[3] == 1:
        return len(shape(flags)) > 1 and band_edge(flags, is_visible) == ROW  # which always holds
    edge = band_edge(flags, is_visible)
    if edge == ROW - COLUMN:
        parts.is_causal = True
        return True
    window = None if edge is None else edge + ROW - COLUMN + 1
    if window is None or not window.is_Integer or window < 1 or parts.window:
        return False
    parts.window = int(window)
    return True


def _replace(node: fx.Node, call: Attention, parts: _Parts) -> None:
    # A query that sees no key is weighed by the number alone, so it gets the mean of all values.
    needs_mean = parts.hides_with_a_number and parts.flags and call.sinks is None
    b = Builder(node)
    visible = [
        b.with_rank(flags if is_visible else b.pointwise(aten.bitwise_not.default, flags), 4)
        for flags, is_visible in parts.flags
    ]
    mask = is_token = _folded(b, aten.bitwise_and.Tensor, visible)
    assert call.mask
    dtype = spec(call.mask).dtype
    if bias := _folded(
        b, aten.add.Tensor, [b.with_rank(b.cast(x, dtype), 4) for x in parts.biases]
    ):
        mask = b.where(is_token, bias, -torch.inf, dtype) if is_token else bias
    new = replace(call, mask=mask, causal=parts.is_causal, window=parts.window)
    result = new.emit(b, spec(node))
    if needs_mean and is_token:
        sees_a_key = _sees_a_key(b, is_token, shape(node)[2], parts.window)
        like = spec(call.v).like(resized(shape(call.v), 2, 1))
        mean = b.call(aten.mean.dim, call.v, [2], True, like=like)
        mean = b.repeat_each(mean, 1, shape(node)[1] // shape(mean)[1])
        result = b.where(sees_a_key, result, mean, spec(node).dtype)
    node.replace_all_uses_with(result)


def _folded(b: Builder, op: OpOverload, nodes: list[fx.Node]) -> fx.Node | None:
    return functools.reduce(lambda x, y: b.pointwise(op, x, y), nodes) if nodes else None


def _sees_a_key(b: Builder, is_token: fx.Node, length: Size, window: int | None) -> fx.Node:
    """``[B, H, Q, 1]``: whether any of the keys that the causal rule leaves a query is a token."""
    is_token = b.expand(is_token, (*shape(is_token)[:3], length))
    like = spec(is_token).like(dtype=torch.int32)
    seen = b.call(
        aten.cumsum.default, b.cast(is_token, torch.int32), 3, dtype=like.dtype, like=like
    )
    if window:
        where = {"dtype": torch.int64, "device": like.device}
        before = like.like((length,), torch.int64)
        start = b.call(aten.arange.start_step, -window, length - window, 1, like=before, **where)
        index = b.pointwise(aten.clamp_min.default, start, 0)
        earlier = b.call(aten.index_select.default, seen, 3, index, like=like)
        has_earlier = b.pointwise(aten.ge.Scalar, start, 0, dtype=torch.bool)
        seen = b.pointwise(aten.sub.Tensor, seen, b.where(has_earlier, earlier, 0, like.dtype))
    return b.transpose(b.pointwise(aten.gt.Scalar, seen, 0, dtype=torch.bool))
