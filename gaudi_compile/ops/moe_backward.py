"""The backward op of a mixture of experts that have no biases."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from gaudi_compile.compat.pullback import pull_back
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import T, define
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
