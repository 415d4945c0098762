"""Root-mean-square normalisation of the last axis."""

from __future__ import annotations

import torch
from torch import Tensor

from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define, summing_dtype


@define("rms_norm")
class RmsNorm(FusedOp[T]):
    """``round_first`` rounds to x's dtype before multiplying by ``weight``, as well as after."""

    x: T
    weight: T | None
    eps: float
    round_first: bool

    def body(self: RmsNorm[Tensor]) -> Tensor:
        wide = self.x.to(summing_dtype(self.x))
        normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        if self.weight is not None:
            normed = (normed.to(self.x.dtype) if self.round_first else normed) * self.weight
        return normed.to(self.x.dtype).contiguous()

    def empty_result(self: RmsNorm[Tensor]) -> Tensor:
        return self.x.new_empty(self.x.shape)

    @staticmethod
    def examples(draw: Numbers) -> list[RmsNorm[Tensor]]:
        x = draw.heads(2, 3)
        return [RmsNorm(x, None, 1e-6, False), RmsNorm(x.bfloat16(), draw(8), 1e-6, True)]


@define("rms_norm_forward", returns="Tensor[]")
class RmsNormForward(RmsNorm[T]):
    """The result, and for the backward op each row's inverse root mean square."""

    def body(self: RmsNormForward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        wide = self.x.to(summing_dtype(self.x))
        inverse = torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        return [RmsNorm.body(self), inverse.contiguous()]

    def empty_result(self: RmsNormForward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        x = self.x
        return [x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=summing_dtype(x))]

    @staticmethod
    def examples(draw: Numbers) -> list[RmsNormForward[Tensor]]:  # type: ignore[override]
        return [RmsNormForward(**vars(call)) for call in RmsNorm.examples(draw)]


@define("rms_norm_backward", returns="Tensor[]")
class RmsNormBackward(FusedOp[T]):
    """The gradient of ``x``, and if it ``trains_weight`` that of ``weight``."""

    x: T
    weight: T | None
    inverse: T
    dy: T
    trains_weight: bool

    def body(self: RmsNormBackward[Tensor]) -> list[Tensor]:
        normed, dy = self.x * self.inverse, self.dy.to(self.inverse.dtype)
        scaled = dy if self.weight is None else dy * self.weight
        dx = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * self.inverse
        gradients = [dx.to(self.x.dtype).contiguous()]
        if self.trains_weight and self.weight is not None:
            gradients.append((dy * normed).reshape(-1, dy.shape[-1]).sum(0).to(self.weight.dtype))
        return gradients

    def empty_result(self: RmsNormBackward[Tensor]) -> list[Tensor]:
        trained = (self.x, self.weight)[: 1 + self.trains_weight]
        return [x.new_empty(x.shape) for x in trained if x is not None]

    @staticmethod
    def examples(draw: Numbers) -> list[RmsNormBackward[Tensor]]:
        return [
            RmsNormBackward(call.x, call.weight, call.body()[1], call.x + 1, bool(at))
            for at, call in enumerate(RmsNormForward.examples(draw))
        ]
