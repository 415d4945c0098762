"""``torch.ops.gaudi.*``: the device-neutral fused ops.

An op's plain PyTorch body is its specification. Every body has static shapes and no host reads,
so a target can trace it in place of a kernel that it lacks.
"""

from gaudi_compile.ops.attention import Attention, AttentionPeaks
from gaudi_compile.ops.attention_backward import AttentionBackward, AttentionForward
from gaudi_compile.ops.checked_index import CheckedIndex
from gaudi_compile.ops.collectives import AllGather, AllReduce
from gaudi_compile.ops.delta_rule import DeltaRule
from gaudi_compile.ops.dropout import Dropout
from gaudi_compile.ops.four_bit import PackedMoe, Unpack
from gaudi_compile.ops.fp8 import Dequantize, Fp8Moe, Fp8Projections, Quantize, StoredLinear
from gaudi_compile.ops.gradient import Gradient, StopGradient
from gaudi_compile.ops.kv_append import KvAppend
from gaudi_compile.ops.library import BODIES, FUSED, FusedOp, gaudi
from gaudi_compile.ops.moe import Moe, MoePeaks
from gaudi_compile.ops.moe_backward import MoeBackward
from gaudi_compile.ops.paged import PagedAttention, PageMask, ReadPages
from gaudi_compile.ops.projections import Projections
from gaudi_compile.ops.requirement import Requirement
from gaudi_compile.ops.rms_norm import RmsNorm, RmsNormBackward, RmsNormForward
from gaudi_compile.ops.rope import Rope, RopeBackward
from gaudi_compile.ops.short_conv import ShortConv
from gaudi_compile.ops.state_space import SelectiveScan, SsdScan
from gaudi_compile.ops.token_losses import TokenLosses, TokenLossesBackward
from gaudi_compile.ops.true_sizes import AtTrueSizes

EXPERTS = (Moe.op, Fp8Moe.op, PackedMoe.op)
SCANS = (DeltaRule.op, SsdScan.op, SelectiveScan.op)
RECURRENT = (*SCANS, ShortConv.op)  # each has the tokens on axis 1 of its first operand

__all__ = [
    "BODIES",
    "EXPERTS",
    "FUSED",
    "RECURRENT",
    "SCANS",
    "AllGather",
    "AllReduce",
    "AtTrueSizes",
    "Attention",
    "AttentionBackward",
    "AttentionForward",
    "AttentionPeaks",
    "CheckedIndex",
    "DeltaRule",
    "Dequantize",
    "Dropout",
    "Fp8Moe",
    "Fp8Projections",
    "FusedOp",
    "Gradient",
    "KvAppend",
    "Moe",
    "MoeBackward",
    "MoePeaks",
    "PackedMoe",
    "PageMask",
    "PagedAttention",
    "Projections",
    "Quantize",
    "ReadPages",
    "Requirement",
    "RmsNorm",
    "RmsNormBackward",
    "RmsNormForward",
    "Rope",
    "RopeBackward",
    "SelectiveScan",
    "ShortConv",
    "SsdScan",
    "StopGradient",
    "StoredLinear",
    "TokenLosses",
    "TokenLossesBackward",
    "Unpack",
    "gaudi",
]
