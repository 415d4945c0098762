"""Root-mean-square normalisation of the last axis."""

import torch
from torch import Tensor

from gaudi_compile.ops.library import define, summing_dtype


@define(lambda x, *_: x.new_empty(x.shape))
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, round_first: bool) -> Tensor:
    """``round_first`` rounds to x's dtype before multiplying by ``weight``, as well as after."""
    wide = x.to(summing_dtype(x))
    normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    if weight is not None:
        normed = (normed.to(x.dtype) if round_first else normed) * weight
    return normed.to(x.dtype).contiguous()
