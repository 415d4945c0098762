"""A small input for each form of each kernel.

Scales are never 1, and no two sizes are equal, so that a swapped or ignored argument shows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gaudi_compile.compat.trees import tree_leaves
from gaudi_compile.ops import (
    Attention,
    AttentionBackward,
    Dequantize,
    Fp8Moe,
    Fp8Projections,
    FusedOp,
    Moe,
    MoeBackward,
    PackedMoe,
    PagedAttention,
    Quantize,
    RmsNorm,
    RmsNormBackward,
    RmsNormForward,
    Rope,
    RopeBackward,
    ShortConv,
    StoredLinear,
    Unpack,
    gaudi,
)
from gaudi_compile.ops.activations import has_gate
from gaudi_compile.ops.examples import FP8_LIMIT, Numbers
from gaudi_compile.ops.four_bit import INT4, MXFP4
from gaudi_compile.targets.hpu.forms import KernelForm

_FORWARD_OF = {
    AttentionBackward.op: Attention.op,
    RmsNormForward.op: RmsNorm.op,
    RmsNormBackward.op: RmsNorm.op,
    RopeBackward.op: Rope.op,
    MoeBackward.op: Moe.op,
}


def example(form: KernelForm) -> FusedOp[Tensor]:
    """A call of ``form.op``, on the CPU. A scale that the form takes as a number says its value."""
    call = _call(form, Numbers(form.dtype))
    if "scalar" in form.kernel and form.op is not gaudi.stored_linear.default:
        for name, value in vars(call).items():
            for scale in tree_leaves(value) if "scale" in name else ():
                if isinstance(scale, Tensor):
                    vars(scale)["known_value"] = (
                        tuple(scale.tolist()) if scale.ndim else scale.item()
                    )
    return call


def _call(form: KernelForm, draw: Numbers) -> FusedOp[Tensor]:
    op, has = form.op, form.features.__contains__
    width = form.widths[-1] if form.widths else 64
    if op in _FORWARD_OF:
        return _for_training(form, draw, _call(replace(form, op=_FORWARD_OF[op]), draw))
    if op is Quantize.op:
        return Quantize(draw(2, 3, 5, width), draw.scale(0.02), FP8_LIMIT)
    if op is Dequantize.op:
        return Dequantize(draw.fp8(2, 3, 5, width), draw.scale(0.1), [], form.dtype)
    if op is RmsNorm.op:
        weight = draw(width, dtype=torch.float32 if has("fp32 weight") else None)
        return RmsNorm(draw(2, 5, width), weight, 0.5, False)
    if op is Rope.op:
        tables = draw(2, 1, 5, width), draw(2, 1, 5, width)
        return Rope(draw(2, 3, 5, width), *tables, has("pairs"))
    if op is ShortConv.op:
        weights = draw(4, width), draw(width) if has("bias") else None
        return ShortConv(draw(2, 5, width), draw(2, 3, width), *weights, has("silu"))
    if op is Fp8Projections.op:
        outputs = form.widths[0] if form.widths else 48
        layer = [draw.fp8(outputs, width)], [draw(outputs)]
        scale = draw.scale(0.02, *[outputs][: has("per channel")])
        x_scale = draw.scale(0.05, *(2, 5, 1) if has("per token") else ())
        return Fp8Projections(draw(2, 5, width), *layer, [scale], x_scale, FP8_LIMIT)
    if op is PagedAttention.op:
        return replace(PagedAttention.examples(draw)[-1], blocks=None)
    if op is Unpack.op:
        return Unpack.drawn_columns(draw, has("ordered"))
    if op is StoredLinear.op and has("many rows"):
        scale = draw.scale(0.02, *[48][: has("per channel")])
        return StoredLinear(draw(2, 70, width), draw.fp8(48, width), scale, [], draw(48), True)
    if op is StoredLinear.op:
        scale, block = (
            (draw.scale(0.02, 3, 2), [128, 128]) if has("blocks") else (draw.scale(0.02), [])
        )
        return StoredLinear(draw(2, 1, 200), draw.fp8(320, 200), scale, block, draw(320))
    return _attention(form, draw) if op is Attention.op else _experts(form, draw)


def _for_training(form: KernelForm, draw: Numbers, call: FusedOp[Tensor]) -> FusedOp[Tensor]:
    result, operands = call.body(), vars(call)
    assert isinstance(result, Tensor)
    dy = draw(*result.shape)
    if isinstance(call, Attention):
        dropping = replace(call, dropout=0.25 * ("dropout" in form.features))
        return AttentionBackward.after(dropping, [], dy)
    if isinstance(call, Moe):
        return MoeBackward(**operands, dy=dy, trains_experts=True)
    if isinstance(call, Rope):
        return RopeBackward(**operands)
    norm = RmsNormForward(**operands)
    is_forward = form.op is RmsNormForward.op
    return norm if is_forward else RmsNormBackward(norm.x, norm.weight, norm.body()[1], dy, True)


def _attention(form: KernelForm, draw: Numbers) -> Attention[Tensor]:
    has = form.features.__contains__
    heads, kv_heads, width, value_width = form.widths or (6, 3 if has("grouped") else 6, 64, 64)
    queries, keys = 1 if has("scores first") else 12, 12
    k, v = ((draw.fp8 if form.is_fp8 else draw)(2, kv_heads, keys, n) for n in (width, value_width))
    mask = draw(2, 1, queries, keys, spread=2) if has("mask") else None
    if mask is not None:
        mask[..., 7:] = -torch.inf
    if has("key mask"):  # left padding
        mask = torch.arange(keys, device="cpu") >= torch.tensor([3, 0], device="cpu").reshape(
            2, 1, 1, 1
        )
    sinks = draw(heads) + 3 if has("sinks") else None
    q, scale = draw(2, heads, queries, width), 1.6 / width**0.5
    call = Attention(q, k, v, mask, scale, has("causal"), None, sinks)
    if has("scores first") and sinks is None:
        call = replace(call, replaces_below=-torch.inf)
    scales = torch.tensor([0.05, 0.125, 0.2, 0.01], device="cpu")
    return replace(call, fp8_scales=scales, fp8_limit=FP8_LIMIT) if form.is_fp8 else call


def _experts(form: KernelForm, draw: Numbers) -> Moe[Tensor]:
    name, activation = form.kernel.partition(".")[2], form.features[0]
    if form.op is PackedMoe.op:
        (group,) = form.widths or (32,)
        form = replace(form, widths=(4 * group, 3 * group))
    count, tokens, (width, inner) = 4, 10, form.widths or (256, 128)
    # One id is out of range, as a padded token's is.
    ids = torch.tensor(list(itertools.permutations(range(count + 1), 2))[:tokens])
    shapes = [(count, (1 + has_gate(activation)) * inner, width), (count, width, inner)]
    spread = 1.6 / width**0.5
    gate_up, down = (draw.fp8(*s) if form.is_fp8 else draw(*s, spread=spread) for s in shapes)
    first, second = (draw(*s[:2]) if name.startswith("bias") else None for s in shapes)
    gating = (activation, name.startswith("bias") or name == "default", 1.3, 1.5)
    call = Moe(draw(tokens, width), ids, draw(tokens, 2), gate_up, down, first, second, *gating)
    if form.op is PackedMoe.op:
        layout, zeros = MXFP4 if MXFP4 in name else INT4, "zeros" in form.features
        packed = (Unpack.drawn(draw, layout, *s, group=group, zeros=zeros) for s in shapes)
        return PackedMoe.like(call, *packed)
    if not form.is_fp8:
        return call

    def with_scales(sizes: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Fp8Moe[Tensor]:
        return Fp8Moe.like(call, *(draw.scale(spread / 10, *sizes(shape)) for shape in shapes))

    if name.endswith("blockwise"):
        return replace(with_scales(lambda s: (count, s[1] // 128, s[2] // 128)), block=[128, 128])
    if name.endswith("dynamic"):
        return replace(
            with_scales(lambda s: s[:2]), x_scale=draw.scale(0.05, tokens, 1), fp8_limit=FP8_LIMIT
        )
    static = replace(with_scales(lambda s: s[:1]), fp8_limit=FP8_LIMIT)
    return replace(static, x_scale=draw.scale(0.05), hidden_scale=draw.scale(0.2, count))
