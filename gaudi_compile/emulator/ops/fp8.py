"""fp8 casts and matrix products.

With ``real = fp8 * s``, every scale is a multiplier: ``1 / s`` into fp8 and ``s`` out of it.
"""

import torch

from gaudi_compile.emulator import machine
from gaudi_compile.emulator.ops.contract import (
    Call,
    Kernel,
    check_float,
    confirmed,
    emulated,
    require,
)

E4M3 = torch.float8_e4m3fn
Scale = torch.Tensor | float | None


def encode(x: torch.Tensor) -> torch.Tensor:
    """Saturate at the chip's largest value and round to nearest even."""
    largest = machine.current().fp8_max
    return x.clamp(-largest, largest).to(E4M3)


def decode(x: torch.Tensor) -> torch.Tensor:
    values, chip = x.float(), machine.current()
    require(
        not (values.abs() > chip.fp8_max).any(),
        f"fp8 values above {chip.fp8_max:.0f} are NaN or infinite on {chip.chip}",
    )
    return values


def scaled(x: torch.Tensor, scale: Scale) -> torch.Tensor:
    return x if scale is None else x * scale


def check_fp8(dtype: torch.dtype | None, what: str) -> None:
    emulated(dtype != torch.float8_e5m2, f"float8_e5m2 {what}")
    require(dtype == E4M3, f"{what} must be float8_e4m3fn, not {dtype}")


def check_scale(scale: Scale, what: str, *shapes: tuple[int, ...]) -> None:
    """A scale is absent, a number, or a float tensor that is 0-dim or has one of ``shapes``."""
    if isinstance(scale, torch.Tensor):
        check_float(scale.dtype, what)
        allowed = " or ".join(["0-dim", *(str(list(shape)) for shape in shapes)])
        confirmed(
            scale.ndim == 0 or any(scale.shape == shape for shape in shapes),
            f"{what} of shape {list(scale.shape)}; it must be {allowed}",
        )


def _check_cast_scale(call: Call) -> None:
    emulated(call.scale_shape is None, "scale_shape")
    if isinstance(call.scale, torch.Tensor):
        check_float(call.scale.dtype, "scale")
        sizes = zip(reversed(call.scale.shape), reversed(call.input.shape), strict=False)
        require(
            call.scale.ndim <= call.input.ndim and all(n == m or n == 1 for n, m in sizes),
            f"scale {list(call.scale.shape)} must broadcast to input {list(call.input.shape)}",
        )


def _check_to_fp8(call: Call) -> None:
    check_float(call.input.dtype, "input")
    check_fp8(call.dtype, "dtype")
    emulated(not call.stochastic_rounding, "stochastic_rounding")
    emulated(not call.is_amax, "is_amax")
    _check_cast_scale(call)


def _fake_to_fp8(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    x = call.input
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty(0, dtype=torch.float32)


def _to_fp8(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    x = call.input.float()
    return encode(scaled(x, call.scale)).contiguous(), x.new_empty(0)


def _check_from_fp8(call: Call) -> None:
    check_fp8(call.input.dtype, "input")
    check_float(call.out_dtype, "out_dtype")
    _check_cast_scale(call)


def _fake_from_fp8(call: Call) -> torch.Tensor:
    return call.input.new_empty(call.input.shape, dtype=call.out_dtype)


def _from_fp8(call: Call) -> torch.Tensor:
    return scaled(decode(call.input), call.scale).to(call.out_dtype).contiguous()


def _operands(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    return call.A.mT if call.trans_A else call.A, call.B.mT if call.trans_B else call.B


def _check_gemm(call: Call) -> None:
    check_fp8(call.A.dtype, "A")
    check_fp8(call.B.dtype, "B")
    check_float(call.out_dtype, "out_dtype")
    require(min(call.A.ndim, call.B.ndim) >= 2, "A and B must have at least two dims")
    emulated(call.D is None and not call.accumulate, "accumulating into D")
    emulated(call.B_scale_shape is None, "B_scale_shape")
    a, b = _operands(call)
    columns = b.shape[-1]
    require(a.shape[-1] == b.shape[-2], f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    check_scale(call.A_scale_inv, "A_scale_inv", (*a.shape[:-1], 1))
    check_scale(call.B_scale_inv, "B_scale_inv", (columns,))
    if call.bias is not None:
        confirmed(call.bias.dtype == call.out_dtype, "a bias whose dtype is not out_dtype")
        require(call.bias.shape == (columns,), f"bias must be [{columns}]")


def _fake_gemm(call: Call) -> torch.Tensor:
    a, b = _operands(call)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=call.out_dtype)


def _gemm(call: Call) -> torch.Tensor:
    a, b = _operands(call)
    product = scaled(scaled(decode(a) @ decode(b), call.A_scale_inv), call.B_scale_inv)
    return (product if call.bias is None else product + call.bias).to(call.out_dtype).contiguous()


KERNELS = {
    "cast_to_fp8_v2": Kernel(_check_to_fp8, _fake_to_fp8, _to_fp8),
    "cast_from_fp8": Kernel(_check_from_fp8, _fake_from_fp8, _from_fp8),
    "fp8_gemm_v2": Kernel(_check_gemm, _fake_gemm, _gemm),
}
