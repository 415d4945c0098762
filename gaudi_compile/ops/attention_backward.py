"""Attention that is trained: a forward op that keeps what its backward op needs, and that op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace

import torch
from torch import Tensor

from gaudi_compile.ops.attention import Attention, probabilities
from gaudi_compile.ops.dropout import kept, survivors_gain
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import T, define, summing_dtype

_MOST_BLOCKS, _LEAST_QUERIES = 4, 64  # of a block


@define("attention_forward", returns="Tensor[]")
class AttentionForward(Attention[T]):
    """The result, two float32 statistics ``[B, H, Q, 1]``, and an int32 seed ``[1]``.

    The last three are for a kernel's own backward op, and mean nothing to any other. Here they are
    zeros. There is no soft cap and no sink.
    """

    def body(self: AttentionForward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        return self.with_blanks(Attention.body(self))

    def with_blanks(self: AttentionForward[Tensor], result: Tensor) -> list[Tensor]:
        rows = (self.q.new_zeros(*self.q.shape[:3], 1, dtype=torch.float32) for _ in range(2))
        return [result, *rows, self.q.new_zeros(1, dtype=torch.int32)]

    def empty_result(self: AttentionForward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        return self.with_blanks(Attention.empty_result(self))

    @staticmethod
    def examples(draw: Numbers) -> list[AttentionForward[Tensor]]:  # type: ignore[override]
        calls = [AttentionForward(**vars(call)) for call in Attention.examples(draw)[:2]]
        return [*calls, replace(calls[0], dropout=0.25, seed=torch.tensor(7, dtype=torch.int32))]


@define("attention_backward", returns="Tensor[]")
class AttentionBackward(Attention[T]):
    """The gradients of q, k and v. ``kept`` are the forward op's results, and ``dy`` a gradient."""

    dy: T = field(kw_only=True)
    kept: Sequence[T] = field(kw_only=True)

    @classmethod
    def after(cls, call: Attention[T], kept: Sequence[T], dy: T) -> AttentionBackward[T]:
        return cls(**vars(call), dy=dy, kept=kept)

    def body(self: AttentionBackward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        """In blocks of queries, which under the causal rule skip the later keys."""
        queries = self.q.shape[2]
        step = max(-(-queries // _MOST_BLOCKS), _LEAST_QUERIES)
        blocks = [_block(self, at, min(at + step, queries)) for at in range(0, queries, step)]
        dq, dk, dv = zip(*blocks, strict=True)
        sums = torch.cat(dq, 2), sum(dk[1:], dk[0]), sum(dv[1:], dv[0])
        return [gradient.to(self.q.dtype).contiguous() for gradient in sums]

    def empty_result(self: AttentionBackward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        return [x.new_empty(x.shape) for x in (self.q, self.k, self.v)]

    @staticmethod
    def examples(draw: Numbers) -> list[AttentionBackward[Tensor]]:  # type: ignore[override]
        calls = AttentionForward.examples(draw)
        return [AttentionBackward.after(x, x.body(), draw.heads(4, 3, 6)) for x in calls]


def _block(a: AttentionBackward[Tensor], first: int, end: int) -> tuple[Tensor, Tensor, Tensor]:
    """What these queries add to the three gradients."""
    wide, all_keys = summing_dtype(a.q), a.k.shape[2]
    keys = min(end, all_keys) if a.causal else all_keys
    q, dy = (x[:, :, first:end].to(wide) for x in (a.q, a.dy))
    k, v = (x[:, :, :keys].to(wide) for x in (a.k, a.v))
    mask = a.mask
    if mask is not None:
        mask = (mask if mask.shape[2] == 1 else mask[:, :, first:end])[..., :keys]

    def by_group(x: Tensor) -> Tensor:
        return x.reshape(*k.shape[:2], -1, x.shape[3])

    weights = used = probabilities(replace(a, mask=mask), q, k, a.replaces_below, first)
    of_weights = (by_group(dy) @ v.mT).reshape(weights.shape)
    if a.seed is not None:
        survives = kept(torch.Size([*a.q.shape[:3], all_keys]), a.seed, a.dropout)
        gain = survives[:, :, first:end, :keys] * survivors_gain(a.dropout)
        used, of_weights = weights * gain, of_weights * gain
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * a.scale
    if a.replaces_below is not None and mask is not None and mask.dtype != torch.bool:
        of_scores = of_scores.masked_fill(mask <= a.replaces_below, 0.0)
    dq = (by_group(of_scores) @ k).reshape(q.shape)
    dk, dv = by_group(of_scores).mT @ by_group(q), by_group(used).mT @ by_group(dy)
    dk, dv = (torch.nn.functional.pad(x, (0, 0, 0, all_keys - keys)) for x in (dk, dv))
    return dq, dk, dv
