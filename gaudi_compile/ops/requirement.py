"""A condition on a call's inputs. A plan tests it before its program runs."""

from __future__ import annotations

import torch
from torch import Tensor

from gaudi_compile.errors import Unmet
from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define


@define("_assert_holds", can_be_traced=False)
class Requirement(FusedOp[T]):
    """Raises ``Unmet`` unless every entry of ``condition`` is true."""

    condition: T

    def body(self: Requirement[Tensor]) -> Tensor:
        if not self.condition.all():
            raise Unmet(
                "the inputs fail a check of their sizes, such as of features against tokens"
            )
        return self.empty_result()

    def empty_result(self: Requirement[Tensor]) -> Tensor:
        return self.condition.new_empty(0)

    @staticmethod
    def examples(draw: Numbers) -> list[Requirement[Tensor]]:
        return [Requirement(torch.ones(3, dtype=torch.bool))]
