"""Attention with grouped heads, a mask or bias, a soft cap and sinks."""

from __future__ import annotations

from dataclasses import field

import torch
from torch import Tensor

from gaudi_compile.ops.dropout import dropped
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.fp8_casts import rounded
from gaudi_compile.ops.library import FusedOp, T, define, summing_dtype


@define("attention")
class Attention(FusedOp[T]):
    """q ``[B, H, Q, D]``, k ``[B, Hkv, S, D]`` and v ``[B, Hkv, S, Dv]`` give ``[B, H, Q, Dv]``.

    ``mask`` is 4-D and broadcasts to the scores: boolean (True attends) or additive. ``causal``
    lets query i see keys 0 to i, or with ``window`` only the last so many of them. Padding turns a
    window into a mask, so no kernel gets one. ``sinks``, ``[H]`` or for each query
    ``[B, H, Q, 1]``, adds one logit to the softmax's denominator. A query that sees no key gives
    zeros.

    With ``bounds``, the one sequence is segments that are packed end to end, and a token sees only
    its own. They are where each starts and the last ends, and none is longer than ``longest``.
    Padding turns them into a batch and a mask, so no kernel gets them either.

    With ``replaces_below``, the score of a hidden key is replaced, so the key may hold anything.
    An entry of an additive mask that is at most this number hides its key, and is itself the score.

    With ``fp8_scales``, those of q, k, v and the attention weights, k and v are fp8, and the other
    two are cast to it.

    With a ``seed``, that share of the weights is dropped which ``dropout`` gives.
    """

    q: T
    k: T
    v: T
    mask: T | None
    scale: float
    causal: bool
    softcap: float | None
    sinks: T | None
    fp8_scales: T | None = None
    fp8_limit: float = 0.0
    replaces_below: float | None = field(default=None, kw_only=True)
    window: int | None = field(default=None, kw_only=True)
    bounds: T | None = field(default=None, kw_only=True)
    longest: int = field(default=0, kw_only=True)
    dropout: float = field(default=0.0, kw_only=True)
    seed: T | None = field(default=None, kw_only=True)

    def body(self: Attention[Tensor]) -> Tensor:
        if self.fp8_scales is None:
            weights = probabilities(self, self.q, self.k, self.replaces_below)
            weights = weights if self.seed is None else dropped(weights, self.seed, self.dropout)
            return _weigh(weights.to(self.v.dtype), self.v)
        of_q, of_k, of_v, of_weights = self.fp8_scales.unbind()
        queries = rounded(self.q, of_q, self.fp8_limit) * (of_q * of_k)
        weights = probabilities(self, queries, self.k.float(), self.replaces_below)
        weights = rounded(weights, of_weights, self.fp8_limit)
        return (_weigh(weights, self.v.float()) * (of_weights * of_v)).to(self.q.dtype)

    def empty_result(self: Attention[Tensor]) -> Tensor:
        return self.q.new_empty(*self.q.shape[:-1], self.v.shape[-1])

    @staticmethod
    def examples(draw: Numbers) -> list[Attention[Tensor]]:
        qkv = draw.heads(4, 3), draw.heads(2, 5), draw.heads(2, 5, 6)
        (q, k, v), bounds = [draw(1, 2, 5, 8) for _ in "qkv"], torch.tensor([0, 3, 5])
        return [
            Attention(*qkv, None, 0.3, True, None, None),
            Attention(*qkv, draw(2, 1, 3, 5) > 0, 0.3, False, None, None),
            Attention(*qkv, draw(1, 4, 1, 5), 0.3, False, 2.0, draw(4)),
            Attention(*qkv, None, 0.3, False, None, draw(2, 4, 3, 1)),
            Attention(q, k, v, None, 0.3, False, None, None, bounds=bounds, longest=3),
        ]


