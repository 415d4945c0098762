"""Packs a model that has no weights as its checkpoint would be, so that its sizes are the same."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gaudi_compile.ops import Unpack
from gaudi_compile.ops.four_bit import INT4, INT4_COLUMNS, MXFP4
from gaudi_compile.ops.fp8_casts import FP8
from gaudi_compile.quant import layout
from gaudi_compile.quant.checkpoint.converting import Converter
from gaudi_compile.quant.checkpoint.schemes import Group, Scheme
from gaudi_compile.quant.checkpoint.weights import Weight, weights_of
from gaudi_compile.quant.four_bit import FourBitTensor
from gaudi_compile.quant.scales import FP8_MAX
from gaudi_compile.quant.tensor import Fp8Tensor, Usage
from gaudi_compile.quant.wrapper import PackedTensor


def pack(model: nn.Module, scheme: Scheme | None, converter: Converter | None, chip: str) -> None:
    """The model's tensors are fake."""
    weights = [weight for weight in weights_of(model) if weight.can_be_packed]
    if scheme:
        scheme.expect(list(map(_name_in_files, weights)))
    for weight in weights:
        values = weight.shard
        if scheme and (group := scheme.group_of(_name_in_files(weight))):
            oriented = values.mT if weight.is_transposed else values
            held = (
                _fp8(oriented, group, chip) if group.kind == "fp8" else _four_bits(oriented, group)
            )
            values = held.mT if weight.is_transposed else held
            if isinstance(values, Fp8Tensor):
                values = values.used_as(_usage(group, scheme))
        values = converter.convert(weight, values) if converter else values
        if isinstance(values, PackedTensor):
            weight.replace(values)


def _name_in_files(weight: Weight) -> str:
    """There each expert is a module."""
    if not weight.is_of_experts:
        return weight.module_name
    return f"{weight.module_name}.0.{weight.holders[0][1].replace('gate_up', 'up')}"


def _usage(group: Group, scheme: Scheme) -> Usage:
    cache = 1.0 if scheme.has_fp8_cache else None
    return Usage(group.inputs != "exact", (1.0,) * (group.inputs == "static"), (None, cache, cache))


def _fp8(like: Tensor, group: Group, chip: str) -> Tensor:
    sizes = tuple(like.shape[: -1 if group.per_channel else -2])
    sizes = layout.block_scale_shape(like.shape, group.block) if group.block else sizes
    parts = like.new_empty(like.shape, dtype=FP8), like.new_empty(sizes, dtype=torch.float32)
    return Fp8Tensor(*parts, like.dtype, fp8_max=FP8_MAX[chip], block=group.block)


def _four_bits(like: Tensor, group: Group) -> Tensor:
    def blank(dtype: torch.dtype, *sizes: int) -> Tensor:
        return like.new_empty(sizes, dtype=dtype)

    *leading, width = like.shape
    count = -(-width // group.block[1]) if group.block else 1
    if group.kind == "mxfp4":
        parts = blank(torch.uint8, *leading, width // 2), blank(torch.uint8, *leading, count)
        return FourBitTensor(Unpack(*parts, None, None, MXFP4, like.dtype))
    is_ordered = group.is_ordered or width % count
    if like.ndim == 2 and len(like) % 8 == 0:
        data, zeros = (blank(torch.int32, rows, len(like) // 8) for rows in (width, count))
        order = blank(torch.int32, width) if is_ordered else None
        scale = blank(torch.bfloat16, count, len(like))
        return FourBitTensor(Unpack(data, scale, zeros, order, INT4_COLUMNS, like.dtype), True)
    data, scale = blank(torch.int32, *leading, width // 8), blank(torch.bfloat16, *leading, count)
    order = blank(torch.int32, *leading[:-1], 1, width) if is_ordered else None
    middles = torch.empty_like(scale) if group.has_zeros else None
    return FourBitTensor(Unpack(data, scale, middles, order, INT4, like.dtype))
