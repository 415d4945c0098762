"""The short causal convolution that hybrid models apply to each channel by itself."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define, summing_dtype


@define("short_conv")
class ShortConv(FusedOp[T]):
    """x is ``[B, T, C]``, ``weight`` ``[W, C]``, and ``past`` the W - 1 rows before x, or zeros."""

    x: T
    past: T | None
    weight: T
    bias: T | None
    silu: bool

    @property
    def rows_before(self: ShortConv[Tensor]) -> Tensor:
        batch, _, channels = self.x.shape
        sizes = (batch, len(self.weight) - 1, channels)
        return self.x.new_zeros(sizes) if self.past is None else self.past

    def body(self: ShortConv[Tensor]) -> Tensor:
        rows, length = torch.cat([self.rows_before, self.x], 1), self.x.shape[1]
        weights = self.weight.to(summing_dtype(self.x))
        first, *rest = (rows[:, at : at + length] * w for at, w in enumerate(weights.unbind()))
        out = sum(rest, first if self.bias is None else first + self.bias)
        return (F.silu(out) if self.silu else out).to(self.x.dtype).contiguous()

    def empty_result(self: ShortConv[Tensor]) -> Tensor:
        return self.x.new_empty(self.x.shape)

    @staticmethod
    def examples(draw: Numbers) -> list[ShortConv[Tensor]]:
        return [
            ShortConv(draw(2, 5, 64), draw(2, 3, 64), draw(4, 64), draw(64), True),
            ShortConv(draw(2, 1, 64), None, draw(4, 64), None, False),
        ]
