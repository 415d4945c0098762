"""RMSNorm and rotary on Gaudi, and the one ATen op that needs care."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def is_served(x: Any) -> bool:
    """Intel tests its fused ops in these two dtypes only. ``x`` is a tensor or a ``Spec``."""
    return (
        x.device.type == "hpu" and x.dtype in (torch.float32, torch.bfloat16) and 0 not in x.shape
    )


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, round_first: bool) -> Any:
    if not is_served(x):
        return NotImplemented
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    elif not is_served(weight):
        return NotImplemented
    rows = x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1])
    # The result is fp32 if the two dtypes differ.
    return torch.ops.hpu.rms_norm(rows, weight, eps)[0].to(x.dtype).reshape(x.shape)


def rope(x: Tensor, cos: Tensor, sin: Tensor, pairs: bool) -> Any:
    if not is_served(x):
        return NotImplemented
    cos, sin = torch.broadcast_tensors(cos, sin) if cos.shape != sin.shape else (cos, sin)
    return torch.ops.hpu.rotary_pos_embedding(x, sin, cos, None, 0, int(pairs))  # sin comes first


def permute(x: Tensor, order: list[int]) -> Any:
    """A permute of int64 leaves the recipe. One that moves only axes of size 1 is a reshape."""
    moved = [axis for axis in order if x.shape[axis] != 1]
    if x.dtype != torch.int64 or moved != sorted(moved):
        return NotImplemented
    return x.reshape([x.shape[axis] for axis in order])
