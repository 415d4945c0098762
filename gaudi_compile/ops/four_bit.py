"""Weights of four bits each, in the layouts that Gaudi's kernels read.

Codes lie along the last axis of ``data``, the first in the lowest bits of its word.

- ``MXFP4``: uint8 ``[..., out, in / 2]`` of E2M1 codes. ``scale`` is ``[..., out, groups]``, and
  its byte ``e`` means ``2 ** (e - 127)``.
- ``INT4``: int32 ``[..., out, in / 8]``, for ``(code - zero) * scale``. ``zeros`` has the shape of
  ``scale``; without it the codes are two's complement. A group is a run of inputs, unless
  ``groups`` ``[..., P, in]`` gives each input's group, for each of P equal runs of outputs.
- ``INT4_COLUMNS``: a linear layer's weight as int32 ``[in, out / 8]``. ``scale`` is
  ``[groups, out]``, ``zeros`` is packed as the data is, and ``groups`` is ``[in]``.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.ops.examples import Numbers
from gaudi_compile.ops.library import FusedOp, T, define
from gaudi_compile.ops.moe import Moe, Routing

MXFP4, INT4, INT4_COLUMNS = "mxfp4", "int4", "int4_columns"
MXFP4_GROUP = 32


def codes_per_word(dtype: torch.dtype) -> int:
    return 2 * dtype.itemsize


def _codes(words: Tensor) -> Tensor:
    """In int32, since Gaudi has no bitwise ops for uint8."""
    bits = 4 * codes_per_word(words.dtype)
    shifts = torch.arange(0, bits, 4, dtype=torch.int32, device=words.device)
    shifted = torch.bitwise_right_shift(words.to(torch.int32).unsqueeze(-1), shifts)
    return torch.bitwise_and(shifted, 15).flatten(-2)


def _e2m1(codes: Tensor) -> Tensor:
    """Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign."""
    size = torch.bitwise_and(codes, 7).float()
    size = torch.maximum(torch.maximum(size / 2, size - 2), 2 * size - 8)
    return torch.where(codes >= 8, -size, size)


def _spread(table: Tensor, groups: Tensor | None, width: int) -> Tensor:
    """From an entry for each group along the last axis, one for each input."""
    if groups is None:
        return table.unsqueeze(-1).expand(*table.shape, width // table.shape[-1]).flatten(-2)
    runs = table.unflatten(-2, (groups.shape[-2], -1))
    index = groups.long().unsqueeze(-2).expand(*runs.shape[:-1], width)
    return runs.gather(-1, index).flatten(-3, -2)


@define("unpack")
class Unpack(FusedOp[T]):
    """The values, computed in float32 and rounded once to ``dtype``."""

    data: T
    scale: T
    zeros: T | None
    groups: T | None
    layout: str
    dtype: torch.dtype

    def body(self: Unpack[Tensor]) -> Tensor:
        codes, scale, zeros, groups = _codes(self.data), self.scale.float(), self.zeros, self.groups
        if self.layout == INT4_COLUMNS:
            assert zeros is not None
            codes, scale, zeros = codes.mT, scale.mT, _codes(zeros).mT
            groups = None if groups is None else groups.unsqueeze(0)
        width = codes.shape[-1]
        if self.layout == MXFP4:
            values, scale = _e2m1(codes), (scale - 127).exp2()
        elif zeros is None:
            values = torch.where(codes >= 8, codes - 16, codes).float()
        else:
            values = codes.float() - _spread(zeros.float(), groups, width)
        values = (values * _spread(scale, groups, width)).to(self.dtype)
        return (values.mT if self.layout == INT4_COLUMNS else values).contiguous()

    def empty_result(self: Unpack[Tensor]) -> Tensor:
        *leading, words = self.data.shape
        width = words * codes_per_word(self.data.dtype)
        return self.data.new_empty(*leading, width, dtype=self.dtype)

    @staticmethod
    def drawn(draw: Numbers, layout: str, *sizes: int, group: int, zeros: bool) -> Unpack[Tensor]:
        """A weight ``[..., out, in]`` whose products with normal inputs are of about size 1."""
        *leading, width = sizes
        spread, per_group = 0.4 / width**0.5, (*leading, width // group)
        data = draw.indices(256, *leading, width // 2).to(torch.uint8)
        if layout == MXFP4:
            scale = (draw.scale(spread, *per_group).log2().round() + 127).to(torch.uint8)
            return Unpack(data, scale, None, None, layout, draw.dtype)
        scale = draw.scale(spread, *per_group).to(draw.dtype)
        middle = (draw.indices(4, *per_group) + 6).to(torch.bfloat16) if zeros else None
        return Unpack(data.view(torch.int32), scale, middle, None, layout, draw.dtype)

    @staticmethod
    def drawn_columns(draw: Numbers, is_ordered: bool) -> Unpack[Tensor]:
        def words(rows: int) -> Tensor:
            return draw.indices(256, rows, 24).to(torch.uint8).view(torch.int32)

        scale, groups = draw.scale(0.1, 4, 48).to(draw.dtype), draw.indices(4, 128).int()
        given = words(128), scale, words(4), groups if is_ordered else None
        return Unpack(*given, INT4_COLUMNS, draw.dtype)

    @staticmethod
    def examples(draw: Numbers) -> Iterator[Unpack[Tensor]]:
        yield Unpack.drawn(draw, MXFP4, 2, 6, 64, group=32, zeros=False)
        yield Unpack.drawn(draw, INT4, 6, 64, group=16, zeros=False)
        ordered = Unpack.drawn(draw, INT4, 6, 64, group=16, zeros=True)
        yield replace(ordered, groups=draw.indices(4, 2, 64).int())
        yield Unpack.drawn_columns(draw, is_ordered=True)


@define("packed_moe")
class PackedMoe(Moe[T]):
    """``moe`` whose two weights are the data of one layout, with that layout's other tensors."""

    gate_up_scale: T
    gate_up_zeros: T | None
    gate_up_groups: T | None
    down_scale: T
    down_zeros: T | None
    down_groups: T | None
    layout: str

    @staticmethod
    def like(moe: Moe[T], gate_up: Unpack[T], down: Unpack[T]) -> PackedMoe[T]:
        plain = replace(moe, gate_up=gate_up.data, down=down.data)
        operands: tuple[Any, ...]
        operands = (*plain.arguments, *gate_up.arguments[1:4], *down.arguments[1:4], down.layout)
        return PackedMoe(*operands)

    def expanded(self: PackedMoe[Tensor], to: Routing | None = None) -> Moe[Tensor]:
        """With the weights of all experts, or of those that ``to`` takes."""

        def values(*parts: Tensor | None) -> Tensor:
            data, scale, zeros, groups = (to.take(part) if to else part for part in parts)
            assert data is not None and scale is not None
            return Unpack(data, scale, zeros, groups, self.layout, self.x.dtype).body()

        gate_up = values(self.gate_up, self.gate_up_scale, self.gate_up_zeros, self.gate_up_groups)
        down = values(self.down, self.down_scale, self.down_zeros, self.down_groups)
        plain: Moe[Tensor] = Moe(*self.arguments[: len(fields(Moe))])
        return replace(plain, gate_up=gate_up, down=down)

    def body(self: PackedMoe[Tensor]) -> Tensor:
        to = Routing(self.ids, len(self.down))
        taken = self.expanded(to)
        return self.through(to, taken.gate_up, taken.down)

    @staticmethod
    def examples(draw: Numbers) -> Iterator[PackedMoe[Tensor]]:
        for layout, tokens in ((MXFP4, 5), (INT4, 1)):
            gate_up = Unpack.drawn(draw, layout, 8, 64, 32, group=32, zeros=True)
            down = Unpack.drawn(draw, layout, 8, 32, 32, group=32, zeros=True)
            routing = draw(tokens, 32), draw.indices(9, tokens, 2), draw(tokens, 2)
            moe = Moe(*routing, gate_up.data, down.data, None, None, "silu", False, 0.0, 0.0)
            yield PackedMoe.like(moe, gate_up, down)
