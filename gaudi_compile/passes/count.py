"""Counts the rewrites in the final graph, since a later pass may undo or merge a match."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import fx

from gaudi_compile.ir import is_op, spec
from gaudi_compile.ir.nodes import op_name, specs
from gaudi_compile.ir.plan import CacheGroup
from gaudi_compile.ops import RECURRENT, Attention, PagedAttention, gaudi
from gaudi_compile.patterns.readers import pools_of

_ORDER = (
    "rms_norm", "rope", "attention", "paged_attention", "kv_append", "moe",
    "short_conv", "delta_rule", "ssd_scan", "selective_scan",
    "fp8_linear", "fp8_kv", "fp8_attention", "fp8_moe", "unpack", "packed_moe",
    "rms_norm_backward", "rope_backward", "attention_backward", "moe_backward",
)  # fmt: skip
_COUNTED = (
    gaudi.rms_norm, gaudi.rope, gaudi.moe, gaudi.unpack, *RECURRENT, gaudi.rms_norm_forward,
    gaudi.attention_forward, gaudi.rms_norm_backward, gaudi.rope_backward, gaudi.attention_backward,
    gaudi.moe_backward,
)  # fmt: skip


def count_rewrites(graph: fx.Graph, groups: Sequence[CacheGroup]) -> dict[str, int]:
    counts = Counter(name for node in graph.nodes for name in rewrites_of(node))
    for slab in (slab for group in groups for slab in group.slabs):
        counts.update(kv_append=1, fp8_kv=int(slab.like.dtype.itemsize == 1))
    for pool in pools_of(graph):
        counts.update(kv_append=1, fp8_kv=int(spec(pool).dtype.itemsize == 1))
    return {name: counts[name] for name in _ORDER if counts[name]}


def rewrites_of(node: fx.Node) -> list[str]:
    """The report's names for a fused op. One in fp8 is counted under both of its names."""
    if is_op(node, gaudi.attention):
        return ["attention"] + ["fp8_attention"] * (Attention.of(node).fp8_scales is not None)
    if is_op(node, gaudi.paged_attention):
        is_rounded = PagedAttention.of(node).rounding_scales is not None
        return ["attention", "paged_attention"] + ["fp8_attention"] * is_rounded
    if is_op(node, gaudi.fp8_projections):
        return ["fp8_linear"] * len(specs(node))
    if is_op(node, gaudi.fp8_moe, gaudi.packed_moe):
        return ["moe", op_name(node)]
    return [op_name(node).removesuffix("_forward")] * is_op(node, *_COUNTED)
