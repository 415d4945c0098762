"""Turns a weight into fp8 as it is loaded, as a config would quantize it at the first call."""

from __future__ import annotations

from torch import Tensor

from gaudi_compile.compat.fakes import is_fake
from gaudi_compile.quant import scales, weights
from gaudi_compile.quant.checkpoint.weights import Weight
from gaudi_compile.quant.config import QuantConfig
from gaudi_compile.quant.measurements import Measurements
from gaudi_compile.quant.selection import Selector
from gaudi_compile.quant.tensor import Fp8Tensor, Usage
from gaudi_compile.quant.wrapper import PackedTensor


class Converter:
    """With no ``measured``, static scales for the inputs can be added later, by ``calibrated``."""

    def __init__(self, config: QuantConfig, chip: str, measured: Measurements | None) -> None:
        self.config, self._chip, self._measured = config, chip, measured
        self._selector, self._has_warned = Selector(config), False

    def takes(self, weight: Weight) -> bool:
        name, kind = weight.module_name, type(weight.module).__name__
        if not weight.can_be_packed or (self._measured and name not in self._measured):
            return False
        decide = self._selector.experts if weight.is_of_experts else self._selector.module
        return bool(decide(name, kind))

    def _config_for(self, weight: Weight) -> QuantConfig:
        config = self.config.for_module(weight.module_name, type(weight.module).__name__)
        # Experts with biases have the clamped SwiGLU.
        is_clamped = weight.is_of_experts and hasattr(weight.module, "down_proj_bias")
        return config.with_single_scales() if is_clamped else config

    def convert(self, weight: Weight, values: Tensor) -> Tensor:
        is_other_format = isinstance(values, PackedTensor) and not isinstance(values, Fp8Tensor)
        if is_other_format or not self.takes(weight):
            return values
        config, name, measured = self._config_for(weight), weight.module_name, self._measured
        if measured and not self._has_warned and not is_fake(values):
            self._has_warned = weights.warn_if_not_measured(measured, name, values)
        oriented = values.mT if weight.is_transposed else values
        data, scale = scales.quantize_weight(oriented, config, self._chip, name=name)
        limit = scales.fp8_max(config, self._chip)
        packed = Fp8Tensor(data, scale, values.dtype, fp8_max=limit)
        turned = packed.mT if weight.is_transposed else packed
        assert isinstance(turned, Fp8Tensor)
        return self.calibrated(weight, turned, measured)

    def calibrated(self, weight: Weight, held: Fp8Tensor, measured: Measurements | None) -> Tensor:
        config, name, peaks = self._config_for(weight), weight.module_name, []
        if config.method.constant:
            peaks = [0.0]
        elif measured and name in measured and not config.dynamic_quantization:
            is_second = weight.is_of_experts and weight.name.endswith("down_proj")
            peaks = measured.hidden_peaks(name, len(held)) if is_second else [measured.amax(name)]
        inputs = tuple(scales.activation_scale(peaks, config, self._chip).tolist())
        made_by = config.scale_method, scales.scale_chip(config, self._chip)
        return held.used_as(Usage(True, inputs, made_by=made_by))
