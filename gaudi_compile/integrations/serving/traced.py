"""The steps that Dynamo traces. Every size is a bucket already, and blocks go by their places.

A step's integers come in a few tables, so that few copies go to the device. The tokens of all its
requests form one sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.compat.module_calls import Path, call_part
from gaudi_compile.ops import gaudi

# The columns of the tokens' table. One of slots follows for each kind of layer.
ID, POSITION, REQUEST, KEY_OF, SLOT = range(5)
# The columns of a table of blocks. In a prefill, FILLED is the first of one position for each slot.
BLOCK, OWNER, FILLED = range(3)
NOBODY, NEVER = -1, 2**30  # an owner of padding, and the position of a slot that is not filled


@dataclass(eq=False)
class Pool:
    """One layer's keys or values, for all requests."""

    slots: Tensor  # [blocks * page, heads, width]
    scale: Tensor | None  # if they are in fp8
    limit: float

    def held(self, new: Tensor) -> Tensor:
        """Blocks are reused and requests share matmuls, so one request's NaN must not get in."""
        finite = new.nan_to_num(0.0, 0.0, 0.0)
        if self.scale is None:
            return finite.to(self.slots.dtype)
        return gaudi.quantize(finite, self.scale, self.limit)

    def write(self, slots: Tensor, held: Tensor) -> None:
        """Before any read in the same graph, or else ``hpu_backend`` copies the whole pool."""
        self.slots.index_copy_(0, slots, held[0].transpose(0, 1))

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Of slots. It reads before it writes, and so is not compiled."""
        slots = self.slots.view(torch.uint8) if self.slots.is_cpu else self.slots  # for fp8
        slots.index_copy_(0, targets, slots.index_select(0, sources))

    def real(self, held: Tensor, dtype: torch.dtype) -> Tensor:
        return (
            held.to(dtype) if self.scale is None else gaudi.dequantize(held, self.scale, [], dtype)
        )


@dataclass(eq=False)
class Pools:
    page: int
    dtype: torch.dtype  # the model's
    windows: Mapping[str, int | None]  # for each kind of layer, by transformers' name for it
    layers: Mapping[int, tuple[int, Pool, Pool]]  # each with the number of its kind


class _Cache:
    """What the model's layers get as their cache."""

    def __init__(self, pools: Pools, exchange: Callable[[int, Pool, Tensor], Tensor]) -> None:
        self._pools, self._exchange = pools, exchange

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object) -> Any:
        kind, of_keys, of_values = self._pools.layers[layer_idx]
        return self._exchange(kind, of_keys, keys), self._exchange(kind, of_values, values)


def prefill(
    module: Any,
    path: Path,
    pools: Pools,
    can_cut: bool,
    tokens: Tensor,
    cached: Sequence[Tensor],
    kept: Tensor,
) -> tuple[Tensor, Tensor]:
    """Runs of several requests' tokens attend to their cached blocks, and to themselves."""
    masks, position, request = [], tokens[:, POSITION, None], tokens[:, REQUEST, None]
    for window, blocks in zip(pools.windows.values(), cached, strict=True):
        owners = blocks[:, OWNER, None].expand(-1, pools.page).flatten()
        is_own = request == torch.cat([owners, tokens[:, KEY_OF]])
        distance = position - torch.cat([blocks[:, FILLED:].flatten(), tokens[:, POSITION]])
        visible = is_own & (distance >= 0) & (distance < (window or NEVER))
        masks.append(torch.where(visible, 0.0, -torch.inf).to(pools.dtype)[None, None])

    def exchange(kind: int, pool: Pool, new: Tensor) -> Tensor:
        blocks, held = cached[kind][:, BLOCK], pool.held(new)
        pool.write(tokens[:, SLOT + kind], held)
        old = gaudi.read_pages(pool.slots, blocks, blocks.shape[0], pools.page)
        return torch.cat([pool.real(old, new.dtype), pool.real(held, new.dtype)], 2)

    return _forward(module, path, pools, can_cut, tokens, masks, exchange, kept)


def decode(
    module: Any,
    path: Path,
    pools: Pools,
    can_cut: bool,
    tokens: Tensor,
    listed: Sequence[Tensor],
    in_order: Sequence[bool],
    is_verified: bool,
) -> tuple[Tensor, Tensor]:
    """One token of each request. A kind of layer that is ``in_order`` reads its first blocks.

    A padded row has no block, and may compute anything. For ``verify`` a real row stands in for it.
    """
    rows, page, real = tokens.shape[0], pools.page, tokens[:, REQUEST] if is_verified else None
    masks = [gaudi.page_mask(x[:, OWNER], x[:, FILLED], rows, page, pools.dtype) for x in listed]

    def exchange(kind: int, pool: Pool, new: Tensor) -> Tensor:
        new = new if real is None else new.index_select(2, real)
        pool.write(tokens[:, SLOT + kind], pool.held(new))
        blocks = None if in_order[kind] else listed[kind][:, BLOCK]
        return pool.real(
            gaudi.read_pages(pool.slots, blocks, listed[kind].shape[0], page), new.dtype
        )

    return _forward(module, path, pools, can_cut, tokens, masks, exchange, real)


def _forward(
    module: Any,
    path: Path,
    pools: Pools,
    can_cut: bool,
    tokens: Tensor,
    masks: list[Tensor],
    exchange: Callable[[int, Pool, Tensor], Tensor],
    kept: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Gives the logits of the ``kept`` tokens, or of all, and the greedy choice from each."""
    is_cut = kept is not None and can_cut
    logits = call_part(
        module,
        path,
        False,
        input_ids=tokens[None, :, ID],
        position_ids=tokens[None, :, POSITION],
        attention_mask=masks[0]
        if len(masks) == 1
        else dict(zip(pools.windows, masks, strict=True)),
        cache=_Cache(pools, exchange),
        use_cache=False,
        **({"logits_to_keep": kept} if is_cut else {}),
    ).logits[0]
    logits = logits if is_cut or kept is None else logits.index_select(0, kept)
    return logits, logits.argmax(-1)
