"""Four-bit weights: ``convert_from_uint4``, and the values of packed experts."""

import torch

from gaudi_compile.emulator import machine, native
from gaudi_compile.emulator.ops.contract import Call, Kernel, check_float, confirmed, require

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def nibbles(words: torch.Tensor) -> torch.Tensor:
    """Along the last axis, the lowest first."""
    each = [(words.long() >> shift) & 15 for shift in range(0, 8 * words.dtype.itemsize, 4)]
    return torch.stack(each, -1).flatten(-2)


def mxfp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])[nibbles(codes)]
    return torch.ldexp(values, exponents.repeat_interleave(32, 1).int() - 127)


def is_in_a_graph() -> bool:
    """In lazy mode every op is."""
    return machine.current().lazy or bool(native.library().in_recipe())


def _check(call: Call) -> None:
    words, scale, zeros, order = call.input, call.scale, call.zero_point, call.group_index
    require(words.dtype == torch.int32, f"input must be int32, not {words.dtype}")
    confirmed(words.ndim == 2 and words.is_contiguous(), "an input that is no dense matrix")
    check_float(call.out_dtype, "out_dtype")
    require(scale.dtype == call.out_dtype, f"scale must be {call.out_dtype}, not {scale.dtype}")
    rows, columns = len(words), 8 * words.shape[1]
    require(scale.ndim == 2 and scale.shape[1] == columns, f"scale must be [groups, {columns}]")
    if order is None:
        require(rows % len(scale) == 0, f"{len(scale)} groups do not divide {rows} rows")
    else:
        is_valid = order.dtype == torch.int32 and order.shape == (rows,)
        require(is_valid, f"group_index must be int32 [{rows}]")
    if zeros is not None:
        packed = torch.int32, (len(scale), words.shape[1])
        is_valid = (zeros.dtype, zeros.shape) in (packed, (scale.dtype, scale.shape))
        require(is_valid, "zero_point must be packed like the input, or be like the scale")


def _fake(call: Call) -> torch.Tensor:
    return call.scale.new_empty(len(call.input), call.scale.shape[1])


def _run(call: Call) -> torch.Tensor:
    confirmed(is_in_a_graph(), "convert_from_uint4 outside a compiled graph")
    rows, zeros, order = len(call.input), call.zero_point, call.group_index
    order = torch.arange(rows) // (rows // len(call.scale)) if order is None else order.long()
    values = nibbles(call.input).float()
    if zeros is not None:
        values = values - (nibbles(zeros) if zeros.dtype == torch.int32 else zeros)[order]
    return (values * call.scale.float()[order]).to(call.out_dtype)


KERNELS = {"convert_from_uint4": Kernel(_check, _fake, _run)}
