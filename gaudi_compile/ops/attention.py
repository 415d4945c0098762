"""Attention with grouped heads, a mask or bias, a soft cap and sinks."""

import torch
from torch import Tensor

from gaudi_compile.ops.library import define, summing_dtype


@define(lambda q, k, v, *_: q.new_empty(*q.shape[:-1], v.shape[-1]))
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """q ``[B, H, Q, D]``, k ``[B, Hkv, S, D]`` and v ``[B, Hkv, S, Dv]`` give ``[B, H, Q, Dv]``.

    ``mask`` is 4-D and broadcasts to the scores: boolean (True attends) or additive. ``causal``
    lets query i see keys 0 to i. ``sinks`` ``[H]`` adds one logit per head to the softmax's
    denominator. A query that sees no key gives zeros.
    """
    weights = probabilities(q, k, mask, scale, causal, softcap, sinks)
    grouped = weights.to(v.dtype).reshape(*k.shape[:2], -1, k.shape[2]) @ v
    return grouped.reshape(*q.shape[:-1], v.shape[-1])


def probabilities(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The attention weights, ``[B, H, Q, S]``."""
    batch, heads, queries, width = q.shape
    keys = k.shape[2]
    scores = q.reshape(batch, k.shape[1], -1, width) @ k.transpose(2, 3)
    scores = scores.reshape(batch, heads, queries, keys).to(summing_dtype(q)) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        )
    if causal:
        scores = scores.masked_fill(~causal_mask(queries, keys, q.device), -torch.inf)
    if sinks is not None:
        column = sinks.to(scores.dtype).reshape(1, heads, 1, 1).expand(batch, heads, queries, 1)
        scores = torch.cat([scores, column], -1)
    sees_nothing = scores.amax(-1, keepdim=True) == -torch.inf
    return scores.softmax(-1).masked_fill(sees_nothing, 0.0)[..., :keys]


def causal_mask(queries: int, keys: int, device: torch.device) -> Tensor:
    rows = torch.arange(queries, device=device).reshape(1, 1, queries, 1)
    return torch.arange(keys, device=device).reshape(1, 1, 1, keys) <= rows
