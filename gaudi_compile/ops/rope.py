"""Rotary position embedding."""

import torch
from torch import Tensor

from gaudi_compile.ops.library import define


@define(lambda x, *_: x.new_empty(x.shape))
def rope(x: Tensor, cos: Tensor, sin: Tensor, pairs: bool) -> Tensor:
    """``x * cos + r(x) * sin``, where r maps ``(a, b)`` to ``(-b, a)``.

    ``a`` and ``b`` are the halves of the last axis or, with ``pairs``, its neighbouring entries.
    The tables have x's dtype, rank and last axis, and broadcast elsewhere.
    """
    if pairs:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).reshape(x.shape)
    else:
        half = x.shape[-1] // 2
        turned = torch.cat([-x[..., half:], x[..., :half]], -1)
    return (x * cos + turned * sin).contiguous()
