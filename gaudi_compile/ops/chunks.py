"""What the scans share: a prompt is cut into chunks, which are all worked on at once.

No tensor has more than five axes, and every exponent is a decay, so that nothing overflows.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64


def chunk_size(length: int, most: int = CHUNK) -> int:
    """A power of two."""
    return min(most, 1 << (length - 1).bit_length())


def in_chunks(x: Tensor, size: int) -> Tensor:
    """From ``[B, T, H, D]`` to ``[B * H, chunks, size, D]``, with zeros after the last token."""
    batch, length, heads, width = x.shape
    x = x.transpose(1, 2)
    x = F.pad(x, (0, 0, 0, -length % size)) if length % size else x
    return x.reshape(batch * heads, -1, size, width)


def from_chunks(x: Tensor, batch: int, length: int) -> Tensor:
    rows, chunks, size, width = x.shape
    x = x.reshape(batch, rows // batch, chunks * size, width)
    return x[:, :, :length].transpose(1, 2).contiguous()


def pair_decays(total: Tensor) -> Tensor:
    """From the summed log decays ``[..., size, 1]``: at ``[i, j]``, what token i has of token j."""
    place = torch.arange(total.shape[-2], device=total.device)
    return torch.where(place[:, None] >= place, total - total.mT, -torch.inf).exp()


def states_before(
    times: Callable[[Tensor, Tensor], Tensor], factors: Tensor, terms: Tensor, first: Tensor
) -> tuple[Tensor, Tensor]:
    """The state before each step along axis 1, and after the last. ``first`` has that axis too.

    A step takes a state to ``times(factor, state) + term``. Neighbours are joined into one step, so
    the ops grow with the logarithm of the number of steps, and the work in proportion to it.
    """
    count = factors.shape[1]
    if count == 1:
        return first, times(factors, first) + terms
    if count % 2:
        before, last = states_before(times, factors[:, :-1], terms[:, :-1], first)
        return torch.cat([before, last], 1), times(factors[:, -1:], last) + terms[:, -1:]
    (factor, next_factor), (term, next_term) = (
        x.unflatten(1, (-1, 2)).unbind(2) for x in (factors, terms)
    )
    joined = times(next_factor, factor), times(next_factor, term) + next_term
    before, last = states_before(times, *joined, first)
    return torch.stack([before, times(factor, before) + term], 2).flatten(1, 2), last
