"""Several linear layers that read one input, such as q, k and v."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.ops.library import define


@define(lambda x, weights, _: [x.new_empty(*x.shape[:-1], w.shape[0]) for w in weights])
def projections(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Tensor]:
    """The weights are the user's own, so merging the layers makes no second copy of them."""
    return [F.linear(x, w, bias).contiguous() for w, bias in zip(weights, biases, strict=True)]
