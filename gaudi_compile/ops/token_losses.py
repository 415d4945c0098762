"""Cross-entropy for each row of logits, which never holds all of them in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define, summing_dtype

_MOST_PARTS, _LEAST_ENTRIES = 8, 2**19  # of a part


@define("token_losses", returns="Tensor[]")
class TokenLosses(FusedOp[T]):
    """``logits`` ``[N, V]`` and ``classes`` ``[N]`` give the losses and each row's logsumexp."""

    logits: T
    classes: T

    def body(self: TokenLosses[Tensor]) -> list[Tensor]:
        return self.in_parts(_rows_at_once(self.logits))

    def in_parts(self: TokenLosses[Tensor], rows: int) -> list[Tensor]:
        wide = summing_dtype(self.logits)
        totals = torch.cat([part.to(wide).logsumexp(1) for part in self.logits.split(rows)])
        return [totals - self.logits.gather(1, self.classes[:, None])[:, 0].to(wide), totals]

    def empty_result(self: TokenLosses[Tensor]) -> list[Tensor]:
        wide = summing_dtype(self.logits)
        return [self.logits.new_empty(self.classes.shape, dtype=wide) for _ in range(2)]

    @staticmethod
    def examples(draw: Numbers) -> list[TokenLosses[Tensor]]:
        return [TokenLosses(draw(5, 8).bfloat16(), draw.indices(8, 5))]


@define("token_losses_backward")
class TokenLossesBackward(FusedOp[T]):
    logits: T
    classes: T
    totals: T
    dy: T

    def body(self: TokenLossesBackward[Tensor]) -> Tensor:
        return self.in_parts(_rows_at_once(self.logits))

    def in_parts(self: TokenLossesBackward[Tensor], rows: int) -> Tensor:
        every = torch.arange(self.logits.shape[1], device=self.logits.device)

        def gradient(logits: Tensor, classes: Tensor, totals: Tensor, dy: Tensor) -> Tensor:
            chances = (logits.to(totals.dtype) - totals).exp()
            return (torch.where(every == classes, chances - 1, chances) * dy).to(logits.dtype)

        columns = (x[:, None].split(rows) for x in (self.classes, self.totals, self.dy))
        return torch.cat(list(map(gradient, self.logits.split(rows), *columns)))

    def empty_result(self: TokenLossesBackward[Tensor]) -> Tensor:
        return self.logits.new_empty(self.logits.shape)

    @staticmethod
    def examples(draw: Numbers) -> list[TokenLossesBackward[Tensor]]:
        return [TokenLossesBackward(draw(5, 8).bfloat16(), draw.indices(8, 5), draw(5), draw(5))]


def _rows_at_once(logits: Tensor) -> int:
    parts = min(max(logits.numel() // _LEAST_ENTRIES, 1), _MOST_PARTS)
    return max(-(-len(logits) // parts), 1)
