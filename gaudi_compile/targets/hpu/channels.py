"""Carries a mask over the keys, or sinks, in extra channels of q and k.

A channel adds ``q[c] * k[c] * scale`` to each score. That works in the kernel's causal mode, which
takes no mask, and costs one copy of the prompt's own queries and keys.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from gaudi_compile.targets.hpu.sdpa import WIDEST_HEAD, Sdpa

MOST = 4  # channels that are added outside fp8
# As for a mask, but with room to be divided by the scale.
_UNLIKELY, _ABSENT = -(2.0**100), -(2.0**102)
_HIDING_MARGIN = 40.0  # a score so far below the others has no weight that fp8 could hold


def _fp8_channels(width: int) -> int:
    """At the ends of fp8's range, these outweigh all real channels at their measured peaks."""
    return max(width // 4, 1)


def hide_in_fp8(width: int, score_scale: float, limit: float) -> bool:
    """Whether fp8 channels can hide a key, if a product of 1 gives a score of ``score_scale``."""
    count = _fp8_channels(width)
    return width + count <= WIDEST_HEAD and count * limit**2 * score_scale / 2 >= _HIDING_MARGIN


def _widened(x: Tensor, extra: Tensor) -> Tensor:
    return torch.cat([x, extra.to(x.dtype).expand(*x.shape[:3], -1)], 3)


def _in_two_parts(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Two channels whose sum is ``x`` with twice the precision that ``dtype`` has."""
    high = x.to(dtype)
    return torch.cat([high, (x - high.float()).to(dtype)], -1)


def with_key_mask(sdpa: Sdpa, mask: Tensor, fp8_limit: float | None) -> tuple[Sdpa, Tensor]:
    """``mask`` is ``[B, 1 or Hkv, 1, S]``. Also returns which queries see any key at all."""
    q, k, mask = sdpa.q, sdpa.k, mask.transpose(2, 3)
    present = mask if mask.dtype == torch.bool else mask != -torch.inf
    k = torch.where(present, k, k.new_zeros(()))
    ones = torch.ones(1, 1, 1, 1, device=q.device, dtype=torch.float32)
    if fp8_limit:
        count = _fp8_channels(q.shape[3])
        of_q = (ones * fp8_limit).expand(1, 1, 1, count)
        of_k = torch.where(present, 0.0, ones * -fp8_limit).expand(-1, -1, -1, count)
    else:
        bias = ones * 0 if mask.dtype == torch.bool else mask.clamp(min=_UNLIKELY)
        of_q = _in_two_parts(ones / sdpa.scale, q.dtype)
        of_k = torch.where(present, bias, _ABSENT).expand(-1, -1, -1, 2)
    sees_a_key = present.to(torch.int32).cumsum(2, dtype=torch.int32) > 0
    if sees_a_key.shape[1] not in (1, q.shape[1]):
        sees_a_key = sees_a_key.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return replace(sdpa, q=_widened(q, of_q), k=_widened(k, of_k)), sees_a_key


def with_sinks(sdpa: Sdpa, sinks: Tensor) -> Sdpa:
    """Put first a key whose score is the sink and whose value is zero.

    The kernel's own ``sink`` is reported to be ignored. In causal mode a blank query goes first
    too, so the result has one more row at its front.
    """
    q, k, v, mask = sdpa.q, sdpa.k, sdpa.v, sdpa.mask
    finite = sinks.float().clamp(min=_UNLIKELY)
    q = _widened(q, _in_two_parts(finite / sdpa.scale, q.dtype))
    sink = _widened(k.new_zeros(*k.shape[:2], 1, k.shape[3]), k.new_ones(1, 1, 1, 2))
    k = torch.cat([sink, _widened(k, k.new_zeros(1, 1, 1, 2))], 2)
    q = _after_zeros(q, 2) if sdpa.causal else q
    return replace(
        sdpa, q=q, k=k, v=_after_zeros(v, 2), mask=None if mask is None else _after_zeros(mask, 3)
    )


def _after_zeros(x: Tensor, axis: int) -> Tensor:
    return torch.cat([torch.zeros_like(x.narrow(axis, 0, 1)), x], axis)
