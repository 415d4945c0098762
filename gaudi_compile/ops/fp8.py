"""fp8 casts, linear layers and experts. A scale ``s`` always means ``real = fp8 * s``.

``limit`` is the largest fp8 value of the chip. Products of fp8 values are summed in fp32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.ops.activations import activated
from gaudi_compile.ops.examples import FP8_LIMIT, Numbers
from gaudi_compile.ops.fp8_casts import FP8, Block, real_values, rounded, saturating_cast
from gaudi_compile.ops.library import FusedOp, T, define
from gaudi_compile.ops.moe import Moe, Routing, each_expert
from gaudi_compile.ops.projections import Projections


@define("quantize")
class Quantize(FusedOp[T]):
    x: T
    scale: T
    limit: float

    def body(self: Quantize[Tensor]) -> Tensor:
        return saturating_cast(self.x, self.scale, self.limit).contiguous()

    def empty_result(self: Quantize[Tensor]) -> Tensor:
        return self.x.new_empty(self.x.shape, dtype=FP8)

    @staticmethod
    def examples(draw: Numbers) -> list[Quantize[Tensor]]:
        return [Quantize(draw.heads(2, 3), draw.scale(0.5), FP8_LIMIT)]


@define("dequantize")
class Dequantize(FusedOp[T]):
    """``scale`` covers the leading axes or, if ``block`` is not empty, blocks of that size."""

    data: T
    scale: T
    block: Sequence[int]
    dtype: torch.dtype

    def body(self: Dequantize[Tensor]) -> Tensor:
        return real_values(self.data, self.scale, _block(self.block), self.dtype).contiguous()

    def empty_result(self: Dequantize[Tensor]) -> Tensor:
        return self.data.new_empty(self.data.shape, dtype=self.dtype)

    @staticmethod
    def examples(draw: Numbers) -> list[Dequantize[Tensor]]:
        return [Dequantize(draw.fp8(8, 6).T, draw.scale(0.5, 6), [], torch.bfloat16)]


def _block(block: Sequence[int]) -> Block | None:
    return (block[0], block[1]) if block else None


@define("fp8_projections", returns="Tensor[]")
class Fp8Projections(Projections[T]):
    """Linear layers with fp8 weights ``[out, in]`` that share one input, which is cast once.

    A weight's scale is 0-dim or ``[out]``, and ``x_scale`` is 0-dim or ``[..., 1]``.
    """

    scales: Sequence[T]
    x_scale: T
    limit: float

    def body(self: Fp8Projections[Tensor]) -> list[Tensor]:
        rows, results = rounded(self.x, self.x_scale, self.limit), []
        for weight, bias, scale in zip(self.weights, self.biases, self.scales, strict=True):
            y = (rows @ weight.float().t()) * self.x_scale * scale
            results.append((y if bias is None else y + bias).to(self.x.dtype))
        return results

    @staticmethod
    def examples(draw: Numbers) -> list[Projections[Tensor]]:
        layer = [draw.fp8(4, 8)], [draw(4)], [draw.scale(0.5)]
        return [Fp8Projections(draw.heads(2, 3), *layer, draw.scale(0.5), FP8_LIMIT)]


@define("fp8_moe")
class Fp8Moe(Moe[T]):
    """``moe`` with fp8 weights, whose scales are ``[E]``, ``[E, out]`` or per ``block``.

    With ``x_scale`` the input is cast to fp8, and so is each expert's hidden layer: by
    ``hidden_scale`` ``[E]``, or without it by each row's own range.
    """

    gate_up_scale: T
    down_scale: T
    x_scale: T | None
    hidden_scale: T | None
    fp8_limit: float
    block: Sequence[int]

    @staticmethod
    def like(moe: Moe[T], gate_up_scale: T, down_scale: T) -> Fp8Moe[T]:
        """``moe``, whose weights are fp8, with its activations left as they are."""
        operands: tuple[Any, ...] = (*moe.arguments, gate_up_scale, down_scale, None, None, 0.0, [])
        return Fp8Moe(*operands)

    def body(self: Fp8Moe[Tensor]) -> Tensor:
        to = Routing(self.ids, len(self.down))
        gate_up, down = (
            real_values(to.take(data), to.take(scale), _block(self.block), torch.float32)
            for data, scale in ((self.gate_up, self.gate_up_scale), (self.down, self.down_scale))
        )
        x, limit = self.x, self.fp8_limit
        x = x.float() if self.x_scale is None else rounded(x, self.x_scale, limit) * self.x_scale
        hidden = activated(
            each_expert(to.rows(x), gate_up, to.take(self.gate_up_bias)), *self.gating
        )
        if self.x_scale is not None:
            if self.hidden_scale is None:
                scale = (hidden.abs().amax(-1, keepdim=True) + 1e-8) / limit
            else:
                scale = to.take(self.hidden_scale).reshape(-1, 1, 1)
            hidden = rounded(hidden, scale, limit) * scale
        y = each_expert(hidden, down, to.take(self.down_bias))
        return to.mix(y, self.weights).to(self.x.dtype)

    @staticmethod
    def examples(draw: Numbers) -> list[Fp8Moe[Tensor]]:
        first, *_ = Moe.examples(draw)
        plain = replace(first, gate_up=draw.fp8(4, 12, 8), down=draw.fp8(4, 8, 6))
        stored = Fp8Moe.like(plain, draw.scale(0.1, 4), draw.scale(0.1, 4))
        scales = draw.scale(0.5), draw.scale(1.5, 4)
        return [
            stored,
            replace(stored, x_scale=scales[0], hidden_scale=scales[1], fp8_limit=FP8_LIMIT),
        ]


@define("stored_linear")
class StoredLinear(FusedOp[T]):
    """A linear layer whose weight a checkpoint holds in fp8.

    The input is exact, unless ``may_round`` says that the checkpoint was made for fp8 inputs.
    """

    x: T
    data: T
    scale: T
    block: Sequence[int]
    bias: T | None
    may_round: bool = False

    def body(self: StoredLinear[Tensor]) -> Tensor:
        weight = real_values(self.data, self.scale, _block(self.block), self.x.dtype)
        return F.linear(self.x, weight, self.bias).contiguous()

    def empty_result(self: StoredLinear[Tensor]) -> Tensor:
        return self.x.new_empty(*self.x.shape[:-1], self.data.shape[0])

    @staticmethod
    def examples(draw: Numbers) -> list[StoredLinear[Tensor]]:
        return [
            StoredLinear(draw.heads(2, 3), draw.fp8(6, 8), draw.scale(0.1, 2, 2), [4, 4], draw(6))
        ]
