"""The forward and backward kernels of training.

A backward kernel reads what its own forward kernel has kept, so the two have one form, are checked
together, and are given up together.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gaudi_compile.ir import Spec
from gaudi_compile.ops import (
    Attention,
    AttentionBackward,
    AttentionForward,
    Moe,
    MoeBackward,
    RmsNormBackward,
    RmsNormForward,
    RopeBackward,
)
from gaudi_compile.passes.lower import note_draw
from gaudi_compile.targets.hpu import attention, channels, chip, hidden_keys, moe, small_ops
from gaudi_compile.targets.hpu.sdpa import MASK_PLANE_BYTES, Sdpa


def attention_route(call: Attention[Tensor] | Attention[Spec]) -> attention.Route | None:
    """``None`` if the kernels cannot serve the call."""
    way = attention.route(replace(call, dropout=0.0, replaces_below=None))
    plane = call.q.shape[2] * call.k.shape[2] * call.q.dtype.itemsize
    has_plane = call.mask is not None and way is not None and not way.key_channel
    return None if (has_plane and plane >= MASK_PLANE_BYTES) or call.dropout >= 1 else way


@dataclass(frozen=True)
class _Prepared:
    """What the two kernels are both given."""

    sdpa: Sdpa
    mode: str
    sees_a_key: Tensor | None
    has_scores: Tensor | None  # a query whose scores are all replaced gets no gradient

    @classmethod
    def of(cls, softmax_mode: str, call: Attention[Tensor]) -> _Prepared:
        way, q, mask, has_scores = attention_route(call), call.q, call.mask, None
        assert way
        if call.replaces_below is not None and mask is not None and not way.key_channel:
            q, mask, visible = hidden_keys.as_addition(
                q, mask, call.causal, call.k.shape[2], call.replaces_below
            )
            has_scores = None if visible is None else visible.any(-1, keepdim=True)
        sdpa, sees_a_key = Sdpa(q, call.k, call.v, None, call.scale, call.causal), None
        if mask is not None and way.key_channel:
            sdpa, sees_a_key = channels.with_key_mask(sdpa, mask, None)
        elif mask is not None:
            sdpa, sees_a_key = attention.with_mask(sdpa, mask, q.dtype, may_shift=True)
        is_allowed = softmax_mode == "fp32" or (softmax_mode == "fast" and sdpa.causal)
        mode = softmax_mode if is_allowed and q.dtype == torch.bfloat16 else "none"
        return cls(sdpa, mode, sees_a_key, has_scores)


def _only_where(holds: Tensor | None, x: Tensor) -> Tensor:
    return x if holds is None else torch.where(holds, x, 0.0)


def attention_forward(softmax_mode: str, call: AttentionForward[Tensor]) -> list[Tensor]:
    given = _Prepared.of(softmax_mode, call)
    sdpa, rows = given.sdpa, call.q.shape[:3]
    settings = (call.dropout, sdpa.scale, sdpa.causal, True, given.mode, None, "left")
    result, *statistics, seed = torch.ops.hpu.sdpa_recomp_fwd(*sdpa.operands(), *settings)
    if call.dropout:
        note_draw()
    result = _only_where(given.sees_a_key, result.reshape(*rows, -1))
    return [result, *(x.reshape(*rows, 1).float() for x in statistics), seed]


def attention_backward(softmax_mode: str, call: AttentionBackward[Tensor]) -> list[Tensor]:
    given, (result, peaks, shares, seed) = _Prepared.of(softmax_mode, call), call.kept
    sdpa, dtype = given.sdpa, call.q.dtype
    q, *others = sdpa.operands()
    assert q is not None
    peaks = peaks if given.mode == "fp32" else peaks.to(dtype)
    shares = shares.to(dtype) if given.mode == "fast" else shares
    dy, result, peaks, shares = (
        x.reshape(*q.shape[:-1], -1)
        for x in (_only_where(given.sees_a_key, call.dy), result, peaks, shares)
    )
    settings = (sdpa.causal, call.dropout, sdpa.scale, given.mode)  # not in the forward's order
    found = torch.ops.hpu.sdpa_recomp_bwd(dy, q, *others, peaks, shares, seed, *settings, result)
    dq, dk, dv = (
        gradient.reshape(*x.shape[:3], -1)[..., : x.shape[3]]
        for gradient, x in zip(found, (call.q, call.k, call.v), strict=True)
    )
    return [_only_where(given.has_scores, dq), dk, dv]


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1])


def _gain(call: RmsNormForward[Tensor] | RmsNormBackward[Tensor]) -> Tensor:
    return call.x.new_ones(call.x.shape[-1]) if call.weight is None else call.weight


def rms_norm_forward(call: RmsNormForward[Tensor]) -> list[Tensor]:
    x = call.x
    result, inverse = torch.ops.hpu.rms_norm(_rows(x), _gain(call), call.eps)
    return [result.to(x.dtype).reshape(x.shape), inverse.float().reshape(*x.shape[:-1], 1)]


def rms_norm_backward(call: RmsNormBackward[Tensor]) -> list[Tensor]:
    x, gain = call.x, _gain(call)
    dy = call.dy if gain.dtype == x.dtype else call.dy.float()  # as the forward's result was
    dx, dw = torch.ops.hpu.rms_norm_backward(
        _rows(dy), _rows(x), gain, _rows(call.inverse), True, 0
    )
    return [dx.to(x.dtype).reshape(x.shape), dw.to(gain.dtype)][: 1 + call.trains_weight]


def rope_backward(call: RopeBackward[Tensor]) -> Tensor | None:
    return small_ops.rope(call, "rotary_pos_embedding_backward")


def serves_experts(call: Moe[Tensor] | Moe[Spec]) -> bool:
    """These ops are known to exist only inside a compiled graph."""
    is_gated = call.activation in moe.gated_activations() and not call.interleaved
    return is_gated and small_ops.is_served(call.x) and not chip.is_lazy()


def moe_backward(call: MoeBackward[Tensor]) -> list[Tensor]:
    x, matrices = call.x, [call.gate_up, call.down]
    out_by_in = not all(w.mT.is_contiguous() for w in matrices)
    matrices = [(w if out_by_in else w.mT).contiguous() for w in matrices]
    routing = (call.dy, x, call.ids, call.weights.to(x.dtype))
    op, activation = torch.ops.hpu.mixture_of_experts_recomp_bwd, moe.ACTIVATIONS[call.activation]
    parts = []
    for first in range(0, len(call.down), moe.EXPERTS_PER_CALL):
        experts = range(first, min(first + moe.EXPERTS_PER_CALL, len(call.down)))
        lists = [[w[expert] for expert in experts] for w in matrices]
        parts.append(op.fused_weights(*routing, *lists, out_by_in, activation, first, experts[-1]))
    dx, of_weights = (sum((part[at] for part in parts[1:]), parts[0][at]) for at in (0, 1))
    gradients = [dx, of_weights.to(call.weights.dtype)]
    for half in range(2 * call.trains_experts):
        stacked = torch.stack([each for part in parts for each in _half(part[2:], half)])
        gradients.append(stacked if out_by_in else stacked.mT)
    return gradients


def _half(items: Sequence[Tensor], which: int) -> Sequence[Tensor]:
    return items[len(items) // 2 :] if which else items[: len(items) // 2]


def both_ways(
    forward: Callable[..., list[Tensor]], backward: Callable[..., list[Tensor]]
) -> Callable[..., list[Tensor]]:
    """For the self-check: takes the backward op's operands, and gives the result and gradients."""

    def run(*args: object, dy: Tensor, kept: object, **others: object) -> list[Tensor]:
        made = forward(*args, **others)
        return [made[0], *backward(*args, dy=dy, kept=made, **others)]

    return run
