"""Padding rules for ``torch.ops.gaudi.*``."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from gaudi_compile.ir import is_op, shape
from gaudi_compile.ir.spec import is_symbolic
from gaudi_compile.ops import Quantize, gaudi
from gaudi_compile.ops.attention import causal_mask, segment_numbers
from gaudi_compile.passes.pad import index_rules  # noqa: F401  (its rule for index_copy_ is replaced)
from gaudi_compile.passes.pad.context import RULES, PadContext, no_rule, rule
from gaudi_compile.passes.pad.segments import ONE_SEGMENT, band_for, in_bands
from gaudi_compile.passes.slabs import is_finite


@rule("rms_norm rms_norm_forward rope projections fp8_projections stored_linear", gaudi)
def _per_row(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    if c.is_padded(a["x"], -1):
        raise no_rule(node, "along a padded axis")
    return c.run(node)


@rule("attention attention_forward attention_peaks", gaudi)
def _attention(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    """Mask out the padded keys, and make them finite too: a weight of 0 does not cancel a NaN."""
    q, mask, causal, keys = c[a["q"]], c[a["mask"]], a["causal"], shape(a["k"])[2]
    finite: dict[str, torch.Tensor] = {x: _finite(c, a[x]) for x in ("k", "v") if x in a}
    if a["bounds"] and (packed := _in_segments(c, node, a, finite)) is not None:
        return packed
    if causal:
        c.need_real_first(node, shape(a["q"])[2], keys)
    window = a["window"] if a["window"] and a["window"] < c.physical(keys) else None
    # With as many keys as queries, a causal mask already hides the padding from real queries.
    if causal and keys == shape(a["q"])[2] and not window:
        hidden = False if mask is None or mask.dtype == torch.bool else -torch.inf
        mask = None if mask is None else c.filled(a["mask"], hidden, [3])
    elif c.axes.is_padded(keys) or window:
        valid = c.valid(keys).reshape(1, 1, 1, -1)
        if causal:
            valid = valid & causal_mask(q.shape[2], c.physical(keys), q.device, window)
            causal = False
        if mask is None or mask.dtype == torch.bool:
            mask = valid if mask is None else mask & valid
        else:
            mask = torch.where(valid, mask, -torch.inf)
    return c.run(node, mask=mask, causal=causal, window=None, bounds=None, longest=0, **finite)


def _in_segments(
    c: PadContext, node: fx.Node, a: dict[str, Any], keyed: dict[str, torch.Tensor]
) -> torch.Tensor | None:
    """``None`` if there is only one. The padding is a segment of its own."""
    keys, longest = shape(a["k"])[2], a["longest"]
    c.need_real_first(node, keys)
    tokens = c.physical(keys)
    band = c.physical(longest) if is_symbolic(longest) else band_for(longest, tokens + 1, tokens)
    if band == ONE_SEGMENT:
        return None
    numbers = segment_numbers(c.filled(a["bounds"], tokens), tokens)

    def attend(q: torch.Tensor, mask: torch.Tensor, **others: torch.Tensor) -> torch.Tensor:
        return c.run(node, q=q, mask=mask, bounds=None, longest=0, **others)

    return in_bands(attend, c[a["q"]], keyed, numbers, band)


def _finite(c: PadContext, node: fx.Node) -> torch.Tensor:
    return c[node] if is_finite(node) else c.filled(node, 0, [2])


@rule("moe fp8_moe packed_moe moe_peaks", gaudi)
def _moe(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    """A padded token is sent to an expert that does not exist, and costs nothing."""
    if c.is_padded(a["x"], -1) or c.is_padded(a["gate_up"], 0):
        raise no_rule(node, "with padded weights")
    return c.run(node, ids=c.filled(a["ids"], shape(a["gate_up"])[0]))


@rule("delta_rule ssd_scan selective_scan", gaudi)
def _scan(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    """A token whose inputs are all zero leaves the state as it was, wherever it lies."""
    if any(c.axes.is_padded(size) for size in shape(node.args[0])[2:]):
        raise no_rule(node, "with padded heads")
    by_token = a.keys() - {"a", "state"}
    return c.run(node, **{name: c.filled(a[name], 0, [1]) for name in sorted(by_token)})


@rule("short_conv", gaudi)
def _short_conv(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    """No token reads a later one."""
    c.need_real_first(node, shape(node)[1])
    return c.run(node)


@rule("checked_index", gaudi)
def _checked_index(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    index, size = c.filled(a["index"], 0), a["size"]
    if is_symbolic(size):  # an index into the padding is out of bounds too
        is_beyond = (index >= c.value(size)) | (index < -c.value(size))
        index = torch.where(is_beyond, c.physical(size), index)
    return c.run(node, index=index, size=c.physical(size))


@rule("quantize", gaudi)
def _quantize(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    """Padding is cleared before the cast: Intel confirms few ops on fp8 tensors."""
    return c.run(node, x=c.filled(a["x"], 0))


@rule("dequantize unpack", gaudi)
def _dequantize(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    return c.run(node)


@rule("index_copy_")
def _write_rows(c: PadContext, node: fx.Node, a: dict[str, Any]) -> Any:
    """Pad a write of rows to a slab. Rows for an fp8 slab have their padding replaced first.

    They are cast afterwards, since Intel confirms few ops on fp8 tensors.
    """
    cast = a["source"]
    if not is_op(cast, gaudi.quantize) or not c.tensors.keys() >= {*cast.all_input_nodes}:
        return RULES[torch.ops.aten.index_copy](c, node, a)
    index, rows = c.filled(a["index"], 0), c.filled(Quantize.of(cast).x, 0, [0])
    if c.is_padded(cast, 2):
        valid = c.valid(shape(cast)[2])
        index = torch.where(valid, index, index[:1])
        rows = torch.where(valid.unsqueeze(1), rows, rows[:, :, :1])
    return c.run(node, index=index, source=c.run(cast, x=rows))
