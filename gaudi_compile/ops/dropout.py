"""Dropout as a function of a seed, so that a backward pass finds its mask again and stores none."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define

_BITS = 24


@define("dropout")
class Dropout(FusedOp[T]):
    """``seed`` is an int32 scalar. The op is linear in ``x``, so it is its own backward."""

    x: T
    seed: T
    p: float

    def body(self: Dropout[Tensor]) -> Tensor:
        return dropped(self.x, self.seed, self.p).contiguous()

    def empty_result(self: Dropout[Tensor]) -> Tensor:
        return self.x.new_empty(self.x.shape)

    @staticmethod
    def examples(draw: Numbers) -> list[Dropout[Tensor]]:
        return [Dropout(draw.heads(2, 3), torch.tensor(7, dtype=torch.int32), 0.25)]


def dropped(x: Tensor, seed: Tensor, p: float) -> Tensor:
    return torch.where(kept(x.shape, seed, p), x * survivors_gain(p), 0.0)


def survivors_gain(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def kept(shape: torch.Size, seed: Tensor, p: float) -> Tensor:
    """Whether each entry of a tensor of this shape survives."""
    sizes = (math.prod(shape[:-1]), *(shape[-1:] or (1,)))
    rows, columns = (torch.arange(n, dtype=torch.int32, device=seed.device) for n in sizes)
    bits = _mixed(_mixed(_mixed(rows) ^ seed).unsqueeze(1) ^ columns)
    return ((bits & (2**_BITS - 1)) >= round(p * 2**_BITS)).reshape(shape)


def _mixed(x: Tensor) -> Tensor:
    """A hash of 32 bits, with the constants of Chris Wellons' lowbias32. Products wrap around."""

    def folded(x: Tensor, shift: int) -> Tensor:
        return x ^ (torch.bitwise_right_shift(x, shift) & (2 ** (32 - shift) - 1))

    return folded(folded(folded(x, 16) * 0x7FEB352D, 15) * (0x846CA68B - 2**32), 16)
