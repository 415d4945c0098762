"""One call of Gaudi's attention kernel, with the ways round its limits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gaudi_compile.passes.lower import known_value
from gaudi_compile.report.events import warn_once
from gaudi_compile.targets.hpu import fp8

# The kernel works in slices, and a slice that is all -inf breaks its softmax. Keys that are merely
# very unlikely and keys that do not exist stay apart, for rows in which nothing is likely.
# Both outweigh any score that is not itself close to overflowing, and leave room to be doubled.
UNLIKELY, ABSENT = -(2.0**124), -(2.0**126)
WIDEST_HEAD = 576
MASK_PLANE_BYTES = 2**31  # from here on the kernel gives NaN
LONG_CONTEXT = 16384  # at twice this, retrieval is reported to fail with the fast softmax


@dataclass(frozen=True)
class Fp8Scales:
    q: fp8.Scale
    k: fp8.Scale
    v: fp8.Scale
    weights: fp8.Scale
    limit: float

    @classmethod
    def of(cls, scales: Tensor, limit: float) -> Fp8Scales:
        known = known_value(scales)
        q, k, v, weights = known if isinstance(known, tuple) else scales.unbind()
        return cls(q, k, v, weights, limit)

    def for_weights_up_to_one(self) -> Fp8Scales:
        """The weights were measured beside a sink, and are larger without it."""
        least = 2.0**-4 if self.limit < 256 else 2.0**-8  # aligned scales, whose range covers 1
        if isinstance(self.weights, Tensor):
            return replace(self, weights=self.weights.clamp(min=least))
        return replace(self, weights=max(self.weights, least))


@dataclass(frozen=True)
class Sdpa:
    """q, k and v have four axes, and ``mask`` is additive and finite."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float
    causal: bool

    def _full_mask(self) -> Tensor | None:
        """Intel tests masks with the full batch, and per head only with all queries."""
        if (mask := self.mask) is None:
            return None
        rows = self.q.shape[2] if mask.shape[1] != 1 else mask.shape[2]
        return mask.expand(self.q.shape[0], mask.shape[1], rows, -1)

    def operands(self) -> tuple[Tensor | None, ...]:
        return _grouped(self.q, self.k, self.v, self._full_mask())

    def run(self, softmax_mode: str, scales: Fp8Scales | None, dtype: torch.dtype) -> Tensor:
        q, mask = self.q, self._full_mask()
        if mask is not None:
            most = (MASK_PLANE_BYTES - 1) // (mask.shape[3] * mask.dtype.itemsize)
            if mask.shape[2] > most:
                pieces = zip(q.split(most, 2), mask.split(most, 2), strict=True)
                parts = [replace(self, q=part, mask=its_mask) for part, its_mask in pieces]
                return torch.cat([part.run(softmax_mode, scales, dtype) for part in parts], 2)
        tensors = _grouped(q, self.k, self.v, mask)
        if scales:
            result = self._in_fp8(tensors, scales, dtype)
        else:
            mode = "none" if softmax_mode == "default" or dtype == torch.float32 else softmax_mode
            if mode == "fast" and self.k.shape[2] > LONG_CONTEXT:
                warn_once(
                    f'softmax_mode="fast" is reported to give wrong rows at long context, and this '
                    f"call has over {LONG_CONTEXT} keys; leave the option out"
                )
            settings = (0.0, self.scale, self.causal, False, mode, None, "left")
            result = torch.ops.hpu.sdpa_recomp_fwd(*tensors, *settings)[0]
        return result.reshape(*q.shape[:3], self.v.shape[3])

    def _in_fp8(
        self, tensors: tuple[Tensor | None, ...], s: Fp8Scales, dtype: torch.dtype
    ) -> Tensor:
        """Given numbers, the kernel always rounds its result to fp8. That is a mix of the values,
        so their scale fits it."""
        kernel, are_numbers = torch.ops.hpu.fp8_sdpa_recomp_fwd, isinstance(s.v, float)
        result = (kernel.scalar if are_numbers else kernel.default)(
            *tensors, 0.0, self.scale, self.causal, False, "none", s.q, s.k, s.v, 1 / s.weights,
            1 / s.v if are_numbers else None, s.weights, False, False, None, "left",
        )[0]  # fmt: skip
        return fp8.expand(result, s.v, dtype) if are_numbers else result.to(dtype)


def _grouped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
    """The kernel only broadcasts, so grouped heads get an axis of their own."""
    heads, kv_heads = q.shape[1], k.shape[1]
    if kv_heads in (1, heads):
        return q, k, v, mask
    if mask is not None:
        mask = mask.unsqueeze(1) if mask.shape[1] == 1 else mask.unflatten(1, (kv_heads, -1))
    return q.unflatten(1, (kv_heads, -1)), k.unsqueeze(2), v.unsqueeze(2), mask
