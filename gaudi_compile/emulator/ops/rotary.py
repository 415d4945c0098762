"""Rotary position embedding: ``x * cos + rotate(x) * sin``."""

import torch

from gaudi_compile.emulator.ops.contract import Call, Kernel, check_float, confirmed, require

_BLOCKWISE, _PAIRWISE = 0, 1


def _check(call: Call) -> None:
    x, sin, cos, ids = call.input, call.sin, call.cos, call.position_ids
    shapes = f"input {list(x.shape)}, sin {list(sin.shape)}, cos {list(cos.shape)}"
    check_float(x.dtype, "input")
    require(
        x.dtype == sin.dtype == cos.dtype,
        f"input, sin and cos must share a dtype, not {x.dtype}, {sin.dtype}, {cos.dtype}",
    )
    require(call.mode in (_BLOCKWISE, _PAIRWISE), f"mode must be 0 or 1, not {call.mode}")
    confirmed(call.offset == 0, "a non-zero offset")
    confirmed(x.ndim in (3, 4), f"a {x.ndim}-D input")
    require(sin.shape == cos.shape, f"sin and cos must share a shape: {shapes}")
    require(sin.ndim == x.ndim, f"the tables must have the input's rank: {shapes}")
    require(sin.shape[-1] == x.shape[-1], f"the tables must have the input's last dim: {shapes}")
    require(x.shape[-1] % 2 == 0, f"the last dim must be even: {shapes}")
    if ids is None:
        fits = all(n == m or n == 1 for n, m in zip(sin.shape, x.shape, strict=True))
        require(fits, f"the tables must broadcast to the input: {shapes}")
        return
    confirmed(call.mode == _BLOCKWISE, "position_ids in pairwise mode")
    require(
        x.ndim == 4 and sin.shape[:2] == (1, 1),
        f"with position_ids, the input must be [B,H,S,D] and the tables [1,1,P,D]: {shapes}",
    )
    require(
        ids.shape == (x.shape[0], x.shape[2]) and ids.dtype in (torch.int32, torch.int64),
        f"position_ids must be integers [B,S], not {ids.dtype} {list(ids.shape)}",
    )


def _fake(call: Call) -> torch.Tensor:
    return call.input.new_empty(call.input.shape)


def _run(call: Call) -> torch.Tensor:
    x, sin, cos, ids = call.input.float(), call.sin.float(), call.cos.float(), call.position_ids
    if ids is not None:
        require(((ids >= 0) & (ids < sin.shape[2])).all(), "position_ids must be in the tables")
        sin, cos = sin[0, 0, ids].unsqueeze(1), cos[0, 0, ids].unsqueeze(1)
    if call.mode == _BLOCKWISE:
        first, second = x.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    else:
        rotated = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    return (x * cos + rotated * sin).to(call.input.dtype).contiguous()


KERNELS = {"rotary_pos_embedding": Kernel(_check, _fake, _run)}
