"""RMS normalisation over the last dimension."""

import torch

from gaudi_compile.emulator.ops.contract import Call, Kernel, check_float, confirmed, require


def _check(call: Call) -> None:
    x, gamma = call.data_in, call.gamma
    check_float(x.dtype, "input")
    check_float(gamma.dtype, "gamma")
    confirmed(x.ndim == 3, f"a {x.ndim}-D input; reshape it to 3-D")
    require(gamma.shape == x.shape[-1:], f"gamma must be [{x.shape[-1]}], not {list(gamma.shape)}")
    confirmed(getattr(call, "residual", None) is None, "residual; add it before the call")
    confirmed(not getattr(call, "addOneToWeight", False), "addOneToWeight; pass weight + 1")


def _dtype(call: Call) -> torch.dtype:
    return call.data_in.dtype if call.data_in.dtype == call.gamma.dtype else torch.float32


def _fake(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    x = call.data_in
    inverse_rms = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=_dtype(call)), inverse_rms


def _run(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    x = call.data_in.float().contiguous()
    inverse_rms = (x.square().mean(-1, keepdim=True) + call.epsilon).rsqrt()
    return (x * inverse_rms * call.gamma.float()).to(_dtype(call)), inverse_rms


KERNELS = dict.fromkeys(["rms_norm", "rms_norm_fast"], Kernel(_check, _fake, _run))
