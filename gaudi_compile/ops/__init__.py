"""``torch.ops.gaudi.*``: the device-neutral fused ops.

An op's plain PyTorch body is its specification. Every body has static shapes and no host reads,
so a target can trace it in place of a kernel that it lacks.
"""

from gaudi_compile.ops import (
    attention,
    checked_index,
    fp8,
    kv_append,
    moe,
    projections,
    rms_norm,
    rope,
)
from gaudi_compile.ops.library import BODIES, gaudi

__all__ = [
    "BODIES",
    "attention",
    "checked_index",
    "fp8",
    "gaudi",
    "kv_append",
    "moe",
    "projections",
    "rms_norm",
    "rope",
]
