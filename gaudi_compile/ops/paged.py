"""Attention over a paged KV cache.

A *pool* ``[blocks * page, Hkv, D]`` holds one layer's keys or values for all requests. A step lists
``N`` of its blocks, by their numbers in ``blocks`` or else as the pool's first ``N``. Block ``i``
belongs to the row ``owners[i]``, or with -1 to none, and its first ``filled[i]`` slots count.
A pool holds only finite values, so a slot that does not count can be given a weight of zero.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field

import torch
from torch import Tensor

from gaudi_compile.ops.examples import FP8_LIMIT, Numbers
from gaudi_compile.ops.fp8_casts import rounded
from gaudi_compile.ops.library import FusedOp, T, define, summing_dtype

# Gives `x @ pages.mT` for a call's queries and keys, or `x @ pages` for its weights and values.
Product = Callable[["PagedAttention[Tensor]", Tensor, Tensor, bool], Tensor]


def pages_of(pool: Tensor, blocks: Tensor | None, count: int, page: int) -> Tensor:
    """``[N, page, Hkv, D]``. With no ``blocks`` it is a view."""
    pages = pool.unflatten(0, (-1, page))
    return pages[:count] if blocks is None else pages.index_select(0, blocks)


@define("read_pages")
class ReadPages(FusedOp[T]):
    """The listed blocks as the keys or values of one sequence: ``[1, Hkv, N * page, D]``."""

    pool: T
    blocks: T | None
    count: int
    page: int

    def body(self: ReadPages[Tensor]) -> Tensor:
        rows = pages_of(self.pool, self.blocks, self.count, self.page).flatten(0, 1)
        return rows.transpose(0, 1)[None].clone(memory_format=torch.contiguous_format)

    def empty_result(self: ReadPages[Tensor]) -> Tensor:
        _, heads, width = self.pool.shape
        return self.pool.new_empty(1, heads, self.count * self.page, width)

    @staticmethod
    def examples(draw: Numbers) -> list[ReadPages[Tensor]]:
        return [ReadPages(draw(20, 2, 8), blocks, 3, 4) for blocks in (None, draw.indices(5, 3))]


@define("page_mask")
class PageMask(FusedOp[T]):
    """The additive mask ``[1, 1, rows, N * page]`` by which each row sees its own slots."""

    owners: T
    filled: T
    rows: int
    page: int
    dtype: torch.dtype

    def body(self: PageMask[Tensor]) -> Tensor:
        visible = _owned(self.owners, self.rows)[:, :, None] & _counted(self.filled, self.page)
        hidden = self.owners.new_full((), torch.finfo(self.dtype).min, dtype=self.dtype)
        return torch.where(visible, 0.0, hidden).reshape(1, 1, self.rows, -1)

    def empty_result(self: PageMask[Tensor]) -> Tensor:
        slots = self.owners.shape[0] * self.page
        return self.owners.new_empty(1, 1, self.rows, slots, dtype=self.dtype)

    @staticmethod
    def examples(draw: Numbers) -> list[PageMask[Tensor]]:
        return [PageMask(draw.indices(3, 5) - 1, draw.indices(5, 5), 2, 4, draw.dtype)]


def _owned(owners: Tensor, rows: int) -> Tensor:
    return torch.arange(rows, device=owners.device)[:, None] == owners


def _counted(filled: Tensor, page: int) -> Tensor:
    return torch.arange(page, device=filled.device) < filled[:, None]


@define("paged_attention")
class PagedAttention(FusedOp[T]):
    """Each row's one query ``[B, H, D]`` attends to its own blocks, and gives ``[B, H, Dv]``.

    ``sinks`` is ``[H]``. A row that has no block gives zeros. The products of ``q2`` with the
    pool ``k2`` are added to those of ``q`` and ``k``, as latent attention needs.

    A pool in fp8 has a scale. ``rounding_scales`` has two more, with which the queries and the
    attention weights are then cast to fp8 too.
    """

    q: T
    k: T
    v: T
    blocks: T | None
    owners: T
    filled: T
    page: int
    scale: float
    softcap: float | None
    sinks: T | None
    k_scale: T | None = field(default=None, kw_only=True)
    v_scale: T | None = field(default=None, kw_only=True)
    q2: T | None = field(default=None, kw_only=True)
    k2: T | None = field(default=None, kw_only=True)
    rounding_scales: T | None = field(default=None, kw_only=True)
    fp8_limit: float = field(default=0.0, kw_only=True)

    def body(self: PagedAttention[Tensor]) -> Tensor:
        return block_by_block(self, plain_product)

    def empty_result(self: PagedAttention[Tensor]) -> Tensor:
        return self.q.new_empty(*self.q.shape[:2], self.v.shape[2])

    @staticmethod
    def examples(draw: Numbers) -> list[PagedAttention[Tensor]]:
        q, k, v = draw(3, 4, 8), draw(24, 2, 8), draw(24, 2, 6)
        owners, filled = torch.tensor([0, 1, -1, 0, 1]), torch.tensor([4, 4, 0, 2, 1])
        listed = draw.indices(6, 5), owners, filled, 4, 0.3
        latent, q2, k2 = draw(24, 1, 8), draw(3, 4, 2), draw(24, 1, 2)
        in_fp8 = draw.fp8(24, 2, 8), draw.fp8(24, 2, 6), *listed, None, None
        of_k, of_v, two = draw.scale(0.1), draw.scale(0.2), draw.scale(0.02, 2)
        return [
            PagedAttention(q, k, v, None, *listed[1:], None, None),
            PagedAttention(q, k, v, *listed, 2.0, draw(4)),
            PagedAttention(q, latent, latent, *listed, None, None, q2=q2, k2=k2),
            PagedAttention(q, *in_fp8, k_scale=of_k, v_scale=of_v),
            PagedAttention(
                q, *in_fp8, k_scale=of_k, v_scale=of_v, rounding_scales=two, fp8_limit=FP8_LIMIT
            ),
        ]


def plain_product(call: PagedAttention[Tensor], x: Tensor, pages: Tensor, of_keys: bool) -> Tensor:
    dtype, other = call.q.dtype, pages.mT if of_keys else pages
    if call.rounding_scales is None:
        return x.to(dtype) @ other.to(dtype)
    scale = call.rounding_scales[0 if of_keys else 1]
    return ((rounded(x, scale, call.fp8_limit) @ other.float()) * scale).to(dtype)


def block_by_block(call: PagedAttention[Tensor], product: Product) -> Tensor:
    """Each block is one entry of a batched matmul, so no shape depends on a request's length."""
    (rows, heads, _), count = call.q.shape, call.owners.shape[0]
    wide, owned = summing_dtype(call.q), _owned(call.owners, rows)
    row = call.owners.clamp(min=0)

    def pages(pool: Tensor) -> Tensor:
        return pages_of(pool, call.blocks, count, call.page).transpose(1, 2)

    def for_blocks(x: Tensor) -> Tensor:
        return x.index_select(0, row).unflatten(1, (call.k.shape[1], -1))

    def queries(q: Tensor) -> Tensor:
        """A product reads each row's once. It would carry one row's NaN to all the others."""
        spread = owned.T.to(q.dtype) @ q.nan_to_num(0.0, 0.0, 0.0).flatten(1)
        return spread.reshape(count, call.k.shape[1], -1, q.shape[2])

    keys = pages(call.k)
    scores = product(call, queries(call.q), keys, True).to(wide)
    scores = scores if call.k_scale is None else scores * call.k_scale
    if call.q2 is not None and call.k2 is not None:
        scores = scores + plain_product(call, queries(call.q2), pages(call.k2), True)
    scores = scores * call.scale
    if call.softcap is not None:
        scores = torch.tanh(scores / call.softcap) * call.softcap
    scores = torch.where(_counted(call.filled, call.page)[:, None, None], scores, -torch.inf)

    lowest = torch.finfo(wide).min
    peak = torch.where(owned[:, :, None], scores.amax(-1).flatten(1), lowest).amax(1)
    peak = peak.clamp(min=lowest) if call.sinks is None else torch.maximum(peak, call.sinks)
    weights = (scores - for_blocks(peak)[..., None]).exp()
    total = torch.where(owned[:, :, None], weights.sum(-1).flatten(1), 0.0).sum(1)
    total = total if call.sinks is None else total + (call.sinks - peak).exp()
    weights = (weights / for_blocks(total)[..., None]).nan_to_num(0.0, 0.0, 0.0)
    mixed = product(call, weights, keys if call.v is call.k else pages(call.v), False)
    result = (owned.to(mixed.dtype) @ mixed.reshape(count, -1)).reshape(rows, heads, -1)
    return result if call.v_scale is None else (result * call.v_scale).to(result.dtype)
