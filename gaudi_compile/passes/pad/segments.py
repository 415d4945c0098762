"""Lays packed segments out for an attention kernel, which knows only masks.

The tokens are cut into chunks, each a *band* long, and no segment is longer than that. So a chunk's
keys all lie in it and its two neighbours, and the mask has three bands for each token.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

ONE_SEGMENT = 0  # as a band: no token is hidden from another
_FEW_TOKENS, _NARROWEST = 512, 64


def band_for(longest: int, tokens: int, bucket: int) -> int:
    """The bucket of the longest segment. It is that of the tokens where chunks would not pay."""
    if bucket <= _FEW_TOKENS:
        return bucket
    if longest >= tokens:
        return ONE_SEGMENT
    band = max(1 << (longest - 1).bit_length(), _NARROWEST)
    return band if 3 * band < bucket else bucket


def in_bands(
    attend: Callable[..., Tensor], q: Tensor, keyed: dict[str, Tensor], numbers: Tensor, band: int
) -> Tensor:
    """``attend`` takes q, a mask, and by name the tensors of ``keyed``, which have keys as rows."""
    tokens = len(numbers)
    if band >= tokens:
        return attend(q, (numbers[:, None] == numbers)[None, None], **keyed)
    chunks = -(-tokens // band)

    def cut(x: Tensor, reach: int) -> Tensor:
        """``[1, H, N, D]`` as ``[chunks, H, band, D]``, with so many more bands on each side."""
        edges = reach * band, (chunks + reach) * band - tokens
        rows = x[0].transpose(0, 1)
        before, after = (rows.new_zeros(count, *rows.shape[1:]) for count in edges)
        whole = torch.cat([before, rows, after]).unflatten(0, (-1, band)).transpose(1, 2)
        return torch.cat([whole[at : at + chunks] for at in range(2 * reach + 1)], 2)

    # No token is in segment 0, which ends at the first bound.
    own = F.pad(numbers, (band, (chunks + 1) * band - tokens)).reshape(-1, band)
    near = torch.cat([own[at : at + chunks] for at in range(3)], 1)
    mask = own[1:-1, None, :, None] == near[:, None, None]
    result = attend(cut(q, 0), mask, **{name: cut(x, 1) for name, x in keyed.items()})
    return result.transpose(0, 1).flatten(1, 2)[None, :, :tokens]
