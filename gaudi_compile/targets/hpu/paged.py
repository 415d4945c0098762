"""``gaudi.paged_attention`` on Gaudi, which has no kernel for it. Its body is batched matmuls."""

from __future__ import annotations

import torch
from torch import Tensor

from gaudi_compile.ops import PagedAttention
from gaudi_compile.ops.paged import block_by_block
from gaudi_compile.passes.lower import known_value
from gaudi_compile.targets.hpu import fp8
from gaudi_compile.targets.hpu.small_ops import is_served


def lower(call: PagedAttention[Tensor]) -> Tensor | None:
    """With rounded queries, the matrix engine reads an fp8 pool as it is."""
    return (
        block_by_block(call, _in_fp8)
        if call.rounding_scales is not None and is_served(call.q)
        else None
    )


def _in_fp8(call: PagedAttention[Tensor], x: Tensor, pages: Tensor, of_keys: bool) -> Tensor:
    scales, dtype = known_value(call.rounding_scales), call.q.dtype
    assert isinstance(scales, tuple), "static scales are known to a card's program"
    scale = scales[0 if of_keys else 1]
    rows = fp8.cast(x.to(dtype), scale, call.fp8_limit)
    return torch.ops.hpu.fp8_gemm_v2.scalar(
        rows, False, pages, of_keys, None, dtype, scale, 1.0, None, False
    )
