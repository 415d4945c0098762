"""RMSNorm, rotary and the short convolution on Gaudi, and the one ATen op that needs care."""

from __future__ import annotations

import torch
from torch import Tensor

from gaudi_compile.ir import Spec
from gaudi_compile.ops import RmsNorm, Rope, ShortConv

CONV_WIDTH = 4  # the only one that Intel tests


def is_served(x: Tensor | Spec) -> bool:
    """Intel tests its fused ops in these two dtypes only."""
    return (
        x.device.type == "hpu" and x.dtype in (torch.float32, torch.bfloat16) and 0 not in x.shape
    )


def rms_norm(call: RmsNorm[Tensor]) -> Tensor | None:
    x, weight = call.x, call.weight
    if not is_served(x):
        return None
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    elif not is_served(weight):
        return None
    rows = x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1])
    # The result is fp32 if the two dtypes differ.
    return torch.ops.hpu.rms_norm(rows, weight, call.eps)[0].to(x.dtype).reshape(x.shape)


def rope(call: Rope[Tensor], kernel: str = "rotary_pos_embedding") -> Tensor | None:
    x, cos, sin = call.x, call.cos, call.sin
    if not is_served(x):
        return None
    cos, sin = torch.broadcast_tensors(cos, sin) if cos.shape != sin.shape else (cos, sin)
    if x.ndim not in (3, 4):  # Intel's own code passes no other rank
        x, cos, sin = (each.expand(x.shape).reshape(1, -1, x.shape[-1]) for each in (x, cos, sin))
    turned = getattr(torch.ops.hpu, kernel)(x, sin, cos, None, 0, int(call.pairs))  # sin first
    return turned if x is call.x else turned.reshape(call.x.shape)


def short_conv(call: ShortConv[Tensor]) -> Tensor:
    """The kernel's second result is the next past, which the model works out for itself."""
    given = (x.contiguous() for x in (call.x, call.rows_before, call.weight))
    return torch.ops.hpu.causal_conv1d_update(*given, call.bias, activation=call.silu)[0]


def permute(x: Tensor, order: list[int]) -> Tensor | None:
    """A permute of int64 leaves the recipe. One that moves only axes of size 1 is a reshape."""
    moved = [axis for axis in order if x.shape[axis] != 1]
    if x.dtype != torch.int64 or moved != sorted(moved):
        return None
    return x.reshape([x.shape[axis] for axis in order])
