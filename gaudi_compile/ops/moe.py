"""A mixture of gated experts. The router and any shared experts stay outside."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_compile.ops.library import define, summing_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
CLAMPED_SWIGLU = "clamped_swiglu"


@define(lambda x, *_: x.new_empty(x.shape))
def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
) -> Tensor:
    """The sum over k of ``weights[t, k]`` times expert ``ids[t, k]`` applied to ``x[t]``.

    x is ``[T, H]``, ``gate_up`` ``[E, 2I, H]`` and ``down`` ``[E, H, I]``. An id outside 0 to
    E - 1 adds nothing. This body runs every expert on every token, so that its shapes are static.
    """
    z = x @ gate_up.transpose(1, 2)
    if gate_up_bias is not None:
        z = z + gate_up_bias.unsqueeze(1)
    y = gated(z, activation, interleaved, alpha, limit) @ down.transpose(1, 2)
    if down_bias is not None:
        y = y + down_bias.unsqueeze(1)
    return mix(y, ids, weights).to(x.dtype)


def gated(z: Tensor, activation: str, interleaved: bool, alpha: float, limit: float) -> Tensor:
    """Combine the gate and up projections, which are z's halves or its even and odd entries."""
    gate, up = (z[..., 0::2], z[..., 1::2]) if interleaved else z.chunk(2, -1)
    if activation == CLAMPED_SWIGLU:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return (up + 1) * (gate * torch.sigmoid(gate * alpha))
    return ACTIVATIONS[activation](gate) * up


def chosen_experts(ids: Tensor, count: int) -> Tensor:
    """``[E, T, K]``: whether slot k of token t goes to expert e."""
    return ids.unsqueeze(0) == torch.arange(count, device=ids.device).reshape(-1, 1, 1)


def mix(y: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Weigh and sum every expert's output, ``[E, T, H]``, ignoring those not chosen."""
    chosen = chosen_experts(ids, y.shape[0])
    share = torch.where(chosen, weights.to(summing_dtype(y)), 0.0).sum(-1, keepdim=True)
    return torch.where(chosen.any(-1, keepdim=True), y * share, 0.0).sum(0)
