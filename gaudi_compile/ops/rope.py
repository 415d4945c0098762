"""Rotary position embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define


@define("rope")
class Rope(FusedOp[T]):
    """``x * cos + r(x) * sin``, where r maps ``(a, b)`` to ``(-b, a)``.

    ``a`` and ``b`` are the halves of the last axis or, with ``pairs``, its neighbouring entries.
    The tables have x's dtype, rank and last axis, and broadcast elsewhere.
    """

    x: T
    cos: T
    sin: T
    pairs: bool

    def body(self: Rope[Tensor]) -> Tensor:
        return (self.x * self.cos + _turned(self.x, self.pairs) * self.sin).contiguous()

    def empty_result(self: Rope[Tensor]) -> Tensor:
        return self.x.new_empty(self.x.shape)

    @staticmethod
    def examples(draw: Numbers) -> list[Rope[Tensor]]:
        tensors = draw.heads(2, 3), draw(2, 1, 3, 8), draw(2, 1, 3, 8)
        return [Rope(*tensors, pairs) for pairs in (False, True)]


@define("rope_backward")
class RopeBackward(Rope[T]):
    """``x`` is the gradient of the result, and the tables are those of the forward op."""

    def body(self: RopeBackward[Tensor]) -> Tensor:
        return (self.x * self.cos - _turned(self.x * self.sin, self.pairs)).contiguous()

    @staticmethod
    def examples(draw: Numbers) -> list[RopeBackward[Tensor]]:  # type: ignore[override]
        return [RopeBackward(**vars(call)) for call in Rope.examples(draw)]


def _turned(x: Tensor, pairs: bool) -> Tensor:
    if pairs:
        return torch.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)
