"""The ops that exist only while a graph is differentiated and padded."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gaudi_compile.ops.library import FusedOp, T, define


@define("stop_gradient", can_be_traced=False)
class StopGradient(FusedOp[T]):
    """``x``, with no gradient flowing back to it. No pattern looks through it."""

    x: T

    def body(self: StopGradient[Tensor]) -> Tensor:
        return self.x.clone()


@define("gradient", returns="Tensor[]", can_be_traced=False)
class Gradient(FusedOp[T]):
    """The gradients of the ``wanted`` inputs of any op, from those of its results.

    The node's fact ``differentiated`` is a graph of that op alone, and ``text`` describes it.
    """

    cotangents: Sequence[T | None]
    inputs: Sequence[T]
    wanted: Sequence[int]
    text: str
