"""The named scale methods of Intel Neural Compressor, as data."""

from __future__ import annotations

import json
from typing import Literal, NamedTuple

# "hw" rounds up to a scale that the chip applies at no cost; "unit" and "largest_hw" are constants.
Rounding = Literal["none", "pow2", "hw", "unit", "largest_hw"]


class ScaleMethod(NamedTuple):
    activations: Rounding
    weights: Rounding
    per_channel: bool = False  # a weight has one scale for each output channel
    optimised: bool = False  # a weight's scale is the candidate with the least squared error
    per_token: bool = False  # an activation has one scale for each row; dynamic only
    # The share of the fp8 range that the largest known magnitude is given.
    activation_backoff: float = 0.25
    weight_backoff: float = 0.5

    @property
    def text(self) -> str:
        """Its name, or else its fields in JSON."""
        return next((name for name, own in SCALE_METHODS.items() if own == self), json.dumps(self))

    @staticmethod
    def of(text: str) -> ScaleMethod:
        return SCALE_METHODS.get(text) or ScaleMethod(*json.loads(text))

    @property
    def constant(self) -> bool:
        return self.activations in ("unit", "largest_hw")

    @property
    def can_be_dynamic(self) -> bool:
        return self.activations in ("none", "pow2")


SCALE_METHODS: dict[str, ScaleMethod] = {
    "maxabs_hw": ScaleMethod("hw", "hw"),
    "maxabs_pow2": ScaleMethod("pow2", "pow2"),
    "maxabs_arbitrary": ScaleMethod("none", "none"),
    "unit_scale": ScaleMethod("unit", "unit"),
    "hw_aligned_single_scale": ScaleMethod("largest_hw", "largest_hw"),
    "maxabs_hw_opt_weight": ScaleMethod("hw", "hw", optimised=True),
    "maxabs_pow2_opt_weight": ScaleMethod("pow2", "pow2", optimised=True),
    "act_maxabs_hw_weights_pcs_maxabs_pow2": ScaleMethod("hw", "pow2", per_channel=True),
    "act_maxabs_pow2_weights_pcs_maxabs_pow2": ScaleMethod("pow2", "pow2", per_channel=True),
    "act_maxabs_hw_weights_pcs_opt_pow2": ScaleMethod(
        "hw", "pow2", per_channel=True, optimised=True
    ),
    "act_maxabs_pow2_weights_pcs_opt_pow2": ScaleMethod(
        "pow2", "pow2", per_channel=True, optimised=True
    ),
    "maxabs_pcs_pow2": ScaleMethod(
        "pow2", "pow2", per_channel=True, per_token=True, activation_backoff=0.5
    ),
    "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw": ScaleMethod(
        "pow2", "hw", per_token=True, activation_backoff=0.5
    ),
}
