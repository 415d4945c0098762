"""A mixture of experts. The router and any shared experts stay outside."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from gaudi_compile.ops.activations import CLAMPED_SWIGLU, activated
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define, summing_dtype

Table = TypeVar("Table", Tensor, Tensor | None)
_GATHER_COST = 3  # a gathered expert is read, written and read again


@define("moe")
class Moe(FusedOp[T]):
    """The sum over k of ``weights[t, k]`` times expert ``ids[t, k]`` applied to ``x[t]``.

    x is ``[T, H]``, ``gate_up`` ``[E, 2I, H]``, or with no gate ``[E, I, H]``, and ``down``
    ``[E, H, I]``. An id outside 0 to E - 1 adds nothing.
    """

    x: T
    ids: T
    weights: T
    gate_up: T
    down: T
    gate_up_bias: T | None
    down_bias: T | None
    activation: str
    interleaved: bool
    alpha: float
    limit: float

    @property
    def gating(self) -> tuple[str, bool, float, float]:
        """The arguments of ``activated``."""
        return self.activation, self.interleaved, self.alpha, self.limit

    def body(self: Moe[Tensor]) -> Tensor:
        to = Routing(self.ids, len(self.down))
        return self.through(to, to.take(self.gate_up), to.take(self.down))

    def through(self: Moe[Tensor], to: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
        """The result, from the weights that ``to`` has taken."""
        z = each_expert(to.rows(self.x), gate_up, to.take(self.gate_up_bias))
        y = each_expert(activated(z, *self.gating), down, to.take(self.down_bias))
        return to.mix(y, self.weights).to(self.x.dtype)

    def empty_result(self: Moe[Tensor]) -> Tensor:
        return self.x.new_empty(self.x.shape)

    @staticmethod
    def examples(draw: Numbers) -> Iterable[Moe[Tensor]]:
        routing = draw(8, 5).T, draw.indices(4, 5, 2), draw(5, 2)
        tensors = *routing, draw(4, 12, 8), draw(4, 8, 6)
        few = draw(1, 8), draw.indices(9, 1, 2), draw(1, 2)
        return [
            Moe(*tensors, None, None, "silu", False, 1.7, 1.5),
            Moe(*tensors, draw(4, 12), draw(4, 8), CLAMPED_SWIGLU, True, 1.7, 1.5),
            Moe(*few, draw(8, 6, 8), draw(8, 8, 6), draw(8, 6), None, "relu2(x)", False, 0.0, 0.0),
        ]


@define("moe_peaks")
class MoePeaks(FusedOp[T]):
    """For measuring: the largest magnitude in each expert's hidden layer, over its own tokens."""

    x: T
    ids: T
    gate_up: T
    gate_up_bias: T | None
    activation: str
    interleaved: bool
    alpha: float
    limit: float

    def body(self: MoePeaks[Tensor]) -> Tensor:
        z = each_expert(self.x, self.gate_up, self.gate_up_bias)
        hidden = activated(z, self.activation, self.interleaved, self.alpha, self.limit)
        is_chosen = chosen_experts(self.ids, self.gate_up.shape[0]).any(-1)
        return torch.where(is_chosen, hidden.abs().amax(-1).float(), 0.0).amax(-1)

    def empty_result(self: MoePeaks[Tensor]) -> Tensor:
        return self.x.new_empty(self.gate_up.shape[0], dtype=torch.float32)

    @staticmethod
    def examples(draw: Numbers) -> list[MoePeaks[Tensor]]:
        moes = Moe.examples(draw)
        return [MoePeaks(m.x, m.ids, m.gate_up, m.gate_up_bias, *m.gating) for m in moes]


def each_expert(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Every expert's linear layer: a ``weight`` of ``[E, out, in]`` gives ``[E, T, out]``."""
    y = x @ weight.transpose(1, 2)
    return y if bias is None else y + bias.unsqueeze(1)


def chosen_experts(ids: Tensor, count: int) -> Tensor:
    """``[E, T, K]``: whether slot k of token t goes to expert e."""
    return ids.unsqueeze(0) == torch.arange(count, device=ids.device).reshape(-1, 1, 1)


class Routing:
    """How a plain body brings tokens and experts together, with static shapes.

    A few tokens each get a copy of their own experts. With more, every expert runs on every token.
    """

    def __init__(self, ids: Tensor, count: int) -> None:
        self._ids, self._count = ids, count
        self._gathers = gathers_experts(ids.numel(), count)

    def rows(self, x: Tensor) -> Tensor:
        if not self._gathers:
            return x
        return x.unsqueeze(1).expand(-1, self._ids.shape[1], -1).reshape(-1, 1, x.shape[1])

    def take(self, table: Table) -> Table:
        """From a tensor with an entry for each expert, what ``rows`` meet."""
        if not self._gathers or table is None or not table.ndim:
            return table
        index = self._ids.reshape(-1).clamp(0, self._count - 1)
        if table.ndim == 3 and table.mT.is_contiguous():
            return table.mT.index_select(0, index).mT
        return table.index_select(0, index)

    def mix(self, y: Tensor, weights: Tensor) -> Tensor:
        """Weigh and sum the experts' outputs, ignoring those not chosen."""
        ids, weights = self._ids, weights.to(summing_dtype(y))
        if self._gathers:
            exists = ((ids >= 0) & (ids < self._count)).unsqueeze(-1)
            weighted = y.reshape(*ids.shape, -1) * weights.unsqueeze(-1)
            return torch.where(exists, weighted, 0.0).sum(1)
        chosen = chosen_experts(ids, self._count)
        share = torch.where(chosen, weights, 0.0).sum(-1, keepdim=True)
        return torch.where(chosen.any(-1, keepdim=True), y * share, 0.0).sum(0)


def gathers_experts(choices: int, count: int) -> bool:
    return 0 < _GATHER_COST * choices <= count
