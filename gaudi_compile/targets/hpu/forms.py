"""The forms in which we call Gaudi's kernels. The self-check tries each one apart."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import fx

from gaudi_compile.compat.operators import OpOverload
from gaudi_compile.ir import Spec, spec
from gaudi_compile.ops import (
    FUSED,
    Attention,
    AttentionBackward,
    AttentionForward,
    Dequantize,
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
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.targets.hpu import attention, backward, four_bit, moe, stored_linear
from gaudi_compile.targets.hpu.small_ops import CONV_WIDTH, is_served

_CHEAP = 2**24  # entries in the weights of an example
_EXPERTS_BACKWARD = "mixture_of_experts_recomp_bwd.fused_weights"
_TRAINING = (
    AttentionForward, AttentionBackward, RmsNormForward, RmsNormBackward, RopeBackward, MoeBackward,
)  # fmt: skip


@dataclass(frozen=True)
class KernelForm:
    op: OpOverload
    kernel: str  # its name in torch.ops.hpu
    dtype: torch.dtype
    features: tuple[str, ...] = ()
    widths: tuple[int, ...] = ()  # the model's own, where trying them is cheap

    @property
    def is_fp8(self) -> bool:
        return "fp8" in self.kernel

    def __str__(self) -> str:
        details = [str(self.dtype).removeprefix("torch."), *self.features]
        return f"hpu.{self.kernel}({', '.join(details)})"


def _features(**flags: object) -> tuple[str, ...]:
    return tuple(name.replace("_", " ") for name, is_set in flags.items() if is_set)


def form_of(node: fx.Node) -> KernelForm | None:
    """The form that a fused op of a static graph uses; ``None`` if it uses no kernel."""
    likes, named = fx.map_arg((node.args, node.kwargs), spec)  # type: ignore[arg-type]
    call = FUSED[node.target](*likes, **named)
    if isinstance(call, Dequantize):
        kernel = _overload("cast_from_fp8", call.scale)
        return None if call.scale.shape else KernelForm(call.op, kernel, call.dtype)
    if isinstance(call, Unpack):
        features = _features(ordered=call.groups)
        unpacking = KernelForm(call.op, "convert_from_uint4", call.dtype, features)
        return unpacking if four_bit.unpacks(call) else None
    x = spec(node.args[0])
    form = functools.partial(KernelForm, call.op, dtype=x.dtype)
    if not is_served(x):
        return None
    if isinstance(call, _TRAINING):
        return _training_form(call)
    if isinstance(call, Quantize):
        return form(_overload("cast_to_fp8_v2", call.scale))
    if isinstance(call, RmsNorm) and (call.weight is None or is_served(call.weight)):
        features = _features(fp32_weight=call.weight and call.weight.dtype != x.dtype)
        return form("rms_norm", features=features, widths=x.shape[-1:])
    if isinstance(call, Rope):
        return form(
            "rotary_pos_embedding", features=_features(pairs=call.pairs), widths=x.shape[-1:]
        )
    if isinstance(call, ShortConv) and call.weight.shape[0] == CONV_WIDTH:
        features = _features(bias=call.bias, silu=call.silu)
        return form("causal_conv1d_update", features=features, widths=x.shape[-1:])
    if isinstance(call, Fp8Projections):
        features = _features(per_channel=call.scales[0].shape, per_token=call.x_scale.shape)
        kernel = _overload("fp8_gemm_v2", call.x_scale, call.scales[0])
        return form(kernel, features=features, widths=_if_cheap(call.weights[0].shape))
    if isinstance(call, StoredLinear) and stored_linear.is_worth_it(call):
        if stored_linear.is_rounded(call):
            return form(
                "fp8_gemm_v2", features=_features(many_rows=True, per_channel=call.scale.shape)
            )
        return form("fp8_gemm_v2.scalar", features=_features(stored_weight=True, blocks=call.block))
    if isinstance(call, PagedAttention) and call.rounding_scales is not None:
        return form("fp8_gemm_v2.scalar", features=("paged",))
    if isinstance(call, Attention) and (route := attention.route(call)):
        return _attention_form(call, route)
    if isinstance(call, Moe) and (name := moe.overload(call)):
        return _experts_form(call, name)
    return None


def _training_form(call: FusedOp[Spec]) -> KernelForm | None:
    if isinstance(call, Attention) and (route := backward.attention_route(call)):
        form = _attention_form(call, route)
        features = form.features + _features(dropout=call.dropout)
        return replace(form, op=AttentionBackward.op, kernel="sdpa_recomp_bwd", features=features)
    if isinstance(call, RmsNormForward | RmsNormBackward) and is_served(call.weight or call.x):
        x = call.x
        features = _features(fp32_weight=call.weight and call.weight.dtype != x.dtype)
        if isinstance(call, RmsNormForward):
            return KernelForm(call.op, "rms_norm", x.dtype, features, x.shape[-1:])
        return KernelForm(call.op, "rms_norm_backward", x.dtype, features, x.shape[-1:])
    if isinstance(call, RopeBackward):
        x, features = call.x, _features(pairs=call.pairs)
        return KernelForm(call.op, "rotary_pos_embedding_backward", x.dtype, features, x.shape[-1:])
    if isinstance(call, MoeBackward) and backward.serves_experts(call):
        widths = _if_cheap(call.down.shape[1:], copies=12)
        return KernelForm(call.op, _EXPERTS_BACKWARD, call.x.dtype, (call.activation,), widths)
    return None


def _experts_form(call: Moe[Spec], name: str) -> KernelForm:
    kernel, dtype = f"mixture_of_experts.{name}", call.x.dtype
    if isinstance(call, PackedMoe):
        if not moe.is_packed(name):  # it is expanded first
            return KernelForm(Moe.op, kernel, dtype, (call.activation,))
        features = (call.activation, *_features(zeros=call.down_zeros))
        return KernelForm(call.op, kernel, dtype, features, (four_bit.group_size(call) or 0,))
    widths = () if name.endswith("blockwise") else _if_cheap(call.down.shape[1:], copies=12)
    return KernelForm(call.op, kernel, dtype, (call.activation,), widths)


def _overload(kernel: str, *scales: Spec) -> str:
    return f"{kernel}.scalar" if all(scale.known_value is not None for scale in scales) else kernel


def _if_cheap(sizes: tuple[int, ...], copies: int = 1) -> tuple[int, ...]:
    return sizes if math.prod(sizes) * copies <= _CHEAP else ()


def _attention_form(call: Attention[Spec], route: attention.Route) -> KernelForm:
    heads, kv_heads = call.q.shape[1], call.k.shape[1]
    features = _features(
        grouped=kv_heads not in (1, heads),
        mask=call.mask and not route.key_channel,
        key_mask=route.key_channel,
        causal=call.causal,
        sinks=call.sinks,
        scores_first=route.scores_first,
    )
    kernel = "sdpa_recomp_fwd"
    if route.in_fp8 and call.fp8_scales:
        kernel = _overload("fp8_sdpa_recomp_fwd", call.fp8_scales)
    widths = (heads, kv_heads, call.q.shape[3], call.v.shape[3])
    return KernelForm(call.op, kernel, call.q.dtype, features, widths)


def catalogue(chip: str = "gaudi3", is_lazy: bool = False) -> Iterator[KernelForm]:
    """At least one form of every lowering that is used on this chip."""
    features: tuple[str, ...]
    for dtype in (torch.bfloat16, torch.float32):
        yield KernelForm(gaudi.rms_norm.default, "rms_norm", dtype)
        for pairs in ((), ("pairs",)):
            yield KernelForm(gaudi.rope.default, "rotary_pos_embedding", dtype, pairs)
        for features in (("causal",), ("mask",), ("grouped", "mask"), ("grouped", "mask", "sinks")):
            yield KernelForm(gaudi.attention.default, "sdpa_recomp_fwd", dtype, features)
        yield KernelForm(gaudi.moe.default, "mixture_of_experts.fused_weights", dtype, ("silu",))
        yield KernelForm(gaudi.short_conv.default, "causal_conv1d_update", dtype, ("bias", "silu"))
    dtype = torch.bfloat16
    for features in (("causal", "dropout"), ("grouped", "mask"), ("grouped", "key mask", "causal")):
        yield KernelForm(AttentionBackward.op, "sdpa_recomp_bwd", dtype, features)
    yield KernelForm(RmsNormForward.op, "rms_norm", dtype)
    yield KernelForm(RmsNormBackward.op, "rms_norm_backward", dtype)
    yield KernelForm(RopeBackward.op, "rotary_pos_embedding_backward", dtype)
    if not is_lazy:
        yield KernelForm(MoeBackward.op, _EXPERTS_BACKWARD, dtype, ("silu",))
    yield KernelForm(gaudi.rms_norm.default, "rms_norm", dtype, ("fp32 weight",))
    for features in (
        ("grouped", "key mask", "causal"),
        ("grouped", "key mask", "causal", "sinks"),
        ("grouped", "mask", "sinks", "scores first"),
    ):
        yield KernelForm(gaudi.attention.default, "sdpa_recomp_fwd", dtype, features)
    for ending in ("", ".scalar"):
        yield KernelForm(gaudi.quantize.default, f"cast_to_fp8_v2{ending}", dtype)
        yield KernelForm(gaudi.dequantize.default, f"cast_from_fp8{ending}", dtype)
    yield KernelForm(gaudi.fp8_projections.default, "fp8_gemm_v2.scalar", dtype)
    yield KernelForm(PagedAttention.op, "fp8_gemm_v2.scalar", dtype, ("paged",))
    features = ("stored weight", "blocks")
    yield KernelForm(gaudi.stored_linear.default, "fp8_gemm_v2.scalar", dtype, features)
    yield KernelForm(StoredLinear.op, "fp8_gemm_v2", dtype, ("many rows", "per channel"))
    for features in ((), ("ordered",)):
        yield KernelForm(Unpack.op, "convert_from_uint4", dtype, features)
    for features in (("grouped", "mask"), ("grouped", "key mask", "causal")):
        yield KernelForm(gaudi.attention.default, "fp8_sdpa_recomp_fwd.scalar", dtype, features)
    for features in ((), ("per channel",), ("per channel", "per token")):
        yield KernelForm(gaudi.fp8_projections.default, "fp8_gemm_v2", dtype, features)
    yield KernelForm(gaudi.attention.default, "fp8_sdpa_recomp_fwd", dtype, ("grouped", "mask"))
    forms = {
        "fused_weights": ["gelu_tanh", "relu"],
        "default": ["silu", "relu2(x)"],
        "bias_fused_weights": [CLAMPED_SWIGLU],
        "fp8_fused_weights": ["silu"],
        "fp8_fused_weights_dynamic": ["silu"],
        "fp8_fused_weights_blockwise": ["silu"],
        "bias_fp8_fused_weights": [CLAMPED_SWIGLU],
        "fp8_fused_weights_scalars": ["silu"],
        "bias_fp8_fused_weights_scalars": [CLAMPED_SWIGLU],
    }
    packed: list[tuple[str, ...]] = [
        ("mxfp4_fused_weights", "silu"),
        ("bias_mxfp4_fused_weights", CLAMPED_SWIGLU),
        ("int4_fused_weights", "silu"),
        ("int4_fused_weights", "silu", "zeros"),
    ]
    for name, *others in packed:
        if hasattr(getattr(torch.ops.hpu, "mixture_of_experts", None), name):
            yield KernelForm(PackedMoe.op, f"mixture_of_experts.{name}", dtype, tuple(others))
    if chip == "gaudi2":
        del forms["bias_fused_weights"]
    for name, activations in forms.items():
        op = gaudi.fp8_moe.default if "fp8" in name else gaudi.moe.default
        for activation in activations:
            yield KernelForm(op, f"mixture_of_experts.{name}", dtype, (activation,))
