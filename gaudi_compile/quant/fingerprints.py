"""Enough of a weight to tell whether it is the one that was measured."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gaudi_compile.quant.tensor import Fp8Tensor

SIZE = 16
TOLERANCE = 0.1  # the same weight in another dtype, fp8 included, is closer than this


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    values: tuple[float, ...]

    def matches(self, other: Fingerprint) -> bool:
        if self.shape != other.shape or len(self.values) != len(other.values):
            return False
        return math.dist(self.values, other.values) <= TOLERANCE * math.hypot(*self.values)


@torch.no_grad()
def sample(weight: Tensor) -> Tensor:
    """Values spread over all rows and columns, of the first expert if there are several."""
    values = (weight[0] if weight.ndim == 3 else weight).detach()
    step = (values.numel() // SIZE + math.isqrt(values.numel()) // SIZE) | 1
    if isinstance(values, Fp8Tensor) and values.is_cpu:  # only these rows are expanded
        places = (divmod(at, values.shape[1]) for at in range(0, values.numel(), step)[:SIZE])
        return torch.cat([values[r : r + 1][0, c : c + 1] for r, c in places]).float()
    return values.flatten()[::step][:SIZE].float().clone()


def of(shape: tuple[int, ...], sampled: Tensor) -> Fingerprint:
    """Reads ``sampled`` from the device."""
    return Fingerprint(tuple(shape), tuple(sampled.cpu().nan_to_num().tolist()))
