"""The short causal convolution, with its channels last."""

import torch
import torch.nn.functional as F

from gaudi_compile.emulator.ops.contract import Call, Kernel, check_float, confirmed, require


def _check(call: Call) -> None:
    x, state, weight, bias = call.x, call.conv_state, call.weight, call.bias
    check_float(x.dtype, "x")
    require(x.ndim == 3, "x must be [batch, tokens, channels]")
    batch, _, channels = x.shape
    require(weight.shape[1:] == (channels,), f"weight must be [width, {channels}]")
    rows = (batch, len(weight) - 1, channels)
    require(state.shape == rows, f"conv_state must be {list(rows)}, not {list(state.shape)}")
    require(bias is None or bias.shape == (channels,), f"bias must be [{channels}]")
    confirmed(len(weight) == 4, f"a width of {len(weight)}")
    others = (each.dtype for each in (state, weight, bias) if each is not None)
    confirmed(all(dtype == x.dtype for dtype in others), "tensors of several dtypes")


def _fake(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    return call.x.new_empty(call.x.shape), call.x.new_empty(call.conv_state.shape)


def _run(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.cat([call.conv_state, call.x], 1)
    weight, bias = call.weight.T.unsqueeze(1).float(), call.bias
    out = F.conv1d(
        rows.mT.float(), weight, None if bias is None else bias.float(), groups=len(weight)
    )
    out = F.silu(out) if call.activation else out
    return out.mT.to(call.x.dtype).contiguous(), rows[:, call.x.shape[1] :].contiguous()


KERNELS = {"causal_conv1d_update": Kernel(_check, _fake, _run)}
