"""The growth of a KV cache. ``passes/slabs.py`` turns it into a write to a slab."""

import torch
from torch import Tensor

from gaudi_compile.ops.library import define


def _result_like(past: Tensor | None, new: Tensor) -> Tensor:
    batch, heads, length, width = new.shape
    return new.new_empty(batch, heads, length + (0 if past is None else past.shape[2]), width)


@define(_result_like)
def kv_append(past: Tensor | None, new: Tensor) -> Tensor:
    """``past`` followed by ``new``, both ``[B, H, length, D]``; an empty cache has no ``past``."""
    return torch.cat([new] if past is None else [past, new], 2).contiguous()
