"""Decides whether two results differ by more than rounding."""

from __future__ import annotations

from typing import Any

import torch

# The largest root-mean-square error allowed, as a share of the expected values' own.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.04}
_COARSE = 0.12  # where one rounding can flip another: fp8, or many layers of bf16


def disagreement(ours: Any, expected: Any, coarse: bool = False) -> str | None:
    """What is wrong with ``ours``, if anything."""
    if not isinstance(expected, torch.Tensor):
        return None if ours == expected else f"{ours!r} instead of {expected!r}"
    if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
        return f"{ours.dtype}{list(ours.shape)} instead of {expected.dtype}{list(expected.shape)}"
    ours, expected = ours.cpu(), expected.cpu()
    if expected.is_complex():
        ours, expected = torch.view_as_real(ours), torch.view_as_real(expected)
    if not expected.is_floating_point():
        wrong = int((ours != expected).sum())
        return f"{wrong} of {expected.numel()} entries differ" if wrong else None
    tolerance = _COARSE if coarse else _TOLERANCES.get(expected.dtype, _COARSE)
    ours, expected = ours.double(), expected.double()
    compared = expected.isfinite()  # where plain PyTorch gives NaN, anything will do
    error, size = ((ours - expected)[compared].norm(), expected[compared].norm())
    if error <= tolerance * size:
        return None
    return (
        f"the error is {float(error / size):.3g} of the values' size, and {tolerance:g} is allowed"
    )
