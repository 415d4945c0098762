"""``gaudi.attention`` as Gaudi's fused SDPA.

The kernel has a causal mode or an additive mask, and nothing else that works. ``route`` chooses
how to give it the rest without copying a cache, and without a mask as large as the scores.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gaudi_compile.ir import Spec
from gaudi_compile.ops import Attention
from gaudi_compile.ops.attention import causal_mask, masked_scores, sink_column
from gaudi_compile.passes.lower import known_value
from gaudi_compile.targets.hpu import channels, fp8, hidden_keys
from gaudi_compile.targets.hpu.sdpa import ABSENT, UNLIKELY, WIDEST_HEAD, Fp8Scales, Sdpa
from gaudi_compile.targets.hpu.small_ops import is_served


@dataclass(frozen=True)
class Route:
    scores_first: bool = False  # a matmul makes the scores, and the kernel takes them as its mask
    key_channel: bool = False  # extra channels of q and k carry a mask over the keys
    in_fp8: bool = False  # or else an fp8 cache is expanded, which only a prompt can afford


def route(call: Attention[Tensor] | Attention[Spec]) -> Route | None:
    """``None`` if the kernel cannot serve the call, as with a soft cap."""
    (_, heads, queries, width), (_, kv_heads, keys, _) = call.q.shape, call.k.shape
    if (
        call.softcap is not None
        or call.dropout
        or not is_served(call.q)
        or max(width, call.v.shape[3]) > WIDEST_HEAD
    ):
        return None
    is_fp8, mask = call.fp8_scales is not None, call.mask
    would_copy = call.sinks is not None or (call.replaces_below is not None and not is_fp8)
    scores_are_small = queries < keys and (queries == 1 or queries * heads <= width * kv_heads)
    can_widen = width + channels.MOST <= WIDEST_HEAD and 2**-20 < call.scale < 2**20
    if (would_copy and scores_are_small) or (call.sinks is not None and not can_widen):
        return Route(scores_first=True, in_fp8=is_fp8)
    key_channel = (
        mask is not None
        and call.causal
        and can_widen
        and tuple(mask.shape[1:]) in ((1, 1, queries), (kv_heads, 1, queries))
        and queries == keys
        and mask.dtype in (torch.bool, call.q.dtype)
    )
    in_fp8 = is_fp8 and call.sinks is None
    if in_fp8 and key_channel and mask is not None:
        scales = known_value(call.fp8_scales)
        in_fp8 = mask.dtype == torch.bool and isinstance(scales, tuple)
        if isinstance(scales, tuple):
            in_fp8 &= channels.hide_in_fp8(
                width, scales[0] * scales[1] * call.scale, call.fp8_limit
            )
    return Route(key_channel=key_channel, in_fp8=in_fp8)


def lower(softmax_mode: str, call: Attention[Tensor]) -> Tensor | None:
    way = route(call)
    if way is None:
        return None
    scales = None if call.fp8_scales is None else Fp8Scales.of(call.fp8_scales, call.fp8_limit)
    if scales and not way.in_fp8:
        k, v = (fp8.expand(x, s, call.q.dtype) for x, s in ((call.k, scales.k), (call.v, scales.v)))
        call, scales = replace(call, k=k, v=v), None
    if way.scores_first:
        return _from_scores(softmax_mode, call, scales)
    return _from_queries(softmax_mode, call, scales, way.key_channel)


def _from_scores(softmax_mode: str, call: Attention[Tensor], scales: Fp8Scales | None) -> Tensor:
    """For few queries. The keys are read once by a matmul, and the values once by the kernel."""
    q, k = call.q, call.k
    rows = q.reshape(*k.shape[:2], -1, q.shape[3])
    if scales:
        products = fp8.product(
            fp8.cast(rows, scales.q, scales.limit), k, q.dtype, scales.q, scales.k
        )
    else:
        products = rows @ k.transpose(2, 3)
    scores = masked_scores(call, products.reshape(*q.shape[:3], -1), call.replaces_below)
    peak = scores.amax(-1, keepdim=True)
    sees_a_key = peak != -torch.inf
    peak = torch.where(sees_a_key, peak, 0.0)
    mask = (scores - peak).clamp(min=ABSENT).to(torch.bfloat16 if scales else q.dtype)
    blank_q, blank_k = (k.new_zeros(*x.shape[:3], 1) for x in (q, k))
    scales = scales and scales.for_weights_up_to_one()
    result = Sdpa(blank_q, blank_k, call.v, mask, 1.0, False).run(softmax_mode, scales, q.dtype)
    if call.sinks is not None:  # the keys' share of a softmax that has the sink too
        total = mask.float().exp().sum(-1, keepdim=True).log() + peak
        result = result * torch.sigmoid(total - sink_column(call.sinks))
    return torch.where(sees_a_key, result, 0.0).to(q.dtype)


def _from_queries(
    softmax_mode: str, call: Attention[Tensor], scales: Fp8Scales | None, has_key_channel: bool
) -> Tensor:
    q, k, mask, spoilt = call.q, call.k, call.mask, None
    if call.replaces_below is not None:
        if has_key_channel and mask is not None:
            k, visible = hidden_keys.without_masked(k, mask, call.replaces_below), None
        else:
            q, mask, visible = hidden_keys.as_addition(
                q, mask, call.causal, k.shape[2], call.replaces_below
            )
        if not scales:  # fp8 keys are bounded
            k, spoilt = hidden_keys.harmless_keys(q, k, visible)
    q = fp8.cast(q, scales.q, scales.limit) if scales else q
    sdpa, sees_a_key = Sdpa(q, k, call.v, None, call.scale, call.causal), None
    if mask is not None and has_key_channel:
        sdpa, sees_a_key = channels.with_key_mask(sdpa, mask, scales.limit if scales else None)
    elif mask is not None:
        dtype = torch.bfloat16 if scales else q.dtype
        sdpa, sees_a_key = with_mask(sdpa, mask, dtype, may_shift=call.sinks is None)
    if call.sinks is not None:
        sdpa, sees_a_key = channels.with_sinks(sdpa, sink_column(call.sinks)), None
    result = sdpa.run(softmax_mode, scales, call.q.dtype)[:, :, -q.shape[2] :]
    result = result if spoilt is None else result + spoilt
    return result if sees_a_key is None else torch.where(sees_a_key, result, 0.0)


def with_mask(sdpa: Sdpa, mask: Tensor, dtype: torch.dtype, may_shift: bool) -> tuple[Sdpa, Tensor]:
    """The mask as the kernel takes it, and which queries see any key at all."""
    queries, keys = sdpa.q.shape[2], sdpa.k.shape[2]
    present = mask if mask.dtype == torch.bool else mask != -torch.inf
    if sdpa.causal:  # the kernel's causal mode cannot be combined with a mask
        present = present & causal_mask(queries, keys, mask.device)
    bias = mask.new_zeros((), dtype=dtype) if mask.dtype == torch.bool else mask
    if bias.dtype.itemsize > dtype.itemsize and may_shift:
        # A softmax ignores a shift, and this one keeps the precision where the weight is.
        bias = bias - torch.where(present, bias, torch.finfo(bias.dtype).min).amax(-1, keepdim=True)
    bias = torch.where(present, bias.clamp(min=UNLIKELY), ABSENT).to(dtype)
    bias = bias.expand(*bias.shape[:3], keys)
    return replace(sdpa, mask=bias, causal=False), present.any(-1, keepdim=True)
