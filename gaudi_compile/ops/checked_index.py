"""A bounds check for the CPU target. It reads on the host, so it is never traced through."""

import torch
from torch import Tensor

from gaudi_compile.ops.library import define


@define(lambda index, *_: index.new_empty(index.shape), can_be_traced=False)
def checked_index(index: Tensor, size: int, wraps: bool) -> Tensor:
    """``index``, if every entry lies within an axis of ``size``; ``wraps`` allows negative ones."""
    if index.numel():
        low, high = (int(bound) for bound in torch.aminmax(index))
        if high >= size or low < -size * wraps:
            raise IndexError(f"index {high if high >= size else low} is out of bounds for the axis")
    return index.clone(memory_format=torch.contiguous_format)
