"""Tries each kernel once on the user's device, the way it will really run, against the plain body.

The lowerings were written from Intel's sources and not on a card, and Intel's releases differ. So
here, and only here, any exception is an answer rather than a bug: it is recorded and reported.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gaudi_compile.caches import CACHES
from gaudi_compile.compat.operators import (
    schema_of,
)
from gaudi_compile.compat.trees import tree_leaves, tree_map_only
from gaudi_compile.ir import Spec, aten
from gaudi_compile.ops import Attention, AttentionBackward
from gaudi_compile.passes.lower import known_value
from gaudi_compile.targets.base import attempt
from gaudi_compile.targets.compare import disagreement
from gaudi_compile.targets.hpu.examples import example
from gaudi_compile.targets.hpu.forms import KernelForm
from gaudi_compile.targets.hpu.safe_ops import SAFE_OPS

# Compiles a function of tensors with these specs as the target compiles a region.
Runner = Callable[[Callable[..., Any], list[Spec]], Callable[..., Any]]

# How many leading arguments we pass. An op that requires more has changed since we read it.
_PASSED = {
    "rms_norm": 3,
    "rotary_pos_embedding": 6,
    "sdpa_recomp_fwd": 11,
    "fp8_sdpa_recomp_fwd": 19,
    "sdpa_recomp_bwd": 13,
    "rms_norm_backward": 6,
    "rotary_pos_embedding_backward": 6,
    "cast_to_fp8_v2": 5,
    "cast_from_fp8": 3,
    "fp8_gemm_v2": 10,
    "causal_conv1d_update": 4,
}

# A fault, or None, for each thing checked.
results: dict[tuple[object, ...], str | None] = CACHES.add("self-checks", {})


def _schema_fault(kernel: str) -> str | None:
    name, _, overload = kernel.partition(".")
    op = getattr(getattr(torch.ops.hpu, name, None), overload or "default", None)
    if op is None:
        return "the installed Gaudi software does not have it"
    arguments = schema_of(op).arguments
    required = sum(not argument.has_default_value() for argument in arguments)
    if name in _PASSED and not required <= _PASSED[name] <= len(arguments):
        return f"its schema has changed to {schema_of(op)}"
    return None


def kernel_fault(
    form: KernelForm, lowering: Callable[..., Any], run: Runner, device: torch.device
) -> str | None:
    if fault := _schema_fault(form.kernel):
        return fault
    given = example(form)
    operands = given.arguments, given.keywords
    tensors = [leaf for leaf in tree_leaves(operands) if isinstance(leaf, Tensor)]

    def call(*inputs: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(inputs)
        args, keywords = tree_map_only(Tensor, lambda _: next(remaining), operands)
        return tuple(tree_leaves(lowering(*args, **keywords)))

    def on_device() -> list[Tensor]:
        moved = [tensor.to(device) for tensor in tensors]
        values = map(known_value, tensors)
        specs = [replace(Spec.of(x), known_value=v) for x, v in zip(moved, values, strict=True)]
        return [result.cpu() for result in run(call, specs)(*moved)]

    ours, fault = attempt(on_device)
    if ours is None:
        return fault
    is_rounded = form.is_fp8 and "stored weight" not in form.features
    wanted = tree_leaves(given.body())
    if isinstance(given, AttentionBackward):
        if given.dropout:
            return _dropout_fault(given, ours[0], ours[3])
        wanted = [Attention.body(given), *wanted]
    for result, expected in zip(ours, wanted, strict=True):
        if detail := disagreement(result, expected, coarse=is_rounded):
            return f"it disagrees with plain PyTorch: {detail}"
    return None


def _dropout_fault(call: AttentionBackward[Tensor], result: Tensor, dv: Tensor) -> str | None:
    """The kernel draws its own mask. But the result is linear in v, if both ops have one mask."""
    if not disagreement(result, Attention.body(call)):
        return "it ignores dropout"
    by_result, by_value = (
        (a.float() * b.float()).reshape(*call.v.shape[:2], -1)
        for a, b in ((call.dy, result), (dv, call.v))
    )
    error = (by_result.sum(-1) - by_value.sum(-1)).abs()
    is_same = (error <= 0.03 * by_result.norm(dim=-1)).all()
    return None if is_same else "it does not drop the weights that its forward op dropped"


def backend_fault(run: Runner, device: torch.device) -> str | None:
    """Whether a compiled graph runs at all, and writes to a cache in place."""

    def write(cache: Tensor, index: Tensor, rows: Tensor) -> tuple[Tensor]:
        return (cache.index_copy_(0, index, rows * 3).sum(1),)

    def inputs() -> list[Tensor]:
        return [torch.ones(4, 8), torch.tensor([2]), torch.full((1, 8), 5.0)]

    def on_device() -> Tensor:
        moved = [tensor.to(device) for tensor in inputs()]
        (sums,) = run(write, list(map(Spec.of, moved)))(*moved)
        return torch.stack([sums, moved[0].sum(1)]).cpu()

    ours, fault = attempt(on_device)
    if not fault and (detail := disagreement(ours, write(*inputs())[0].expand(2, 4))):
        return f"it does not write to its inputs in place: {detail}"
    return fault


def large_angle_fault(run: Runner, device: torch.device) -> str | None:
    """Whether the graph compiler leaves exact the way in which we take whole turns off an angle."""
    angles = torch.arange(1, 65, dtype=torch.float32, device="cpu") * 54321.0

    def on_device() -> Tensor:
        moved = angles.to(device)
        return run(lambda x: (SAFE_OPS[aten.sin.default](x),), [Spec.of(moved)])(moved)[0].cpu()

    ours, fault = attempt(on_device)
    return fault or disagreement(ours, angles.sin())
