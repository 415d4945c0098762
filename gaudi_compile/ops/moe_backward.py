"""The backward op of a mixture of experts that have no biases."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from gaudi_compile.compat.pullback import eager_pullback, pull_back
from gaudi_compile.ops.activations import activated
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import T, define, summing_dtype
from gaudi_compile.ops.moe import Moe

NAMES = ("x", "weights", "gate_up", "down")  # of the operands that can get a gradient


@define("moe_backward", returns="Tensor[]")
class MoeBackward(Moe[T]):
    """The gradients of ``x`` and ``weights``, and if it ``trains_experts`` of the two matrices."""

    dy: T
    trains_experts: bool

    @property
    def trained(self) -> list[T]:
        return [getattr(self, name) for name in NAMES[: 4 if self.trains_experts else 2]]

    def body(self: MoeBackward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        def forward(ids: Tensor, *tensors: Tensor) -> Tensor:
            return Moe.body(replace(self, ids=ids, **dict(zip(NAMES, tensors, strict=True))))  # type: ignore[arg-type]

        given = [self.ids, *(getattr(self, name) for name in NAMES)]
        return pull_back(forward, given, range(1, 1 + len(self.trained)), [self.dy])

    def empty_result(self: MoeBackward[Tensor]) -> list[Tensor]:  # type: ignore[override]
        return [x.new_empty(x.shape) for x in self.trained]

    @staticmethod
    def examples(draw: Numbers) -> list[MoeBackward[Tensor]]:
        call, *_ = Moe.examples(draw)
        return [MoeBackward(**vars(call), dy=draw(5, 8), trains_experts=x) for x in (False, True)]


@define("moe_backward_by_expert", returns="Tensor[]", can_be_traced=False)
class MoeBackwardByExpert(MoeBackward[T]):
    """Each expert takes only its own tokens. Their number is read on the host, as a CPU can."""

    def body(self: MoeBackwardByExpert[Tensor]) -> list[Tensor]:  # type: ignore[override]
        wide = summing_dtype(self.x)
        dx, of_weights = (x.new_zeros(x.shape, dtype=wide) for x in (self.x, self.weights))
        of_experts = [x.new_zeros(x.shape) for x in self.trained[2:]]
        for expert in range(len(self.down)):
            rows, slots = (self.ids == expert).nonzero().T
            if not len(rows):
                continue
            x, dy, gate_up, down = (
                each.to(wide)
                for each in (self.x[rows], self.dy[rows], self.gate_up[expert], self.down[expert])
            )
            share = self.weights[rows, slots, None].to(wide)
            hidden, pull = eager_pullback(lambda z: activated(z, *self.gating), x @ gate_up.T)
            of_hidden = dy @ down
            of_weights[rows, slots] = (of_hidden * hidden).sum(-1)
            of_both = pull(of_hidden * share)
            dx.index_add_(0, rows, of_both @ gate_up)
            if self.trains_experts:
                of_experts[0][expert], of_experts[1][expert] = (
                    of_both.T @ x,
                    dy.T @ (hidden * share),
                )
        return [dx.to(self.x.dtype), of_weights.to(self.weights.dtype), *of_experts]

    @staticmethod
    def examples(draw: Numbers) -> list[MoeBackward[Tensor]]:
        return [MoeBackwardByExpert(**vars(call)) for call in MoeBackward.examples(draw)]
