"""Says why a fused op has no Gaudi kernel."""

from __future__ import annotations

from torch import fx

from gaudi_compile.compat.trees import tree_map_only
from gaudi_compile.ir import is_op, shape, spec
from gaudi_compile.ir.nodes import arguments, op_name
from gaudi_compile.ops import SCANS, PackedMoe, gaudi
from gaudi_compile.ops.activations import CLAMPED_SWIGLU
from gaudi_compile.targets.hpu import chip, four_bit, moe
from gaudi_compile.targets.hpu.sdpa import WIDEST_HEAD
from gaudi_compile.targets.hpu.small_ops import CONV_WIDTH, is_served

_PLAIN = "so every expert runs on every token, unless the tokens choose at most a third of them"


def why_no_kernel(node: fx.Node) -> str:
    """``node`` is a fused op for which ``form_of`` has found no kernel."""
    if is_op(node, *SCANS):
        return "Gaudi has none for a scan, which runs as matmuls and plain ops in the same program"
    a = arguments(node)
    if is_op(node, gaudi.unpack):
        return "Gaudi's op expands an int4 matrix of a linear layer, into float32 or bfloat16"
    if is_op(node, gaudi.packed_moe):
        call = PackedMoe(*tree_map_only(fx.Node, spec, node.args))
        reason = four_bit.why_no_kernel(call, moe.gated_activations())
        return f"{reason}, so plain ops expand them: the chosen ones, if those are at most a third"
    checked = [node.args[0], *([a["weight"]] if op_name(node).startswith("rms_norm") else [])]
    for like in (spec(x) for x in checked if x is not None and not is_served(spec(x))):
        if like.device.type != "hpu":
            return "its tensors are on the CPU"
        if 0 in like.shape:
            return "its input is empty"
        dtype = str(like.dtype).removeprefix("torch.")
        return f"the kernel takes float32 and bfloat16, and this is {dtype}"
    if is_op(node, gaudi.short_conv):
        return f"the kernel is known to work for a width of {CONV_WIDTH} only"
    if is_op(node, gaudi.moe) and a["activation"] == CLAMPED_SWIGLU and a["interleaved"]:
        return f"the kernel for these experts is reported to hang a Gaudi 2 except in fp8, {_PLAIN}"
    if is_op(node, gaudi.moe_backward):
        where = "in lazy mode" if chip.is_lazy() else f"for these {a['activation']} experts"
        return f"the kernel has no backward {where}, {_PLAIN}"
    if not op_name(node).startswith("attention"):
        form = "fp8 " * is_op(node, gaudi.fp8_moe) + a["activation"]
        return f"the kernel has no form for these {form} experts, {_PLAIN}"
    if a["softcap"] is not None:
        return "the kernel has no soft cap"
    width = max(shape(a["q"])[3], shape(a["v"])[3])
    if width <= WIDEST_HEAD:
        is_trained = not is_op(node, gaudi.attention) and a["dropout"] < 1
        return (
            "the kernel gives NaN for a mask of 2 GB"
            if is_trained
            else "the kernel drops weights only for its own backward"
        )
    return f"the kernel takes heads of up to {WIDEST_HEAD} entries, and these have {width}"
