"""Padding rules for ``torch.ops.gaudi.*``."""

from __future__ import annotations

from typing import Any

import torch

from gaudi_compile.ir import shape
from gaudi_compile.ops import gaudi
from gaudi_compile.ops.attention import causal_mask
from gaudi_compile.passes.pad.context import RULES, Context, no_rule, rule
from gaudi_compile.passes.slabs import is_finite


@rule("rms_norm rope projections", gaudi)
def _per_row(c: Context, node: Any, a: dict[str, Any]) -> Any:
    if c.is_padded(a["x"], -1):
        raise no_rule(node, "along a padded axis")
    return c.run(node)


@rule("kv_append", gaudi)
def _append(c: Context, node: Any, a: dict[str, Any]) -> Any:
    parts = [part for part in (a["past"], a["new"]) if part is not None]
    return RULES[torch.ops.aten.cat](c, node, {"tensors": parts, "dim": 2})


@rule("attention", gaudi)
def _attention(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """Padded keys are hidden, and finite too, since a weight of 0 does not cancel a NaN."""
    q, mask, causal, keys = c[a["q"]], c[a["mask"]], a["causal"], shape(a["k"])[2]
    k, v = (c[x] if is_finite(x) else c.filled(x, 0, [2]) for x in (a["k"], a["v"]))
    if causal:
        c.need_real_first(node, shape(a["q"])[2], keys)
    # With as many keys as queries, a causal mask already hides the padding from real queries.
    if c.axes.is_padded(keys) and not (causal and mask is None and keys == shape(a["q"])[2]):
        valid = c.valid(keys).reshape(1, 1, 1, -1)
        if causal:
            valid, causal = valid & causal_mask(q.shape[2], k.shape[2], q.device), False
        if mask is None or mask.dtype == torch.bool:
            mask = valid if mask is None else mask & valid
        else:
            mask = torch.where(valid, mask, -torch.inf)
    return c.run(node, k=k, v=v, mask=mask, causal=causal)


@rule("moe", gaudi)
def _moe(c: Context, node: Any, a: dict[str, Any]) -> Any:
    """A padded token is sent to an expert that does not exist, and costs nothing."""
    if c.is_padded(node, -1) or c.is_padded(a["gate_up"], 0):
        raise no_rule(node, "with padded weights")
    return c.run(node, ids=c.filled(a["ids"], shape(a["gate_up"])[0]))