@define("attention_peaks")
class AttentionPeaks(FusedOp[T]):
    """For measuring: each query's largest attention weight."""

    q: T
    k: T
    mask: T | None
    scale: float
    causal: bool
    softcap: float | None
    sinks: T | None
    window: int | None = field(default=None, kw_only=True)
    bounds: T | None = field(default=None, kw_only=True)
    longest: int = field(default=0, kw_only=True)

    def body(self: AttentionPeaks[Tensor]) -> Tensor:
        return probabilities(self, self.q, self.k, None).amax(-1).float()

    def empty_result(self: AttentionPeaks[Tensor]) -> Tensor:
        return self.q.new_empty(self.q.shape[:-1], dtype=torch.float32)

    @staticmethod
    def examples(draw: Numbers) -> list[AttentionPeaks[Tensor]]:
        return [AttentionPeaks(draw.heads(4, 3), draw.heads(2, 5), None, 0.3, True, None, None)]


def probabilities(
    a: Attention[Tensor] | AttentionPeaks[Tensor],
    q: Tensor,
    k: Tensor,
    replaces_below: float | None,
    first: int = 0,
) -> Tensor:
    """The attention weights ``[B, H, Q, S]`` of these queries and keys, with a's settings.

    ``first`` is the place of the first query.
    """
    batch, heads, queries, width = q.shape
    keys = k.shape[2]
    scores = q.reshape(batch, k.shape[1], -1, width) @ k.transpose(2, 3)
    scores = masked_scores(a, scores.reshape(batch, heads, queries, keys), replaces_below, first)
    if a.sinks is not None:
        column = sink_column(a.sinks).to(scores.dtype).expand(batch, heads, queries, 1)
        scores = torch.cat([scores, column], -1)
    sees_nothing = scores.amax(-1, keepdim=True) == -torch.inf
    return scores.softmax(-1).masked_fill(sees_nothing, 0.0)[..., :keys]


def sink_column(sinks: Tensor) -> Tensor:
    return sinks.reshape(1, -1, 1, 1) if sinks.ndim == 1 else sinks


def _weigh(weights: Tensor, v: Tensor) -> Tensor:
    grouped = weights.reshape(*v.shape[:2], -1, v.shape[2]) @ v
    return grouped.reshape(*weights.shape[:-1], v.shape[-1])


def masked_scores(
    a: Attention[Tensor] | AttentionPeaks[Tensor],
    products: Tensor,
    replaces_below: float | None,
    first: int = 0,
) -> Tensor:
    """What the softmax is taken of, given the products ``[B, H, Q, S]`` of queries and keys."""
    scores = products.to(summing_dtype(products)) * a.scale
    if a.softcap is not None:
        scores = torch.tanh(scores / a.softcap) * a.softcap
    if a.mask is not None and a.mask.dtype == torch.bool:
        scores = scores.masked_fill(~a.mask, -torch.inf)
    elif a.mask is not None:
        if replaces_below is not None:
            scores = scores.masked_fill(a.mask <= replaces_below, 0.0)
        scores = scores + a.mask
    if a.causal:
        visible = causal_mask(scores.shape[2], scores.shape[3], scores.device, a.window, first)
        scores = scores.masked_fill(~visible, -torch.inf)
    if a.bounds is not None:
        numbers = segment_numbers(a.bounds, scores.shape[3])
        scores = scores.masked_fill(numbers[:, None] != numbers, -torch.inf)
    return scores


def segment_numbers(bounds: Tensor, tokens: int) -> Tensor:
    """Each token's segment, from 1. What lies past the last bound is one more."""
    places = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
    return torch.searchsorted(bounds, places, right=True)


def causal_mask(
    queries: int, keys: int, device: torch.device, window: int | None = None, first: int = 0
) -> Tensor:
    rows = torch.arange(first, first + queries, device=device).reshape(1, 1, queries, 1)
    columns = torch.arange(keys, device=device).reshape(1, 1, 1, keys)
    return columns <= rows if window is None else (columns <= rows) & (columns > rows - window)
