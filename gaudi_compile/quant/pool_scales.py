"""Which layers of a paged cache hold fp8, and with what scales.

Pools are allocated before any graph is traced, so this answers as the passes would for a slab.
"""

from __future__ import annotations

from torch import nn

from gaudi_compile.compat.distributed import local
from gaudi_compile.quant import scales
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.selection import ATTENTION_PARTS, Selector, part_name
from gaudi_compile.quant.settings import measurements_of
from gaudi_compile.quant.tensor import Fp8Tensor

PARTS = ("k_cache", "v_cache")


def pool_scales(
    block: nn.Module, name: str, config: QuantConfig | None, chip: str
) -> list[float | None]:
    """For the keys and the values of the attention block at ``name``."""
    if config is not None:
        return [_by_config(name, part, config, chip) for part in PARTS]
    weights = (local(weight) for weight in block.parameters())
    stored = (w.usage.attention[1:] for w in weights if isinstance(w, Fp8Tensor) and w.usage)
    return list(next(filter(all, stored), (None, None)))


def _by_config(block: str, part: str, config: QuantConfig, chip: str) -> float | None:
    is_static = config.mode == "quantize" and not config.dynamic_quantization
    if not is_static or not Selector(config).part(block, part):
        return None
    measured, name = measurements_of(config), part_name(block, part)
    if measured and name not in measured and config.ignore_modules_wo_measures:
        return None
    own = config.for_module(name, ATTENTION_PARTS[part])
    return scales.activation_scale(measured.amax(name) if measured else 0.0, own, chip).item()
