"""Multiplies a few rows by a checkpoint's fp8 weight, without expanding the weight.

The matrix engine needs both sides in fp8. So each row becomes several fp8 rows, the first its
rounded values and each next one what is still missing, and their products are summed. A step waits
for the weight's bytes, so the extra rows cost next to nothing, and no precision is lost.

The engine takes no scale for a block either. Those go into the rows, once per block of outputs.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gaudi_compile.ir import Spec
from gaudi_compile.ops import StoredLinear
from gaudi_compile.ops.fp8_casts import FP8
from gaudi_compile.targets.hpu import fp8
from gaudi_compile.targets.hpu.chip import fp8_range
from gaudi_compile.targets.hpu.small_ops import is_served

_TERMS = {torch.bfloat16: 2, torch.float32: 6}  # each gives four more bits
_LARGEST = 224.0  # within every chip's range, even after rounding
_MOST_ROWS = 256


def is_worth_it(call: StoredLinear[Tensor] | StoredLinear[Spec]) -> bool:
    """Expanding moves four more bytes for each entry of the weight. A prompt can afford that."""
    return is_served(call.x) and (_has_few_rows(call) or (call.may_round and not call.block))


def _has_few_rows(call: StoredLinear[Tensor] | StoredLinear[Spec]) -> bool:
    rows = math.prod(call.x.shape[:-1]) * _TERMS[call.x.dtype]
    return rows <= (2 * call.block[0] if call.block else _MOST_ROWS)


def is_rounded(call: StoredLinear[Tensor] | StoredLinear[Spec]) -> bool:
    """A prompt pays for each term, so in bf16 it is rounded as its checkpoint meant it to be."""
    return not _has_few_rows(call) and call.x.dtype == torch.bfloat16


def lower(call: StoredLinear[Tensor]) -> Tensor | None:
    if not is_worth_it(call):
        return None
    x, (outputs, width) = call.x, call.data.shape
    rows = x.reshape(1, -1, width).float()
    peak = rows.abs().amax(-1, keepdim=True)
    if is_rounded(call):
        unit = peak[0].clamp(min=2.0**-100) / _LARGEST
        rounded = fp8.cast(x.reshape(-1, width), unit, fp8_range())
        y = fp8.product(rounded, call.data, x.dtype, unit, call.scale, call.bias)
        return y.reshape(*x.shape[:-1], outputs)
    if call.block:
        y = torch.cat([_blocks(call, rows, peak, *part) for part in _runs(call, rows.shape[1])], 1)
    else:
        y = _product(rows, peak, call.data.unsqueeze(0), x.dtype)[0] * call.scale
    return (y if call.bias is None else y + call.bias).to(x.dtype).reshape(*x.shape[:-1], outputs)


def _runs(call: StoredLinear[Tensor], rows: int) -> list[tuple[int, int]]:
    """Ranges of blocks of outputs. The rows' copies for each are at most a quarter of the
    weight, and a last block that is short has a range of its own."""
    whole, rest = divmod(call.data.shape[0], call.block[0])
    step = max(call.data.shape[0] // (4 * rows * _TERMS[call.x.dtype]), 1)
    runs = [(first, min(first + step, whole)) for first in range(0, whole, step)]
    return runs + [(whole, whole + 1)] * bool(rest)


def _blocks(call: StoredLinear[Tensor], rows: Tensor, peak: Tensor, first: int, end: int) -> Tensor:
    (height, breadth), width = call.block, rows.shape[2]
    scales = call.scale[first:end].unsqueeze(1)
    spread = scales.unsqueeze(3).expand(-1, -1, -1, breadth).flatten(2)[..., :width]
    weights = call.data[first * height : end * height].unflatten(0, (end - first, -1))
    y = _product(rows * spread, peak * scales.abs().amax(-1, keepdim=True), weights, call.x.dtype)
    return y.transpose(0, 1).flatten(1)


def _product(rows: Tensor, peak: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """``rows @ weights.mT`` for a batch of each. ``peak`` bounds each row's magnitudes."""
    unit = peak.clamp(min=2.0**-100) / _LARGEST
    missing, terms = rows / unit, []
    for _ in range(_TERMS[dtype]):
        terms.append(missing.to(FP8))
        missing = (missing - terms[-1].float()) * 16
    parts = fp8.product(torch.cat(terms, 1), weights, torch.float32, 1.0, 1.0).chunk(len(terms), 1)
    return sum((part * 16.0**-index for index, part in enumerate(parts[1:], 1)), parts[0]) * unit
